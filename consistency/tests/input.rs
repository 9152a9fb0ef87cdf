//! What people really write gives the clean file's result or a clear error, and never a violation.

mod common;

use common::judge;
use consistency::{Check, Judgement};

const CLEAN: &str = r#"{"process": 1, "type": "invoke", "f": "write", "key": "x", "value": 3}
{"process": 1, "type": "ok"}
{"process": 2, "type": "invoke", "f": "read", "key": "x"}
{"process": 2, "type": "ok", "value": 3 }
"#;

fn reading(value: &str) -> String {
    CLEAN.replace("3 }", &format!("{value}}}"))
}

#[test]
fn other_spellings_give_the_same_result() {
    let variants = [
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\n \n  "),
        CLEAN.trim_end().to_owned(),
        CLEAN.replace(r#", "key": "x""#, ""),
        CLEAN.replace(r#""ok"}"#, r#""ok", "f": "write", "key": "x", "value": 3, "node": 1, "time": [0]}"#),
        reading("3.0"),
        reading(r#""3""#),
        reading(r#""3\n""#),
        reading(r#"{"b": "c", "a": 1.0}"#).replace(": 3}", r#": {"a": 1, "b": "c"}}"#),
    ];
    for text in variants {
        for &check in Check::ALL {
            assert_eq!(judge(check, &text), Ok(Judgement::Holds { operations: 2 }), "{text}");
        }
    }
}

#[test]
fn a_last_line_may_be_cut_anywhere() {
    let last = r#"{"process": 1, "type": "invoke", "f": "cas", "key": "é\u00e9", "value": [null, -1.5e3]}"#;
    for length in 0..last.len() {
        let text = [CLEAN.as_bytes(), &last.as_bytes()[..length]].concat();
        assert_eq!(judge(Check::Linearizable, text), Ok(Judgement::Holds { operations: 2 }), "{length}");
    }
}

#[test]
fn mistakes_are_errors_with_a_line_number() {
    let mistakes = [
        (CLEAN.replace(r#""ok"}"#, r#""okay"}"#), "line 2: unknown variant `okay`"),
        (CLEAN.replace("read", "get"), "line 3: unknown variant `get`"),
        (CLEAN.replace(r#""f": "read", "#, ""), "line 3: an invoke needs `f`"),
        (CLEAN.replace("write", "cas"), "line 1: the `value` of a cas"),
        (CLEAN.replace(r#", "value": 3}"#, "}"), "line 1: the invoke of a write"),
        (CLEAN.replace(r#", "value": 3 }"#, "}"), "line 4: an ok read needs `value`"),
        (CLEAN.replace(r#""ok"}"#, r#""ok", "key": "y"}"#), "line 2: `f` or `key` differs"),
        (CLEAN.replace(r#""ok"}"#, r#""ok", "f": "read"}"#), "line 2: `f` or `key` differs"),
        (CLEAN.replace(r#"2, "type": "ok""#, r#"1, "type": "ok""#), "line 4: process 1 completes"),
        (CLEAN.replace(r#""ok"}"#, r#""o"#), "line 2 stops in the middle"),
        (CLEAN.replace(r#""x"}"#, "7}").replace('x', "7"), "line 3: the key 7 appears both"),
        (CLEAN.replace(r#""key": "x"}"#, r#""Key": "x"}"#), "line 3 has no `key`"),
        (reading(r#""""#), "line 3 found an empty string"),
        (reading(""), "line 4: expected value"),
        (format!("starting\n{CLEAN}"), "line 1 is not a JSON object"),
    ];
    for (text, message) in mistakes {
        let error = judge(Check::Linearizable, &text).unwrap_err();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn evidence_names_the_node_and_stays_on_one_line() {
    let text = reading(r#""a\nb", "node": "db2""#);
    let Ok(Judgement::Violated { evidence, .. }) = judge(Check::Linearizable, text) else { panic!() };
    assert_eq!(evidence, [r#"lines 3-4: process 2 read "a\nb" on node db2"#]);
}

#[test]
fn a_huge_or_missing_file_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_owned();
    let error = || {
        format!("{:#}", consistency::judge(Check::Linearizable, &path, std::time::Duration::MAX).unwrap_err())
    };
    file.as_file().set_len(2 << 30).unwrap();
    assert!(error().contains("larger than 1 GiB"));
    drop(file);
    assert!(error().contains("No such file"));
}
