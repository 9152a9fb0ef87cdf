//! Lost wake-up: the receiver finds no value and then registers itself. A sender that comes in between
//! finds nobody to wake, and the receiver stays parked for ever.

use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};

#[derive(Default)]
struct Oneshot {
    value: Mutex<Option<u32>>,
    waiter: Mutex<Option<Thread>>,
}

impl Oneshot {
    fn send(&self, value: u32) {
        *self.value.lock().unwrap() = Some(value);
        if let Some(waiter) = self.waiter.lock().unwrap().take() {
            waiter.unpark();
        }
    }

    fn receive(&self) -> u32 {
        let receiver = thread::current();
        loop {
            if let Some(value) = self.value.lock().unwrap().take() {
                return value;
            }
            *self.waiter.lock().unwrap() = Some(receiver.clone());
            if cfg!(fixed) && self.value.lock().unwrap().is_some() {
                continue;
            }
            thread::park();
        }
    }
}

fn main() {
    let reply = Arc::new(Oneshot::default());
    let sender = Arc::clone(&reply);
    let worker = thread::spawn(move || sender.send((1..=100).sum()));
    assert_eq!(reply.receive(), 5050);
    worker.join().unwrap();
}
