//! A database appends to a preallocated log. Recovery trusts a record whose first and last bytes are there,
//! though a power cut can lose a sector in between.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::plumbing::{disk, fixed, records, usage};

const LOG_BYTES: usize = 64 << 10;

pub fn run(role: &str) {
    match role {
        "db" => db(),
        "workload" => records::workload(),
        "check" => records::check(),
        _ => usage(),
    }
}

fn db() {
    let bytes = disk::read("wal").unwrap_or_else(|| {
        disk::swap_in("wal", &vec![0; LOG_BYTES]);
        Vec::new()
    });
    let (recovered, mut end) = disk::decode_while(&bytes, |line, record| {
        if fixed() { disk::intact(line, record) } else { !line.starts_with('\0') }
    });
    let wal = File::options().write(true).open(disk::path("wal")).expect("open the log");
    // A killed process may not have synced what was recovered.
    wal.sync_data().expect("sync the log");
    disk::sync_folder();
    records::serve(recovered, move |record| {
        let line = disk::encode(record);
        wal.write_all_at(line.as_bytes(), end).and_then(|()| wal.sync_data()).expect("write the log");
        end += line.len() as u64;
    });
}
