//! Waiting without sleeping, while that pays.
//!
//! Most of the cost of an intercepted call is waking the inspector on another core. A program that
//! has just made a call often makes the next within microseconds, so the inspector looks out for it
//! before it sleeps. A program that does not is soon left alone, and an idle one costs nothing.

use std::thread;
use std::time::{Duration, Instant};

/// A little more than a sleeping caller needs to wake and come back.
const WINDOW: Duration = Duration::from_micros(100);
/// After each vain wait in a row twice as many are skipped, up to 2 to this power.
const MOST_MISSES: u32 = 6;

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
        loop {
            if let Some(found) = poll() {
                self.misses = 0;
                return Some(found);
            }
            if started.elapsed() > WINDOW {
                self.to_skip = (1 << self.misses) - 1;
                self.misses = (self.misses + 1).min(MOST_MISSES);
                return None;
            }
            // The program may be waiting for this very core.
            thread::yield_now();
        }
    }
}
