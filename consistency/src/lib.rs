//! Judges a workload's history of operations. `docs/histories.md` describes the format and the checks.

mod deadline;
mod evidence;
mod history;
mod linearizable;
mod lost_writes;
mod parse;
mod value;

use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::deadline::Deadline;
use crate::history::History;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    Linearizable,
    NoLostWrites,
}

impl Check {
    pub const ALL: &[Self] = &[Self::Linearizable, Self::NoLostWrites];

    pub fn name(self) -> &'static str {
        match self {
            Self::Linearizable => "linearizable",
            Self::NoLostWrites => "no-lost-writes",
        }
    }
}

impl FromStr for Check {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL.iter().copied().find(|check| check.name() == name).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|check| check.name()).collect();
            format!("there is no check called `{name}`; choose {}", names.join(" or "))
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Judgement {
    Holds {
        /// All that were invoked, whatever became of them.
        operations: u64,
    },
    /// Well-formed, but no operation succeeded that the check could judge.
    Vacuous,
    Violated {
        /// One line.
        reason: String,
        /// A few lines, each one operation in plain words with its line numbers.
        evidence: Vec<String>,
    },
}

/// Fails if the history is unreadable or malformed, cannot be judged, or needs more than `budget` or
/// too much memory. A violation on one key wins over running out of either on another.
pub fn judge(check: Check, history: &Path, budget: Duration) -> Result<Judgement> {
    let deadline = Deadline::after(budget);
    apply(check, &parse::read(history, deadline)?, deadline)
}

fn apply(check: Check, history: &History, deadline: Deadline) -> Result<Judgement> {
    let violation = match check {
        Check::Linearizable => linearizable::find_violation(history, deadline)?,
        Check::NoLostWrites => lost_writes::find_violation(history)?,
    };
    let Some(violation) = violation else {
        let operations = || history.keys.iter().flat_map(|key| &key.operations);
        return Ok(match operations().any(|operation| operation.observed().is_some()) {
            true => Judgement::Holds { operations: operations().count() as u64 },
            false => Judgement::Vacuous,
        });
    };
    if let Some(unnamed) = history.keys.iter().find(|key| key.name.is_none())
        && history.keys.len() > 1
    {
        bail!(
            "line {} has no `key` though others do, which may be why the check fails; name its key",
            unnamed.operations[0].invoked
        );
    }
    Ok(violation.explain(history))
}
