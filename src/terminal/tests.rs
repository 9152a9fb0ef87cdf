//! How the results of `nmz test` read.

use std::fs;
use std::time::Duration;

use campaign::VIOLATION_LOG;
use clap::builder::styling::{AnsiColor, Style};
use corpus::{Case, Test};
use history::{Shard, Status};
use orchestrator_core::duration::brief;
use orchestrator_core::words::count;

use super::{describe_evidence, harmless};

const SHOWN_OF_BUILD: usize = 20;
/// Of a diff or a build log, when all is asked for.
const MOST_LINES: usize = 10_000;

fn label(status: Status) -> String {
    let (word, colour) = match status {
        Status::Passed => ("pass ", AnsiColor::Green),
        Status::Failed => ("FAIL ", AnsiColor::Red),
        Status::Error => ("ERROR", AnsiColor::Magenta),
        Status::Skipped => ("skip ", AnsiColor::Yellow),
    };
    let style = Style::new().fg_color(Some(colour.into()));
    format!("{style}{word}{style:#}")
}

pub fn describe(case: &Case, test: &Test, is_whole: bool) -> String {
    if test.message == Test::STOPPED {
        return String::new();
    }
    let (title, message) =
        (harmless(&format!("{}: {}", case.name, test.name)), harmless_lines(&test.message));
    let separator = if message.is_empty() { "" } else { ": " };
    let notices =
        String::from_iter(test.notices.iter().map(|notice| format!("  warning: {}\n", harmless(notice))));
    format!(
        "{} {title} ({}){separator}{message}\n{notices}{}",
        label(test.status),
        brief(test.time),
        details(test, is_whole)
    )
}

pub fn harmless_lines(text: &str) -> String {
    Vec::from_iter(text.split('\n').map(harmless)).join("\n")
}

/// What nmz did, what the program printed, and how to replay it.
fn details(test: &Test, is_whole: bool) -> String {
    let quote = |line| format!("    {}\n", harmless(line));
    let build =
        Vec::from_iter(test.output.lines().rev().take(if is_whole { MOST_LINES } else { SHOWN_OF_BUILD }));
    let mut text = String::from_iter(build.into_iter().rev().map(quote));
    let Some(finding) = &test.finding else { return text };
    let diff =
        fs::read_to_string(finding.folder.join(format!("{VIOLATION_LOG}.log"))).ok().filter(|_| is_whole);
    text.extend(diff.iter().flat_map(|diff| diff.split_terminator('\n').take(MOST_LINES)).map(quote));
    let witness = finding.witness.as_ref().filter(|log| log.name != VIOLATION_LOG);
    describe_evidence(&mut text, finding, witness).expect("a string takes any text");
    text
}

/// What is kept of a case, for the summary and for JUnit.
pub fn record(case: &Case, tests: &[Test], shard: Option<Shard>) -> history::Case {
    let is_finished = !tests.is_empty() && tests.iter().all(|test| test.message != Test::STOPPED);
    let record = |test: &Test| history::Test {
        name: test.name.clone(),
        status: test.status,
        message: test.message.clone(),
        details: details(test, true),
        remarks: test.notices.clone(),
        seconds: test.time.as_secs_f64(),
    };
    history::Case {
        shard,
        name: case.name.clone(),
        subject: case.folder.display().to_string(),
        is_finished,
        tests: tests.iter().map(record).collect(),
    }
}

pub fn summary(cases: &[history::Case], time: Duration) -> String {
    let tests = || cases.iter().flat_map(|case| &case.tests);
    let number = |status| tests().filter(|test| test.status == status).count() as u64;
    let mut text = format!(
        "\n{} of {} in {}: {} passed, {} failed, {}, {} skipped\n",
        count(tests().count() as u64, "test"),
        count(cases.len() as u64, "case"),
        brief(time),
        number(Status::Passed),
        number(Status::Failed),
        count(number(Status::Error), "error"),
        number(Status::Skipped),
    );
    for case in cases {
        let bad = case.tests.iter().filter(|test| matches!(test.status, Status::Failed | Status::Error));
        text.extend(bad.map(|test| {
            format!("{} {}\n", label(test.status), harmless(&format!("{}: {}", case.name, test.name)))
        }));
    }
    let unfinished = tests().filter(|test| test.message == Test::STOPPED).count() as u64;
    if unfinished > 0 && number(Status::Failed) + number(Status::Error) > 0 {
        text += &format!(
            "{} did not finish; --keep-going carries on after a failure\n",
            count(unfinished, "test")
        );
    }
    text
}
