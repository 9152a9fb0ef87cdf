//! The account of what a cut lost.

use std::fmt;

use orchestrator_core::Op;
use serde::{Deserialize, Serialize};

use super::Tick;
use super::cut::Step;
use super::history::Kind;
use super::journal::Edit;
use crate::caller::Caller;

/// Any more are only counted.
const MOST_LISTED: usize = 100_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Loss {
    pub op: Op,
    pub path: String,
    /// A rename's old path.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// The first byte, and the one after the last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes: Option<(u64, u64)>,
    pub writer: String,
    pub thread: u32,
    #[serde(skip)]
    tick: Tick,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Losses {
    /// Oldest first. Writes of one thread that continue each other are one loss.
    pub listed: Vec<Loss>,
    pub unlisted: u64,
    /// A limit of the tracking was reached, and older changes were made durable.
    pub overflowed: bool,
    /// What could not be undone, and why.
    pub failures: Vec<String>,
    /// Names the state that was left.
    pub fingerprint: u64,
    #[serde(skip)]
    pub(crate) current_path: String,
}

impl Losses {
    pub(super) fn add(&mut self, step: &Step<'_>) {
        match *step {
            Step::File { inode, .. } => self.current_path = inode.path(),
            Step::Content { change, lost, .. } => {
                let sizes = change.old_size.min(change.new_size)..change.old_size.max(change.new_size);
                let reshaped = [if sizes.is_empty() { change.start..change.end } else { sizes }];
                let ranges = match change.kind() {
                    Kind::Write => lost,
                    Kind::Truncate | Kind::Fallocate => &reshaped,
                    Kind::Saved => &[],
                };
                for range in ranges.iter().rev() {
                    let loss = Loss::new(change.tick, change.op(), change.caller, self.current_path.clone());
                    self.push(Loss { bytes: Some((range.start, range.end)), ..loss });
                }
            }
            Step::Entry(entry) => {
                let path = entry.slots().last().map_or_else(|| entry.inode.path(), |slot| slot.path());
                let from = match &entry.edit {
                    Edit::Rename { from, .. } | Edit::Exchange { from, .. } => Some(from.path()),
                    _ => None,
                };
                self.push(Loss { from, ..Loss::new(entry.tick, entry.op, entry.caller, path) });
            }
        }
    }

    fn push(&mut self, loss: Loss) {
        if let Some(later) = self.listed.last_mut()
            && let (Some((start, end)), Some((later_start, later_end))) = (loss.bytes, later.bytes)
            && (loss.op, later.op, loss.thread, end) == (Op::Write, Op::Write, later.thread, later_start)
            && loss.path == later.path
        {
            (later.bytes, later.tick) = (Some((start, later_end)), loss.tick);
        } else if self.listed.len() < MOST_LISTED {
            self.listed.push(loss);
        } else {
            self.unlisted += 1;
        }
    }

    pub(super) fn in_order(mut self) -> Self {
        self.listed.sort_by_key(|loss| (loss.tick, loss.bytes));
        self
    }

    /// Adds those of the node's next mount.
    pub fn and(mut self, other: Self) -> Self {
        self.listed.extend(other.listed);
        self.unlisted += other.unlisted;
        self.overflowed |= other.overflowed;
        self.failures.extend(other.failures);
        self.fingerprint = Self::joint_fingerprint(self.fingerprint, other.fingerprint);
        self
    }

    pub fn joint_fingerprint(so_far: u64, next: u64) -> u64 {
        so_far.rotate_left(1) ^ next
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        let notes = [
            (self.unlisted > 0).then(|| format!("and {} more", self.unlisted)),
            self.overflowed
                .then(|| "older changes were written back, as there were too many to track".to_owned()),
        ];
        let failures = self.failures.iter().map(|failure| format!("could not undo: {failure}"));
        self.listed.iter().map(Loss::to_string).chain(notes.into_iter().flatten()).chain(failures)
    }
}

impl Loss {
    fn new(tick: Tick, op: Op, caller: Caller, path: String) -> Self {
        Self {
            op,
            path,
            from: None,
            bytes: None,
            writer: caller.name().to_owned(),
            thread: caller.thread,
            tick,
        }
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Names are the program's, and could hold line breaks or drive a terminal.
        let plain = |text: &str| text.replace(char::is_control, "·");
        write!(f, "{} ", self.op)?;
        if let Some(from) = &self.from {
            write!(f, "{} to ", plain(from))?;
        }
        write!(f, "{}", plain(&self.path))?;
        if let Some((start, end)) = self.bytes {
            write!(f, ", bytes {start}..{end}")?;
        }
        write!(f, ", by {} ({})", plain(&self.writer), self.thread)
    }
}
