//! Histories of a real test's length, with unknown operations throughout.

mod common;

use std::time::Duration;

use common::{
    Call, Operation, Outcome, Workload, first_lines, judge, judge_within, plant_stale_read, render,
};
use consistency::{Check, Judgement};
use fastrand::Rng;

/// A field report against Jepsen: "The history checker runs out of memory on a one-minute test."
/// Here running out is an error, so a verdict shows that the search stayed within its memory.
#[test]
fn a_one_minute_test_does_not_run_out_of_memory() {
    for values in [None, Some(5)] {
        let workload = Workload { operations: 20_000, processes: 15, keys: 1, values, unknown: 0.03 };
        let mut history = workload.run(&mut Rng::with_seed(1));
        assert!(history.iter().filter(|each| each.outcome == Outcome::Info).count() > 500);
        assert_eq!(judge(Check::Linearizable, render(&history)), Ok(Judgement::Holds { operations: 20_000 }));

        let stale = plant_stale_read(&mut history);
        let Ok(Judgement::Violated { evidence, .. }) = judge(Check::Linearizable, render(&history)) else {
            panic!("the stale read was missed");
        };
        assert!(evidence.len() <= 4 && first_lines(&evidence).contains(&stale), "{evidence:#?}");
    }
}

#[test]
fn unknown_writes_explain_only_as_many_changes_as_there_are_of_them() {
    let workload = Workload { operations: 1000, processes: 5, keys: 1, values: Some(5), unknown: 0.1 };
    let mut history = workload.run(&mut Rng::with_seed(1));
    for turn in 0..100 {
        let (call, start) = (Call::Read(Some(turn as u32 % 2)), 2 * history.len() + 1);
        history.push(Operation { process: 0, key: 0, call, outcome: Outcome::Ok, start, end: start + 1 });
    }
    assert!(matches!(judge(Check::Linearizable, render(&history)), Ok(Judgement::Violated { .. })));
}

#[test]
fn running_out_of_time_is_an_error() {
    let workload = Workload { operations: 20, processes: 3, keys: 1, values: None, unknown: 0.0 };
    let text = render(&workload.run(&mut Rng::with_seed(1)));
    let error = judge_within(Check::Linearizable, text, Duration::ZERO).unwrap_err();
    assert!(error.contains("ran out of its 0ns of time"), "{error}");
}

#[test]
fn a_key_that_is_too_hard_is_an_error_unless_another_is_violated() {
    let operation =
        |process, key, call, start, end| Operation { process, key, call, outcome: Outcome::Ok, start, end };
    let mut history: Vec<_> = (1..=200).map(|n| operation(n, 0, Call::Write(Some(1)), n, 200 + n)).collect();
    let error = judge(Check::Linearizable, render(&history)).unwrap_err();
    assert!(error.contains("key `0`") && error.contains("over 128 operations open"), "{error}");

    history.push(operation(1, 1, Call::Write(Some(1)), 401, 402));
    history.push(operation(1, 1, Call::Read(None), 403, 404));
    assert!(matches!(judge(Check::Linearizable, render(&history)), Ok(Judgement::Violated { .. })));
}
