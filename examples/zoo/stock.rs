//! Check-then-act: `reserve` checks the stock under the lock and takes from it under the lock again, so
//! two orders can both get the last item.

use std::sync::Mutex;
use std::thread;

struct Shelf {
    left: Mutex<i32>,
}

impl Shelf {
    #[cfg(not(fixed))]
    fn reserve(&self, wanted: i32) -> bool {
        if *self.left.lock().unwrap() < wanted {
            return false;
        }
        *self.left.lock().unwrap() -= wanted;
        true
    }

    #[cfg(fixed)]
    fn reserve(&self, wanted: i32) -> bool {
        let mut left = self.left.lock().unwrap();
        if *left < wanted {
            return false;
        }
        *left -= wanted;
        true
    }
}

fn main() {
    let shelf = Shelf { left: Mutex::new(3) };
    assert!(shelf.reserve(2));
    let accepted = thread::scope(|scope| {
        let online = scope.spawn(|| shelf.reserve(1));
        let in_store = shelf.reserve(1);
        [in_store, online.join().unwrap()]
    });
    assert_ne!(accepted[0], accepted[1], "exactly one order gets the last item");
}
