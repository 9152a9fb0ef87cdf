//! The server, workload and check of the storage programs, whose numbered records are written once.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use super::net::{self, OK, Peer, REFUSED};
use super::{lock, nodes, number, share, var, wrong};

const COUNT: u64 = 96;

/// Most records are small, and a few span several sectors.
pub fn record(id: u64) -> String {
    let repeats = if id % 23 == 17 { 400 } else { 4 };
    format!("{id} {}", format!("item{id:03};").repeat(repeats))
}

pub fn index(records: Vec<String>) -> BTreeMap<u64, String> {
    let id = |record: &str| record.split(' ').next()?.parse().ok();
    records.into_iter().filter_map(|record| Some((id(&record)?, record))).collect()
}

/// Serves the recovered records, and has each new one saved before it is acknowledged.
pub fn serve(recovered: Vec<String>, save: impl FnMut(&str) + Send + 'static) {
    let state = share((index(recovered), save));
    net::serve(|request| {
        let (records, save) = &mut *lock(state);
        match *request {
            ["put", id, body] => {
                records.entry(number(id)).or_insert_with(|| {
                    let record = format!("{id} {body}");
                    save(&record);
                    record
                });
                OK.into()
            }
            ["get", id] => records.get(&number(id)).cloned().unwrap_or_default(),
            _ => REFUSED.into(),
        }
    });
}

/// Visits each record's number with the node that stores it.
pub fn spread(mut visit: impl FnMut(&mut Peer, u64)) {
    let mut servers = Peer::all(&nodes());
    for (id, server) in (0..COUNT).zip((0..servers.len()).cycle()) {
        visit(&mut servers[server], id);
    }
}

pub fn workload() {
    spread(|server, id| drop(server.insist(&format!("put {}", record(id)))));
}

pub fn check() {
    spread(|server, id| verify(id, &server.insist(&format!("get {id}"))));
}

pub fn verify(id: u64, found: &str) {
    if found != record(id) {
        wrong(format!(
            "record {id} was acknowledged, but is {}",
            if found.is_empty() { "lost" } else { "corrupt" }
        ));
    }
}

fn receipt(id: u64) -> PathBuf {
    PathBuf::from(var("NMZ_WORKING_DIR")).join(format!("acknowledged-{id}"))
}

/// Tells the check of a bare command what was promised, in a folder that no fault reaches.
pub fn acknowledge(id: u64) {
    fs::write(receipt(id), "").expect("write a receipt");
}

pub fn acknowledged() -> impl Iterator<Item = u64> {
    (0..).take_while(|&id| receipt(id).exists())
}
