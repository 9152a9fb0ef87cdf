//! Cases and their tests as JUnit XML.

use std::io::{BufWriter, Write};
use std::time::Duration;

use anyhow::Result;
use history::{Case, Status, Test};
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::harmless;
use super::tests::harmless_lines;

pub fn write(file: impl Write, cases: &[Case]) -> Result<()> {
    let suite = |case: &Case| {
        let mut suite = TestSuite::new(harmless(&case.name));
        suite.set_time(time(&case.tests));
        suite.add_test_cases(case.tests.iter().map(|test| test_case(case, test)));
        suite
    };
    let (mut report, mut file) = (Report::new("nmz"), BufWriter::new(file));
    report.set_time(time(cases.iter().flat_map(|case| &case.tests))).add_test_suites(cases.iter().map(suite));
    report.serialize(&mut file)?;
    Ok(file.flush()?)
}

fn time<'a>(tests: impl IntoIterator<Item = &'a Test>) -> Duration {
    tests.into_iter().filter_map(|test| Duration::try_from_secs_f64(test.seconds).ok()).sum()
}

fn test_case(case: &Case, test: &Test) -> TestCase {
    let mut status = match test.status {
        Status::Passed => TestCaseStatus::success(),
        Status::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
        Status::Error => TestCaseStatus::non_success(NonSuccessKind::Error),
        Status::Skipped => TestCaseStatus::skipped(),
    };
    status.set_message(harmless_lines(&test.message)).set_description(harmless_lines(&test.details));
    let mut result = TestCase::new(harmless(&test.name), status);
    result.set_classname(harmless(&case.name)).set_time(time([test]));
    let remark = Some(&test.message).filter(|message| test.status == Status::Passed && !message.is_empty());
    let remarks = Vec::from_iter(remark.into_iter().chain(&test.remarks).map(|remark| harmless(remark)));
    if !remarks.is_empty() {
        result.set_system_out(remarks.join("\n"));
    }
    result
}
