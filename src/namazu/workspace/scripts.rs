//! Runs a workspace's scripts, and ends the inspectors that they leave behind.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, alarm};
use sandbox::{Signals, reap};

use crate::entry::exit_code;

/// From SIGTERM to SIGKILL, in seconds.
const GRACE: u32 = 5;

/// Does `work` in a second process, which is told to stop if this one is killed.
pub fn supervise(work: impl FnOnce(&Signals) -> Result<()>) -> Result<u8> {
    // What scripts start in the background then stays among the descendants of both.
    let adopt = || nix::sys::prctl::set_child_subreaper(true).context("cannot adopt orphans");
    adopt()?;
    let status = sandbox::guarded(|signals| {
        let code = exit_code(adopt().and(signals).and_then(|signals| work(&signals)).map(|()| 0));
        end_inspectors();
        code
    })?;
    end_inspectors();
    status
        .code()
        .map(|code| code as u8)
        .with_context(|| format!("nmz's second process ended early ({status})"))
}

pub struct Scripts<'a> {
    signals: &'a Signals,
    pub variables: Vec<(&'static str, OsString)>,
}

impl<'a> Scripts<'a> {
    pub fn new(signals: &'a Signals, materials: &Path, run: Option<&Path>) -> Self {
        let folders =
            [("NMZ_MATERIALS_DIR", materials)].into_iter().chain(run.map(|run| ("NMZ_WORKING_DIR", run)));
        Self { signals, variables: folders.map(|(name, folder)| (name, folder.into())).collect() }
    }

    /// Returns the exit code, or an error if nmz was told to stop. `script` may carry arguments.
    pub fn run(&self, script: &str) -> Result<u8> {
        let mut shell = crate::namazu::command("sh");
        shell.args(["-c", &format!("\"$NMZ_MATERIALS_DIR\"/{script}")]).envs(self.variables.iter().cloned());
        let child = Pid::from_raw(shell.process_group(0).spawn().context("cannot run sh")?.id() as i32);
        let mut is_stopped = false;
        loop {
            let received = self.signals.next();
            if is_stopped && (received.signal == Signal::SIGALRM || received.asks_to_stop()) {
                let _ = killpg(child, Signal::SIGKILL);
            } else if received.asks_to_stop() {
                let _ = killpg(child, Signal::SIGTERM);
                alarm::set(GRACE);
                is_stopped = true;
            } else if let Some((_, status)) = reap().filter(|(process, _)| *process == child).last() {
                ensure!(!is_stopped, "interrupted");
                return Ok(sandbox::exit_code(status));
            }
        }
    }

    /// Runs it if there is one, and fails if it does.
    pub fn require(&self, name: &str, script: Option<&str>) -> Result<()> {
        match script.map(|script| self.run(script)).transpose()? {
            None | Some(0) => Ok(()),
            Some(code) => bail!("the {name} script exited {code}"),
        }
    }
}

/// As they end, they unmount and put threads back. The scripts' other processes are the user's, who may
/// want to look at them after a failure.
fn end_inspectors() {
    let is_nmz = |process: &i32| {
        fs::read_link(format!("/proc/{process}/exe")).is_ok_and(|path| {
            ["nmz", "nmz-fs", "nmz-net", "nmz-proc"].iter().any(|name| path.ends_with(name))
                || env::current_exe().is_ok_and(|own| own == path)
        })
    };
    let left = || Vec::from_iter(inspector_proc::own_descendants().filter(is_nmz).map(Pid::from_raw));
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        for process in left() {
            let _ = kill(process, signal);
        }
        let deadline = Instant::now() + Duration::from_secs(GRACE.into());
        while !left().is_empty() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(5));
        }
    }
    reap().for_each(drop);
}
