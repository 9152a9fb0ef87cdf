//! `nmz run` and `nmz replay`

use std::io::{self, Write};
use std::num::{NonZeroU16, NonZeroU64};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use campaign::{CommandLine, FAILURE_FILE, Interrupt, Mode, Options, Scenario};
use clap::Args;
use history::Store;
use inspector_fs::Model;
use orchestrator_core::{Fault, Layer, duration};
use sandbox::{Invoker, Signals};

use crate::entry::ERROR;
use crate::options::{PolicyOptions, one_of};
use crate::terminal::{self, Progress};

const DEFAULT_RUNS: u64 = 100;
const DEFAULT_REPLAYS: u64 = 10;
/// What a shell reports after Ctrl-C.
const INTERRUPTED: u8 = 130;

/// Runs a command or scenario again and again, disturbed, until it fails
#[derive(Args)]
#[command(
    override_usage = "nmz run [OPTIONS] -- <COMMAND>...\n       nmz run [OPTIONS] <SCENARIO>",
    after_help = "Exit status: 0 if nothing failed, 1 if a run failed, 2 on bad usage or an error.

Examples:
  sudo nmz run -- ./integration-test
  sudo nmz run --faults power-loss --check ./verify -- ./write-data
  sudo nmz run --for 10m --keep-going examples/etcd-cluster"
)]
pub struct Run {
    /// A scenario file, or a folder that holds nmz.toml
    #[arg(required_unless_present = "command", conflicts_with = "command")]
    scenario: Option<PathBuf>,
    /// A program and its arguments
    #[arg(last = true)]
    command: Vec<String>,
    /// The most runs to make [default: 100, or no limit with --for]
    #[arg(long, value_name = "N")]
    runs: Option<NonZeroU64>,
    /// Starts no run after this long
    #[arg(long = "for", value_name = "DURATION", value_parser = duration::parse)]
    time: Option<Duration>,
    /// Carries on after a failure
    #[arg(long)]
    keep_going: bool,
    /// Runs side by side [default: what the cores allow]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroU16>,
    /// Inspects only these layers
    #[arg(long, value_name = "LAYERS", value_delimiter = ',', value_parser = one_of(&Scenario::LAYERS, Layer::name))]
    only: Option<Vec<Layer>>,
    /// Fails a run that takes longer, not counting what nmz held [default: 30s + 10 times the first run]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    timeout: Option<Duration>,
    /// The faults that may be injected [default: none]
    #[arg(long, value_delimiter = ',', value_parser = one_of(Fault::ALL, Fault::name))]
    faults: Option<Vec<Fault>>,
    /// Which states a power cut may leave [default: linux]
    #[arg(long, value_name = "MODEL", value_parser = one_of(Model::ALL, Model::name))]
    disk_model: Option<Model>,
    /// A shell command that judges each run afterwards
    #[arg(long, value_name = "CMD")]
    check: Option<String>,
    /// Gives each run a private, inspected copy of this folder, at the same path
    #[arg(long = "dir", value_name = "PATH")]
    dirs: Vec<PathBuf>,
    /// Uses the machine's network, whose packets are then not inspected
    #[arg(long)]
    host_network: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    policy: PolicyOptions,
}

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

#[derive(Args)]
struct Output {
    /// Where history, logs and failure files are kept
    #[arg(long, value_name = "DIR", default_value = ".nmz")]
    store: PathBuf,
    /// Saves each run's packets beside its logs, with holds and drops as comments
    #[arg(long)]
    pcap: bool,
    /// Prints one JSON object on standard output, and all else on standard error
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Run) -> Result<u8> {
    Invoker::adopt_for_files()?;
    let here = std::env::current_dir().context("the working directory is gone")?;
    let mut scenario = match &arguments.scenario {
        Some(path) => load(path)?,
        None => Scenario::bare(CommandLine::Arguments(arguments.command), here.clone()),
    };
    scenario.only = arguments.only.or(scenario.only);
    scenario.faults = arguments.faults.unwrap_or(scenario.faults);
    scenario.disk_model = arguments.disk_model.or(scenario.disk_model);
    scenario.check = arguments.check.or(scenario.check);
    scenario.host_network |= arguments.host_network;
    let elsewhere = scenario.folder != here;
    scenario.dirs.extend(arguments.dirs.into_iter().map(|dir| if elsewhere { here.join(dir) } else { dir }));
    if let Some(timeout) = arguments.timeout {
        scenario.set_timeout(timeout);
    }
    ensure!(
        arguments.policy.fault_rate.is_none() || scenario.faults.iter().any(|fault| fault.is_per_event()),
        "--fault-rate needs faults to inject; add --faults drop,io-error"
    );

    let unlimited = if arguments.time.is_some() { u64::MAX } else { DEFAULT_RUNS };
    let options = Options {
        mode: Mode::Search(arguments.policy.choice(scenario.policy)?),
        runs: arguments.runs.map_or(unlimited, NonZeroU64::get),
        time: arguments.time,
        keep_going: arguments.keep_going,
        jobs: arguments.jobs.map(|jobs| jobs.get().into()),
        seed: arguments.policy.seed(scenario.seed),
        store: arguments.output.store,
        captures: arguments.output.pcap,
    };
    conduct(&scenario, &options, arguments.output.json)
}

fn load(path: &Path) -> Result<Scenario> {
    let is_program =
        |file: std::fs::Metadata| file.is_file() && std::os::unix::fs::MetadataExt::mode(&file) & 0o111 != 0;
    let could_be_command =
        path.extension().is_none_or(|ending| ending != "toml") && path.metadata().map_or(true, is_program);
    Scenario::load(path).map_err(|error| match could_be_command {
        true => {
            error.context(format!("not a scenario (to run a command, write `nmz run -- {}`)", path.display()))
        }
        false => error,
    })
}

pub fn replay(Replay { failure, runs, output }: Replay) -> Result<u8> {
    Invoker::adopt_for_files()?;
    let scenario = match failure.to_str().and_then(|text| text.parse().ok()) {
        Some(run) => {
            let file = Store::run_folder(&output.store, run).join(FAILURE_FILE);
            ensure!(file.exists(), "the store {} has no failed run {run}", output.store.display());
            Scenario::load(&file)?
        }
        None => Scenario::load(&failure)?,
    };
    let options = Options {
        mode: Mode::Replay,
        runs: runs.map_or(DEFAULT_REPLAYS, NonZeroU64::get),
        time: None,
        keep_going: runs.is_some(),
        jobs: None,
        seed: scenario.seed.unwrap_or(0),
        store: output.store,
        captures: output.pcap,
    };
    conduct(&scenario, &options, output.json)
}

fn conduct(scenario: &Scenario, options: &Options, json: bool) -> Result<u8> {
    let interrupt = Interrupt::default();
    let (on_signal, (signalled, was_signalled)) = (interrupt.clone(), crossbeam_channel::unbounded());
    Signals::take_over()?.watch(move |received| {
        if received.asks_to_stop() {
            let _ = signalled.send(());
            on_signal.raise();
        }
    });

    let progress = Progress::new(Some(options.runs).filter(|runs| *runs < u64::MAX));
    let summary = campaign::search(scenario, options, &interrupt, &progress);
    drop(progress);
    let summary = summary?;

    let text = terminal::describe(&summary, scenario, options.mode, options.seed)?;
    if json {
        writeln!(io::stdout(), "{}", terminal::json(&summary, options.seed))?;
    }
    if json || summary.broken {
        write!(io::stderr(), "{text}")?;
    } else {
        write!(io::stdout(), "{text}")?;
    }
    Ok(if !summary.failures.is_empty() && !summary.broken {
        1
    } else if summary.broken || !summary.errors.is_empty() {
        ERROR
    } else if was_signalled.is_empty() {
        0
    } else {
        INTERRUPTED
    })
}
