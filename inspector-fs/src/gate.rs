//! Where an operation waits for the orchestrator.

use std::sync::Arc;

use fuser::{Request, RequestId};
use nix::errno::Errno;
use orchestrator_core::{Answer, Detail, Event, Op, Orchestrator, Outcome};
use parking_lot::Mutex;
use procfs::process::Process;
use rustc_hash::FxHashMap;

use crate::stable_path::stable_path;

/// What an operation is about to touch.
pub struct Access {
    pub op: Op,
    pub path: String,
    pub offset: u64,
    pub length: u64,
}

impl Access {
    pub fn range(self, offset: u64, length: u64) -> Self {
        Self { offset, length, ..self }
    }
}

struct Held {
    caller: u32,
    resume: Box<dyn FnOnce(nix::Result<()>) + Send>,
}

pub struct Gate {
    orchestrator: Arc<dyn Orchestrator>,
    node: String,
    held: Arc<Mutex<FxHashMap<RequestId, Held>>>,
}

impl Gate {
    pub fn new(orchestrator: Arc<dyn Orchestrator>, node: String) -> Self {
        Self { orchestrator, node, held: Arc::default() }
    }

    /// Calls `proceed`, now or later, with `data` or with the error that the operation must return.
    /// `data` is copied only if the operation is held.
    pub fn pass(
        &self,
        request: &Request,
        Access { op, path, offset, length }: Access,
        data: &[u8],
        proceed: impl FnOnce(nix::Result<&[u8]>) + Send + 'static,
    ) {
        let detail = Detail::File { path: &path, offset, length };
        match self.orchestrator.submit(&Event { node: &self.node, op, target: &stable_path(&path), detail }) {
            Answer::Now(outcome) => proceed(permission(&outcome).map(|()| data)),
            Answer::Later(slot) => {
                let (id, data, held) = (request.request_id(), data.to_vec(), Arc::clone(&self.held));
                let resume =
                    Box::new(move |permission: nix::Result<()>| proceed(permission.map(|()| &data[..])));
                held.lock().insert(id, Held { caller: request.pid(), resume });
                slot.fill(move |outcome| {
                    let operation = held.lock().remove(&id);
                    if let Some(operation) = operation {
                        (operation.resume)(permission(&outcome));
                    }
                });
            }
        }
    }

    /// A killed process cannot die until its request is answered, so its operation is abandoned.
    /// Any other signal leaves the hold alone, as a slow disk would. Returns whether it is still held.
    pub fn interrupt(&self, id: RequestId) -> bool {
        let mut held = self.held.lock();
        let Some(operation) = held.get(&id) else { return false };
        if !is_being_killed(operation.caller) {
            return true;
        }
        if let Some(operation) = held.remove(&id) {
            (operation.resume)(Err(Errno::EINTR));
        }
        false
    }
}

fn permission(outcome: &Outcome) -> nix::Result<()> {
    if *outcome == Outcome::Fail { Err(Errno::EIO) } else { Ok(()) }
}

/// The kernel turns every fatal signal into a pending SIGKILL for each thread.
fn is_being_killed(thread: u32) -> bool {
    let status = Process::new(thread as i32).and_then(|thread| thread.status());
    status.is_ok_and(|status| status.sigpnd & (1 << (libc::SIGKILL - 1)) != 0)
}
