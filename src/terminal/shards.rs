//! How a campaign of several shards reads.

use std::collections::BTreeSet;

use anyhow::Result;
use campaign::{Finding, Scenario, Standing, Summary};
use history::{Case, Entry, Shard, Status, Store, Test};
use orchestrator_core::words::count;
use serde_json::{Value, json};

use super::harmless;

pub fn name_of(Shard { campaign, index, count }: &Shard) -> String {
    let of = count.map(|count| format!("/{count}")).unwrap_or_default();
    format!("shard {index}{of} of {}", harmless(campaign))
}

pub fn describe(shard: &Shard, Standing { earlier, stopped_by }: &Standing) -> String {
    let mut text = name_of(shard);
    if !earlier.is_empty() {
        let failed = earlier.iter().filter(|run| run.has_failed()).count();
        text +=
            &format!(", which had made {} before, with {failed} failed", count(earlier.len() as u64, "run"));
    }
    if let Some(Entry { run, shard: Some(Shard { index, .. }), reason: Some(reason), .. }) = stopped_by {
        text +=
            &format!("\nthe campaign is over, since run {run} failed in shard {index}: {}", harmless(reason));
    }
    text + "\n"
}

pub fn json(shard: &Shard, Standing { earlier, stopped_by }: &Standing) -> Value {
    let mut object = json!(shard);
    object["earlier_runs"] = earlier.len().into();
    object["earlier_failed"] = earlier.iter().filter(|run| run.has_failed()).count().into();
    object["stopped_by"] = json!(stopped_by.as_ref().map(|entry| entry.run.to_string()));
    object
}

/// All that a named campaign came to. What it left undone is an error, unless a failure stopped it.
pub fn cases(store: &Store, campaign: &str) -> Result<Vec<Case>> {
    let mut cases = store.cases(campaign)?;
    let started = store.campaigns(campaign)?.into_iter().map(|start| start.shard);
    let shards = Vec::from_iter(started.chain(cases.iter().map(|case| case.shard.clone())).flatten());
    let seen = BTreeSet::from_iter(shards.iter().map(|shard| shard.index));
    let expected = 1..=shards.iter().map(|shard| shard.count.unwrap_or(shard.index)).max().unwrap_or(0);
    let status =
        if cases.iter().any(|case| case.has(Status::Failed)) { Status::Skipped } else { Status::Error };
    let undone =
        |name: String, message: &str| Test { name, status, message: message.to_owned(), ..Test::default() };
    for case in cases.iter_mut().filter(|case| !case.is_finished) {
        let index = case.shard.as_ref().map_or(0, |shard| shard.index);
        case.tests.push(undone(format!("the rest of shard {index}"), "the shard did not finish"));
    }
    let absent = expected.filter(|index| !seen.contains(index));
    let tests = Vec::from_iter(absent.map(|index| undone(format!("shard {index}"), "it has stored nothing")));
    cases.extend((!tests.is_empty()).then(|| Case {
        shard: None,
        name: campaign.to_owned(),
        subject: String::new(),
        is_finished: false,
        tests,
    }));
    Ok(cases)
}

/// What a shard of `nmz run` enters as it starts.
pub fn case_of(scenario: &Scenario, shard: &Shard) -> Result<Case> {
    let (name, subject) = (scenario.title(), format!("{} {:010}", scenario.subject()?, shard.index));
    Ok(Case { shard: Some(shard.clone()), name, subject, is_finished: false, tests: Vec::new() })
}

/// All its starts together. `account` is what this one prints.
pub fn test_of(
    shard: &Shard,
    summary: &Summary,
    Standing { earlier, .. }: &Standing,
    account: String,
) -> Test {
    let found = |status, finding: &Finding| (status, finding.reason.clone(), account.clone());
    let stored = |status, run: &Entry| {
        (status, run.reason.clone().unwrap_or_default(), format!("see `nmz show {}`", run.run))
    };
    let troubles = [
        summary.failures.first().map(|failure| found(Status::Failed, failure)),
        earlier.iter().find(|run| run.has_failed()).map(|run| stored(Status::Failed, run)),
        summary.errors.first().map(|error| found(Status::Error, error)),
        earlier.iter().find(|run| !run.has_passed()).map(|run| stored(Status::Error, run)),
    ];
    let (status, message, details) = troubles.into_iter().flatten().next().unwrap_or_default();
    let passed = summary.passed + earlier.iter().filter(|run| run.has_passed()).count() as u64;
    let remarks = vec![format!("{passed} of {} passed", count(summary.runs() + earlier.len() as u64, "run"))];
    let seconds = summary.elapsed.as_secs_f64() + earlier.iter().map(|run| run.seconds).sum::<f64>();
    Test { name: format!("shard {}", shard.index), status, message, details, remarks, seconds }
}
