//! Nothing is left behind, even after `kill -9`, because the process that users see does no work.
//! This front only relays signals to a forked worker, and the kernel tells the worker when the front
//! is gone.

use std::io::{self, PipeReader};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, ExitStatus};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{ForkResult, Pid, fork, setsid};

use crate::{Signals, mounts, network, reap};

#[derive(Clone, Copy, PartialEq)]
pub enum Network {
    Host,
    /// Loopback and nothing else.
    Private,
}

/// Runs `work` as process 1 of new pid, mount and IPC namespaces. If the front or the worker dies, the
/// kernel ends every process in them, and with those go the mounts and the firewall rules.
///
/// `work` returns the worker's exit code. It is given any error in setting up, to report in its own
/// way. The caller must not have started a thread.
pub fn isolated(network: Network, work: impl FnOnce(Result<Signals>) -> u8) -> Result<ExitStatus> {
    unshare(CloneFlags::CLONE_NEWPID).context("cannot make a pid namespace (`nmz doctor` may say why)")?;
    split(Signal::SIGKILL, |signals| work(enter_namespaces(network).map(|()| signals)))
}

/// Like [`isolated`], but it can be called again. The caller must have [taken over](Signals::take_over)
/// the signals.
pub fn isolated_anew(
    network: Network,
    work: impl FnOnce(Result<Signals>) -> u8 + Send,
) -> Result<ExitStatus> {
    // A thread can make only one pid namespace. This one merely waits meanwhile, and holds no lock.
    network::on_own_thread(|| isolated(network, work))
}

/// For work that changes the host. If the front dies, `work` receives SIGTERM and can clean up.
/// Otherwise like [`isolated`].
pub fn guarded(work: impl FnOnce(Result<Signals>) -> u8) -> Result<ExitStatus> {
    // In a session of its own, it outlives a kill of the front's whole process group.
    split(Signal::SIGTERM, |signals| work(setsid().map(|_| signals).map_err(Into::into)))
}

/// The status as a shell would report it.
pub fn exit_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

fn enter_namespaces(network: Network) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC).context("cannot make a mount namespace")?;
    mounts::detach_from_host()?;
    if network == Network::Private {
        network::enter_new()?.tune_loopback()?;
    }
    Ok(())
}

fn split(when_orphaned: Signal, work: impl FnOnce(Signals) -> u8) -> Result<ExitStatus> {
    let signals = Signals::take_over()?;
    let (front_alive, front_end) = io::pipe()?;
    // SAFETY: no other thread is at work, so the child may do anything.
    match unsafe { fork() }.context("cannot fork")? {
        ForkResult::Parent { child } => Ok(relay(&signals, child, when_orphaned == Signal::SIGKILL)),
        ForkResult::Child => {
            drop(front_end);
            // The name keeps `pkill nmz` from hitting the one process that can clean up.
            let prepared = prctl::set_pdeathsig(when_orphaned).and_then(|()| prctl::set_name(c"inspector"));
            if prepared.is_err() || is_closed(front_alive) {
                process::exit(2);
            }
            process::exit(work(signals).into())
        }
    }
}

fn is_closed(pipe: PipeReader) -> bool {
    poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) != Ok(0)
}

fn relay(signals: &Signals, worker: Pid, shares_terminal: bool) -> ExitStatus {
    loop {
        let received = signals.next();
        if received.signal == Signal::SIGCHLD {
            if let Some((_, status)) = reap().find(|(child, _)| *child == worker) {
                return status;
            }
        } else if !(shares_terminal && received.is_from_terminal()) {
            let nothing = libc::sigval { sival_ptr: std::ptr::null_mut() };
            // SAFETY: plain values only. If the worker has just ended, SIGCHLD comes next.
            unsafe { libc::sigqueue(worker.as_raw(), received.signal as i32, nothing) };
        }
    }
}
