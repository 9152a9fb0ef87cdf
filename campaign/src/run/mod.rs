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
use orchestrator_core::policy::{Choice, Lesson, Site};
use orchestrator_core::trace::Study;
use orchestrator_core::{Fired, Report, Rule};
use serde::{Deserialize, Serialize};

pub use self::keeper::serve;
use crate::Scenario;
use crate::control::Account;

/// A program that calls [`search`](crate::search) must call [`serve`] when this is its one argument.
pub const SUBCOMMAND: &str = "keeper";
pub(crate) const FAULTS_LOG: &str = "faults";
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
}

/// What the hosts, folders and inspectors of a run depend on. Most runs of a campaign have the same.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Layout {
    pub scenario: Scenario,
    pub captures: bool,
}

impl Job {
    pub fn layout(&self) -> Layout {
        let mut scenario = self.scenario.clone();
        scenario.rules.retain(Rule::looks_at_unsynced);
        scenario.set_timeout(Duration::ZERO);
        Layout { scenario, captures: self.captures }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Outcome {
    /// `None` if the run was cancelled.
    pub verdict: Option<Verdict>,
    pub timed_out: bool,
    /// The log that says most about the verdict.
    pub witness: Option<String>,
    pub logs: Vec<Log>,
    pub report: Report,
    /// What a crash could have left at each point, if the run teaches.
    pub sites: Vec<Site>,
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

    /// Everything that disturbed the run, as rules.
    pub fn fired(&self) -> Vec<Fired> {
        let given = self.report.rules.iter().filter(|fired| fired.times > 0).cloned();
        let decided = self.report.decisions.iter().map(|rule| Fired { rule: rule.clone(), times: 1 });
        let mut fired: Vec<Fired> = given.chain(decided).collect();
        fired.iter_mut().for_each(|fired| fired.rule.reword_places(|place| self.places.get(place).cloned()));
        fired
    }

    pub fn witness(&self) -> Option<Log> {
        self.log(self.witness.as_ref()?).cloned()
    }

    pub fn log(&self, name: &str) -> Option<&Log> {
        self.logs.iter().find(|log| log.name == name)
    }
}
