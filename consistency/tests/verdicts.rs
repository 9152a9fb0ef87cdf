//! Small histories whose verdict and evidence are plain to see.

mod common;

use consistency::Check::{self, Linearizable, NoLostWrites};
use consistency::Judgement;

/// Each step is `PROCESS TYPE [F] [VALUE]`, on key `x`. Gives the verdict as text.
fn verdict(check: Check, steps: &str) -> String {
    let line = |step: &str| {
        let words: Vec<_> = step.split_whitespace().collect();
        let rest = match words[1..] {
            ["ok", value] => format!(r#","value":{value}"#),
            [_, f] => format!(r#","f":"{f}""#),
            [_, f, value] => format!(r#","f":"{f}","value":{value}"#),
            _ => String::new(),
        };
        format!(r#"{{"process":"{}","type":"{}","key":"x"{rest}}}"#, words[0], words[1]) + "\n"
    };
    match common::judge(check, steps.split(';').map(line).collect::<String>()) {
        Ok(Judgement::Holds { .. }) => "holds".to_owned(),
        Ok(Judgement::Vacuous) => "vacuous".to_owned(),
        Ok(Judgement::Violated { reason, evidence }) => format!("{reason}\n{}", evidence.join("\n")),
        Err(error) => error,
    }
}

#[track_caller]
fn expect(check: Check, steps: &str, part: &str) {
    let verdict = verdict(check, steps);
    assert!(verdict.contains(part), "{verdict}");
}

#[test]
fn a_stale_read_is_shown_with_the_old_write_and_the_new() {
    let steps = "a invoke write 0; a ok; a invoke write 1; a ok; b invoke read; b ok 1; \
                 a invoke write 2; a ok; b invoke read; b ok 1; a invoke write 3; a ok";
    assert_eq!(
        verdict(Linearizable, steps),
        "key `x` is not linearizable: no order of its operations explains the results up to line 10\n\
         lines 3-4: process a wrote 1\n\
         lines 7-8: process a wrote 2\n\
         lines 9-10: process b read 1"
    );
}

#[test]
fn an_unknown_write_happens_once_at_any_later_time_or_never() {
    for unknown in ["a invoke write 1; a info", "a invoke write 1", "c invoke write 1"] {
        let start = format!("{unknown}; a invoke write 2; a ok; b invoke read; b ok 2");
        for check in [Linearizable, NoLostWrites] {
            expect(check, &start, "holds");
            expect(check, &format!("{start}; b invoke read; b ok 1"), "holds");
        }
        let twice = format!("{start}; b invoke read; b ok 1; a invoke write 3; a ok; b invoke read; b ok 1");
        expect(Linearizable, &twice, "tried to write 1, outcome unknown");
    }
}

#[test]
fn a_value_needs_a_write_that_can_have_happened() {
    for &check in Check::ALL {
        expect(check, "b invoke read; b ok 1", "held 1, which nobody wrote");
        expect(check, "a invoke write 1; a fail; b invoke read; b ok 1", "whose write had failed");
        expect(check, "b invoke read; b ok 1; a invoke write 1", "before anybody wrote it");
    }
}

#[test]
fn a_set_must_end_with_every_acknowledged_add_and_nothing_impossible() {
    let adds = "a invoke add 1; a ok; a invoke add 2; a info; a invoke add 3; a fail; b invoke read; b ok []";
    let ending = |members| format!("{adds}; b invoke read; b ok {members}");
    expect(NoLostWrites, &ending("[1]"), "holds");
    expect(NoLostWrites, &ending(r#"[2.0,"1",1]"#), "holds");
    expect(
        NoLostWrites,
        &ending("[2]"),
        "lost 1 of 1 acknowledged adds\nlines 1-2: process a added 1\nlines 9-10",
    );
    expect(NoLostWrites, &ending("null"), "lost 1 of 1");
    expect(NoLostWrites, &ending("[1,3]"), "held 3, whose write had failed");
    expect(NoLostWrites, &ending("[1,4]"), "held 4, which nobody wrote");
    expect(NoLostWrites, &ending("1"), "line 10: key `x` is a set");
    expect(NoLostWrites, "b invoke read; b ok []", "holds");
    expect(NoLostWrites, "a invoke write 1; a invoke add 1; a invoke read; a ok 1", "use two keys");
    expect(Linearizable, adds, "use `no-lost-writes`");
}

#[test]
fn a_register_must_end_with_a_write_that_was_not_certainly_overwritten() {
    let writes = "a invoke write 1; a ok; a invoke write 2; c invoke cas [2,3]; a ok; c ok";
    let ending = |value| format!("{writes}; b invoke read; b ok 1; b invoke read; b ok {value}");
    expect(NoLostWrites, &ending("2"), "holds");
    expect(NoLostWrites, &ending("3"), "holds");
    expect(
        NoLostWrites,
        &ending("1"),
        "returned 1\nlines 1-2: process a wrote 1\nlines 4-6: process c changed 2",
    );
    expect(NoLostWrites, &ending("null"), "lost an acknowledged write");
}

#[test]
fn a_write_that_was_not_read_back_cannot_be_judged() {
    for steps in ["a invoke write 1; a ok", "a invoke add 1; b invoke read; a ok; b ok []; b invoke read"] {
        expect(NoLostWrites, steps, "read every key back in `check`");
    }
}

#[test]
fn a_history_that_observes_nothing_is_vacuous() {
    for &check in Check::ALL {
        assert_eq!(common::judge(check, ""), Ok(Judgement::Vacuous));
        expect(check, "a invoke write 1; a info; b invoke read; b fail", "vacuous");
    }
    expect(Linearizable, "a invoke write 1; a ok", "vacuous");
}

#[test]
fn a_check_has_one_name() {
    for &check in Check::ALL {
        assert_eq!(check.name().parse(), Ok(check));
        assert_eq!(serde_json::to_value(check).unwrap(), check.name());
    }
    assert!("linearisable".parse::<Check>().unwrap_err().contains("linearizable or no-lost-writes"));
}
