//! Makes the runs that shrinking asks for. They are not kept in the store.

use std::collections::HashMap;
use std::thread;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use history::Verdict;
use orchestrator_core::policy::Plan;
use orchestrator_core::words::count;

use super::shrinker::{Trial, Trials};
use crate::conduct::jobs_that_fit;
use crate::replay::adapt;
use crate::run::{Job, Outcome};
use crate::trials::Runner;
use crate::{Log, Observer, Scenario};

/// A test is over after about this many runs, so more side by side would be wasted.
const MOST_JOBS: usize = 4;
const MOST_ERRORS: u64 = 5;
/// The failure has this many runs to come back.
const PATIENCE: usize = 40;
/// Another signature takes the place of the file's if it has come this often by then.
const CONVINCING: usize = 10;

pub struct Lab<'a> {
    scenario: Scenario,
    runner: &'a Runner<'a>,
    observer: &'a dyn Observer,
    jobs: Option<usize>,
    deadline: Instant,
    errors: u64,
    /// Failures with any other count as passes.
    pub signature: Option<String>,
    pub runs: u64,
    /// Its reason and the end of its log.
    pub last_failure: Option<(String, Option<Log>)>,
}

impl<'a> Lab<'a> {
    pub fn new(
        scenario: Scenario,
        runner: &'a Runner<'a>,
        observer: &'a dyn Observer,
        jobs: Option<usize>,
        deadline: Instant,
    ) -> Self {
        // Copies of a bare command share its working directory.
        let jobs = jobs.or(scenario.is_bare().then_some(1));
        let signature = scenario.signature.clone();
        Self { scenario, runner, observer, jobs, deadline, errors: 0, signature, runs: 0, last_failure: None }
    }

    /// Runs the plan until its failure comes back, and returns it as it matches here.
    pub fn acquaint(&mut self, mut plan: Plan) -> Result<Plan> {
        let (mut others, mut made) = (HashMap::<String, usize>::new(), 0);
        while made < PATIENCE && !self.is_late() {
            for outcome in self.batch(&plan, "replaying")? {
                self.jobs.get_or_insert(jobs_that_fit(&outcome).min(MOST_JOBS));
                if made == 0 {
                    adapt(&mut plan.rules, &outcome);
                }
                made += 1;
                let Some(signature) = outcome.signature() else { continue };
                let times = others.entry(signature.clone()).or_default();
                *times += 1;
                // One failure by itself may be of a flakiness that has nothing to do with the rules.
                let wanted = if self.signature.is_some() { CONVINCING } else { 2 };
                if *times >= wanted
                    && let Some(old) = self.signature.replace(signature.clone())
                {
                    self.observer.notice(&format!("it now fails as `{signature}`, and not as `{old}`"), None);
                }
                if self.judge(outcome).recurred {
                    return Ok(plan);
                }
            }
        }
        bail!(
            "the failure did not come back in {}; `nmz replay` tells where they diverge",
            count(made as u64, "run")
        )
    }

    /// Leaves out runs that were cancelled or could not be judged.
    fn batch(&mut self, plan: &Plan, status: &str) -> Result<Vec<Outcome>> {
        let job = Job { is_proven: true, ..Job::new(self.scenario.following(plan.clone()), plan.seed) };
        let mut outcomes: Vec<Outcome> = thread::scope(|scope| {
            let start = |_| scope.spawn(|| self.runner.perform(&job));
            let runs = Vec::from_iter((0..self.jobs.unwrap_or(1)).map(start));
            runs.into_iter().map(|run| run.join().expect("a run's thread panicked")).collect()
        });
        for outcome in &outcomes {
            if let Some(Verdict::Error(reason)) = &outcome.verdict {
                self.errors += 1;
                ensure!(
                    self.errors < MOST_ERRORS,
                    "{MOST_ERRORS} runs could not be judged. The last: {reason}"
                );
            }
        }
        outcomes.retain(|outcome| outcome.failed() || outcome.verdict == Some(Verdict::Passed));
        self.runs += outcomes.len() as u64;
        self.observer.progress(self.runs, status);
        Ok(outcomes)
    }

    fn judge(&mut self, outcome: Outcome) -> Trial {
        let recurred = self.signature.is_some() && outcome.signature() == self.signature;
        if let Some(reason) = outcome.verdict.as_ref().and_then(Verdict::reason).filter(|_| recurred) {
            self.last_failure = Some((reason.to_owned(), outcome.witness().map(Log::tail)));
        }
        Trial { recurred, report: outcome.report }
    }
}

impl Trials for Lab<'_> {
    fn run(&mut self, plan: &Plan, status: &str) -> Result<Vec<Trial>> {
        Ok(self.batch(plan, status)?.into_iter().map(|outcome| self.judge(outcome)).collect())
    }

    fn is_late(&self) -> bool {
        self.is_interrupted() || Instant::now() > self.deadline
    }

    fn is_interrupted(&self) -> bool {
        self.runner.is_interrupted()
    }
}
