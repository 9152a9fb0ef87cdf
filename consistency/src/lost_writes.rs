//! Whether each key's final read reflects every acknowledged write.

use anyhow::{Result, bail};
use rustc_hash::FxHashSet;
use serde_json::Value as Json;

use crate::evidence::{Violation, brief, title};
use crate::history::{Action, History, Key, Line, Operation};
use crate::value::Value;

const MOST_LOST_SHOWN: usize = 3;

pub fn find_violation(history: &History) -> Result<Option<Violation<'_>>> {
    // All keys first: if the reading back is incomplete, any key's last read may just be an early one.
    let reads: Vec<_> = history.keys.iter().map(FinalRead::of).collect::<Result<_>>()?;
    reads.iter().flatten().find_map(|read| read.judge(history).transpose()).transpose()
}

/// Invoked after every acknowledgement of a write to its key.
struct FinalRead<'h> {
    key: &'h Key,
    operation: &'h Operation,
    value: Value,
    completed: Line,
}

fn writes(key: &Key) -> impl DoubleEndedIterator<Item = &Operation> {
    key.operations.iter().filter(|operation| operation.stores().is_some())
}

fn acknowledged_writes(key: &Key) -> impl DoubleEndedIterator<Item = &Operation> {
    writes(key).filter(|write| write.acknowledged().is_some())
}

impl<'h> FinalRead<'h> {
    fn of(key: &'h Key) -> Result<Option<Self>> {
        let read = key.operations.iter().rev().find_map(|operation| match operation.action {
            Action::Read(value) => Some(Self { key, operation, value, completed: operation.acknowledged()? }),
            _ => None,
        });
        let invoked = read.as_ref().map(|read| read.operation.invoked);
        if let Some(unread) = acknowledged_writes(key).find(|write| write.acknowledged() > invoked) {
            bail!(
                "no successful read of {} began after the write on line {} was acknowledged; read every key \
                 back in `check`, and record those reads",
                title(key),
                unread.invoked
            );
        }
        Ok(read)
    }

    fn judge(&self, history: &History) -> Result<Option<Violation<'h>>> {
        let is_add = |write: &&Operation| matches!(write.action, Action::Add(_));
        match (writes(self.key).find(is_add), writes(self.key).find(|write| !is_add(write))) {
            (Some(add), Some(write)) => bail!(
                "{} is a set on line {} and a register on line {}; use two keys",
                title(self.key),
                add.invoked,
                write.invoked
            ),
            (Some(_), None) => self.judge_set(history),
            // A set to which nothing was added.
            (None, None) if history.values.text(self.value) == "[]" => Ok(None),
            (None, _) => self.judge_register(history),
        }
    }

    fn possible_writes(&self) -> impl Iterator<Item = &'h Operation> {
        writes(self.key).filter(|write| write.may_precede(self.completed))
    }

    fn judge_set(&self, history: &History) -> Result<Option<Violation<'h>>> {
        let Ok(members) = serde_json::from_str::<Option<Vec<Json>>>(history.values.text(self.value)) else {
            bail!("line {}: {} is a set, so a read must return a list", self.completed, title(self.key));
        };
        let members: Vec<_> = members.iter().flatten().map(Json::to_string).collect();
        let added = |add: &Operation| add.stores().map(|value| history.values.text(value));
        let present: FxHashSet<_> = members.iter().map(|member| Some(member.as_str())).collect();
        let lost: Vec<_> =
            acknowledged_writes(self.key).filter(|add| !present.contains(&added(add))).collect();
        if !lost.is_empty() {
            let all = acknowledged_writes(self.key).count();
            let problem = format!("lost {} of {all} acknowledged adds", lost.len());
            let operations = lost.into_iter().take(MOST_LOST_SHOWN).chain([self.operation]).collect();
            return Ok(Some(Violation { key: self.key, problem, operations }));
        }
        let possible: FxHashSet<_> = self.possible_writes().filter_map(added).collect();
        let stranger = members.iter().find(|member| !possible.contains(member.as_str()));
        stranger.map(|member| Violation::unwritten(history, self.key, self.operation, member)).transpose()
    }

    fn judge_register(&self, history: &History) -> Result<Option<Violation<'h>>> {
        let text = history.values.text(self.value);
        // The write of this value that can have happened latest. An unknown one has no bound.
        let end = |write: &Operation| write.acknowledged().unwrap_or(Line::MAX);
        let sources = self.possible_writes().filter(|write| write.stores() == Some(self.value));
        let source = sources.max_by_key(|write| end(write));
        if source.is_none() && self.value != Value::ABSENT {
            return Violation::unwritten(history, self.key, self.operation, text).map(Some);
        }
        let lost = acknowledged_writes(self.key).rfind(|write| write.invoked > source.map_or(0, end));
        Ok(lost.map(|lost| Violation {
            key: self.key,
            problem: format!("lost an acknowledged write: its final read returned {}", brief(text)),
            operations: source.into_iter().chain([lost, self.operation]).collect(),
        }))
    }
}
