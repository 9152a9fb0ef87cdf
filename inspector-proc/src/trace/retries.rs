//! Finishes the system calls that only tracing has interrupted.
//!
//! To stop a thread, or to report a signal that it ignores, the kernel ends the call that it sleeps in. Most
//! calls then start again by themselves. But `epoll_wait` and its like return EINTR, and a blocking write
//! comes back short, which a program without signal handlers need not expect. Such a call is made again for
//! what is left, and followed to its end, where the program's own arguments are put back.

use std::time::Instant;

use super::{Inspector, ptrace, waits};
use crate::code::Registers;

pub struct Retry {
    /// As the interrupted call left them.
    original: Registers,
    /// When it was first interrupted.
    since: Instant,
    pub stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Prepared,
    Entered,
    /// It was interrupted again, and the stop that deals with that comes next.
    Ended,
}

impl Inspector {
    /// For a thread that has stopped for `signal`, or with `None` for the tracer.
    pub(super) fn keep_calling(&mut self, id: i32, signal: Option<i32>) {
        let earlier = self.family.thread(id).retry.take();
        let prepared =
            earlier.as_ref().filter(|retry| retry.stage == Stage::Prepared).map(|retry| retry.original);
        let Some(original) = prepared.or_else(|| Registers::get(id).ok()).filter(Registers::is_cut_short)
        else {
            return;
        };
        let since = earlier.map_or_else(Instant::now, |retry| retry.since);
        let _ =
            match original.rest_of_call(since.elapsed()).filter(|_| !self.family.process_of(id).is_leaving) {
                _ if signal.is_some_and(|signal| waits::catches(id, signal)) => original.set(id),
                None => original.restarted().set(id),
                Some(rest) => {
                    self.family.thread(id).retry = Some(Retry { original, since, stage: Stage::Prepared });
                    rest.set(id)
                }
            };
    }

    /// For a thread that has stopped on its way into or out of the call.
    pub(super) fn follow_call(&mut self, id: i32) -> Option<()> {
        let thread = self.family.thread(id);
        let retry = thread.retry.as_mut()?;
        if std::mem::replace(&mut retry.stage, Stage::Entered) == Stage::Prepared {
            return Some(());
        }
        let retry = thread.retry.take()?;
        let rest = Registers::get(id).ok()?;
        retry.original.finished_by(rest).set(id).ok()?;
        if rest.is_cut_short() || rest.will_restart() {
            thread.retry = Some(Retry { stage: Stage::Ended, ..retry });
            ptrace::interrupt(id);
        }
        Some(())
    }
}
