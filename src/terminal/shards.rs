//! How a campaign of several shards reads.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use campaign::Standing;
use history::{Case, Entry, Filter, Shard, Status, Store, Test};
use orchestrator_core::words::count;
use serde_json::{Value, json};

use super::harmless;
use super::runs::Portrait;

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
    if cases.is_empty() {
        cases = searches(store, campaign)?;
    }
    let shards = Vec::from_iter(store.campaigns(campaign)?.into_iter().filter_map(|start| start.shard));
    let seen = BTreeSet::from_iter(shards.iter().map(|shard| shard.index));
    let expected = 1..=shards.iter().filter_map(|shard| shard.count).max().unwrap_or(0);
    let status =
        if cases.iter().any(|case| case.has(Status::Failed)) { Status::Skipped } else { Status::Error };
    let undone =
        |name: String, message: &str| Test { name, status, message: message.to_owned(), ..Test::default() };
    for case in cases.iter_mut().filter(|case| !case.is_finished) {
        case.tests.push(undone("the rest".to_owned(), "its shard did not finish it"));
    }
    let absent = expected.filter(|index| !seen.contains(index));
    let tests = Vec::from_iter(absent.map(|index| undone(format!("shard {index}"), "it has stored nothing")));
    cases.extend((!tests.is_empty()).then(|| Case {
        shard: None,
        name: campaign.to_owned(),
        is_finished: false,
        tests,
    }));
    Ok(cases)
}

/// A case for each scenario of `nmz run`, with a test for each shard.
fn searches(store: &Store, campaign: &str) -> Result<Vec<Case>> {
    let mut scenarios = BTreeMap::<_, BTreeMap<_, Vec<Entry>>>::new();
    for run in store.runs(&Filter { campaign: Some(campaign), ..Filter::default() })? {
        let index = run.shard.as_ref().map_or(0, |shard| shard.index);
        scenarios.entry(run.title.clone()).or_default().entry(index).or_default().push(run);
    }
    let case = |(name, shards): (String, BTreeMap<u32, Vec<Entry>>)| {
        let tests = shards.iter().map(|(index, runs)| search(store, *index, runs)).collect::<Result<_>>()?;
        Ok(Case { shard: None, name, is_finished: true, tests })
    };
    scenarios.into_iter().map(case).collect()
}

fn search(store: &Store, shard: u32, runs: &[Entry]) -> Result<Test> {
    let (name, seconds) = (format!("shard {shard}"), runs.iter().map(|run| run.seconds).sum());
    let passed = runs.iter().filter(|run| run.has_passed()).count();
    let remark = format!("{passed} of {} passed", count(runs.len() as u64, "run"));
    let test = Test { name, seconds, remarks: vec![remark], ..Test::default() };
    let troubled = runs.iter().filter(|run| !run.has_passed());
    let Some(worst) = troubled.min_by_key(|run| (!run.has_failed(), run.rule_count)) else { return Ok(test) };
    let mut details = Vec::new();
    Portrait::of(store, worst.clone(), &store.trail(worst.run)?)?.write(&mut details, None)?;
    let status = if worst.has_failed() { Status::Failed } else { Status::Error };
    Ok(Test {
        status,
        message: worst.reason.clone().unwrap_or_default(),
        details: String::from_utf8(details)?,
        ..test
    })
}
