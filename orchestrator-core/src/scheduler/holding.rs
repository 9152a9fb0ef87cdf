//! Held events and outages, from their start to their release.

use std::time::Duration;

use super::{Phase, Scheduler};
use crate::holds::NEVER;
use crate::{Order, Span, Strike, Ticket};

impl Scheduler {
    pub(super) fn hold(&mut self, time: Duration, observers: &[usize]) -> Ticket {
        self.tally.held += 1;
        let ticket = self.holds.add(self.now + time);
        self.rulebook.note_held(observers, ticket, &self.holds);
        ticket
    }

    /// Orders the strike that a held event was waiting for, if there is one.
    pub(super) fn spring(&mut self, ticket: Ticket) -> bool {
        let poised = self.poised.remove(&ticket).filter(|_| self.phase != Phase::Quiet);
        poised.and_then(|(index, node)| self.order_strikes([index], &node, Some(ticket))).is_some()
    }

    /// Returns the ticket that is released once they are done, if there are any: `held`, or a new one.
    pub(super) fn order_strikes(
        &mut self,
        rules: impl IntoIterator<Item = usize>,
        origin: &str,
        held: Option<Ticket>,
    ) -> Option<Ticket> {
        let mut rules = rules.into_iter().peekable();
        rules.peek()?;
        rules.for_each(|index| self.order_strike(index, Some(origin)));
        let ticket = held.unwrap_or_else(|| self.holds.new_ticket());
        self.freeze.begin(ticket, &mut self.holds, self.now);
        self.orders.push_back(Order::Release(ticket));
        Some(ticket)
    }

    fn order_strike(&mut self, index: usize, origin: Option<&str>) {
        let Some(strike) = self.rulebook.rule(index).as_strike() else { return };
        let outage = self.admit(&strike, self.now);
        outage.into_iter().for_each(|outage| self.rulebook.note_waiting(index, outage, &self.holds));
        self.orders.push_back(Order::Strike { strike, origin: origin.map(str::to_owned), outage });
    }

    /// Counts a strike, and times the outage that it causes.
    pub fn admit(&mut self, strike: &Strike, now: Duration) -> Option<Ticket> {
        self.advance(now);
        self.tally.count_blow(&strike.blow);
        let outage = self.holds.add(match strike.span {
            Span::Instant => return None,
            Span::For(time) => now + time,
            Span::Open => NEVER,
        });
        self.outages.insert(outage);
        Some(outage)
    }

    pub(super) fn end_waits(&mut self, rules: &[usize], at: Duration) {
        for index in rules {
            let waiting = self.rulebook.take_waiting(*index, &self.holds);
            waiting.into_iter().for_each(|ticket| self.holds.hasten(ticket, at));
        }
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        let hold = self.holds.first().map(|(deadline, _)| deadline).filter(|deadline| *deadline != NEVER);
        hold.into_iter().chain(self.rulebook.next_alarm()).chain(self.end_of_patience()).min()
    }

    fn end_of_patience(&self) -> Option<Duration> {
        self.decisions.as_ref()?.deadline(self.policy.lull()?)
    }

    /// The next event or outage to end, by deadline and then by arrival. Orders may come of it.
    pub fn pop_due(&mut self, now: Duration) -> Option<Ticket> {
        if self.next_deadline()? > now {
            return None;
        }
        self.advance(now);
        if let Some(lull) =
            self.policy.lull().filter(|_| self.end_of_patience().is_some_and(|end| end <= now))
        {
            self.decisions.iter_mut().for_each(|decisions| decisions.relent(lull, &mut self.holds, now));
        }
        while let Some(hits) = self.rulebook.ring(now) {
            self.end_waits(&hits.awaited_by, now);
            self.fire(&hits.due, None).0.into_iter().for_each(|index| self.order_strike(index, None));
        }
        loop {
            let (_, ticket) = self.holds.first().filter(|(deadline, _)| *deadline <= now)?;
            if !self.spring(ticket) {
                return self.pop_early(now);
            }
        }
    }

    /// Like [`Self::pop_due`], but without waiting for the deadline.
    pub fn pop_early(&mut self, now: Duration) -> Option<Ticket> {
        let (_, ticket) = self.holds.first()?;
        self.unhold(ticket, now);
        Some(ticket)
    }

    pub fn unhold(&mut self, ticket: Ticket, now: Duration) {
        self.advance(now);
        self.holds.remove(ticket);
        self.poised.remove(&ticket);
        self.decisions.iter_mut().for_each(|decisions| decisions.forget(ticket));
        self.census.note_release(ticket, now);
        self.recorder.iter_mut().for_each(|recorder| recorder.note_release(ticket, now));
        self.freeze.end(ticket, &mut self.holds, now);
        if self.outages.remove(&ticket) {
            self.orders.push_back(Order::Lift(ticket));
        }
    }

    /// Lets later events go on without waiting for the strikes under way.
    pub fn thaw(&mut self, now: Duration) {
        self.freeze.thaw(&mut self.holds, now);
    }
}
