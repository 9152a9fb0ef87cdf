//! Starting runs, and cancelling them.

use std::collections::HashMap;
use std::fs::File;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use crate::run::{self, Job, Outcome};
use crate::wire;

/// Cancels the runs under way and all later ones, from any thread.
#[derive(Clone, Default)]
pub struct Interrupt(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    raised: bool,
    /// The socket of each run, by its process id.
    running: HashMap<u32, UnixStream>,
}

impl Interrupt {
    pub fn raise(&self) {
        let mut state = self.0.lock();
        state.raised = true;
        for socket in state.running.values() {
            let _ = socket.shutdown(Shutdown::Write);
        }
    }

    pub(crate) fn is_raised(&self) -> bool {
        self.0.lock().raised
    }
}

/// Returns once nothing is left of the run.
pub(crate) fn perform(job: &Job, interrupt: &Interrupt) -> Outcome {
    try_perform(job, interrupt).unwrap_or_else(|error| Outcome::error(&error))
}

fn try_perform(job: &Job, interrupt: &Interrupt) -> Result<Outcome> {
    let (socket, theirs) = UnixStream::pair()?;
    let capture =
        job.captures.then(tempfile::tempfile).transpose().context("cannot make a temporary file")?;
    // Unlike its path, this link still leads to the running binary after a rebuild.
    let mut child = Command::new("/proc/self/exe")
        .arg0("nmz")
        .arg(run::SUBCOMMAND)
        .stdin(OwnedFd::from(theirs))
        .stdout(capture.as_ref().map(File::try_clone).transpose()?.map_or_else(Stdio::null, Stdio::from))
        .spawn()
        .context("cannot start a run")?;

    let outcome = wire::send(&socket, job).and_then(|()| {
        interrupt.0.lock().running.insert(child.id(), socket.try_clone()?);
        if interrupt.is_raised() {
            interrupt.raise();
        }
        wire::receive(&socket)
    });
    interrupt.0.lock().running.remove(&child.id());
    drop(socket);
    let status = child.wait()?;
    let outcome = outcome.with_context(|| format!("nmz's process for the run ended early ({status})"))?;
    Ok(Outcome { capture, ..outcome })
}
