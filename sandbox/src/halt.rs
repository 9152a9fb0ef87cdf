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
    let mut stopped = BTreeSet::new();
    loop {
        let known = stopped.len();
        let others = all_processes().into_iter().flatten().flatten().filter(|process| process.pid != 1);
        for thread in others.flat_map(|process| process.tasks().into_iter().flatten().flatten()) {
            // Each by itself: a thread that waits for a held operation would not pass the stop on.
            if is_target(thread.tid) && stopped.insert((thread.pid, thread.tid)) {
                // SAFETY: plain values only.
                unsafe { libc::syscall(libc::SYS_tgkill, thread.pid, thread.tid, libc::SIGSTOP) };
            }
        }
        if stopped.len() == known {
            break;
        }
    }
    let processes: BTreeSet<i32> = stopped.into_iter().map(|(process, _)| process).collect();
    for process in &processes {
        let _ = kill(Pid::from_raw(*process), Signal::SIGKILL);
    }
    Dying(processes)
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
