//! Makes the runs that shrinking asks for. They are not kept in the store.

use std::collections::BTreeSet;
use std::thread;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use history::Verdict;
use orchestrator_core::policy::Plan;
use orchestrator_core::words::count;

use super::shrinker::{CONFIRMING, Trial, Trials};
use crate::conduct::jobs_that_fit;
use crate::replay::adapt;
use crate::run::{Job, Keeping, Outcome};
use crate::trials::Runner;
use crate::{Log, Observer, Scenario};

/// A test is over after about this many runs, so more side by side would be wasted.
const MOST_JOBS: usize = 4;
const MOST_ERRORS: u64 = 5;
/// The failure has this many runs to come back.
const PATIENCE: u64 = 40;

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

    /// Runs the plan until its failure comes back, and returns it as it matches here. `None` if interrupted.
    pub fn acquaint(&mut self, mut plan: Plan) -> Result<Option<Plan>> {
        let (mut seen, mut made) = (BTreeSet::new(), 0);
        while made < PATIENCE {
            if self.is_interrupted() {
                return Ok(None);
            }
            for outcome in self.batch(&plan, "replaying")? {
                self.jobs.get_or_insert(jobs_that_fit(&outcome).min(MOST_JOBS));
                if made == 0 {
                    adapt(&mut plan.rules, &outcome);
                }
                made += 1;
                // One failure by itself may be of a flakiness that has nothing to do with the rules.
                let repeated = outcome.signature().and_then(|signature| seen.replace(signature));
                self.signature = self.signature.take().or(repeated);
                if self.judge(outcome).recurred {
                    return Ok(Some(plan));
                }
            }
        }
        let advice = match seen.first().filter(|_| self.signature.is_some()) {
            Some(other) => {
                format!("it failed as `{other}` instead. To shrink that, delete the file's `signature`")
            }
            None => "`nmz replay` tells where they diverge".to_owned(),
        };
        bail!("the failure did not come back in {}; {advice}", count(made, "run"))
    }

    /// Leaves out runs that were cancelled or could not be judged.
    fn batch(&mut self, plan: &Plan, status: &str) -> Result<Vec<Outcome>> {
        // Recording shifts a run's timing a little, and a replay records.
        let is_confirming = status == CONFIRMING;
        let keeping = if is_confirming { Keeping::Brief } else { Keeping::Nothing };
        let job =
            Job { is_proven: true, keeping, ..Job::new(self.scenario.following(plan.clone()), plan.seed) };
        let mut outcomes: Vec<Outcome> = thread::scope(|scope| {
            let start = |_| scope.spawn(|| self.runner.perform(&job));
            let runs = Vec::from_iter((0..self.jobs.filter(|_| !is_confirming).unwrap_or(1)).map(start));
            runs.into_iter().map(|run| run.join().expect("a run's thread panicked")).collect()
        });
        for outcome in &outcomes {
            let Some(Verdict::Error(reason)) = &outcome.verdict else {
                self.errors = 0;
                continue;
            };
            self.errors += 1;
            ensure!(
                self.errors < MOST_ERRORS,
                "{MOST_ERRORS} runs in a row could not be judged. The last: {reason}"
            );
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
