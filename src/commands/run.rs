//! `nmz run`

use std::num::{NonZeroU16, NonZeroU64};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use campaign::{CommandLine, Options, Records, Scenario, Standing};
use clap::Args;
use history::{Case, Entry, Status};
use inspector_app::Python;
use inspector_fs::Model;
use orchestrator_core::policy::{Choice, Name, Strategy};
use orchestrator_core::{Fault, Layer, duration};
use sandbox::Invoker;

use super::conduct::{Output, conduct};
use crate::entry::ERROR;
use crate::namazu;
use crate::options::{PolicyOptions, one_of};
use crate::sharding::Sharding;
use crate::terminal::{self, shards};

const DEFAULT_RUNS: u64 = 100;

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
    /// Makes events of the Java methods that match, such as com.example.Stock.*
    #[arg(long, value_name = "PATTERN")]
    java: Vec<String>,
    /// Makes events of the Python functions that match, such as shop.Stock.*
    #[arg(long, value_name = "PATTERN")]
    python: Vec<String>,
    /// Makes events of the lines of these Python modules, or with a / of these files [default: ./ for python or pytest]
    #[arg(long, value_name = "PATTERN")]
    python_lines: Vec<String>,
    /// A Rhai script with a policy or a watcher of your own
    #[arg(long, value_name = "FILE")]
    script: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    policy: PolicyOptions,
    /// Keeps the auto policy to these strategies [default: all]
    #[arg(long = "strategy", value_name = "LIST", value_delimiter = ',', value_parser = one_of(Strategy::ALL, Strategy::name))]
    strategies: Option<Vec<Strategy>>,
    #[command(flatten)]
    sharding: Sharding,
}

pub fn run(arguments: Run) -> Result<u8> {
    if let Some(workspace) = arguments.scenario.as_deref().filter(|path| namazu::resembles_workspace(path)) {
        return namazu::run(workspace);
    }
    Invoker::adopt_for_files()?;
    let here = std::env::current_dir().context("the working directory is gone")?;
    let is_python = arguments.command.first().is_some_and(|program| Python::is_interpreter(program));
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
    let anchored = |path: PathBuf| if elsewhere { here.join(path) } else { path };
    scenario.dirs.extend(arguments.dirs.into_iter().map(anchored));
    scenario.script = arguments.script.map(anchored).or(scenario.script);
    if !arguments.java.is_empty() {
        scenario.java.get_or_insert_default().methods.extend(arguments.java);
    }
    if !arguments.python.is_empty() || !arguments.python_lines.is_empty() {
        let python = scenario.python.get_or_insert_default();
        python.functions.extend(arguments.python);
        python.lines.extend(arguments.python_lines);
    } else if is_python {
        scenario.python = Some(Python::of_project());
    }
    if let Some(timeout) = arguments.timeout {
        scenario.set_timeout(timeout);
    }

    scenario.validate()?;
    let records = arguments.output.records(arguments.sharding.shard()?)?;
    let usual = usual_options(&scenario, &arguments.policy, records)?;
    let policy = usual.policy;
    ensure!(
        policy == Choice::Auto || arguments.strategies.is_none(),
        "--strategy belongs to the auto policy, and this run has {}",
        policy.name()
    );

    let unlimited = if arguments.time.is_some() { u64::MAX } else { DEFAULT_RUNS };
    let options = Options {
        strategies: arguments.strategies.unwrap_or(usual.strategies),
        runs: arguments.runs.map_or(unlimited, NonZeroU64::get),
        time: arguments.time,
        keep_going: arguments.keep_going,
        jobs: arguments.jobs.map(|jobs| jobs.get().into()),
        ..usual
    };
    search(&scenario, &options, &arguments.output)
}

fn search(scenario: &Scenario, options: &Options, output: &Output) -> Result<u8> {
    let (runs, records) = (Some(options.runs).filter(|runs| *runs < u64::MAX), &options.records);
    let describe = |summary: &_| terminal::describe(summary, scenario, options.seed, None);
    let ((summary, standing), code) = conduct(records, runs, |interrupt, progress| {
        let Some(shard) = &records.shard else {
            return Ok((campaign::search(scenario, options, interrupt, progress)?, Standing::default()));
        };
        // So that a report shows it if the shard never ends.
        let unfinished = shards::case_of(scenario, shard)?;
        records.store.put_case(&unfinished)?;
        let (summary, standing) = campaign::search_as_shard(shard, scenario, options, interrupt, progress)?;
        let test = shards::test_of(shard, &summary, &standing, describe(&summary)?);
        let is_finished =
            !interrupt.is_raised() || standing.stopped_by.is_some() || test.status != Status::Passed;
        records.store.put_case(&Case { is_finished, tests: vec![test], ..unfinished })?;
        Ok((summary, standing))
    })?;
    let (mut text, mut json) = (describe(&summary)?, terminal::json(&summary, options.seed));
    if let Some(shard) = &records.shard {
        text += &shards::describe(shard, &standing);
        json["shard"] = shards::json(shard, &standing);
    }
    let code = if standing.earlier.iter().all(Entry::has_passed) { code } else { ERROR };
    let code = output.conclude(&summary, &text, json, code)?;
    Ok(if standing.earlier.iter().any(Entry::has_failed) { 1 } else { code })
}

pub fn usual_options(scenario: &Scenario, chosen: &PolicyOptions, records: Records) -> Result<Options> {
    ensure!(
        chosen.fault_rate.is_none() || scenario.faults.iter().any(|fault| fault.is_per_event()),
        "--fault-rate needs faults to inject; add --faults drop,io-error"
    );
    ensure!(
        !scenario.faults.contains(&Fault::Exception)
            || scenario.script.is_some()
            || scenario.rules.iter().any(|rule| rule.action.fault() == Some(Fault::Exception)),
        "nmz cannot know what a function may throw, so the fault `exception` needs a rule with do = {{ raise = \"CLASS\" }}"
    );
    let has_custom = scenario.has_custom_policy()?;
    let policy = chosen.choice(scenario.policy.or(has_custom.then_some(Name::Custom)))?;
    ensure!(
        has_custom || policy != Choice::Custom,
        "the custom policy needs a script with `fn decide(event)`"
    );
    Ok(Options {
        policy,
        strategies: Strategy::ALL.into(),
        recalls: chosen.seed.or(scenario.seed).is_none(),
        retries_failures: true,
        is_shared: false,
        runs: DEFAULT_RUNS,
        time: None,
        keep_going: false,
        jobs: None,
        seed: chosen.seed(scenario.seed),
        records,
    })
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
