//! `nmz list`, `show`, `report`, `prune` and `merge`

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use history::{Entry, Filter, Location, RunId, Store, report};
use orchestrator_core::words::count;
use orchestrator_core::{Layer, Step, Trail, duration};
use sandbox::Invoker;

use crate::options::{StoreOption, one_of};
use crate::terminal::runs::{self, Portrait};
use crate::terminal::{junit, shards};

/// Lists past runs, the latest last
#[derive(Args)]
pub struct List {
    /// Only the runs that failed
    #[arg(long)]
    failed: bool,
    /// Only those of the campaign with this name
    #[arg(long, value_name = "NAME")]
    campaign: Option<String>,
    /// How many of the latest, or 0 for all
    #[arg(short = 'n', long, value_name = "N", default_value = "30")]
    limit: u32,
    /// Prints one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    store: StoreOption,
}

/// Shows a run: its verdict, what nmz did, its log, and the orders that go with its failure
#[derive(Args)]
#[command(after_help = "Example:\n  nmz show 23 --node db1 --layer fs,log --from 1.2s --to 1.5s")]
pub struct Show {
    /// A run's id
    run: RunId,
    /// Lists its events. The options below imply this
    #[arg(long)]
    events: bool,
    /// Only the events of these nodes, and the packets to them
    #[arg(long = "node", value_name = "NODES", value_delimiter = ',')]
    nodes: Vec<String>,
    /// Only the events of these layers
    #[arg(long = "layer", value_name = "LAYERS", value_delimiter = ',', value_parser = one_of(Layer::ALL, Layer::name))]
    layers: Vec<Layer>,
    /// Only from this far into the workload. Start-up is negative
    #[arg(long, value_name = "TIME", value_parser = seconds, allow_hyphen_values = true)]
    from: Option<f64>,
    /// Only up to this time
    #[arg(long, value_name = "TIME", value_parser = seconds, allow_hyphen_values = true)]
    to: Option<f64>,
    /// Prints one JSON object, with the events
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    store: StoreOption,
}

/// Writes one HTML file with an overview, and a timeline for each kind of failure
#[derive(Args)]
pub struct Report {
    /// The runs that get a timeline [default: of each kind of failure, the one with the fewest rules]
    runs: Vec<RunId>,
    /// Where to write [default: nmz-report.html, or nmz-trace.json]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Writes one run as a trace that Perfetto opens
    #[arg(long)]
    trace: bool,
    /// Only the runs of the campaign with this name
    #[arg(long, value_name = "NAME")]
    campaign: Option<String>,
    /// Also writes what the campaign's shards came to as JUnit XML
    #[arg(short = 'x', long, value_name = "FILE", requires = "campaign")]
    junit_xml: Option<PathBuf>,
    #[command(flatten)]
    store: StoreOption,
}

/// Deletes old runs that passed
#[derive(Args)]
pub struct Prune {
    /// Spares this many of the latest [default: 200, or none with --older-than]
    #[arg(long, value_name = "N")]
    keep: Option<usize>,
    /// Deletes only those that ended longer ago than this, such as 7d
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    older_than: Option<Duration>,
    /// Deletes failures and errors too, with all files in their folders
    #[arg(long)]
    failures: bool,
    #[command(flatten)]
    store: StoreOption,
}

/// Adds other stores to this one. A run that is there already is not added again
#[derive(Args)]
#[command(
    after_help = "Example:\n  nmz merge shards/* && nmz report --campaign nightly-412 --junit-xml results.xml"
)]
pub struct Merge {
    /// Folders, or mongodb:// URLs
    #[arg(required = true)]
    sources: Vec<Location>,
    #[command(flatten)]
    store: StoreOption,
}

const KEPT: usize = 200;

fn seconds(text: &str) -> Result<f64, String> {
    let (sign, length) = text.strip_prefix('-').map_or((1.0, text), |length| (-1.0, length));
    Ok(sign * crate::options::seconds_or_duration(length)?.as_secs_f64())
}

/// A pager or `head` may stop reading.
fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<u8> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(0),
    }
}

pub fn list(List { failed, campaign, limit, json, store }: &List) -> Result<u8> {
    let store = store.existing()?;
    let filter = Filter {
        campaign: campaign.as_deref(),
        verdict: failed.then_some("failed"),
        limit: Some(*limit).filter(|limit| *limit > 0),
        ..Filter::default()
    };
    let (mut entries, totals) = (store.runs(&filter)?, store.totals(filter.campaign)?);
    entries.reverse();
    print(
        |out| if *json { runs::list_json(out, &entries, totals) } else { runs::list(out, &entries, totals) },
    )
}

pub fn show(arguments: &Show) -> Result<u8> {
    let Show { run, events, nodes, layers, from, to, json, store } = arguments;
    let store = store.existing()?;
    let (entry, trail) = (store.entry(*run)?, store.trail(*run)?);
    let mut known = Vec::from_iter(trail.kinds.iter().map(|kind| &*kind.class.node));
    known.sort_unstable();
    known.dedup();
    if let Some(node) = nodes.iter().find(|node| !known.contains(&node.as_str())) {
        bail!("run {run} has no events of a node `{node}`, only of: {}", known.join(", "));
    }
    let steps = Vec::from_iter(trail.steps.iter().filter(|step| arguments.selects(&trail, step)));
    let is_filtered = !nodes.is_empty() || !layers.is_empty() || from.or(*to).is_some();
    let portrait = Portrait::of(&store, entry, &trail)?;
    print(|out| {
        if *json {
            portrait.write_json(out, &steps)
        } else {
            portrait.write(out, (*events || is_filtered).then_some(&steps))
        }
    })
}

impl Show {
    fn selects(&self, trail: &Trail, step: &Step) -> bool {
        let kind = trail.kind(step);
        (self.nodes.is_empty()
            || self.nodes.iter().any(|node| *node == kind.class.node || node == kind.scene()))
            && (self.layers.is_empty() || self.layers.contains(&kind.class.op.layer()))
            && self.from.is_none_or(|from| trail.seconds(step.went()) >= from)
            && self.to.is_none_or(|to| trail.seconds(step.at) <= to)
    }
}

pub fn report(Report { runs, output, trace, campaign, junit_xml, store }: Report) -> Result<u8> {
    let (store, mut text) = (store.existing()?, Vec::new());
    let campaign = campaign.as_deref();
    if let Some(name) = campaign {
        ensure!(!store.campaigns(name)?.is_empty(), "the store {} has no campaign `{name}`", store.name);
    }
    if let Some((name, path)) = campaign.zip(junit_xml) {
        let mut xml = Vec::new();
        junit::write(&mut xml, &shards::cases(&store, name)?)?;
        save(&path, &xml)?;
    }
    match runs[..] {
        [run] if trace => report::write_trace(&store.trail(store.entry(run)?.run)?, &mut text)?,
        _ if trace => bail!("--trace needs one run, as in `nmz report 23 --trace`"),
        _ => {
            ensure!(
                campaign.is_some() || store.totals(None)? != [0; 3],
                "the store {} has no runs",
                store.name
            );
            report::write_page(&store, campaign, &runs, &mut text)?;
        }
    }
    let path = output.unwrap_or_else(|| if trace { "nmz-trace.json" } else { "nmz-report.html" }.into());
    save(&path, &text).map(|()| 0)
}

fn save(path: &Path, content: &[u8]) -> Result<()> {
    std::fs::write(path, content).with_context(|| format!("cannot write {}", path.display()))?;
    log::info!("wrote {}", path.display());
    Ok(())
}

pub fn merge(Merge { sources, store }: &Merge) -> Result<u8> {
    Invoker::adopt_for_files()?;
    let sources = sources.iter().map(Store::existing).collect::<Result<Vec<_>>>()?;
    let store = store.records(None)?.store;
    let size = || anyhow::Ok(store.totals(None)?.iter().sum::<u64>());
    let before = size()?;
    sources.iter().try_for_each(|source| store.merge(source))?;
    store.flush(|| false)?;
    let after = size()?;
    print(|out| {
        writeln!(
            out,
            "added {} to {}, which has {after}",
            count(after.saturating_sub(before), "run"),
            store.name
        )
    })
}

pub fn prune(Prune { keep, older_than, failures, store }: &Prune) -> Result<u8> {
    let store = store.existing()?;
    let verdict = (!failures).then_some("passed");
    let latest = store.runs(&Filter { verdict, ..Filter::default() })?;
    let spared = keep.unwrap_or(if older_than.is_some() { 0 } else { KEPT });
    let until = Some(latest.get(spared).map_or(0, |entry: &Entry| entry.run));
    let doomed = store.runs(&Filter { verdict, until, older_than: *older_than, ..Filter::default() })?;
    store.remove(&Vec::from_iter(doomed.iter().map(|entry| entry.run)))?;
    let left = store.totals(None)?.iter().sum::<u64>();
    print(|out| writeln!(out, "deleted {}, and kept {left}", count(doomed.len() as u64, "run")))
}
