//! After a crash, a database folds its log into a checkpoint. It empties the log before the checkpoint is in
//! place, so a second crash in between loses what the log held.

use crate::plumbing::disk::{self, Log};
use crate::plumbing::{fixed, records, usage};

pub fn run(role: &str) {
    match role {
        "db" => db(),
        "workload" => records::workload(),
        "check" => records::check(),
        _ => usage(),
    }
}

fn db() {
    let (mut log, logged) = Log::open("wal");
    let mut recovered = disk::read_records("checkpoint");
    if !logged.is_empty() {
        recovered.extend(logged);
        let checkpoint: String = recovered.iter().map(|record| disk::encode(record)).collect();
        if fixed() {
            disk::replace("checkpoint", checkpoint.as_bytes());
            log.truncate(0);
        } else {
            log.truncate(0);
            disk::replace("checkpoint", checkpoint.as_bytes());
        }
    }
    records::serve(recovered, move |record| log.append(record));
}
