//! A primary streams writes to a backup, and after some batches sends a repair snapshot on a second
//! connection. The backup installs a snapshot even over writes that overtook it.

use std::sync::mpsc;
use std::thread;

use crate::plumbing::disk::{Store, format_pairs, parse_pairs};
use crate::plumbing::net::{self, OK, Peer};
use crate::plumbing::{fixed, lock, share, sleep, usage, wrong};

const BATCHES: u64 = 4;
const KEYS: u64 = 12;

pub fn run(role: &str) {
    match role {
        "primary" => primary(),
        "backup" => backup(),
        "workload" => workload(),
        "check" => verify(&mut Peer::new("backup"), BATCHES),
        _ => usage(),
    }
}

fn primary() {
    let store = share(Store::open());
    let stream = share(Peer::new("backup"));
    let (repairs, snapshots) = mpsc::channel();
    thread::spawn(move || {
        let mut backup = Peer::new("backup");
        for snapshot in snapshots {
            backup.insist(&format!("install {snapshot}"));
        }
    });
    net::serve(|request| {
        if request == ["repair"] {
            repairs.send(format_pairs(lock(store).pairs())).expect("the repair thread runs");
            return OK.into();
        }
        let reply = lock(store).answer(request);
        if request[0] == "put" {
            lock(stream).insist(&request.join(" "));
        }
        reply
    });
}

fn backup() {
    let store = share(Store::open());
    net::serve(|request| {
        let mut store = lock(store);
        let ["install", snapshot @ ..] = request else { return store.answer(request) };
        let mut pairs = parse_pairs(snapshot);
        if fixed() {
            pairs.retain(|&(key, version)| version > store.get(key));
        }
        store.set(&pairs);
        OK.into()
    });
}

fn workload() {
    let (mut primary, mut backup) = (Peer::new("primary"), Peer::new("backup"));
    for batch in 1..=BATCHES {
        for key in 0..KEYS {
            primary.insist(&format!("put k{key} {batch}"));
        }
        verify(&mut backup, batch);
        if batch == 2 {
            primary.insist("repair");
        }
        sleep(40);
    }
}

fn verify(backup: &mut Peer, batch: u64) {
    for key in 0..KEYS {
        let version = backup.get(&format!("k{key}"));
        if version != batch {
            wrong(format!("the backup has version {version} of k{key}, but {batch} was acknowledged"));
        }
    }
}
