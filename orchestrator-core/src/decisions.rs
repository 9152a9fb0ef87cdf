//! What the policy has decided: kept as rules, and cut short where the run stands still.

use std::time::Duration;

use crate::holds::Holds;
use crate::policy::Lull;
use crate::{Action, Dice, Fired, Rule, Ticket};

/// That many rules take about 50 MB.
const MOST: usize = 50_000;

#[derive(Default)]
pub(crate) struct Decisions {
    pub made: Vec<Fired>,
    pub unrecorded: u64,
    /// The holds that a lull may end, each with its index, the latest last.
    yielding: Vec<(Ticket, usize)>,
    /// When one of them last began or was ended.
    last_change: Duration,
}

impl Decisions {
    pub fn add(&mut self, rule: Rule, now: Duration) {
        if self.made.len() == MOST {
            return self.unrecorded += 1;
        }
        self.made.push(Fired { rule, times: 1, was_awaited: false, at: now.as_micros() as u64 });
    }

    /// Lets a lull end the hold that was added last.
    pub fn let_yield(&mut self, ticket: Ticket, now: Duration) {
        self.yielding.push((ticket, self.made.len() - 1 + self.unrecorded as usize));
        self.last_change = now;
    }

    pub fn forget(&mut self, ticket: Ticket) {
        self.yielding.retain(|(held, _)| *held != ticket);
    }

    pub fn deadline(&self, lull: Lull) -> Option<Duration> {
        self.yielding.last().map(|_| lull.since.max(self.last_change) + lull.patience)
    }

    /// Ends the hold that the lottery draws, or else the latest, which is the likeliest to be in the way. Its rule
    /// gets the length that it really had.
    pub fn relent(&mut self, lull: Lull, holds: &mut Holds, now: Duration) {
        let Some(latest) = self.yielding.len().checked_sub(1) else { return };
        let drawn = lull.lottery.map(|seed| Dice::new(seed).fork(latest as u64).below(latest as u64 + 1));
        let (ticket, index) = self.yielding.remove(drawn.map_or(latest, |drawn| drawn as usize));
        if let Some(Fired { rule, at, .. }) = self.made.get_mut(index) {
            rule.action = Action::Hold(Duration::from_micros(now.as_micros() as u64 - *at));
        }
        holds.hasten(ticket, now);
        self.last_change = now;
    }
}
