//! Three replicas with quorum reads and writes over UDP. A read returns the newer of two versions without
//! writing it back, so while a write has reached only one replica, a later read can go back in time.

use std::net::SocketAddr;

use crate::plumbing::disk::Store;
use crate::plumbing::net::{Caller, Datagrams, PORT, resolve_all};
use crate::plumbing::{fixed, nodes, number, retry, usage, wrong};

const KEYS: usize = 5;
const QUORUM: usize = 2;

pub fn run(role: &str) {
    match role {
        "replica" => replica(),
        "workload" => workload(),
        _ => usage(),
    }
}

fn replica() {
    let mut store = Store::open();
    let socket = Datagrams::bind(PORT);
    println!("ready");
    socket.serve(|request| store.answer(request));
}

struct Reader {
    caller: Caller,
    replicas: Vec<SocketAddr>,
}

impl Reader {
    fn read(&mut self, key: usize) -> Option<u64> {
        // Taking turns spreads the load, and gets past a dead replica.
        self.replicas.rotate_left(1);
        let quorum = &self.replicas[..QUORUM];
        let replies = self.caller.ask(quorum, &format!("get k{key}"), QUORUM)?;
        let newest = replies.iter().map(|reply| number(reply)).max()?;
        if fixed() && replies[0] != replies[1] {
            self.caller.ask(quorum, &format!("put k{key} {newest}"), QUORUM)?;
        }
        Some(newest)
    }
}

fn workload() {
    let replicas = resolve_all(&nodes());
    let mut writer = Caller::new();
    let mut reader = Reader { caller: Caller::new(), replicas: replicas.clone() };
    let mut seen = [0; KEYS];
    for round in 0..30 {
        let (written, watched, version) = (round % KEYS, round / 2 % KEYS, round as u64 + 1);
        let put = format!("put k{written} {version}");
        writer.send(&replicas, &put);
        for _ in 0..2 {
            let (found, known) = (retry(|| reader.read(watched)), seen[watched]);
            if found < known {
                wrong(format!("k{watched} went back from version {known} to {found}"));
            }
            seen[watched] = found;
        }
        if writer.collect(QUORUM).is_none() {
            retry(|| writer.ask(&replicas, &put, QUORUM));
        }
        seen[written] = version;
    }
}
