//! Signals as messages, and the children whose ends they announce.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::thread;

use anyhow::Result;
use nix::errno::Errno;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

pub struct Signals(SignalFd);

#[derive(Clone, Copy)]
pub struct Received {
    pub signal: Signal,
    code: i32,
}

impl Received {
    pub fn asks_to_stop(self) -> bool {
        matches!(self.signal, Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP | Signal::SIGQUIT)
    }

    /// Whether the front process passed it on. Signals sent to a whole process group are not.
    pub fn is_relayed(self) -> bool {
        self.code == libc::SI_QUEUE
    }

    /// A terminal sends these to the whole foreground process group.
    pub(crate) fn is_from_terminal(self) -> bool {
        self.code == libc::SI_KERNEL
            && matches!(self.signal, Signal::SIGINT | Signal::SIGQUIT | Signal::SIGWINCH)
    }
}

impl Signals {
    /// Takes over SIGCHLD and the signals that users send. Call it before any thread is started.
    pub fn take_over() -> Result<Self> {
        use Signal::*;
        let mut set = SigSet::from_iter([
            SIGCHLD, SIGINT, SIGTERM, SIGQUIT, SIGHUP, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH,
        ]);
        set.thread_block()?;
        // SAFETY: no handler function is installed.
        unsafe {
            // Were it ignored, the kernel would discard children's exit statuses.
            signal(SIGCHLD, SigHandler::SigDfl)?;
            // Under nohup it must stay ignored.
            if matches!(signal(SIGHUP, SigHandler::SigDfl)?, SigHandler::SigIgn) {
                signal(SIGHUP, SigHandler::SigIgn)?;
                set.remove(SIGHUP);
            }
        }
        Ok(Self(SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC)?))
    }

    pub fn next(&self) -> Received {
        loop {
            match self.0.read_signal() {
                Ok(Some(info)) => {
                    let signal =
                        Signal::try_from(info.ssi_signo as i32).expect("only named signals were asked for");
                    return Received { signal, code: info.ssi_code };
                }
                Ok(None) | Err(Errno::EINTR) => {}
                Err(errno) => panic!("cannot read signals: {errno}"),
            }
        }
    }

    /// Hands each signal to `deliver`, on a thread of its own.
    pub fn watch(self, mut deliver: impl FnMut(Received) + Send + 'static) {
        thread::spawn(move || {
            loop {
                deliver(self.next());
            }
        });
    }
}

/// The children that have ended, orphans included. Call it on the thread that starts children:
/// `Command::spawn` panics if another reaps a child that failed to start.
pub fn reap() -> impl Iterator<Item = (Pid, ExitStatus)> {
    std::iter::from_fn(|| {
        let mut status = 0;
        // SAFETY: `status` is valid to write. nix's wrapper fails on real-time signals.
        let child = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) };
        (child > 0).then(|| (Pid::from_raw(child), ExitStatus::from_raw(status)))
    })
}
