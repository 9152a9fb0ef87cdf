//! Makes histories by simulating clients of a correct store.

#![allow(dead_code, reason = "each test file uses a part")]

use std::fmt::Write;
use std::time::Duration;

use consistency::{Check, Judgement};
use fastrand::Rng;

/// `None` is absent.
pub type Value = Option<u32>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Read(Value),
    Write(Value),
    Cas(Value, Value),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Ok,
    Fail,
    Info,
}

/// `start` and `end` are line numbers.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub process: usize,
    pub key: usize,
    pub call: Call,
    pub outcome: Outcome,
    pub start: usize,
    pub end: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub operations: usize,
    pub processes: usize,
    pub keys: usize,
    /// `None` writes each value once.
    pub values: Option<u32>,
    /// The share of operations that time out. Half of those take effect, often much later.
    pub unknown: f64,
}

impl Workload {
    /// A linearizable history.
    pub fn run(self, rng: &mut Rng) -> Vec<Operation> {
        let mut history: Vec<Operation> = Vec::new();
        let mut store = vec![None; self.keys];
        // Each process's operation, and whether the store has seen it.
        let mut open: Vec<Option<(usize, bool)>> = vec![None; self.processes];
        let mut delayed = Vec::new();
        let mut line = 0;
        while history.len() < self.operations || open.iter().any(Option::is_some) {
            if !delayed.is_empty() && rng.usize(..10 * self.processes) == 0 {
                let mut late: Operation = history[delayed.swap_remove(rng.usize(..delayed.len()))];
                perform(&mut late, &mut store);
            }
            let process = rng.usize(..self.processes);
            open[process] = match open[process] {
                None if history.len() == self.operations => None,
                None => {
                    let key = rng.usize(..self.keys);
                    let mut any = || self.values.map(|values| rng.u32(..values));
                    let (old, new) = (any().or(store[key]), any().or(Some(history.len() as u32)));
                    let call = [Call::Read(None), Call::Write(new), Call::Cas(old, new)][rng.usize(..3)];
                    line += 1;
                    history.push(Operation { process, key, call, outcome: Outcome::Ok, start: line, end: 0 });
                    Some((history.len() - 1, false))
                }
                Some((index, false)) => {
                    if rng.f64() < self.unknown {
                        history[index].outcome = Outcome::Info;
                        delayed.extend(rng.bool().then_some(index));
                    } else {
                        perform(&mut history[index], &mut store);
                    }
                    Some((index, true))
                }
                Some((index, true)) => {
                    line += 1;
                    history[index].end = line;
                    None
                }
            };
        }
        history
    }
}

fn perform(operation: &mut Operation, store: &mut [Value]) {
    let held = &mut store[operation.key];
    match operation.call {
        Call::Read(_) => operation.call = Call::Read(*held),
        Call::Cas(old, _) if old != *held => operation.outcome = Outcome::Fail,
        Call::Write(new) | Call::Cas(_, new) => *held = new,
    }
}

/// Makes a read near the end return a value that was overwritten long before, and returns its first line.
/// The value is one of its own, since an unknown write could bring back any that is written often.
pub fn plant_stale_read(history: &mut Vec<Operation>) -> usize {
    const OLD: Value = Some(u32::MAX);
    let is_read = |each: &Operation| matches!(each.call, Call::Read(_)) && each.outcome == Outcome::Ok;
    let read = history[..history.len() * 19 / 20].iter().rposition(is_read).unwrap();
    history[read].call = Call::Read(OLD);
    // Written at the very start, where no other operation is open.
    history.iter_mut().for_each(|each| (each.start, each.end) = (each.start + 4, each.end + 4));
    let write = Operation { call: Call::Write(OLD), start: 1, end: 2, ..history[read] };
    history.extend([write, Operation { call: Call::Write(None), start: 3, end: 4, ..write }]);
    history[read].start
}

pub fn render(history: &[Operation]) -> String {
    let mut lines: Vec<_> = history.iter().flat_map(|each| [(each.start, each), (each.end, each)]).collect();
    lines.sort_by_key(|(line, _)| *line);
    let json = |value: Value| value.map_or("null".to_owned(), |value| value.to_string());
    let mut text = String::new();
    for (line, &Operation { process, key, call, outcome, start, .. }) in lines {
        let kind = if line == start { "invoke".to_owned() } else { format!("{outcome:?}").to_lowercase() };
        let (f, value) = match call {
            Call::Read(value) => ("read", json(value.filter(|_| line != start))),
            Call::Write(value) => ("write", json(value)),
            Call::Cas(old, new) => ("cas", format!("[{},{}]", json(old), json(new))),
        };
        writeln!(text, r#"{{"process":{process},"type":"{kind}","f":"{f}","key":{key},"value":{value}}}"#)
            .unwrap();
    }
    text
}

pub fn judge_within(check: Check, text: impl AsRef<[u8]>, budget: Duration) -> Result<Judgement, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    consistency::judge(check, file.path(), budget).map_err(|error| format!("{error:#}"))
}

pub fn judge(check: Check, text: impl AsRef<[u8]>) -> Result<Judgement, String> {
    judge_within(check, text, Duration::from_secs(120))
}

/// The first line of each operation in the evidence.
pub fn first_lines(evidence: &[String]) -> Vec<usize> {
    evidence.iter().map(|text| text.split([' ', '-', ':']).nth(1).unwrap().parse().unwrap()).collect()
}
