//! A store leaves the tombstones of deleted keys to a background thread, and acknowledges a deletion at once.
//! If the process is killed before that thread has written, the key comes back.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Sender};
use std::thread;

use crate::plumbing::disk::{Log, Store};
use crate::plumbing::net::{self, OK};
use crate::plumbing::{fixed, lock, records, share, usage, wrong};

pub fn run(role: &str) {
    match role {
        "db" => db(),
        "workload" => workload(),
        "check" => check(),
        _ => usage(),
    }
}

fn db() {
    let store = share(Store::open());
    let (mut tombstones, deleted) = Log::open("tombstones.log");
    let deleted = share(BTreeSet::from_iter(deleted));
    let (queue, jobs) = mpsc::channel::<(String, Sender<()>)>();
    thread::spawn(move || {
        for (key, done) in jobs {
            tombstones.append(&key);
            // Nobody has to be waiting.
            let _ = done.send(());
        }
    });
    net::serve(|request| match *request {
        ["delete", key] => {
            let (done, written) = mpsc::channel();
            lock(deleted).insert(key.to_owned());
            queue.send((key.to_owned(), done)).expect("the writer runs");
            if fixed() {
                written.recv().expect("the writer runs");
            }
            OK.into()
        }
        ["get", key] if lock(deleted).contains(key) => "0".into(),
        _ => lock(store).answer(request),
    });
}

fn is_deleted(id: u64) -> bool {
    id % 19 == 11
}

fn workload() {
    records::spread(|db, id| {
        db.insist(&format!("put k{id} 1"));
        if is_deleted(id) {
            db.insist(&format!("delete k{id}"));
        }
    });
}

fn check() {
    records::spread(|db, id| match (db.get(&format!("k{id}")), is_deleted(id)) {
        (0, false) => wrong(format!("k{id} was written, but is lost")),
        (1.., true) => wrong(format!("k{id} was deleted, but is back")),
        _ => {}
    });
}
