//! A store moves its log into a table from time to time. The table's last buffer is written when its writer is
//! dropped, which ignores an error, and then the log is emptied.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};

use crate::plumbing::disk::{self, Log};
use crate::plumbing::{fixed, records, usage};

const TABLES: u64 = 3;
const TABLE_RECORDS: u64 = 30;

pub fn run(role: &str) {
    match role {
        "workload" => workload(),
        "check" => check(),
        _ => usage(),
    }
}

fn table_name(table: u64) -> String {
    format!("table-{table}")
}

fn write_table(table: u64, records: &[String]) -> io::Result<()> {
    let temporary = disk::path("table.tmp");
    let file = File::create(&temporary)?;
    let mut writer = BufWriter::with_capacity(512, &file);
    for record in records {
        writer.write_all(disk::encode(record).as_bytes())?;
    }
    if fixed() {
        writer.flush()?;
    }
    drop(writer);
    file.sync_all()?;
    fs::rename(temporary, disk::path(&table_name(table)))
}

fn workload() {
    let (mut log, mut memory) = Log::open("wal");
    for id in 0..TABLES * TABLE_RECORDS {
        let record = records::record(id);
        log.append(&record);
        memory.push(record);
        records::acknowledge(id);
        if memory.len() as u64 == TABLE_RECORDS {
            write_table(id / TABLE_RECORDS, &memory).expect("write a table");
            disk::sync_folder();
            log.truncate(0);
            memory.clear();
        }
    }
}

fn check() {
    let files = (0..TABLES).map(table_name).chain(["wal".into()]);
    let found = records::index(files.flat_map(|name| disk::read_records(&name)).collect());
    for id in records::acknowledged() {
        records::verify(id, found.get(&id).map_or("", String::as_str));
    }
}
