//! Which windows the search tries first, on traces written by hand.

use std::time::Duration;

use orchestrator_core::policy::{Lesson, RacePlanner};
use orchestrator_core::trace::{Actor, Step, Touch, Trace};
use orchestrator_core::{Class, Dice, Op, Rule, Seen};

/// Steps are a thread, a place, a touch and a cell. Thread 0 makes the others after `before` steps.
fn trace(before: usize, steps: &[(usize, &str, Touch, u64)]) -> Trace {
    let actor = |number: usize| Actor {
        node: "main".into(),
        name: Some(format!("p.{number}")),
        parent: (number > 0).then_some(0),
        born: before,
    };
    let mut trace = Trace { actors: (0..4).map(actor).collect(), ..Trace::default() };
    for &(actor, name, touch, cell) in steps {
        let place = trace.places.iter().position(|known| known == name).unwrap_or(trace.places.len());
        trace.places.extend((place == trace.places.len()).then(|| name.to_owned()));
        let nth =
            trace.steps.iter().filter(|step| (step.actor, step.place) == (actor, place)).count() as u64 + 1;
        let cells = cell..cell + 1;
        trace.steps.push(Step {
            actor,
            place,
            nth,
            is_last_seen: false,
            touch,
            cells,
            is_own: false,
            is_runtime: false,
        });
    }
    trace
}

fn taught(trace: &Trace) -> RacePlanner {
    let seen = |op, target: &str| Seen {
        class: Class { boot: false, node: "main".into(), op, target: target.into() },
        count: 1,
    };
    let length = Duration::from_millis(1);
    let mut planner =
        RacePlanner::new(&[seen(Op::Exec, "p"), seen(Op::Start, "p.1")], &["p".into()], length, None);
    let first = planner.propose(1);
    assert!(first.study.is_some() && planner.awaits_study());
    planner.observe(&first, length, Some(&Lesson::of(trace)));
    planner
}

fn places(rules: &[Rule]) -> Vec<String> {
    let held = rules.iter().filter(|rule| rule.when.op == Some(Op::Reach));
    held.map(|rule| format!("{} {}", rule.when.caller.as_ref().unwrap(), rule.when.target.as_ref().unwrap()))
        .collect()
}

/// What most seeds hold first.
fn first_holds(trace: &Trace) -> Vec<String> {
    let plans = Vec::from_iter((0..9).map(|seed| places(&taught(trace).propose(seed).rules)));
    plans.iter().max_by_key(|plan| plans.iter().filter(|other| other == plan).count()).unwrap().clone()
}

#[test]
fn an_unlocked_update_goes_before_a_locked_one() {
    use Touch::*;
    let body = [
        ("lock", Claim, 1),
        ("a", Read, 2),
        ("b", Write, 2),
        ("unlock", Release, 1),
        ("load", Read, 3),
        ("store", Write, 3),
    ];
    let steps = [1, 2].map(|thread| body.map(|(place, touch, cell)| (thread, place, touch, cell))).concat();
    assert_eq!(first_holds(&trace(0, &steps)), ["p.1 store"]);
}

#[test]
fn locks_in_opposite_orders_are_held_between() {
    use Touch::*;
    let path = |thread, outer, inner| {
        [
            (thread, "outer", Claim, outer),
            (thread, "inner", Claim, inner),
            (thread, "u1", Release, inner),
            (thread, "u2", Release, outer),
        ]
    };
    assert_eq!(first_holds(&trace(0, &[path(1, 1, 2), path(2, 2, 1)].concat())), ["p.1 inner"]);
}

#[test]
fn what_comes_before_a_birth_is_no_race() {
    let steps = [(0, "init", Touch::Write, 1), (1, "use", Touch::Read, 1), (2, "use", Touch::Read, 1)];
    assert!(!taught(&trace(1, &steps)).can_aim());
    assert!(taught(&trace(0, &steps)).can_aim());
}

#[test]
fn every_plan_is_valid_and_fits_the_breakpoints() {
    use Touch::*;
    for seed in 0..40 {
        let dice = &mut Dice::new(seed);
        let step = |_| {
            let place = *dice.pick(&["a", "b", "c", "d", "e", "f", "g"]).unwrap();
            let touch = *dice.pick(&[Read, Write, Claim, Release, Swap, Count, Call, Free, Join]).unwrap();
            (dice.below(4) as usize, place, touch, dice.below(3))
        };
        let mut planner = taught(&trace(2, &Vec::from_iter((0..60).map(step))));
        for run in 0..60 {
            let rules = planner.propose(run).rules;
            for thread in 0..4 {
                let triggers = rules.iter().flat_map(Rule::triggers);
                let own = triggers.filter(|when| {
                    when.caller.as_ref().is_some_and(|name| name.matches(&format!("p.{thread}")))
                });
                assert!(std::collections::HashSet::<_>::from_iter(own.map(|when| &when.target)).len() <= 4);
            }
            for rule in rules {
                assert_eq!(toml::from_str::<Rule>(&toml::to_string(&rule).unwrap()).unwrap(), rule);
            }
        }
    }
}
