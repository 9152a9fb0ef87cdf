//! A broker appends to a log of segments. After the record that fills a segment it rolls over first and syncs
//! second, so the sync goes to the new segment and that record is acknowledged from the cache.

use crate::plumbing::disk::{self, Log};
use crate::plumbing::{fixed, records, usage};

const SEGMENT_RECORDS: usize = 20;

pub fn run(role: &str) {
    match role {
        "broker" => broker(),
        "workload" => records::workload(),
        "check" => records::check(),
        _ => usage(),
    }
}

fn segment_name(segment: usize) -> String {
    format!("segment-{segment}.log")
}

fn broker() {
    let (mut segment, mut recovered) = (0, Vec::new());
    let (mut log, mut filled) = loop {
        let (log, records) = Log::open(&segment_name(segment));
        let filled = records.len();
        recovered.extend(records);
        if filled < SEGMENT_RECORDS && disk::read(&segment_name(segment + 1)).is_none() {
            break (log, filled);
        }
        segment += 1;
    };
    // A full segment is synced when it is retired, at the next append.
    let mut full: Option<Log> = None;
    records::serve(recovered, move |record| {
        if let Some(full) = full.take() {
            full.sync();
        }
        log.write(record);
        filled += 1;
        if filled == SEGMENT_RECORDS {
            if fixed() {
                log.sync();
            }
            (segment, filled) = (segment + 1, 0);
            full = Some(std::mem::replace(&mut log, Log::open(&segment_name(segment)).0));
        }
        log.sync();
    });
}
