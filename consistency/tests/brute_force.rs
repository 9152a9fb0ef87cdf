//! Compares `linearizable` with a checker that tries every order.

mod common;

use std::collections::HashSet;

use common::{Call, Operation, Outcome, Value, Workload, first_lines, judge, render};
use consistency::{Check, Judgement};
use fastrand::Rng;

/// Whether some sequence holds every `required` operation, and any others that did not fail.
fn can_order(history: &[Operation], required: impl Fn(&Operation) -> bool) -> bool {
    let mut seen = HashSet::new();
    let mut stack: Vec<(u32, Value)> = vec![(0, None)];
    while let Some((placed, held)) = stack.pop() {
        let indices = |wanted| (0..history.len()).filter(move |index| (placed >> index & 1 == 1) == wanted);
        if !indices(false).any(|index| required(&history[index])) {
            return true;
        }
        let now = indices(true).map(|index| history[index].start).max().unwrap_or(0);
        let too_late = |each: &Operation| each.outcome == Outcome::Ok && each.end < now;
        if indices(false).any(|index| required(&history[index]) && too_late(&history[index])) {
            continue;
        }
        for index in indices(false) {
            let next = match history[index].call {
                _ if history[index].outcome == Outcome::Fail || too_late(&history[index]) => continue,
                Call::Read(value) | Call::Cas(value, _) if value != held => continue,
                Call::Read(value) | Call::Write(value) | Call::Cas(_, value) => (placed | 1 << index, value),
            };
            stack.extend(seen.insert(next).then_some(next));
        }
    }
    false
}

/// A correct history with a few results changed, which may or may not leave it correct.
fn doubtful_history(rng: &mut Rng, most: usize) -> Vec<Operation> {
    let values = [None, Some(2), Some(3), Some(4)][rng.usize(..4)];
    let unknown = [0.0, 0.15, 0.4][rng.usize(..3)];
    let (operations, processes) = (rng.usize(4..=most), rng.usize(1..=6));
    let mut history = Workload { operations, processes, keys: 1, values, unknown }.run(rng);
    for _ in 0..rng.usize(1..6) {
        let mut stored = || match history[rng.usize(..operations)].call {
            Call::Read(value) | Call::Write(value) | Call::Cas(_, value) => value,
        };
        let (one, other) = (stored(), stored());
        let changed = &mut history[rng.usize(..operations)];
        match (changed.call, changed.outcome) {
            (Call::Read(_), _) => changed.call = Call::Read(one),
            (_, Outcome::Fail) => changed.outcome = [Outcome::Ok, Outcome::Info][rng.usize(..2)],
            _ if rng.usize(..6) == 0 => changed.outcome = Outcome::Fail,
            _ => changed.call = Call::Cas(one, other),
        }
    }
    history
}

fn compare(seeds: std::ops::Range<u64>, most_operations: usize) {
    let mut violations = 0;
    for seed in seeds.clone() {
        let history = doubtful_history(&mut Rng::with_seed(seed), most_operations);
        let text = render(&history);
        let holds = can_order(&history, |each| each.outcome == Outcome::Ok);
        let Judgement::Violated { reason, evidence } = judge(Check::Linearizable, &text).unwrap() else {
            assert!(holds, "seed {seed} passed:\n{text}");
            continue;
        };
        assert!(!holds, "seed {seed} was blamed:\n{text}");
        violations += 1;
        let shown = first_lines(&evidence);
        let is_shown = |each: &Operation| each.outcome == Outcome::Ok && shown.contains(&each.start);
        assert!(
            reason.contains("are shown") || !can_order(&history, is_shown),
            "seed {seed}: {evidence:#?} does not prove it:\n{text}"
        );
    }
    let share = f64::from(violations) / seeds.count() as f64;
    assert!((0.25..0.75).contains(&share), "{share} of the histories are violations");
}

#[test]
fn verdicts_and_evidence_agree_with_brute_force() {
    compare(0..5000, 12);
}

#[test]
#[ignore = "takes a minute with --release; run it after changing the search"]
fn they_agree_on_more_and_longer_histories() {
    compare(5000..100_000, 20);
}
