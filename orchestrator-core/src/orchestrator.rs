//! What an inspector sees of the core, in its own process or behind the socket.

use std::collections::BTreeSet;

use parking_lot::MappedMutexGuard;
use rustc_hash::FxHashMap;

use crate::{Event, Op, Outcome, Report, Ticket};

pub trait Orchestrator: Send + Sync {
    /// Asks what to do with an event. The caller's thread does the deciding where it can.
    fn submit(&self, event: &Event<'_>) -> Answer<'_>;

    /// Whether such events could ever be acted on. If not, an inspector may save itself seeing them.
    fn watches(&self, _node: &str, _op: Op, _target: &str) -> bool {
        true
    }

    /// The places in the code that rules name. Only there is [`Op::Reach`] an event.
    fn places(&self) -> BTreeSet<String> {
        BTreeSet::new()
    }

    /// Whether a rule still waits for such an event in this phase of the run, or for a function's in any.
    fn awaits(&self, _event: &Event<'_>) -> bool {
        true
    }

    /// Releases everything that is held, and lets later events pass.
    fn calm(&self);

    fn seed(&self) -> u64;

    fn report(&self) -> Report;
}

#[must_use]
pub enum Answer<'a> {
    Now(Outcome),
    Later(Slot<'a>),
}

impl Answer<'_> {
    /// For callers to whom it costs nothing to treat both answers alike.
    pub fn then(self, resume: impl FnOnce(Outcome) + Send + 'static) {
        match self {
            Self::Now(outcome) => resume(outcome),
            Self::Later(slot) => slot.fill(resume),
        }
    }

    /// For an orchestrator that stands in front of another, and has the last word.
    pub fn map(self, change: impl FnOnce(Outcome) -> Outcome + Send + 'static) -> Self {
        match self {
            Self::Now(outcome) => Self::Now(change(outcome)),
            Self::Later(mut slot) => {
                slot.change = Some(match slot.change {
                    None => Box::new(change),
                    Some(earlier) => Box::new(move |outcome| change(earlier(outcome))),
                });
                Self::Later(slot)
            }
        }
    }
}

pub(crate) type Resume = Box<dyn FnOnce(Outcome) + Send>;
pub(crate) type Waiting = FxHashMap<Ticket, Resume>;

/// The place for what continues a held event. It keeps the orchestrator locked, so that the release
/// cannot come first: fill it at once.
#[must_use]
pub struct Slot<'a> {
    waiting: MappedMutexGuard<'a, Waiting>,
    ticket: Ticket,
    change: Option<Box<dyn FnOnce(Outcome) -> Outcome + Send>>,
}

impl<'a> Slot<'a> {
    pub(crate) fn new(waiting: MappedMutexGuard<'a, Waiting>, ticket: Ticket) -> Self {
        Self { waiting, ticket, change: None }
    }

    /// `resume` runs once, on another thread, in the order of release. Later releases wait for it.
    pub fn fill(mut self, resume: impl FnOnce(Outcome) + Send + 'static) {
        let resume: Resume = match self.change {
            None => Box::new(resume),
            Some(change) => Box::new(move |outcome| resume(change(outcome))),
        };
        self.waiting.insert(self.ticket, resume);
    }
}
