//! What the programs share. It holds no deliberate bug, and any disk error ends the process.

pub mod disk;
pub mod net;
pub mod records;

use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;
use std::{env, process, thread};

pub fn usage() -> ! {
    eprintln!("usage: cluster-zoo BUG ROLE, as in the scenarios of examples/cluster-zoo");
    process::exit(2)
}

/// Whether this is the correct twin.
pub fn fixed() -> bool {
    env::var_os("ZOO_FIXED").is_some_and(|value| value == "1")
}

/// Reports a wrong answer.
pub fn wrong(what: String) -> ! {
    eprintln!("wrong: {what}");
    process::exit(1)
}

pub fn var(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run this under nmz"))
}

pub fn nodes() -> Vec<String> {
    var("NMZ_NODES").split(' ').map(String::from).collect()
}

pub fn other_nodes() -> Vec<String> {
    let me = var("NMZ_NODE");
    nodes().into_iter().filter(|node| *node != me).collect()
}

pub fn number(word: &str) -> u64 {
    word.parse().unwrap_or_else(|_| panic!("{word:?} is not a number"))
}

pub fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

pub fn random() -> u64 {
    RandomState::new().hash_one(0)
}

pub fn sleep(millis: u64) {
    thread::sleep(Duration::from_millis(millis));
}

/// Repeats an attempt until it yields. The scenario's timeout is the bound.
pub fn retry<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(result) => return result,
            None => sleep(10),
        }
    }
}

/// Lets all threads share a value until the process ends.
pub fn share<T>(value: T) -> &'static Mutex<T> {
    Box::leak(Box::new(Mutex::new(value)))
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}
