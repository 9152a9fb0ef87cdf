//! Other ways to write a rule: plainer ones, and ones that may fail more often.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::num::NonZeroU64;
use std::time::Duration;

use orchestrator_core::duration::Written;
use orchestrator_core::policy::{Plan, is_holdable};
use orchestrator_core::{
    Action, Beat, Course, Keep, Kind, Layer, Leader, Op, Report, Rule, Seen, ThreadPolicy, Trigger,
};

use crate::agenda::HOLD_BEFORE_CRASH;

/// No more than the search itself asks a program to bear.
const LONGEST_HOLD: Duration = Duration::from_secs(2);
const LONGEST_OUTAGE: Duration = Duration::from_secs(6);
/// To wait for one of this many alike, such as heartbeats, would only be a way to tell the time.
const ROUTINE: u64 = 64;
const MOST_OVERTAKERS: usize = 31;
/// How many further events a widened rule selects on each side.
const WIDENING: u64 = 2;
const RARE: u64 = 8;
const MOST_RARE: usize = 256;
const MOST_SETTLINGS: usize = 8;
const SETTLING_HOLD: Duration = Duration::from_millis(200);
const STRETCHES: [f64; 2] = [2.0, 4.0];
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

/// With the names that the nodes went by in the run of `report`.
fn as_cast(plan: &Plan, report: &Report) -> Plan {
    let recast = |leader: &Leader| Leader {
        node: report.stand_in.clone().unwrap_or(leader.node.clone()),
        ..leader.clone()
    };
    let rules = report.rules.iter().map(|fired| fired.rule.clone()).collect();
    Plan { rules, leader: plan.leader.as_ref().map(recast), ..plan.clone() }
}

/// A plan may only set up a race that chance then decides. These also hold a rare event, first those that were
/// overtaken in the run that `failed` and not in the one that `passed`.
pub fn with_race_settled(plan: &Plan, failed: &Report, passed: &Course) -> Vec<Plan> {
    let (course, plan) = (&failed.course, as_cast(plan, failed));
    let otherwise: HashMap<_, _> =
        passed.beats.iter().map(|beat| ((passed.kind(beat).id(), beat.nth), beat.went)).collect();
    let ids = Vec::from_iter(course.kinds.iter().map(Kind::id));
    let twin = |beat: &Beat| otherwise.get(&(ids[beat.kind], beat.nth));
    let overtakers = |beat: &Beat| {
        let earlier = course.beats.iter().take_while(|other| other.went < beat.went);
        let rivals = earlier.filter(|other| course.kind(other).scene() == course.kind(beat).scene());
        rivals.filter(|other| twin(beat).is_some() && twin(other) > twin(beat)).count()
    };
    let is_rare = |beat: &&Beat| {
        let Kind { class, count, .. } = course.kind(beat);
        *count <= RARE && !class.boot && is_holdable(class.op) && beat.went == beat.came
    };
    let mut rare = Vec::from_iter(course.beats.iter().rev().filter(is_rare).take(MOST_RARE));
    rare.sort_by_cached_key(|beat| (course.kind(beat).message.is_none(), Reverse(overtakers(beat))));
    let holding = |beat: &Beat| {
        let mut plan = plan.clone();
        plan.rules.push(Rule::new(course.trigger(beat), Action::Hold(SETTLING_HOLD)));
        plan
    };
    rare.into_iter().take(MOST_SETTLINGS).map(holding).collect()
}

/// The plan, with this hold waiting in turn for each event that came while it lasted in the run of `report`.
pub fn with_overtakers(plan: &Plan, report: &Report, index: usize) -> Vec<Plan> {
    let plan = as_cast(plan, report);
    let Some(rule @ Rule { action: Action::Hold(time), until: None, .. }) = plan.rules.get(index) else {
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
        let (action, mut rules) = (Action::Hold(scaled(*time, 2.0, LONGEST_HOLD)), plan.rules.clone());
        rules[index] = Rule { action, until: Some(course.trigger(beat)), ..rule.clone() };
        Plan { rules, ..plan.clone() }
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

/// Timed outages in slow motion. An election that just fitted between two of them then fits with ease.
pub fn stretched(plan: &Plan) -> Vec<Plan> {
    let start = plan.rules.iter().filter_map(|rule| Some(rule.when.after?.0)).min().unwrap_or_default();
    let stretch = |factor: f64| {
        let mut plan = plan.clone();
        for rule in &mut plan.rules {
            rule.time = rule.time.map(|time| Written(scaled(time.0, factor, LONGEST_OUTAGE)));
            rule.when.after =
                rule.when.after.map(|after| Written(start + scaled(after.0 - start, factor, Duration::MAX)));
        }
        plan
    };
    let timed = plan.rules.iter().filter(|rule| rule.time.is_some() || rule.when.after.is_some());
    if timed.count() < 2 { Vec::new() } else { STRETCHES.map(stretch).into() }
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
        variants.extend(HOLD_BEFORE_CRASH.map(|hold| Rule { hold: Some(Written(hold)), ..rule.clone() }));
    }
    if let Some(nth) = rule.when.nth.map(NonZeroU64::get).filter(|_| rule.when.is_single()) {
        let first = nth.saturating_sub(WIDENING).max(1);
        let times = NonZeroU64::new(nth.saturating_add(WIDENING) - first + 1);
        variants.push(with(Trigger { times, ..rule.when.clone().only(first) }));
        variants.extend(
            [1, nth / 2, nth - 1, nth.saturating_add(1)].map(|nth| with(rule.when.clone().only(nth.max(1)))),
        );
    }
    // Lines that run alone are counted only for a rule that asks.
    let position = position.filter(|_| rule.when.op != Some(Op::Line));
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

#[cfg(test)]
mod tests {
    use orchestrator_core::Class;

    use super::*;

    #[test]
    fn a_race_is_settled_by_holding_the_message_that_lost_it() {
        let course = |order: [usize; 3]| {
            let class = Class { boot: false, node: "a".into(), op: Op::Send, target: "b:1".into() };
            let kinds = ["PUT", "INSTALL", "GET"].map(|word| Kind {
                class: class.clone(),
                message: Some(word.into()),
                count: 1,
            });
            let beats = (1..).zip(order).map(|(time, kind)| Beat {
                kind,
                nth: 1,
                position: time,
                came: time,
                went: time,
            });
            Course { kinds: kinds.into(), beats: beats.collect() }
        };
        let failed = Report { course: course([0, 1, 2]), ..Report::default() };
        let plans = with_race_settled(&Plan::default(), &failed, &course([1, 0, 2]));
        assert_eq!(Rule::list(&plans[0].rules), "hold a's 1st INSTALL message to b:1 for 200 ms");
    }

    #[test]
    fn outages_are_stretched_from_the_first_one_s_start() {
        let rules = [
            "when = { after = '500ms' }\ndo = 'pause'\nfor = '600ms'",
            "when = { after = '800ms' }\ndo = 'kill'",
        ];
        let plan = Plan {
            rules: rules.map(|rule| toml::from_str::<Rule>(&format!("{rule}\non = 'a'")).unwrap()).into(),
            ..Plan::default()
        };
        assert_eq!(
            Rule::list(&stretched(&plan)[0].rules),
            "pause a at 500 ms into the workload, for 1.2 s; kill a at 1.1 s into the workload"
        );
    }
}
