//! A database appends to a preallocated log. Recovery trusts any record that has a length, though a power cut
//! can keep a record's first sectors and lose the rest.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::plumbing::{disk, fixed, records, usage};

const LOG_BYTES: usize = 64 << 10;
const LENGTH_DIGITS: usize = 5;

pub fn run(role: &str) {
    match role {
        "db" => db(),
        "workload" => records::workload(),
        "check" => records::check(),
        _ => usage(),
    }
}

fn encode(record: &str) -> String {
    let line = disk::encode(record);
    format!("{:0LENGTH_DIGITS$}{line}", line.len())
}

/// The first record, and how many bytes it takes.
fn decode(bytes: &[u8]) -> Option<(String, usize)> {
    let (header, rest) = bytes.split_at_checked(LENGTH_DIGITS)?;
    let length: usize = str::from_utf8(header).ok()?.parse().ok()?;
    let line = str::from_utf8(rest.get(..length)?).ok()?;
    let record = line.split_once(' ')?.1.trim_end();
    if fixed() && !disk::intact(line, record) {
        return None;
    }
    Some((record.to_owned(), LENGTH_DIGITS + length))
}

fn db() {
    let bytes = disk::read("wal").unwrap_or_else(|| {
        disk::swap_in("wal", &vec![0; LOG_BYTES]);
        Vec::new()
    });
    let (mut recovered, mut end) = (Vec::new(), 0);
    while let Some((record, length)) = decode(&bytes[end..]) {
        recovered.push(record);
        end += length;
    }
    let wal = File::options().write(true).open(disk::path("wal")).expect("open the log");
    // A killed process may not have synced what was recovered.
    wal.sync_data().expect("sync the log");
    disk::sync_folder();
    records::serve(recovered, move |record| {
        let frame = encode(record);
        wal.write_all_at(frame.as_bytes(), end as u64).and_then(|()| wal.sync_data()).expect("write the log");
        end += frame.len();
    });
}
