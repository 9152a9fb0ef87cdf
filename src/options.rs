//! Options that several commands share.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use campaign::Records;
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use history::{Location, Shard, Store};
use orchestrator_core::policy::{Choice, Delay, Name};
use orchestrator_core::{Orchestrator, ThreadPolicy, duration};
use sandbox::Invoker;

#[derive(Args, Default)]
#[command(next_help_heading = "Policy")]
pub struct PolicyOptions {
    /// How events are disturbed [default: auto]
    #[arg(long, value_parser = one_of(Name::ALL, Name::name))]
    policy: Option<Name>,
    /// Makes the same choices as an earlier start with this seed [default: random]
    #[arg(long)]
    pub seed: Option<u64>,
    /// Delays every file operation and packet by 5ms, or by 1ms..20ms. Alone, it selects the random policy
    #[arg(long)]
    delay: Option<Delay>,
    /// Fails this share of file operations and packets, from 0 to 1. Selects the random policy
    #[arg(long, value_name = "P", value_parser = probability)]
    pub fault_rate: Option<f64>,
}

impl PolicyOptions {
    pub fn seed(&self, from_file: Option<u64>) -> u64 {
        self.seed.or(from_file).unwrap_or_else(|| fastrand::u32(..).into())
    }

    pub fn choice(&self, from_file: Option<Name>) -> Result<Choice> {
        let random = |default| Choice::Random {
            delay: self.delay.unwrap_or(default),
            fault_rate: self.fault_rate.unwrap_or(0.0),
        };
        let tuned = self.delay.is_some() || self.fault_rate.is_some();
        let (delay, has_faults) = (self.delay.unwrap_or(Delay::DEFAULT), self.fault_rate.is_some());
        let takes_delay = |name: &Name| matches!(name, Name::Shuffle | Name::Replayable) && !has_faults;
        Ok(match self.policy.or(from_file.filter(|name| !tuned || takes_delay(name))) {
            Some(Name::Shuffle) if !has_faults => Choice::Shuffle(delay),
            Some(Name::Replayable) if !has_faults => Choice::Replayable(delay),
            Some(Name::Random) => random(Delay::DEFAULT),
            None if tuned => random(Delay::NONE),
            Some(Name::Shuffle | Name::Replayable) => bail!("--fault-rate belongs to the random policy"),
            Some(other) if tuned => {
                bail!("--delay and --fault-rate belong to the random policy; leave out --policy {other}")
            }
            Some(Name::Greedy) => Choice::Greedy,
            Some(Name::Custom) => Choice::Custom,
            None | Some(Name::Auto) => Choice::Auto,
            Some(Name::Dumb) => Choice::Dumb,
            Some(Name::Mild) => Choice::Threads(ThreadPolicy::Mild),
            Some(Name::Extreme) => Choice::Threads(ThreadPolicy::Extreme),
            Some(Name::Dirichlet) => Choice::Threads(ThreadPolicy::Dirichlet),
            Some(Name::Pct) => Choice::Threads(ThreadPolicy::Pct),
            Some(Name::PctWide) => Choice::Threads(ThreadPolicy::PctWide),
        })
    }
}

/// For an orchestrator that stands alone, outside a campaign.
#[derive(Args, Default)]
pub struct CoreOptions {
    #[command(flatten)]
    pub policy: PolicyOptions,
    /// A TOML file of [[rule]] entries, which come before the policy
    #[arg(long, value_name = "FILE")]
    pub rules: Option<PathBuf>,
}

/// Makes an orchestrator in the inspector's process, given the entity.
type Supply = Box<dyn FnOnce(&str) -> Result<Arc<dyn Orchestrator>>>;

#[derive(Args, Default)]
pub struct InspectorOptions {
    #[command(flatten)]
    pub core: CoreOptions,
    /// Leaves all decisions to the `nmz serve` at this socket, or at http://HOST:PORT/api/v3
    #[arg(long, value_name = "SOCKET|URL", conflicts_with_all = ["policy", "seed", "delay", "fault_rate", "rules"])]
    pub orchestrator: Option<PathBuf>,
    /// The node that events belong to in rules [default: fs, net or proc]
    #[arg(long, value_name = "NAME")]
    pub entity: Option<String>,
    #[arg(skip)]
    pub supply: Option<Supply>,
}

#[derive(Args)]
pub struct StoreOption {
    /// Where history, logs and failure files are kept: a folder, or a mongodb:// URL
    #[arg(long = "store", value_name = "DIR|URL", default_value = ".nmz", env = Location::VARIABLE, hide_env_values = true)]
    pub location: Location,
}

impl StoreOption {
    /// A shard must know what it has done, and its machine may be gone soon after it ends.
    const SHARD_S_PATIENCE: Duration = Duration::from_secs(300);

    pub fn records(&self, shard: Option<Shard>) -> Result<Records> {
        let patience = if shard.is_some() { Self::SHARD_S_PATIENCE } else { Duration::ZERO };
        Ok(Records { store: Store::open(&self.location, patience)?, shard, captures: false })
    }

    pub fn existing(&self) -> Result<Store> {
        Invoker::adopt_for_files()?;
        Store::existing(&self.location)
    }
}

/// Parses one of `values`, and lists them in the help.
pub fn one_of<T>(values: &[T], name: fn(T) -> &'static str) -> impl TypedValueParser<Value = T>
where
    T: Copy + Send + Sync + FromStr<Err = String> + 'static,
{
    PossibleValuesParser::new(values.iter().copied().map(name)).try_map(|text| text.parse())
}

pub fn probability(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|value| (0.0..=1.0).contains(value))
        .ok_or("expected a number from 0 to 1, such as 0.01")
}

pub fn seconds_or_duration(text: &str) -> Result<Duration, String> {
    let unit = if text.parse::<f64>().is_ok() { "s" } else { "" };
    duration::parse(&format!("{text}{unit}")).map_err(|error| error.to_string())
}
