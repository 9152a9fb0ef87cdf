//! Where an operation, or its reply, waits for the orchestrator.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fuser::{Request, RequestId};
use nix::errno::Errno;
use orchestrator_core::{
    Answer, Detail, Event, FileError, Op, Orchestrator, Outcome, Slot, Ticket, stable_path,
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::caller::{Caller, Callers};
use crate::power::SECTOR;
use crate::reply::{Refuse, Reply};

/// The answer to a killed caller.
pub const ABANDONED: Errno = Errno::EINTR;

/// What an operation is about to touch.
pub struct Access {
    pub op: Op,
    pub path: String,
    pub offset: u64,
    pub length: u64,
    /// Mapped pages are being written back. The thread that set that off need not have changed them,
    /// and they outlive it.
    pub by_kernel: bool,
}

impl Access {
    pub fn new(op: Op, path: String) -> Self {
        Self { op, path, offset: 0, length: 0, by_kernel: false }
    }

    pub fn range(self, offset: u64, length: u64) -> Self {
        Self { offset, length, ..self }
    }
}

/// An operation that has passed the gate.
pub struct Passage<'a> {
    pub caller: Caller,
    /// What to write, or the error to return instead.
    pub data: nix::Result<&'a [u8]>,
}

/// Takes the outcome, or `None` if the caller was killed while it waited.
type Resume = Box<dyn FnOnce(Option<Outcome>) + Send>;

pub struct Gate {
    orchestrator: Arc<dyn Orchestrator>,
    node: String,
    callers: Mutex<Callers>,
    held: Mutex<FxHashMap<RequestId, (Caller, Resume)>>,
    /// Asking whether a caller is being killed takes longer than most operations, so only then is it asked.
    is_crashing: AtomicBool,
}

/// While it lives, no operation of a killed caller happens.
#[must_use]
pub struct Abandonment<'a>(&'a Gate);

/// Sends a reply, once the orchestrator allows that too.
pub struct Exit<R> {
    pub reply: R,
    report: Option<(Arc<Gate>, RequestId, Caller, Op, Ticket)>,
}

impl Gate {
    pub fn new(orchestrator: Arc<dyn Orchestrator>, node: String) -> Arc<Self> {
        let (callers, held, is_crashing) = Default::default();
        Arc::new(Self { orchestrator, node, callers, held, is_crashing })
    }

    pub fn watches_reads_of(&self, path: &str) -> bool {
        self.orchestrator.watches(&self.node, Op::Read, &stable_path(path))
    }

    /// Calls `proceed`, now or later. `data` is copied only if the operation is held.
    pub fn pass<R: Refuse>(
        self: &Arc<Self>,
        request: &Request,
        Access { op, path, offset, length, by_kernel }: Access,
        data: &[u8],
        reply: R,
        proceed: impl FnOnce(Passage<'_>, Exit<R>) + Send + 'static,
    ) {
        let (id, caller) =
            (request.request_id(), self.callers.lock().identify(if by_kernel { 0 } else { request.pid() }));
        let carry_out = move |gate: &Arc<Self>, outcome: Option<Outcome>, data: &[u8]| {
            let mut exit = Exit { reply, report: None };
            let is_doomed = gate.is_crashing.load(Ordering::SeqCst) && caller.is_being_killed();
            let data = match outcome.filter(|_| !is_doomed) {
                None => Err(ABANDONED),
                Some(Outcome::Fail(error)) => Err(errno_of(error)),
                // The kernel takes no short answer for mapped pages.
                Some(Outcome::Short) if !by_kernel => Ok(first_half(data)),
                Some(Outcome::ReportDone(ticket)) => {
                    exit.report = Some((Arc::clone(gate), id, caller, op, ticket));
                    Ok(data)
                }
                Some(_) => Ok(data),
            };
            proceed(Passage { caller, data }, exit);
        };

        let detail =
            Detail::File { path: &path, offset, length, caller: caller.name(), thread: caller.thread };
        match self.orchestrator.submit(&Event { node: &self.node, op, target: &stable_path(&path), detail }) {
            Answer::Now(outcome) => carry_out(self, Some(outcome), data),
            Answer::Later(slot) => {
                let (gate, data) = (Arc::clone(self), data.to_vec());
                self.hold(slot, id, caller, Box::new(move |outcome| carry_out(&gate, outcome, &data)));
            }
        }
    }

    /// Returns once a call of sync(2), which is no request, may go ahead.
    pub fn pass_sync(&self, thread: u32) {
        let caller = self.callers.lock().identify(thread);
        let detail = Detail::File { path: "", offset: 0, length: 0, caller: caller.name(), thread };
        let (allow, allowed) = crossbeam_channel::bounded(1);
        self.orchestrator
            .submit(&Event { node: &self.node, op: Op::Sync, target: "", detail })
            .then(move |outcome| drop(allow.send(outcome)));
        let _ = allowed.recv();
    }

    fn hold(self: &Arc<Self>, slot: Slot<'_>, id: RequestId, caller: Caller, resume: Resume) {
        self.held.lock().insert(id, (caller, resume));
        let gate = Arc::clone(self);
        slot.fill(move |outcome| gate.resume(id, Some(outcome)));
    }

    fn resume(&self, id: RequestId, outcome: Option<Outcome>) {
        let held = self.held.lock().remove(&id);
        if let Some((_, resume)) = held {
            resume(outcome);
        }
    }

    /// A killed process cannot die until its request is answered, so its operation is abandoned.
    /// Any other signal leaves the hold alone, as a slow disk would. Returns whether it is still held.
    pub fn interrupt(&self, id: RequestId) -> bool {
        let Some(caller) = self.held.lock().get(&id).map(|(caller, _)| *caller) else { return false };
        let killed = caller.is_being_killed();
        if killed {
            self.resume(id, None);
        }
        !killed
    }

    /// Ends every hold, after the node's processes were sent SIGKILL. What the kernel does by itself,
    /// such as writing back their mapped pages, still happens.
    ///
    /// A request can be on its way from the kernel to its hold just now, hence the lasting effect.
    pub fn abandon(&self) -> Abandonment<'_> {
        self.is_crashing.store(true, Ordering::SeqCst);
        let held = std::mem::take(&mut *self.held.lock());
        held.into_values().for_each(|(_, resume)| resume(Some(Outcome::Proceed)));
        Abandonment(self)
    }
}

impl Drop for Abandonment<'_> {
    fn drop(&mut self) {
        self.0.is_crashing.store(false, Ordering::SeqCst);
    }
}

impl<R> Exit<R> {
    pub fn send<T: Send + 'static>(self, result: nix::Result<T>)
    where
        R: Reply<T>,
    {
        let Self { reply, report } = self;
        let Some((gate, id, caller, op, ticket)) = report else { return reply.send(result) };
        let done = Event { node: &gate.node, op, target: "", detail: Detail::Done { ticket } };
        match gate.orchestrator.submit(&done) {
            Answer::Now(_) => reply.send(result),
            Answer::Later(slot) => gate.hold(slot, id, caller, Box::new(move |_| reply.send(result))),
        }
    }
}

fn errno_of(error: FileError) -> Errno {
    match error {
        FileError::Io => Errno::EIO,
        FileError::NoSpace => Errno::ENOSPC,
        FileError::Quota => Errno::EDQUOT,
        FileError::ReadOnly => Errno::EROFS,
    }
}

/// In whole sectors if it is that long, so that a direct write stays aligned.
fn first_half(data: &[u8]) -> &[u8] {
    let half = data.len().div_ceil(2);
    &data[..if half > SECTOR as usize { half - half % SECTOR as usize } else { half }]
}
