//! Puts a violation into words.

use anyhow::{Result, ensure};

use crate::Judgement;
use crate::history::{Action, History, Key, Operation, Outcome};
use crate::value::Value;

const MOST_SHOWN: usize = 8;
const LONGEST_TEXT: usize = 60;

pub struct Violation<'h> {
    pub key: &'h Key,
    /// Continues a sentence that starts with the key.
    pub problem: String,
    pub operations: Vec<&'h Operation>,
}

impl<'h> Violation<'h> {
    /// `observer` saw a value, spelt `text`, that no write can have stored by then.
    pub fn unwritten(history: &History, key: &'h Key, observer: &'h Operation, text: &str) -> Result<Self> {
        let attempt = key
            .operations
            .iter()
            .rfind(|operation| operation.stores().is_some_and(|value| history.values.text(value) == text));
        ensure!(
            attempt.is_some() || text != history.values.text(Value::EMPTY_TEXT),
            "the operation on line {} found an empty string that nobody wrote; record null if the key was \
             absent, or a word such as \"empty\" if its value was damaged",
            observer.invoked
        );
        let why = match attempt {
            None => "which nobody wrote",
            Some(attempt) if attempt.failed() => "whose write had failed",
            Some(_) => "before anybody wrote it",
        };
        let operations = attempt.into_iter().chain([observer]).collect();
        Ok(Self { key, problem: format!("held {}, {why}", brief(text)), operations })
    }

    pub fn explain(mut self, history: &History) -> Judgement {
        self.operations.sort_by_key(|operation| operation.invoked);
        self.operations.dedup_by_key(|operation| operation.invoked);
        let mut reason = format!("{} {}", title(self.key), self.problem);
        let left_out = self.operations.len().saturating_sub(MOST_SHOWN);
        if left_out > 0 {
            reason += &format!(" (the last {MOST_SHOWN} of {} operations are shown)", self.operations.len());
        }
        let evidence = self.operations[left_out..].iter().map(|operation| describe(history, operation));
        Judgement::Violated { reason, evidence: evidence.collect() }
    }
}

pub fn title(key: &Key) -> String {
    key.name.as_ref().map_or("the unnamed key".to_owned(), |name| format!("key `{}`", brief(name)))
}

/// Short, and on one line.
pub fn brief(text: &str) -> String {
    let mut characters = text.chars().map(|character| if character.is_control() { ' ' } else { character });
    let start: String = characters.by_ref().take(LONGEST_TEXT).collect();
    if characters.next().is_some() { start + "..." } else { start }
}

fn describe(history: &History, operation: &Operation) -> String {
    let show = |value| brief(history.values.text(value));
    let name = |index: u32| brief(&history.names[index as usize]);
    let (done, tried, what) = match operation.action {
        Action::Read(Value::ABSENT) => ("read", "read", "null (absent)".to_owned()),
        Action::Read(value) => ("read", "read", show(value)),
        Action::Write(value) => ("wrote", "write", show(value)),
        Action::Add(value) => ("added", "add", show(value)),
        Action::Cas { expected, new } => {
            ("changed", "change", format!("{} to {}", show(expected), show(new)))
        }
    };
    let (start, process) = (operation.invoked, name(operation.process));
    let node = operation.node.map(|node| format!(" on node {}", name(node))).unwrap_or_default();
    match operation.outcome {
        Outcome::Ok(end) => format!("lines {start}-{end}: process {process} {done} {what}{node}"),
        Outcome::Failed(end) => {
            format!("lines {start}-{end}: process {process} failed to {tried} {what}{node}")
        }
        Outcome::Unknown => {
            format!("line {start}: process {process} tried to {tried} {what}{node}, outcome unknown")
        }
    }
}
