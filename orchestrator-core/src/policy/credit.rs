//! The time that holds and studies may cost, so that a long program is slowed by a bounded share.

use std::time::Duration;

const OPENING: Duration = Duration::from_secs(2);
/// Each run earns this share of the time that was the program's own, and at least the least.
const SHARE: f64 = 0.25;
const LEAST: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Credit {
    earned: Duration,
    spent: Duration,
}

impl Credit {
    pub fn left(&self) -> Duration {
        (OPENING + self.earned).saturating_sub(self.spent)
    }

    /// `cost` is part of the run's `length`.
    pub fn settle(&mut self, length: Duration, cost: Duration) {
        self.earned += length.saturating_sub(cost).mul_f64(SHARE).max(LEAST);
        self.spent += cost;
    }
}
