//! A history whose invocations are paired with their completions. Line numbers serve as time.

use crate::value::{Value, Values};

pub type Line = u32;

pub struct History {
    pub keys: Vec<Key>,
    pub values: Values,
    /// Of processes and nodes.
    pub names: Vec<String>,
}

pub struct Key {
    pub name: Option<String>,
    /// In the order of their invocation.
    pub operations: Vec<Operation>,
}

#[derive(Clone, Copy)]
pub struct Operation {
    pub action: Action,
    pub invoked: Line,
    pub outcome: Outcome,
    /// An index into `History::names`, as is `node`.
    pub process: u32,
    pub node: Option<u32>,
}

#[derive(Clone, Copy)]
pub enum Action {
    /// The value means nothing unless the read succeeded.
    Read(Value),
    Write(Value),
    Cas {
        expected: Value,
        new: Value,
    },
    Add(Value),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Ok(Line),
    Failed(Line),
    Unknown,
}

impl Operation {
    pub fn acknowledged(&self) -> Option<Line> {
        if let Outcome::Ok(line) = self.outcome { Some(line) } else { None }
    }

    pub fn failed(&self) -> bool {
        matches!(self.outcome, Outcome::Failed(_))
    }

    /// What the key must hold for the operation to happen.
    pub fn needs(&self) -> Option<Value> {
        match self.action {
            Action::Read(value) | Action::Cas { expected: value, .. } => Some(value),
            Action::Write(_) | Action::Add(_) => None,
        }
    }

    /// What the operation stores if it happens.
    pub fn stores(&self) -> Option<Value> {
        match self.action {
            Action::Write(value) | Action::Add(value) | Action::Cas { new: value, .. } => Some(value),
            Action::Read(_) => None,
        }
    }

    /// What the operation proves that the key held.
    pub fn observed(&self) -> Option<Value> {
        self.acknowledged().and(self.needs())
    }

    /// Whether it may have stored its value before `line`.
    pub fn may_precede(&self, line: Line) -> bool {
        !self.failed() && self.invoked < line
    }
}
