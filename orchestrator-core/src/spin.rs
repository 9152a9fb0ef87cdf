//! Waiting without sleeping, while that pays.
//!
//! Much of the cost of an intercepted call is waking the inspector on another core. A program that
//! has just made a call often makes the next within microseconds, so the inspector looks out for it
//! before it sleeps. When that is in vain, because the program is slower or is waiting for this very
//! core, the inspector soon stops trying. An idle one costs nothing.

use std::time::{Duration, Instant};

/// A little more than a sleeping caller needs to wake and come back.
const WINDOW: Duration = Duration::from_micros(50);
/// After a vain wait the next are skipped: twice as many each time, up to 2 to this power.
const MOST_MISSES: u32 = 8;

#[derive(Default)]
pub struct Spinner {
    misses: u32,
    to_skip: u32,
}

impl Spinner {
    /// Polls briefly. `None` means that the caller should block.
    pub fn spin<T>(&mut self, mut poll: impl FnMut() -> Option<T>) -> Option<T> {
        if self.to_skip > 0 {
            self.to_skip -= 1;
            return None;
        }
        let started = Instant::now();
        while started.elapsed() < WINDOW {
            if let Some(found) = poll() {
                self.misses = self.misses.saturating_sub(1);
                return Some(found);
            }
        }
        self.to_skip = (1 << self.misses) - 1;
        self.misses = (self.misses + 1).min(MOST_MISSES);
        None
    }
}
