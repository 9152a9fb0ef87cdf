//! `nmz ctl`

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use campaign::control::{self, Account, Demand, Request};
use clap::{Args, Subcommand};
use orchestrator_core::{Blow, Crash, Keep, Names, Span, Way, duration};

use crate::entry::ERROR;
use crate::options::one_of;
use crate::terminal;

/// Partitions, pauses or crashes nodes from a script, or cuts the power of a mount
#[derive(Args)]
#[command(
    after_help = "In a command that nmz started, a target is a node, a pattern such as 'db*', majority or minority,
and the default is all nodes. Elsewhere it is the mount point of `nmz-fs mount`.

Examples:
  nmz ctl partition db1 client
  nmz ctl power-loss db1 --for 2s && nmz ctl wait
  sudo nmz ctl status /mnt/data"
)]
pub struct Ctl {
    #[command(subcommand)]
    action: Action,
    /// Prints the changes as a JSON array
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Cuts hosts off from the other nodes, until `heal`. Whoever is on neither side reaches both
    Partition {
        /// Nodes and `client`, or the processes of a bare command
        #[arg(required = true, value_delimiter = ',')]
        targets: Vec<String>,
        /// The other side, separated by commas. '*' is everyone, the client too [default: the other nodes]
        #[arg(long, value_name = "NAMES", value_delimiter = ',')]
        from: Option<Vec<String>>,
        /// Cuts only what goes in to the targets, or out from them
        #[arg(long, value_name = "WAY", value_parser = one_of(Way::ALL, Way::name))]
        one_way: Option<Way>,
        /// Refuses packets, where otherwise senders time out
        #[arg(long)]
        reject: bool,
        #[command(flatten)]
        length: Length,
    },
    /// Ends every partition
    Heal,
    /// Stops nodes until `resume`
    Pause {
        targets: Vec<String>,
        #[command(flatten)]
        length: Length,
    },
    /// Brings back nodes that are paused or down
    Resume { targets: Vec<String> },
    /// Kills nodes, and restarts them
    Kill(Victims),
    /// Loses unsynced changes, and lists them. Nodes are killed first, and restarted
    PowerLoss {
        /// What survives: none, all, prefix, reorder, torn, length or data. A seed may follow: torn:3
        #[arg(long, default_value = "none")]
        keep: Keep,
        #[command(flatten)]
        victims: Victims,
    },
    /// Waits until every fault with a time limit has ended, and the nodes are ready
    Wait,
    /// Makes all changes durable
    Sync { targets: Vec<String> },
    /// Says how nodes are, and lists the changes that are not yet durable
    Status { targets: Vec<String> },
}

#[derive(Args)]
struct Length {
    /// Ends it after this long
    #[arg(long = "for", value_name = "DURATION", value_parser = duration::parse)]
    time: Option<Duration>,
}

#[derive(Args)]
struct Victims {
    targets: Vec<String>,
    #[command(flatten)]
    length: Length,
    /// Leaves the restart to `resume`
    #[arg(long, conflicts_with = "time")]
    stay_down: bool,
}

impl Action {
    fn into_demand(self) -> (Demand, Vec<String>) {
        let strike = |blow, time, stays| {
            let span = Span::of(&blow, time, stays);
            Demand::Strike(blow, span)
        };
        let crash = |crash, Victims { targets, length, stay_down }| {
            (strike(Blow::Crash(crash), length.time, stay_down), targets)
        };
        match self {
            Self::Partition { targets, from, one_way, reject, length } => {
                let blow = Blow::Partition { from: from.map(Names::from_iter), way: one_way, reject };
                (strike(blow, length.time, false), targets)
            }
            Self::Heal => (strike(Blow::Heal, None, false), Vec::new()),
            Self::Pause { targets, length } => (strike(Blow::Pause, length.time, false), targets),
            Self::Resume { targets } => (strike(Blow::Resume, None, false), targets),
            Self::Kill(victims) => crash(Crash::Kill, victims),
            Self::PowerLoss { keep, victims } => crash(Crash::PowerLoss(keep), victims),
            Self::Wait => (Demand::Wait, Vec::new()),
            Self::Sync { targets } => (Demand::Sync, targets),
            Self::Status { targets } => (Demand::Status, targets),
        }
    }
}

pub fn execute(Ctl { action, json }: Ctl) -> Result<u8> {
    let (demand, targets) = action.into_demand();
    let is_for_disks =
        matches!(demand, Demand::Sync | Demand::Status | Demand::Strike(Blow::Crash(Crash::PowerLoss(_)), _));
    ensure!(
        is_for_disks || std::env::var_os(control::VARIABLE).is_some(),
        "only a run has nodes; call this from a command that `nmz run` started"
    );
    let requests = connections(targets)?.into_iter();
    let requests = requests.map(|(stream, nodes)| (stream, Request { demand: demand.clone(), nodes }));
    let accounts = control::ask(&requests.collect::<Vec<_>>())?;
    print(&accounts, json)?;
    accounts.iter().flat_map(|account| &account.caveat).for_each(|caveat| log::warn!("{caveat}"));
    Ok(if accounts.iter().all(|account| account.losses.failures.is_empty()) { 0 } else { ERROR })
}

/// Each with the nodes to name there. All are made before anything is done.
fn connections(targets: Vec<String>) -> Result<Vec<(UnixStream, Vec<String>)>> {
    let to_mount = |path: &String| {
        let device = std::fs::metadata(path).with_context(|| format!("cannot use {path}"))?.dev();
        let stream = control::connect(&control::address_of_mount(device));
        Ok((
            stream.with_context(|| format!("no nmz-fs in this network namespace serves {path}"))?,
            Vec::new(),
        ))
    };
    let mounts: Result<Vec<_>> = targets.iter().map(to_mount).collect();
    match std::env::var(control::VARIABLE) {
        Ok(address) if targets.is_empty() || mounts.is_err() => Ok(vec![(
            control::connect(&address).with_context(|| format!("cannot reach nmz at {address}"))?,
            targets,
        )]),
        _ if targets.is_empty() => {
            bail!("name the mount point of `nmz-fs mount`, or call this from a command that nmz started")
        }
        _ => mounts,
    }
}

fn print(accounts: &[Account], json: bool) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout());
    if json {
        writeln!(out, "{}", terminal::losses_json(accounts))?;
    } else {
        accounts.iter().flat_map(Account::lines).try_for_each(|line| writeln!(out, "{line}"))?;
    }
    out.flush()
}
