//! Makes the process and the folder of one run after another, and removes each folder afterwards.
//!
//! The campaign has threads and cannot fork, and executing nmz takes a third as long as a short run.
//! So it executes a few keepers, and sends them a socket for each run, before it knows the job.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::unistd::{dup2_stdout, setsid};
use sandbox::{Network, Signals};

use super::Outcome;
use super::supervisor::supervise;
use crate::wire::{receive_files, send};

/// Takes orders on standard input, until the campaign closes that or dies.
pub fn serve() -> Result<u8> {
    // Out of the campaign's session, this process outlives Ctrl-C and a kill of the process group,
    // and can remove the folder. The program cannot reach the terminal either.
    setsid()?;
    Signals::take_over()?;
    loop {
        let (host_network, files) = receive_files(&io::stdin())?;
        let mut files = files.into_iter();
        let Some(campaign) = files.next().map(UnixStream::from) else { return Ok(0) };
        let network = if host_network { Network::Host } else { Network::Private };
        if let Err(error) = keep(network, &campaign, files.next()) {
            // The campaign may be gone.
            let _ = send(&campaign, &Outcome::error(&error));
        }
    }
}

fn keep(network: Network, campaign: &UnixStream, capture: Option<OwnedFd>) -> Result<()> {
    let scratch =
        tempfile::Builder::new().prefix("nmz-").tempdir().context("cannot make a temporary folder")?;
    std::fs::set_permissions(&scratch, PermissionsExt::from_mode(0o711))?;
    let scratch_path: &Path = &scratch.path().canonicalize()?;

    let status = sandbox::isolated_anew(network, |signals| {
        let outcome = signals.and_then(|signals| {
            // Or a command's `kill 0` would reach the keeper.
            setsid()?;
            capture.iter().try_for_each(dup2_stdout)?;
            supervise(scratch_path, signals, campaign)
        });
        u8::from(send(campaign, &outcome.unwrap_or_else(|error| Outcome::error(&error))).is_err())
    })?;
    ensure!(status.success(), "nmz's process for the run ended early ({status})");
    Ok(())
}
