//! Durable files in the node's data folder.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process;

use super::net::{OK, REFUSED};
use super::{number, var, words};

pub fn path(name: &str) -> PathBuf {
    PathBuf::from(var("NMZ_DATA")).join(name)
}

pub fn read(name: &str) -> Option<Vec<u8>> {
    match fs::read(path(name)) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        result => Some(result.expect("read a file")),
    }
}

pub fn read_text(name: &str) -> Option<String> {
    read(name).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

pub fn sync_folder() {
    File::open(path("")).and_then(|folder| folder.sync_all()).expect("sync the folder");
}

pub fn write_synced(name: &str, bytes: &[u8]) {
    let mut file = File::create(path(name)).expect("create a file");
    file.write_all(bytes).and_then(|()| file.sync_all()).expect("write a file");
}

/// Replaces a file atomically. That is durable once the folder is synced.
pub fn swap_in(name: &str, bytes: &[u8]) {
    let temporary = format!("{name}.{}.tmp", process::id());
    write_synced(&temporary, bytes);
    fs::rename(path(&temporary), path(name)).expect("rename a file");
}

pub fn replace(name: &str, bytes: &[u8]) {
    swap_in(name, bytes);
    sync_folder();
}

/// A record as a line that starts with its FNV-1a checksum.
pub fn encode(record: &str) -> String {
    let sum =
        record.bytes().fold(0x811c_9dc5_u32, |sum, byte| (sum ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    format!("{sum:08x} {record}\n")
}

/// The leading intact records, and how many bytes they take.
fn decode(bytes: &[u8]) -> (Vec<String>, u64) {
    let (mut records, mut length) = (Vec::new(), 0);
    for line in bytes.split_inclusive(|&byte| byte == b'\n') {
        let text = String::from_utf8_lossy(line);
        match text.strip_suffix('\n').and_then(|text| text.split_once(' ')) {
            Some((_, record)) if intact(&text, record) => records.push(record.to_owned()),
            _ => break,
        }
        length += line.len() as u64;
    }
    (records, length)
}

pub fn intact(line: &str, record: &str) -> bool {
    line == encode(record)
}

pub fn read_records(name: &str) -> Vec<String> {
    decode(&read(name).unwrap_or_default()).0
}

pub struct Log(File);

impl Log {
    /// Cuts off a damaged tail, and syncs the rest since a killed process may not have.
    pub fn open(name: &str) -> (Self, Vec<String>) {
        let bytes = read(name).unwrap_or_default();
        let (records, length) = decode(&bytes);
        let log = Self(File::options().create(true).append(true).open(path(name)).expect("open a log"));
        if length < bytes.len() as u64 {
            log.truncate(length);
        }
        log.sync();
        sync_folder();
        (log, records)
    }

    pub fn write(&mut self, record: &str) {
        self.0.write_all(encode(record).as_bytes()).expect("write a log");
    }

    pub fn sync(&self) {
        self.0.sync_data().expect("sync a log");
    }

    pub fn append(&mut self, record: &str) {
        self.write(record);
        self.sync();
    }

    pub fn truncate(&self, length: u64) {
        self.0.set_len(length).expect("truncate a log");
        self.sync();
    }
}

pub fn format_pairs<'a>(pairs: impl IntoIterator<Item = (&'a str, u64)>) -> String {
    pairs.into_iter().map(|(key, value)| format!("{key} {value}")).collect::<Vec<_>>().join(" ")
}

pub fn parse_pairs<'a>(words: &[&'a str]) -> Vec<(&'a str, u64)> {
    words.as_chunks::<2>().0.iter().map(|pair| (pair[0], number(pair[1]))).collect()
}

/// A durable map of numbers, in which a missing key reads as 0.
pub struct Store {
    log: Log,
    values: BTreeMap<String, u64>,
}

impl Store {
    pub fn open() -> Self {
        let (log, records) = Log::open("store.log");
        let mut store = Self { log, values: BTreeMap::new() };
        for record in &records {
            store.apply(&parse_pairs(&words(record)));
        }
        store
    }

    fn apply(&mut self, pairs: &[(&str, u64)]) {
        self.values.extend(pairs.iter().map(|&(key, value)| (key.to_owned(), value)));
    }

    pub fn get(&self, key: &str) -> u64 {
        self.values.get(key).copied().unwrap_or(0)
    }

    pub fn pairs(&self) -> impl Iterator<Item = (&str, u64)> {
        self.values.iter().map(|(key, &value)| (key.as_str(), value))
    }

    /// Sets all pairs or none.
    pub fn set(&mut self, pairs: &[(&str, u64)]) {
        self.log.append(&format_pairs(pairs.iter().copied()));
        self.apply(pairs);
    }

    /// Keeps the larger value, which makes late and repeated requests harmless.
    pub fn raise(&mut self, key: &str, value: u64) {
        if value > self.get(key) {
            self.set(&[(key, value)]);
        }
    }

    pub fn answer(&mut self, request: &[&str]) -> String {
        match *request {
            ["get", key] => self.get(key).to_string(),
            ["put", key, value] => {
                self.raise(key, number(value));
                OK.into()
            }
            _ => REFUSED.into(),
        }
    }
}
