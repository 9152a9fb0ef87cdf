//! One among 20 threads: every indexer adds to the total atomically, but the one with the short last
//! shard takes back its padding with a load and a store, which can erase another's addition.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

const SHARD: usize = 50;
const RECORDS: usize = 19 * SHARD + 17;

#[derive(Default)]
struct Index {
    records: AtomicUsize,
    checksums: Mutex<Vec<u32>>,
}

impl Index {
    fn add(&self, shard: &[u32]) {
        let checksum = shard.iter().fold(0, |sum: u32, record| sum.rotate_left(5) ^ record);
        self.checksums.lock().unwrap().push(checksum);
        self.records.fetch_add(SHARD, SeqCst);
        if shard.len() < SHARD {
            self.discount(SHARD - shard.len());
        }
    }

    fn discount(&self, padding: usize) {
        if cfg!(fixed) {
            self.records.fetch_sub(padding, SeqCst);
        } else {
            let records = self.records.load(SeqCst);
            self.records.store(records - padding, SeqCst);
        }
    }
}

fn main() {
    let records: Vec<u32> = (0..RECORDS as u32).collect();
    let index = Index::default();
    thread::scope(|scope| {
        for shard in records.chunks(SHARD) {
            scope.spawn(|| index.add(shard));
        }
    });
    assert_eq!(index.checksums.lock().unwrap().len(), 20);
    assert_eq!(index.records.load(SeqCst), RECORDS, "records were indexed but not counted");
}
