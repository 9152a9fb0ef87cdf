//! The results of `nmz test` as JUnit XML.

use std::io::{BufWriter, Write};
use std::time::Duration;

use anyhow::Result;
use corpus::{Case, Status, Test};
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::harmless;
use super::tests::{details, harmless_lines};

pub fn write(file: impl Write, cases: &[Case], suites: &[Vec<Test>], time: Duration) -> Result<()> {
    let suite = |(case, tests): (&Case, &Vec<Test>)| {
        let mut suite = TestSuite::new(harmless(&case.name));
        suite.set_time(tests.iter().map(|test| test.time).sum());
        suite.add_test_cases(tests.iter().map(|test| test_case(case, test)));
        suite
    };
    let (mut report, mut file) = (Report::new("nmz"), BufWriter::new(file));
    report.set_time(time).add_test_suites(cases.iter().zip(suites).map(suite));
    report.serialize(&mut file)?;
    Ok(file.flush()?)
}

fn test_case(case: &Case, test: &Test) -> TestCase {
    let mut status = match test.status {
        Status::Passed => TestCaseStatus::success(),
        Status::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
        Status::Error => TestCaseStatus::non_success(NonSuccessKind::Error),
        Status::Skipped => TestCaseStatus::skipped(),
    };
    status.set_message(harmless_lines(&test.message)).set_description(details(test, true));
    let mut result = TestCase::new(harmless(&test.name), status);
    result.set_classname(harmless(&case.name)).set_time(test.time);
    let remark = Some(&test.message).filter(|message| test.status == Status::Passed && !message.is_empty());
    let remarks = Vec::from_iter(remark.into_iter().chain(&test.notices).map(|remark| harmless(remark)));
    if !remarks.is_empty() {
        result.set_system_out(remarks.join("\n"));
    }
    result
}
