//! One of several processes that make a campaign together. They meet only in the store.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::RecvTimeoutError;
use history::{Entry, Filter, Shard};
use orchestrator_core::Dice;

use crate::{Interrupt, Observer, Options, Scenario, Summary, search};

/// How soon a shard hears of another's failure.
const POLL: Duration = Duration::from_secs(1);

/// How a shard's own runs fit into the campaign.
#[derive(Default)]
pub struct Standing {
    /// Those that it made before it was last started.
    pub earlier: Vec<Entry>,
    /// The campaign's failure, if that ended it.
    pub stopped_by: Option<Entry>,
}

/// Searches for as long as `options` leave after the shard's earlier starts.
pub fn search_as_shard(
    shard: &Shard,
    scenario: &Scenario,
    options: &Options,
    interrupt: &Interrupt,
    observer: &dyn Observer,
) -> Result<(Summary, Standing)> {
    let (store, subject) = (&options.records.store, scenario.subject()?);
    let all = Filter { campaign: Some(&shard.campaign), ..Filter::default() };
    let earlier = store.runs(&Filter { shard: Some(shard.index), subject: Some(&subject), ..all })?;
    let mut starts = store.campaigns(&shard.campaign)?;
    starts.retain(|start| {
        start.subject == subject && start.shard.as_ref().is_some_and(|own| own.index == shard.index)
    });

    let spent = time_spent(&earlier)?;
    let options = Options {
        runs: options.runs.saturating_sub(earlier.len() as u64),
        time: options.time.map(|time| time.saturating_sub(spent)),
        // A start that was cut off may have runs that are still on their way, so none is taken up again.
        seed: Dice::new(options.seed).fork(shard.index.into()).fork(starts.len() as u64).roll(),
        is_shared: true,
        retries_failures: shard.index == 1 && starts.is_empty(),
        ..options.clone()
    };
    let failure = || match options.keep_going {
        true => Ok(None),
        false => Ok(store.runs(&Filter { verdict: Some("failed"), limit: Some(1), ..all })?.pop()),
    };
    let stopped_by = failure()?;
    if stopped_by.is_some() || options.runs == 0 || options.time == Some(Duration::ZERO) {
        return Ok((Summary::default(), Standing { earlier, stopped_by }));
    }
    let (summary, stopped_by) =
        until_found(interrupt, failure, || search(scenario, &options, interrupt, observer));
    let summary = summary?;
    let stopped_by = stopped_by.filter(|_| summary.failures.is_empty());
    Ok((summary, Standing { earlier, stopped_by }))
}

/// Of each start, from the beginning of its first run to the end of its last.
fn time_spent(runs: &[Entry]) -> Result<Duration> {
    let mut spans = BTreeMap::new();
    for run in runs {
        let end = humantime::parse_rfc3339(&run.finished)?;
        let start = end - Duration::from_secs_f64(run.seconds);
        let (first, last) = spans.entry(run.campaign).or_insert((start, end));
        (*first, *last) = (start.min(*first), end.max(*last));
    }
    Ok(spans.values().filter_map(|(first, last)| last.duration_since(*first).ok()).sum())
}

/// Does `work`, and raises `interrupt` once `look` has found something. A store that is away shows nothing.
pub fn until_found<T, Found: Send>(
    interrupt: &Interrupt,
    look: impl Fn() -> Result<Option<Found>> + Send,
    work: impl FnOnce() -> T,
) -> (T, Option<Found>) {
    alongside(POLL, move || look().ok()?.inspect(|_| interrupt.raise()), work)
}

/// Does `work`, and meanwhile `chore` after each `pause`, until that has a result.
pub(crate) fn alongside<T, Found: Send>(
    pause: Duration,
    mut chore: impl FnMut() -> Option<Found> + Send,
    work: impl FnOnce() -> T,
) -> (T, Option<Found>) {
    let (working, ended) = crossbeam_channel::bounded::<()>(0);
    thread::scope(|scope| {
        let chores = scope.spawn(move || {
            let pauses = std::iter::repeat_with(|| ended.recv_timeout(pause));
            pauses.take_while(|pause| *pause == Err(RecvTimeoutError::Timeout)).find_map(|_| chore())
        });
        let result = work();
        drop(working);
        (result, chores.join().expect("a shard's thread panicked"))
    })
}
