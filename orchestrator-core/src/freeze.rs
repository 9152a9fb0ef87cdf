//! Events wait while a strike is being carried out, so that none gets in before it.

use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::holds::Holds;
use crate::{Detail, Event, Op, Ticket};

/// An event waits at most this long for a strike.
const PATIENCE: Duration = Duration::from_secs(5);

/// A strike goes by the ticket of its [`Order::Release`](crate::Order).
#[derive(Default)]
pub(crate) struct Freeze {
    /// The latest strike, until it is done.
    striking: Option<Ticket>,
    is_thawed: bool,
    /// For each strike, the events that came after its own.
    frozen: FxHashMap<Ticket, Vec<(Ticket, Op)>>,
}

impl Freeze {
    /// `ticket` is that of the event which set the strike off.
    pub fn begin(&mut self, ticket: Ticket, holds: &mut Holds, now: Duration) {
        holds.remove(ticket);
        holds.insert(ticket, now + PATIENCE);
        (self.striking, self.is_thawed) = (Some(ticket), false);
    }

    /// Holds the event if a strike is under way.
    pub fn catch(&mut self, event: &Event<'_>, holds: &mut Holds, now: Duration) -> Option<Ticket> {
        let strike = self.striking.filter(|_| can_wait(event) && !(self.is_thawed && thaws(event.op)))?;
        let ticket = holds.add(now + PATIENCE);
        self.frozen.entry(strike).or_default().push((ticket, event.op));
        Some(ticket)
    }

    /// `ticket` need not be a strike's.
    pub fn end(&mut self, ticket: Ticket, holds: &mut Holds, now: Duration) {
        self.striking.take_if(|striking| *striking == ticket);
        self.frozen.remove(&ticket).into_iter().flatten().for_each(|(event, _)| holds.hasten(event, now));
    }

    pub fn thaw(&mut self, holds: &mut Holds, now: Duration) {
        self.is_thawed = true;
        let thawed = self.frozen.values().flatten().filter(|(_, op)| thaws(*op));
        thawed.for_each(|(event, _)| holds.hasten(*event, now));
    }
}

/// A call of sync(2) still waits: it holds no lock, and would take effect though its caller is dead.
fn thaws(op: Op) -> bool {
    op != Op::Sync
}

/// A crash itself waits for what the kernel does on the dying processes' behalf.
fn can_wait(event: &Event<'_>) -> bool {
    match event.detail {
        Detail::File { thread, .. } => thread != 0 && !event.op.is_minor(),
        detail => matches!(detail, Detail::Packet { .. }),
    }
}
