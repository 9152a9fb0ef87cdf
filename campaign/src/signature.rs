//! Tells failures apart by their words, leaving out what differs from run to run.

use std::sync::LazyLock;

use regex::{Captures, Regex};

/// Begins the line with which a node's log goes on after a crash.
pub(crate) const RESTART: &str = "[nmz: restarted";
const LONGEST: usize = 200;
/// How far from its end a log is searched.
const LAST_LINES: usize = 2000;

/// The lines with which languages and test runners report the cause. They go on to print much else.
static CAUSE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"panicked at |^panic: |^fatal error: |^\s*--- FAIL|^FAILED |Assertion .* failed|Sanitizer: |^Exception in thread",
    )
});
/// A line of source is kept, since it tells two assertions apart.
static VARYING: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"(?x) (?<source> \w+ \. (?: rs|go|c|cc|cpp|h|py|java ) : \d+ | expected \w* \.txt : \d+ )
            | "[^"]*" | `[^`]*` | \B'[^']*'\B | [\[{] (?: [^\[\]{}]* [\d,] [^\[\]{}]* )? [\]}] | /tmp/\S*
            | -? \w* \d [\w.]* (?: \x20? (?: [µnm]?s ) \b )? | \b (?: [[:alpha:]] | Some | None | nil | null | true | false ) \b"#,
    )
});
/// What a line of JSON or logfmt has to say.
static SAID: LazyLock<Regex> =
    LazyLock::new(|| pattern(r#"\b(?:msg|message|error)"?(?::\x20?|=)"((?:[^"\\]|\\.)+)""#));
static NUMBERS: LazyLock<Regex> = LazyLock::new(|| pattern(r"\d+"));
static LISTS: LazyLock<Regex> = LazyLock::new(|| pattern(r"\(*#(?:(?:\W| and )*#)*\)*"));

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// How many lines of the log follow the one that names a cause, in the node's last life.
pub(crate) fn lines_after_cause(log: &str) -> Option<usize> {
    let lines = log.lines().rev().take(LAST_LINES).take_while(|line| !line.starts_with(RESTART));
    lines.enumerate().filter(|(_, line)| CAUSE.is_match(line)).last().map(|(after, _)| after)
}

/// `log` is the one that says most about the failure.
pub(crate) fn signature(reason: &str, log: &str) -> String {
    let last =
        log.lines().rev().find(|line| !line.trim().is_empty()).filter(|line| !line.starts_with(RESTART));
    let cause = lines_after_cause(log).and_then(|after| log.lines().nth_back(after)).or(last);
    // Whether a node died after a kill or after a power cut is nmz's doing.
    let reason = reason.split(" after a ").next().unwrap_or(reason);
    let cause = cause.map(str::trim).filter(|cause| !reason.contains(cause));
    // A workload and its check often share their assertions.
    let is_step = reason.starts_with("workload exited") || reason.starts_with("check exited");
    let text = Vec::from_iter(
        [(!is_step || cause.is_none()).then_some(reason), cause].into_iter().flatten().map(masked),
    )
    .join(": ");
    text.chars().filter(|c| !c.is_control()).take(LONGEST).collect()
}

fn masked(whole: &str) -> String {
    let line = SAID.captures(whole).and_then(|said| said.get(1)).map_or(whole, |said| said.as_str());
    let line = VARYING.replace_all(line, |found: &Captures| {
        found.name("source").map_or("#", |kept| kept.as_str()).to_owned()
    });
    if line.contains(char::is_alphabetic) {
        LISTS.replace_all(&line, "#")
    } else {
        NUMBERS.replace_all(whole, "#")
    }
    .into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_cause_has_one_signature_and_two_have_two() {
        let panic = |line, left| {
            format!(
                "thread 't' (41{left}) panicked at src/a.rs:{line}:5:\n  left: {left}\nerror: test failed in 0.{left}s\n"
            )
        };
        let groups = [
            vec![
                ("check exited 1", "key a: wrote [1, 2] but db1 has Some(3) after 12 ms\n\n".to_owned()),
                ("check exited 1", "starting\nkey b: wrote [7] but db3 has None after 1.5 s".to_owned()),
            ],
            vec![
                ("check exited 1", "lost 3, 4 and 9".to_owned()),
                ("workload exited 2", "lost 1".to_owned()),
            ],
            vec![("workload exited 101", panic(10, 1)), ("workload exited 101", panic(10, 22))],
            vec![("workload exited 101", panic(11, 1))],
            vec![("check exited 1", "[ERROR] lost a write [db1]".to_owned())],
            vec![("check exited 1", "[ERROR] bad checksum [db1]".to_owned())],
            vec![
                ("check exited 1", r#"{"ts":1.5,"level":"fatal","msg":"corrupt wal"}"#.to_owned()),
                ("check exited 1", r#"ts=7 level=fatal msg="corrupt wal""#.to_owned()),
            ],
            vec![("check exited 1", r#"{"code":3,"why":"full"}"#.to_owned())],
            vec![("check exited 1", r#"{"code":3,"why":"gone"}"#.to_owned())],
            vec![
                ("db1 exited 2 after a kill", "panic: old\n[nmz: restarted]\ncannot read \"x\"".to_owned()),
                ("db2 exited 2 after a power cut", "cannot read \"yy\"".to_owned()),
            ],
        ];
        let signatures =
            groups.map(|group| Vec::from_iter(group.iter().map(|(reason, log)| signature(reason, log))));
        for (index, group) in signatures.iter().enumerate() {
            assert!(group.iter().all(|signature| *signature == group[0]), "{group:?}");
            assert!(signatures[..index].iter().all(|other| other[0] != group[0]), "{group:?}");
        }
    }
}
