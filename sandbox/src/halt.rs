//! Stops or kills many processes as if at one instant.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::thread;

use anyhow::Context;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::all_processes;

/// Processes that were sent SIGKILL.
#[must_use]
pub struct Dying(BTreeSet<i32>);

/// Kills every other process of this pid namespace that has a thread for which `is_target` holds.
///
/// All are stopped first. Otherwise a shell could see its child die, and go on to acknowledge what
/// the child never did.
pub fn halt(is_target: impl Fn(i32) -> bool) -> Dying {
    let (mut stopped, mut killed) = (BTreeSet::new(), BTreeSet::new());
    // A fork that is under way ends only with the kill, so the last look comes after that.
    while stop_more(&mut stopped, &is_target) {
        while stop_more(&mut stopped, &is_target) {}
        for (process, _) in stopped.iter().filter(|(process, _)| killed.insert(*process)) {
            let _ = kill(Pid::from_raw(*process), Signal::SIGKILL);
        }
    }
    Dying(killed)
}

/// Stops the same processes as [`halt`] would kill.
pub fn pause(is_target: impl Fn(i32) -> bool) {
    let mut stopped = BTreeSet::new();
    while stop_more(&mut stopped, &is_target) {}
}

pub fn resume(is_target: impl Fn(i32) -> bool) {
    for (process, _) in threads().filter(|(_, thread)| is_target(*thread)) {
        let _ = kill(Pid::from_raw(process), Signal::SIGCONT);
    }
}

/// Each thread of the other processes of this pid namespace, after its process.
fn threads() -> impl Iterator<Item = (i32, i32)> {
    assert_eq!(Pid::this().as_raw(), 1, "only the first process of a pid namespace may do this");
    let others = all_processes().into_iter().flatten().flatten().filter(|process| process.pid != 1);
    others
        .flat_map(|process| process.tasks().into_iter().flatten().flatten())
        .map(|thread| (thread.pid, thread.tid))
}

/// `stopped` holds pairs of a process and a thread. Returns whether any was added.
fn stop_more(stopped: &mut BTreeSet<(i32, i32)>, is_target: impl Fn(i32) -> bool) -> bool {
    let known = stopped.len();
    for (process, thread) in threads() {
        // Each by itself: a thread that waits for a held operation would not pass the stop on.
        if is_target(thread) && stopped.insert((process, thread)) {
            // SAFETY: plain values only.
            unsafe { libc::syscall(libc::SYS_tgkill, process, thread, libc::SIGSTOP) };
        }
    }
    stopped.len() > known
}

impl Dying {
    /// Returns once all have closed their files and written back their mapped pages.
    pub fn wait(self) {
        self.0.into_iter().flat_map(open_process).for_each(await_end);
    }
}

/// Calls `notify`, on another thread, once a process that need not be a child has ended.
pub fn when_ended(process: i32, notify: impl FnOnce() + Send + 'static) -> anyhow::Result<()> {
    let process = open_process(process).with_context(|| format!("cannot watch process {process}"))?;
    thread::spawn(move || {
        await_end(process);
        notify();
    });
    Ok(())
}

fn open_process(process: i32) -> nix::Result<OwnedFd> {
    // SAFETY: plain values only, and the descriptor is new.
    unsafe {
        Errno::result(libc::syscall(libc::SYS_pidfd_open, process, 0))
            .map(|pidfd| OwnedFd::from_raw_fd(pidfd as RawFd))
    }
}

fn await_end(process: OwnedFd) {
    while poll(&mut [PollFd::new(process.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE) == Err(Errno::EINTR)
    {
    }
}
