//! Kills many processes as if at one instant.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};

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
    assert_eq!(Pid::this().as_raw(), 1, "only the first process of a pid namespace may do this");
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

/// `stopped` holds pairs of a process and a thread. Returns whether any was added.
fn stop_more(stopped: &mut BTreeSet<(i32, i32)>, is_target: impl Fn(i32) -> bool) -> bool {
    let known = stopped.len();
    let others = all_processes().into_iter().flatten().flatten().filter(|process| process.pid != 1);
    for thread in others.flat_map(|process| process.tasks().into_iter().flatten().flatten()) {
        // Each by itself: a thread that waits for a held operation would not pass the stop on.
        if is_target(thread.tid) && stopped.insert((thread.pid, thread.tid)) {
            // SAFETY: plain values only.
            unsafe { libc::syscall(libc::SYS_tgkill, thread.pid, thread.tid, libc::SIGSTOP) };
        }
    }
    stopped.len() > known
}

impl Dying {
    /// Returns once all have closed their files and written back their mapped pages.
    pub fn wait(self) {
        for process in self.0 {
            // SAFETY: plain values only.
            if let Ok(pidfd) = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, process, 0) }) {
                // SAFETY: the descriptor is new.
                let pidfd = unsafe { OwnedFd::from_raw_fd(pidfd as RawFd) };
                while poll(&mut [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)
                    == Err(Errno::EINTR)
                {}
            }
        }
    }
}
