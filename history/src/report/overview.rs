//! What the runs of each scenario add up to.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

use crate::{Entry, Filter, REPLAY, RunId, Store};

const MOST_SUBJECTS: usize = 100;
const MOST_GROUPS: usize = 50;
const MOST_POINTS: usize = 200;

#[derive(Serialize)]
pub struct Subject {
    title: String,
    pub latest: RunId,
    /// The largest first.
    pub groups: Vec<Group>,
    origins: BTreeMap<String, Account>,
    /// Each by its campaign's name and its index.
    shards: Vec<((String, u32), Account)>,
    /// Of the longest campaign: attempts, each with the orders seen by then.
    curve: Vec<[i64; 2]>,
    failed_attempts: Vec<i64>,
}

#[derive(Serialize)]
pub struct Group {
    signature: String,
    pub example: RunId,
    origins: BTreeMap<String, usize>,
}

#[derive(Serialize)]
struct Account {
    runs: usize,
    failed: usize,
    errors: usize,
    cpu_seconds: f64,
}

fn grouped<'a, K: Ord>(
    runs: impl IntoIterator<Item = &'a Entry>,
    key: impl Fn(&'a Entry) -> K,
) -> BTreeMap<K, Vec<&'a Entry>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    runs.into_iter().for_each(|run| groups.entry(key(run)).or_default().push(run));
    groups
}

/// Those of the `named` runs, or else all. The ones with failures come first, and then the latest.
pub fn subjects(store: &Store, campaign: Option<&str>, named: &[Entry]) -> Result<Vec<Subject>> {
    let mut runs = store.runs(&Filter { campaign, ..Filter::default() })?;
    runs.retain(|run| named.is_empty() || named.iter().any(|named| named.subject == run.subject));
    let mut subjects = Vec::from_iter(grouped(&runs, |run| &run.subject).into_values());
    subjects.sort_by_key(|runs| Reverse((runs.iter().any(|run| run.signature.is_some()), runs[0].run)));
    Ok(subjects.iter().take(MOST_SUBJECTS).map(|runs| subject(runs)).collect())
}

/// `runs` has the latest first.
fn subject(runs: &[&Entry]) -> Subject {
    let failures = runs.iter().copied().filter(|run| run.signature.is_some());
    let mut groups = Vec::from_iter(grouped(failures, |run| &run.signature).into_values());
    groups.sort_by_key(|group| Reverse(group.len()));
    let groups = groups.iter().take(MOST_GROUPS).map(|failures| group(failures)).collect();

    let origins = accounts(runs.iter().copied(), |run| run.origin.clone()).collect();
    let sharded = runs.iter().copied().filter(|run| run.shard.is_some());
    let shard = |run: &Entry| {
        run.shard.as_ref().map(|shard| (shard.campaign.clone(), shard.index)).unwrap_or_default()
    };
    let shards = accounts(sharded, shard).collect();
    let searched = runs.iter().copied().filter(|run| run.origin != REPLAY);
    let longest =
        grouped(searched, |run| run.campaign).into_values().max_by_key(Vec::len).unwrap_or_default();
    let points =
        longest.iter().step_by(1 + longest.len() / MOST_POINTS).map(|run| [run.attempt, run.orders_so_far]);
    let failed = longest.iter().rev().filter(|run| run.signature.is_some()).map(|run| run.attempt);
    let (curve, failed_attempts) = (points.rev().collect(), failed.take(MOST_POINTS).collect());
    Subject {
        title: runs[0].title.clone(),
        latest: runs[0].run,
        groups,
        origins,
        shards,
        curve,
        failed_attempts,
    }
}

fn accounts<'a, K: Ord>(
    runs: impl IntoIterator<Item = &'a Entry>,
    key: impl Fn(&'a Entry) -> K,
) -> impl Iterator<Item = (K, Account)> {
    let account = |runs: Vec<&Entry>| Account {
        runs: runs.len(),
        failed: runs.iter().filter(|run| run.has_failed()).count(),
        errors: runs.iter().filter(|run| !run.has_failed() && !run.has_passed()).count(),
        cpu_seconds: runs.iter().map(|run| run.cpu_seconds).sum(),
    };
    grouped(runs, key).into_iter().map(move |(key, runs)| (key, account(runs)))
}

/// `failures` has the latest first.
fn group(failures: &[&Entry]) -> Group {
    let plainest = failures.iter().min_by_key(|run| run.rule_count).unwrap_or(&failures[0]);
    let origins = grouped(failures.iter().copied(), |run| run.origin.clone());
    Group {
        signature: plainest.signature.clone().unwrap_or_default(),
        example: plainest.run,
        origins: origins.into_iter().map(|(origin, runs)| (origin, runs.len())).collect(),
    }
}
