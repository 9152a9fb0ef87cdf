//! Decrement, then read: each part lowers the count and then reads it to see whether it was the last.
//! Two parts can both read zero, and the upload is committed twice.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};
use std::thread;

struct Upload {
    parts: Mutex<[&'static str; 3]>,
    missing: AtomicUsize,
    commits: mpsc::Sender<String>,
}

impl Upload {
    fn store(&self, number: usize, data: &'static str) {
        self.parts.lock().unwrap()[number] = data;
        let before = self.missing.fetch_sub(1, SeqCst);
        let missing = if cfg!(fixed) { before - 1 } else { self.missing.load(SeqCst) };
        if missing == 0 {
            self.commits.send(self.parts.lock().unwrap().concat()).unwrap();
        }
    }
}

fn main() {
    let (commits, committed) = mpsc::channel();
    let upload = Upload { parts: Mutex::new([""; 3]), missing: AtomicUsize::new(3), commits };
    thread::scope(|scope| {
        for (number, data) in ["head ", "body ", "tail"].into_iter().enumerate() {
            let upload = &upload;
            scope.spawn(move || upload.store(number, data));
        }
    });
    assert_eq!(committed.try_iter().collect::<Vec<_>>(), ["head body tail"]);
}
