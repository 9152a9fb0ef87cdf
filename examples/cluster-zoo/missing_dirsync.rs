//! A backup tool writes chunks and then renames a new index into place. It reports a snapshot as saved without
//! syncing the folder, so a power cut can bring back the old index.

use std::fs;

use crate::plumbing::{disk, fixed, number, records, usage, wrong};

const SNAPSHOTS: u64 = 4;
const CHUNKS: u64 = 10;

pub fn run(role: &str) {
    match role {
        "workload" => workload(),
        "check" => check(),
        _ => usage(),
    }
}

fn chunks(snapshot: u64) -> impl Iterator<Item = (u64, String)> {
    (snapshot * CHUNKS..(snapshot + 1) * CHUNKS).map(|id| (id, format!("chunk-{id}")))
}

fn workload() {
    disk::write_synced("lock", b"");
    for snapshot in 0..SNAPSHOTS {
        for (id, name) in chunks(snapshot) {
            disk::write_synced(&name, records::record(id).as_bytes());
        }
        disk::sync_folder();
        disk::swap_in("index", (snapshot + 1).to_string().as_bytes());
        if fixed() {
            disk::sync_folder();
        }
        records::acknowledge(snapshot);
    }
    fs::remove_file(disk::path("lock")).expect("remove the lock");
    disk::sync_folder();
}

fn check() {
    let saved = records::acknowledged().count() as u64;
    let indexed = disk::read_text("index").map_or(0, |text| number(&text));
    if indexed < saved {
        wrong(format!("{saved} snapshots were saved, but the index has {indexed}"));
    }
    for (id, name) in (0..indexed).flat_map(chunks) {
        records::verify(id, &disk::read_text(&name).unwrap_or_default());
    }
}
