//! Torn read: the reader of a sequence lock checks that the version has not changed, but not that it is
//! even. A read that falls wholly inside a write returns the new bid with the old ask.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

#[derive(Default)]
struct Quote {
    version: AtomicU64,
    bid: AtomicU64,
    ask: AtomicU64,
}

impl Quote {
    /// Only one thread may write at a time.
    fn write(&self, bid: u64, ask: u64) {
        self.version.fetch_add(1, SeqCst);
        self.bid.store(bid, SeqCst);
        self.ask.store(ask, SeqCst);
        self.version.fetch_add(1, SeqCst);
    }

    fn try_read(&self) -> Option<(u64, u64)> {
        let version = self.version.load(SeqCst);
        if cfg!(fixed) && version % 2 == 1 {
            return None;
        }
        let prices = (self.bid.load(SeqCst), self.ask.load(SeqCst));
        (self.version.load(SeqCst) == version).then_some(prices)
    }
}

fn main() {
    let quote = Quote::default();
    quote.write(100, 101);
    thread::scope(|scope| {
        scope.spawn(|| (1..=3).for_each(|tick| quote.write(100 + 5 * tick, 101 + 5 * tick)));
        scope.spawn(|| {
            if let Some((bid, ask)) = quote.try_read() {
                assert!(bid < ask, "crossed quote: bid {bid}, ask {ask}");
            }
        });
    });
    assert_eq!(quote.try_read(), Some((115, 116)));
}
