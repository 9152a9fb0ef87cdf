//! `nmz replay` and `nmz shrink`

use std::num::{NonZeroU16, NonZeroU64};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use campaign::{FAILURE_FILE, Scenario, Shrinking};
use clap::Args;
use history::Filter;
use orchestrator_core::duration;
use sandbox::Invoker;

use super::conduct::{Common, INTERRUPTED, Output, conduct};
use crate::options::StoreOption;
use crate::terminal::{self, replays};

const DEFAULT_REPLAYS: u64 = 10;

/// Runs a failure again, with the rules that fired in it
#[derive(Args)]
#[command(after_help = "Example:\n  sudo nmz replay 23")]
pub struct Replay {
    /// A run's id, or a failure file
    failure: PathBuf,
    /// Makes exactly this many runs [default: up to 10, until one fails]
    #[arg(long, value_name = "N")]
    runs: Option<NonZeroU64>,
    #[command(flatten)]
    output: Output,
}

/// Cuts a failure down to the rules that it needs
#[derive(Args)]
#[command(after_help = "Exit status: 0 if it wrote a failure file, 2 if the failure did not come back.

Example:
  sudo nmz shrink 23 --output tests/lost-put.toml")]
pub struct Shrink {
    /// A run's id, or a failure file
    failure: PathBuf,
    /// Where to write the result [default: beside the failure file, as NAME.shrunk.toml]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// How many runs confirm the result, and how many are made without any rule
    #[arg(long, value_name = "N", default_value = "20")]
    runs: NonZeroU64,
    /// After this long, confirms what it has reached
    #[arg(long = "for", value_name = "DURATION", value_parser = duration::parse, default_value = "15m")]
    time: Duration,
    /// Runs side by side [default: 1 for a bare command, and otherwise up to 4]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroU16>,
    #[command(flatten)]
    common: Common,
}

fn locate(failure: PathBuf, store: &StoreOption) -> Result<PathBuf> {
    let Some(run) = failure.to_str().and_then(|text| text.parse().ok()) else { return Ok(failure) };
    let store = store.existing()?;
    let latest = Filter { until: Some(run), verdict: Some("failed"), limit: Some(1), ..Filter::default() };
    ensure!(
        store.runs(&latest)?.iter().any(|entry| entry.run == run),
        "the store {} has no failed run {run}",
        store.name
    );
    Ok(store.folder_of(run)?.join(FAILURE_FILE))
}

pub fn replay(Replay { failure, runs, output }: Replay) -> Result<u8> {
    Invoker::adopt_for_files()?;
    let scenario = Scenario::load(&locate(failure, &output.common.store)?)?;
    let (most, seed) = (runs.map_or(DEFAULT_REPLAYS, NonZeroU64::get), scenario.seed.unwrap_or(0));
    let records = output.records(None)?;
    let ((summary, fidelity), code) = conduct(&records, Some(most), |interrupt, progress| {
        campaign::replay(&scenario, (most, runs.is_some()), &records, interrupt, progress)
    })?;
    let mut json = terminal::json(&summary, seed);
    json["replay"] = replays::fidelity_json(&fidelity, &scenario);
    output.conclude(&summary, &terminal::describe(&summary, &scenario, seed, Some(&fidelity))?, json, code)
}

pub fn shrink(Shrink { failure, output, runs, time, jobs, common }: Shrink) -> Result<u8> {
    Invoker::adopt_for_files()?;
    let file = locate(failure, &common.store)?;
    let scenario = Scenario::load(&file)?;
    let output = output.unwrap_or_else(|| file.with_extension("shrunk.toml"));
    let options = Shrinking { output, runs: runs.get(), time, jobs: jobs.map(|jobs| jobs.get().into()) };
    let records = common.store.records(None)?;
    let (shrunk, code) = conduct(&records, None, |interrupt, progress| {
        let Some(shrunk) = campaign::shrink(&scenario, &options, interrupt, progress)? else {
            return Ok(None);
        };
        // A report shows the failure with the fewest rules, so the store gets one.
        let mut result = Scenario::load(&options.output)?;
        result.is_built = true;
        let replayed = campaign::replay(&result, (DEFAULT_REPLAYS, false), &records, interrupt, progress);
        let replayed = replayed.inspect_err(|error| log::warn!("{error:#}")).ok();
        Ok(Some((shrunk, replayed.and_then(|(summary, _)| summary.failures.first()?.run))))
    })?;
    let Some((shrunk, run)) = shrunk else {
        log::info!("interrupted before any rule was removed, so nothing was written");
        return Ok(INTERRUPTED);
    };
    let text = replays::describe_shrunk(&shrunk, &scenario, &options.output, run)?;
    common.print(&text, replays::shrunk_json(&shrunk, &options.output, run), false)?;
    Ok(code)
}
