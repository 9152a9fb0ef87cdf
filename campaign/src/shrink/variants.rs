//! Other ways to write a rule: plainer ones, and ones that may fail more often.

use std::num::NonZeroU64;
use std::time::Duration;

use orchestrator_core::duration::Written;
use orchestrator_core::policy::Plan;
use orchestrator_core::{Action, Beat, Keep, Layer, Leader, Op, Report, Rule, Seen, ThreadPolicy, Trigger};

/// No more than the search itself asks a program to bear.
const LONGEST_HOLD: Duration = Duration::from_secs(2);
const LONGEST_OUTAGE: Duration = Duration::from_secs(6);
const HOLD_BEFORE_CRASH: Duration = Duration::from_millis(100);
/// To wait for one of this many alike, such as heartbeats, would only be a way to tell the time.
const ROUTINE: u64 = 64;
const MOST_OVERTAKERS: usize = 31;
/// How many further events a widened rule selects on each side.
const WIDENING: u64 = 2;
const PATIENCE: f64 = 4.0;
const RANKINGS: u64 = 12;
const MOST_PROGRAMS: usize = 4;

pub const SIMPLIFICATIONS: [fn(&Rule) -> Option<Rule>; 4] = [
    |rule| rule.keep.map(|_| Rule { keep: Some(Keep::NONE), ..rule.clone() }),
    |rule| rule.hold.map(|_| Rule { hold: None, ..rule.clone() }),
    |rule| rule.as_crash().map(|_| Rule { time: None, ..rule.clone() }),
    |rule| Some(Rule { one_way: None, reject: false, ..rule.clone() }),
];

pub fn longest(rule: &Rule) -> Option<Rule> {
    let is_shorter = matches!(rule.action, Action::Hold(time) if time < LONGEST_HOLD);
    is_shorter.then(|| Rule { action: Action::Hold(LONGEST_HOLD), ..rule.clone() })
}

/// The plan, with this hold waiting in turn for each event that came while it lasted in the run of `report`.
pub fn with_overtakers(plan: &Plan, report: &Report, index: usize) -> Vec<Plan> {
    // The nodes go by their names in that run.
    let rules = Vec::from_iter(report.rules.iter().map(|fired| fired.rule.clone()));
    let recast = |leader: &Leader| Leader {
        node: report.stand_in.clone().unwrap_or(leader.node.clone()),
        ..leader.clone()
    };
    let Some(rule @ Rule { action: Action::Hold(time), until: None, .. }) = rules.get(index) else {
        return Vec::new();
    };
    let Some((course, held)) = report.course.find(&rule.when).map(|held| (&report.course, held)) else {
        return Vec::new();
    };

    let overtakes = |beat: &&Beat| {
        let kind = course.kind(beat);
        held.came < beat.came
            && beat.went < held.went
            && kind.count <= ROUTINE
            && kind.class.op.layer() != Layer::Log
    };
    let overtakers = Vec::from_iter(course.beats.iter().filter(overtakes));
    let waiting = |beat: &&Beat| {
        let (action, mut rules) = (Action::Hold(scaled(*time, 2.0, LONGEST_HOLD)), rules.clone());
        rules[index] = Rule { action, until: Some(course.trigger(beat)), ..rule.clone() };
        Plan { rules, leader: plan.leader.as_ref().map(recast), ..plan.clone() }
    };
    overtakers.iter().step_by(overtakers.len().div_ceil(MOST_OVERTAKERS).max(1)).map(waiting).collect()
}

/// Plans that leave less to the kernel's scheduler, if this one holds threads: with more patience, and under
/// strict priorities, where a seed that fails does so nearly always.
pub fn steadier(plan: &Plan, report: &Report) -> Vec<Plan> {
    if !plan.rules.iter().any(|rule| rule.when.op.is_some_and(Op::stops_thread)) {
        return Vec::new();
    }
    let lengthen = |rule: &Rule| match rule.action {
        Action::Hold(time) => {
            Rule { action: Action::Hold(scaled(time, PATIENCE, LONGEST_HOLD)), ..rule.clone() }
        }
        _ => rule.clone(),
    };
    let patient = Plan { rules: plan.rules.iter().map(lengthen).collect(), ..plan.clone() };
    let mut ranked = patient.clone();
    if !plan.rules.iter().any(|rule| matches!(rule.action, Action::Schedule(_))) {
        let programs = report.classes.iter().filter(|seen| seen.class.op == Op::Exec && !seen.class.boot);
        let rank = |seen: &Seen| Rule::new(Trigger::every(&seen.class), Action::Schedule(ThreadPolicy::Pct));
        ranked.rules.extend(programs.take(MOST_PROGRAMS).map(rank));
    }
    [patient].into_iter().chain((1..=RANKINGS).map(|seed| Plan { seed, ..ranked.clone() })).collect()
}

/// `position` is that of its event among all of its class.
pub fn stronger(rule: &Rule, position: Option<u64>) -> Vec<Rule> {
    let with = |when| Rule { when, ..rule.clone() };
    let mut variants = Vec::new();
    for factor in [3.0, 1.5, 0.5] {
        if let Action::Hold(time) = rule.action {
            variants.push(Rule { action: Action::Hold(scaled(time, factor, LONGEST_HOLD)), ..rule.clone() });
        }
        let scale = |time: Written, longest| Some(Written(scaled(time.0, factor, longest)));
        variants.extend(rule.hold.map(|hold| Rule { hold: scale(hold, LONGEST_HOLD), ..rule.clone() }));
        variants.extend(rule.time.map(|time| Rule { time: scale(time, LONGEST_OUTAGE), ..rule.clone() }));
        let after = rule.when.after.map(|after| scale(after, Duration::MAX));
        variants.extend(after.map(|after| with(Trigger { after, ..rule.when.clone() })));
    }
    if rule.as_crash().is_some()
        && rule.hold.is_none()
        && rule.when.op.is_some_and(|op| op.layer() == Layer::Fs)
    {
        variants.push(Rule { hold: Some(Written(HOLD_BEFORE_CRASH)), ..rule.clone() });
    }
    if let Some(nth) = rule.when.nth.map(NonZeroU64::get).filter(|_| rule.when.is_single()) {
        let first = nth.saturating_sub(WIDENING).max(1);
        let times = NonZeroU64::new(nth.saturating_add(WIDENING) - first + 1);
        variants.push(with(Trigger { times, ..rule.when.clone().only(first) }));
        variants.extend(
            [1, nth / 2, nth - 1, nth.saturating_add(1)].map(|nth| with(rule.when.clone().only(nth.max(1)))),
        );
    }
    variants
        .extend(position.map(|position| with(Trigger { message: None, ..rule.when.clone().only(position) })));

    let mut distinct = vec![rule.clone()];
    for variant in variants {
        distinct.extend((!distinct.contains(&variant)).then_some(variant));
    }
    distinct.split_off(1)
}

fn scaled(time: Duration, factor: f64, longest: Duration) -> Duration {
    Duration::from_micros(time.mul_f64(factor).min(longest.max(time)).as_micros() as u64)
}
