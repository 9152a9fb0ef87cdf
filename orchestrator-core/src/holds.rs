//! What is being held, and until when.

use std::collections::BTreeSet;
use std::time::Duration;

use rustc_hash::FxHashMap;

/// Names a held event or an outage. Tickets rise, so they also order those with equal deadlines.
pub type Ticket = u64;

/// The deadline of what only an event or a command ends.
pub(crate) const NEVER: Duration = Duration::MAX;

#[derive(Default)]
pub(crate) struct Holds {
    in_order: BTreeSet<(Duration, Ticket)>,
    deadlines: FxHashMap<Ticket, Duration>,
    last_ticket: Ticket,
}

impl Holds {
    pub fn new_ticket(&mut self) -> Ticket {
        self.last_ticket += 1;
        self.last_ticket
    }

    pub fn add(&mut self, deadline: Duration) -> Ticket {
        let ticket = self.new_ticket();
        self.insert(ticket, deadline);
        ticket
    }

    pub fn insert(&mut self, ticket: Ticket, deadline: Duration) {
        self.in_order.insert((deadline, ticket));
        self.deadlines.insert(ticket, deadline);
    }

    /// Returns its deadline, if it was still held.
    pub fn remove(&mut self, ticket: Ticket) -> Option<Duration> {
        let deadline = self.deadlines.remove(&ticket)?;
        self.in_order.remove(&(deadline, ticket));
        Some(deadline)
    }

    pub fn hasten(&mut self, ticket: Ticket, latest: Duration) {
        if let Some(deadline) = self.remove(ticket) {
            self.insert(ticket, deadline.min(latest));
        }
    }

    pub fn contains(&self, ticket: Ticket) -> bool {
        self.deadlines.contains_key(&ticket)
    }

    pub fn first(&self) -> Option<(Duration, Ticket)> {
        self.in_order.first().copied()
    }
}
