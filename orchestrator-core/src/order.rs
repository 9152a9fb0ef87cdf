//! What the scheduler asks of its owner.

use crate::{Class, Strike, Ticket, Trigger};

/// What only the scheduler's owner can do, in the order given.
#[derive(Debug, PartialEq)]
pub enum Order {
    /// `origin` is the node of the event that set it off.
    Shell {
        script: String,
        origin: Option<String>,
    },
    /// It lasts until `outage` is lifted.
    Strike {
        strike: Strike,
        origin: Option<String>,
        outage: Option<Ticket>,
    },
    Lift(Ticket),
    /// This event has waited for the strikes before, and can be [let go](crate::Scheduler::unhold).
    Release(Ticket),
    /// Note what a crash at this event could leave. The event is not held, so do it at once.
    Survey {
        class: Class,
        nth: u64,
        /// Of a write.
        length: u64,
    },
    /// A watcher has failed the run.
    Object {
        reason: String,
        event: Box<Trigger>,
    },
    /// A file operation or a function of this node is being failed, so the node may give up.
    Excuse {
        node: String,
    },
}
