//! The time budget.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

#[derive(Clone, Copy)]
pub struct Deadline {
    start: Instant,
    budget: Duration,
}

impl Deadline {
    pub fn after(budget: Duration) -> Self {
        Self { start: Instant::now(), budget }
    }

    /// Half of the time that is left.
    pub fn halfway(self) -> Self {
        Self::after(self.budget.saturating_sub(self.start.elapsed()) / 2)
    }

    pub fn check(self) -> Result<()> {
        ensure!(
            self.start.elapsed() < self.budget,
            "the check ran out of its {:?} of time; record fewer operations, or spread them over more keys",
            self.budget
        );
        Ok(())
    }

    /// For hot loops, in which reading the clock would cost as much as a turn.
    pub fn check_now_and_then(self, turn: usize) -> Result<()> {
        if turn.is_multiple_of(256) { self.check() } else { Ok(()) }
    }
}
