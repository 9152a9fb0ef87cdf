//! `nmz ctl`

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail};
use campaign::control::{self, Account, Request, Verb};
use clap::{Args, Subcommand};
use orchestrator_core::Keep;

use crate::entry::ERROR;
use crate::terminal;

/// Cuts the power of a node or a mount, or lists what a cut could lose
#[derive(Args)]
#[command(after_help = "In a command that nmz started, a target is a node, and the default is all nodes.
Elsewhere it is the mount point of `nmz-fs mount`.

Examples:
  nmz ctl power-loss db1
  sudo nmz ctl status /mnt/data")]
pub struct Ctl {
    #[command(subcommand)]
    action: Action,
    /// Prints the changes as a JSON array
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Loses unsynced changes, and lists them. Nodes are killed first, and restarted
    PowerLoss {
        /// What survives: none, all, prefix, reorder, torn, length or data. A seed may follow: torn:3
        #[arg(long, default_value = "none")]
        keep: Keep,
        targets: Vec<String>,
    },
    /// Kills nodes, and restarts them
    Kill { targets: Vec<String> },
    /// Makes all changes durable
    Sync { targets: Vec<String> },
    /// Lists the changes that are not yet durable
    Status { targets: Vec<String> },
}

pub fn execute(Ctl { action, json }: Ctl) -> Result<u8> {
    let (verb, targets) = match action {
        Action::PowerLoss { keep, targets } => (Verb::PowerLoss(keep), targets),
        Action::Kill { targets } => (Verb::Kill, targets),
        Action::Sync { targets } => (Verb::Sync, targets),
        Action::Status { targets } => (Verb::Status, targets),
    };
    let requests = connections(targets)?.into_iter().map(|(stream, nodes)| (stream, Request { verb, nodes }));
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
