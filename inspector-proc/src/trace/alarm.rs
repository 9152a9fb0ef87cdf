//! Ends the tracer's `waitid`, which has no timeout and waits for no descriptor.
//!
//! A timer sends the thread a signal. One that came just before the call would be lost, so it repeats.

use std::io;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal, sigaction};
use nix::sys::time::TimeSpec;
use nix::unistd::gettid;

const REPEAT: Duration = Duration::from_micros(200);

/// The kernel's id of a timer. Unlike nix's, it can be set from any thread without a lock.
pub struct Alarm(i32);

impl Alarm {
    /// For the calling thread.
    pub fn new() -> io::Result<Self> {
        extern "C" fn wake(_: i32) {}
        let notify =
            SigevNotify::SigevThreadId { signal: Signal::SIGURG, thread_id: gettid().as_raw(), si_value: 0 };
        let (event, mut id) = (SigEvent::new(notify).sigevent(), 0i32);
        // SAFETY: the handler does nothing, and both pointers are to what the kernel expects.
        unsafe {
            sigaction(
                Signal::SIGURG,
                &SigAction::new(SigHandler::Handler(wake), SaFlags::empty(), SigSet::empty()),
            )?;
            Errno::result(libc::syscall(libc::SYS_timer_create, libc::CLOCK_MONOTONIC, &event, &raw mut id))?;
        }
        SigSet::from(Signal::SIGURG).thread_unblock()?;
        Ok(Self(id))
    }

    pub fn set(&self, after: Option<Duration>) {
        let first = after.map_or(Duration::ZERO, |after| after.max(Duration::from_nanos(1)));
        let [it_interval, it_value] = [REPEAT, first].map(|time| *TimeSpec::from(time).as_ref());
        // SAFETY: the kernel only reads the setting. With a valid id it cannot fail.
        unsafe {
            libc::syscall(
                libc::SYS_timer_settime,
                self.0,
                0,
                &libc::itimerspec { it_interval, it_value },
                0usize,
            )
        };
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // SAFETY: a plain value.
        unsafe { libc::syscall(libc::SYS_timer_delete, self.0) };
    }
}
