//! One run, in a process of its own that is process 1 of the run's namespaces. It holds the core and
//! the inspectors, so whatever a run leaks ends with it.
//!
//! The campaign writes a [`Layout`] and then a [`Job`] to the run's socket, each as one line of JSON, and an
//! [`Outcome`] comes back the same way.
//! If the campaign closes its end, or dies, the run is cancelled. Captured packets go to
//! the run's standard output.

mod keeper;
mod output;
mod stage;
mod supervisor;
mod survey;

use std::collections::BTreeMap;
use std::fs::File;
use std::time::Duration;

use history::Verdict;
use orchestrator_core::policy::{Choice, Lesson, Plan, Site};
use orchestrator_core::trace::Study;
use orchestrator_core::{Fault, Fired, Report, Seen, Trail};
use serde::{Deserialize, Serialize};

pub use self::keeper::serve;
use crate::Scenario;
use crate::control::Account;
use crate::signature::signature;

/// A program that calls [`search`](crate::search) must call [`serve`] when this is its one argument.
pub const SUBCOMMAND: &str = "keeper";
pub(crate) const FAULTS_LOG: &str = "faults";
pub const VIOLATION_LOG: &str = "violation";
/// The most that the check of a history may take.
pub const JUDGING_TIME: Duration = Duration::from_secs(60);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Job {
    /// With the rules and the timeout of this run.
    pub scenario: Scenario,
    pub seed: u64,
    pub policy: Choice,
    /// Later runs are planned from this one.
    pub teaches: bool,
    pub captures: bool,
    /// An undisturbed run has shown that the scenario works.
    pub is_proven: bool,
    pub study: Option<Study>,
    /// What planned it, for the store.
    pub origin: String,
    pub keeping: Keeping,
}

/// How much of a run's events and logs is wanted.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Keeping {
    /// The run is not stored.
    Nothing,
    /// Little if it passes.
    Brief,
    Whole,
}

/// What the hosts, folders and inspectors of a run depend on. Most runs of a campaign have the same.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Layout {
    pub scenario: Scenario,
    pub captures: bool,
}

impl Job {
    /// Nothing but the scenario's rules disturbs it.
    pub fn new(scenario: Scenario, seed: u64) -> Self {
        Self {
            scenario,
            seed,
            policy: Choice::Dumb,
            teaches: false,
            captures: false,
            is_proven: false,
            study: None,
            origin: String::new(),
            keeping: Keeping::Nothing,
        }
    }

    pub fn layout(&self) -> Layout {
        let mut scenario = self.scenario.clone();
        let is_relevant = !scenario.faults.contains(&Fault::PowerLoss);
        scenario.rules.retain(|rule| is_relevant && rule.looks_at_unsynced());
        scenario.set_timeout(Duration::ZERO);
        (scenario.seed, scenario.leader) = (None, None);
        Layout { scenario, captures: self.captures }
    }
}

/// What tells one failure from another.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Failing {
    /// The program's last words.
    #[default]
    Said,
    /// The reason, which nmz has worded.
    Judged,
    /// The reason, since a hang leaves whatever line came last.
    Hung,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Outcome {
    /// `None` if the run was cancelled.
    pub verdict: Option<Verdict>,
    pub failing: Failing,
    /// The log that says most about the verdict.
    pub witness: Option<String>,
    pub logs: Vec<Log>,
    pub report: Report,
    pub trail: Option<Trail>,
    /// What a crash could have left at each point, if the run teaches.
    pub sites: Vec<Site>,
    /// The packets that were sent while their node had unsynced changes, if the run teaches.
    pub hasty: Vec<Seen>,
    pub crashes: Vec<Account>,
    pub warnings: Vec<String>,
    /// The processes of a bare command that served others.
    pub servers: Vec<String>,
    /// Those whose code could be studied.
    pub programs: Vec<String>,
    /// What the job's study found.
    pub lesson: Option<Lesson>,
    /// The places that rules name by address, in words.
    pub places: BTreeMap<String, String>,
    pub length: Duration,
    pub boot_length: Duration,
    pub workload_length: Duration,
    pub cpu: Duration,
    #[serde(skip)]
    pub capture: Option<File>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Log {
    pub name: String,
    pub text: String,
}

impl Log {
    fn new(name: &str, text: String) -> Self {
        Self { name: name.to_owned(), text }
    }
}

impl Outcome {
    pub fn error(error: &anyhow::Error) -> Self {
        Self { verdict: Some(Verdict::Error(format!("{error:#}"))), ..Self::default() }
    }

    pub fn failed(&self) -> bool {
        matches!(self.verdict, Some(Verdict::Failed(_)))
    }

    /// Everything that disturbed the run, as rules, but for the first `skipped` of those given.
    pub fn fired(&self, skipped: usize) -> Vec<Fired> {
        let given = self.report.rules.iter().skip(skipped).filter(|fired| fired.times > 0);
        let mut fired = Vec::from_iter(given.chain(&self.report.decisions).cloned());
        // Where a rule selects several events, its place says which of them others may take first.
        if fired.iter().all(|fired| fired.rule.when.is_single()) {
            fired.sort_by_key(|fired| fired.at);
        }
        fired.iter_mut().for_each(|fired| fired.rule.reword_places(|place| self.places.get(place).cloned()));
        fired
    }

    /// What would disturb another run alike.
    pub fn plan(&self, seed: u64, skipped: usize) -> Plan {
        let rules = Vec::from_iter(self.fired(skipped).into_iter().map(|fired| fired.rule));
        Plan { seed, leader: self.report.leader.clone().filter(|_| !rules.is_empty()), rules, study: None }
    }

    /// The same for failures that have the same cause, as far as their words tell.
    pub fn signature(&self) -> Option<String> {
        let Some(Verdict::Failed(reason)) = &self.verdict else { return None };
        let witness = self.witness.as_deref().filter(|_| self.failing == Failing::Said);
        Some(signature(reason, witness.and_then(|name| self.log(name)).map_or("", |log| &log.text)))
    }

    pub fn witness(&self) -> Option<Log> {
        self.log(self.witness.as_ref()?).cloned()
    }

    pub fn log(&self, name: &str) -> Option<&Log> {
        self.logs.iter().find(|log| log.name == name)
    }
}
