//! Runs a failure file again, and accounts for how closely the runs followed it.

use std::collections::BTreeSet;

use anyhow::Result;
use history::Verdict;
use orchestrator_core::policy::Choice;
use orchestrator_core::words::count;
use orchestrator_core::{Fired, Report, Rule};

use crate::conduct::{admit, build};
use crate::loosen::loosen;
use crate::run::{Job, Keeping, Outcome};
use crate::summary::Ledger;
use crate::trials::Runner;
use crate::{Interrupt, Observer, Rate, Records, Scenario, Summary};

#[derive(Default)]
pub struct Fidelity {
    /// The failures that have the file's signature, of all runs that were judged.
    pub rate: Rate,
    /// The same of the runs in which every rule took effect.
    pub in_order: Rate,
    /// The fewest and the most rules that took effect in a run.
    pub fired: Option<[usize; 2]>,
    pub divergence: Option<Divergence>,
    /// The signature of the first failure that was not the file's.
    pub other_failure: Option<String>,
    /// The nodes that took the leader's part.
    pub stand_ins: BTreeSet<String>,
    /// The rules that had to be made to match more, each with its number.
    pub loosened: Vec<(usize, Rule)>,
}

/// The first rule that took no effect, in the first run that had one.
pub struct Divergence {
    pub attempt: u64,
    /// Counted from 1.
    pub number: usize,
    pub rule: Rule,
    pub cause: String,
}

/// Makes `runs` runs, one at a time, or unless it is to `keep_going` stops at the first that does not pass.
pub fn replay(
    scenario: &Scenario,
    (runs, keep_going): (u64, bool),
    records: &Records,
    interrupt: &Interrupt,
    observer: &dyn Observer,
) -> Result<(Summary, Fidelity)> {
    let seed = scenario.seed.unwrap_or(0);
    let mut job = Job {
        captures: records.captures,
        keeping: Keeping::Whole,
        origin: history::REPLAY.to_owned(),
        ..Job::new(admit(scenario)?, seed)
    };
    let (runner, mut fidelity) = (Runner::new(interrupt), Fidelity::default());
    let mut ledger = Ledger::open(records, scenario, Choice::Dumb, seed, observer)?;
    build(scenario, interrupt)?;
    for attempt in 1..=runs {
        let mut outcome = runner.perform(&job);
        if attempt == 1 && adapt(&mut job.scenario.rules, &outcome) {
            ledger.summary.idle_rules.clone_from(&job.scenario.rules);
            outcome = runner.perform(&job);
        }
        ledger.record(&job, true, &outcome)?;
        job.keeping = Keeping::Brief;
        fidelity.observe(attempt, &outcome, scenario.signature.as_deref());
        if interrupt.is_raised() || !(keep_going || outcome.verdict == Some(Verdict::Passed)) {
            break;
        }
    }
    let rules = (1..).zip(job.scenario.rules).zip(&scenario.rules);
    fidelity.loosened = rules.filter(|((_, used), written)| used != *written).map(|(used, _)| used).collect();
    Ok((ledger.close(), fidelity))
}

/// Loosens the rules whose ports or files a run that passed did not have. Returns whether there were any.
pub(crate) fn adapt(rules: &mut [Rule], outcome: &Outcome) -> bool {
    outcome.verdict == Some(Verdict::Passed)
        && outcome.report.stand_in.is_none()
        && loosen(rules, None, &outcome.report.course)
}

impl Fidelity {
    fn observe(&mut self, attempt: u64, outcome: &Outcome, signature: Option<&str>) {
        if !matches!(outcome.verdict, Some(Verdict::Passed | Verdict::Failed(_))) {
            return;
        }
        let Report { rules, stand_in, .. } = &outcome.report;
        let recurred =
            outcome.signature().is_some_and(|found| signature.is_none_or(|wanted| wanted == found));
        let fired = rules.iter().filter(|fired| fired.took_effect()).count();
        self.rate.add(recurred);
        self.fired =
            Some(self.fired.map_or([fired; 2], |[fewest, most]| [fewest.min(fired), most.max(fired)]));
        self.stand_ins.extend(stand_in.clone());
        if outcome.failed() && !recurred {
            return self.other_failure = self.other_failure.take().or(outcome.signature());
        }
        match (1..).zip(rules).find(|(_, fired)| !fired.took_effect()) {
            None => self.in_order.add(recurred),
            // A run that fails ends early.
            Some((number, fired)) if !recurred && self.divergence.is_none() => {
                let (rule, cause) = (fired.rule.clone(), cause(fired, &outcome.report));
                self.divergence = Some(Divergence { attempt, number, rule, cause });
            }
            Some(_) => {}
        }
    }
}

fn cause(Fired { rule, times, .. }: &Fired, report: &Report) -> String {
    if *times > 0 {
        return "the event that it waits for did not come in time".to_owned();
    }
    if rule.when.alarm().is_some() {
        return "the run was over by then".to_owned();
    }
    let of_class = report.classes.iter().filter(|seen| rule.when.matches_class(&seen.class));
    let came = if rule.when.message.is_some() {
        report.course.count(&rule.when)
    } else {
        of_class.map(|seen| seen.count).sum()
    };
    match came {
        0 => "no such event came".to_owned(),
        _ if rule.when.nth.is_some_and(|nth| came < nth.get()) => {
            format!("only {} came", count(came, "such event"))
        }
        _ if rule.until.is_some() => "the event that it waits for came first".to_owned(),
        _ => "its conditions were not met, or an earlier rule took the event".to_owned(),
    }
}
