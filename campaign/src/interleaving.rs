//! The order in which threads took turns at functions and lines, as rules.
//!
//! Holds only make a race likely. Which thread then comes first depends on such things as the loading of a class,
//! so the holds of a failure would seldom bring it back. Its order does.

use std::collections::HashMap;
use std::time::Duration;

use orchestrator_core::{Action, Layer, Op, Rule, Trail, Trigger};

const MOST_RULES: usize = 500;
/// How much later than in the failure an awaited event may come.
const SLACK: Duration = Duration::from_millis(200);
/// A hold that went on for this long in silence may have let a timeout expire.
const SILENCE: u64 = 50_000;
/// What is added to a hold that has no event to wait for.
const MARGIN: Duration = Duration::from_millis(20);

/// The rules that `fired`, with the order in place of their holds of functions. `None` if the trail does not show the
/// whole order, or if files, packets or faults had a part in it.
pub(crate) fn as_rules(trail: &Trail, fired: &[Rule]) -> Option<Vec<Rule>> {
    let is_function_hold =
        |rule: &Rule| matches!(rule.action, Action::Hold(_)) && rule.when.is_about_functions();
    let others = Vec::from_iter(fired.iter().filter(|rule| !is_function_hold(rule)).cloned());
    let is_about_threads =
        |rule: &Rule| rule.action.fault().is_none() && rule.when.op.is_some_and(Op::stops_thread);
    if trail.left_out > 0 || !others.iter().all(is_about_threads) {
        return None;
    }
    let steps = trail.steps.iter().filter(|step| trail.kind(step).class.op.layer() == Layer::App);
    let steps = Vec::from_iter(steps);
    let mut counts = HashMap::<_, u64>::new();
    let triggers = Vec::from_iter(steps.iter().map(|step| {
        let nth = counts.entry((step.actor, step.kind)).and_modify(|nth| *nth += 1).or_insert(1);
        let caller = Some(trail.name(step.actor).to_owned().into());
        Trigger { caller, ..trail.kind(step).every().only(*nth) }
    }));

    let held = Vec::from_iter(steps.iter().filter(|step| step.held > 0));
    let (mut rules, mut last_went) = (Vec::new(), HashMap::new());
    for (step, when) in steps.iter().zip(&triggers) {
        let (since, went) = (last_went.insert(step.actor, step.went()).unwrap_or(0), step.went());
        // That a thread has come to its next event shows that it has done all that was before.
        let meanwhile =
            steps.partition_point(|other| other.at <= since)..steps.partition_point(|other| other.at < went);
        let awaited = meanwhile.rev().find(|other| steps[*other].actor != step.actor);
        let heard = awaited.map_or(step.at, |other| steps[other].at);
        let follows_release = || held.iter().any(|other| (heard..went).contains(&other.went()));
        let length = Duration::from_micros(step.held);
        if step.held > 0 && (went - heard > SILENCE || follows_release()) {
            rules.push(Rule::new(when.clone(), Action::Hold(length + MARGIN)));
        } else if let Some(other) = awaited {
            let until = Some(triggers[other].clone());
            rules.push(Rule { until, ..Rule::new(when.clone(), Action::Hold(length + SLACK)) });
        }
        if rules.len() > MOST_RULES {
            return None;
        }
    }
    (!rules.is_empty()).then(|| [others, rules].concat())
}

#[cfg(test)]
mod tests {
    use orchestrator_core::{Class, Kind, Step};

    use super::*;

    #[test]
    fn each_turn_of_a_thread_waits_for_the_one_before() {
        let kind = |target: &str| {
            let class = Class { boot: false, node: "main".into(), op: Op::Call, target: target.into() };
            Kind { class, message: None, count: 0 }
        };
        let steps = [(1, 0, 10, 0), (1, 1, 20, 5000), (2, 0, 30, 0), (2, 1, 40, 0), (1, 0, 6000, 90_000)];
        let trail = Trail {
            kinds: vec![kind("has"), kind("put")],
            names: ["", "a", "b"].map(String::from).into(),
            steps: steps
                .map(|(actor, kind, at, held)| Step { actor, kind, at, held, ..Step::default() })
                .into(),
            ..Trail::default()
        };
        let rules = as_rules(&trail, &[]).unwrap();
        assert_eq!(
            Vec::from_iter(rules.iter().map(|rule| rule.to_string().replace("main's ", ""))),
            [
                "hold 1st call of put in thread a until 1st call of put in thread b, at most 205 ms",
                "hold 1st call of has in thread b until 1st call of put in thread a, at most 200 ms",
                "hold 2nd call of has in thread a for 110 ms",
            ]
        );
        let hold = |op| [Rule::new(Trigger { op: Some(op), ..Trigger::default() }, Action::Hold(MARGIN))];
        let lengths =
            [Op::Call, Op::Exit, Op::Write].map(|op| as_rules(&trail, &hold(op)).map(|rules| rules.len()));
        assert_eq!(lengths, [Some(3), Some(4), None]);
    }
}
