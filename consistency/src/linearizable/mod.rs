//! Whether each key behaves as one register on which operations take effect at single instants.
//!
//! The question is NP-complete, so it is approached from both sides with rising effort. A search that
//! keeps only promising states looks for an order, and any that it finds is a proof. Where it gets
//! stuck, exhaustive searches of the operations around it look for a contradiction. Those assume
//! nothing about the rest of the history, so a contradiction is a proof too, and shrinks to the evidence.

mod state;
mod step;
mod sweep;

use std::collections::VecDeque;

use anyhow::{Result, bail};
use rustc_hash::FxHashMap;

use self::step::{Effort, Search};
use self::sweep::{Ending, MOST_OPEN, sweep};
use crate::deadline::Deadline;
use crate::evidence::{Violation, title};
use crate::history::{Action, History, Key, Line, Operation};
use crate::value::Value;

/// The first settles nearly every history. The last takes a few hundred megabytes at most.
const EFFORTS: [Effort; 4] = [
    Effort { states: 256, variants: 1, slack: 0, reach: 256 },
    Effort { states: 1024, variants: 2, slack: 1, reach: 4096 },
    Effort { states: 4096, variants: 8, slack: 3, reach: usize::MAX },
    Effort { states: 32768, variants: usize::MAX, slack: usize::MAX, reach: usize::MAX },
];
/// Ample to shrink any history to a handful of operations, if a handful suffices.
const MOST_SHRINKS: usize = 200;

pub fn find_violation(history: &History, deadline: Deadline) -> Result<Option<Violation<'_>>> {
    let mut operations = history.keys.iter().flat_map(|key| &key.operations);
    if let Some(add) = operations.find(|operation| matches!(operation.action, Action::Add(_))) {
        bail!(
            "line {}: `linearizable` judges registers, which have no `add`; use `no-lost-writes`",
            add.invoked
        );
    }
    for key in &history.keys {
        if let Some((observer, value)) = unwritten_value(key) {
            return Violation::unwritten(history, key, observer, history.values.text(value)).map(Some);
        }
    }
    // A hard key must not hide another's violation, so keys take turns and none gets all the time left.
    let mut turns: VecDeque<_> = history.keys.iter().map(|key| (key, 0)).collect();
    let mut too_hard = None;
    while let Some((key, level)) = turns.pop_front() {
        deadline.check()?;
        let deadline = if turns.is_empty() { deadline } else { deadline.halfway() };
        match (Register { key, effort: EFFORTS[level], deadline }).attempt() {
            Ok(Attempt::Ordered) => {}
            Ok(Attempt::Refuted(violation)) => return Ok(Some(violation)),
            Ok(Attempt::Undecided) if level + 1 < EFFORTS.len() => turns.push_back((key, level + 1)),
            Ok(Attempt::Undecided) => too_hard = Some(key),
            Err(_out_of_time) => turns.push_back((key, level)),
        }
    }
    let Some(key) = too_hard else { return Ok(None) };
    bail!(
        "{} has more possible orders than fit the check's memory, or over {MOST_OPEN} operations open at once; \
         use fewer processes on each key, or write each value only once",
        title(key)
    )
}

/// The one kind of violation that needs no search.
fn unwritten_value(key: &Key) -> Option<(&Operation, Value)> {
    let mut first_written = FxHashMap::from_iter([(Value::ABSENT, 0)]);
    for operation in key.operations.iter().filter(|operation| !operation.failed()) {
        if let Some(value) = operation.stores() {
            first_written.entry(value).or_insert(operation.invoked);
        }
    }
    key.operations.iter().find_map(|operation| {
        let (value, end) = (operation.observed()?, operation.acknowledged()?);
        first_written.get(&value).is_none_or(|written| *written > end).then_some((operation, value))
    })
}

enum Attempt<'h> {
    Ordered,
    Refuted(Violation<'h>),
    Undecided,
}

struct Register<'h> {
    key: &'h Key,
    effort: Effort,
    deadline: Deadline,
}

impl<'h> Register<'h> {
    fn sweep(&self, required: &[usize], search: Search) -> Result<Ending> {
        sweep(&self.key.operations, required, search, self.effort, self.deadline)
    }

    fn end(&self, index: &usize) -> Option<Line> {
        self.key.operations[*index].acknowledged()
    }

    fn attempt(&self) -> Result<Attempt<'h>> {
        let mut all: Vec<_> =
            (0..self.key.operations.len()).filter(|index| self.end(index).is_some()).collect();
        all.sort_by_key(|index| self.end(index));
        let count_until = |line| all.partition_point(|index| self.end(index) <= Some(line));
        let stuck = match self.sweep(&all, Search::Hopeful)? {
            Ending::Ordered => return Ok(Attempt::Ordered),
            Ending::GaveUp => return Ok(Attempt::Undecided),
            Ending::Stuck(line) => count_until(line),
        };
        // Also beyond the place, where a violation that is hard to prove there may have become plain.
        for reach in (1..=all.len().min(self.effort.reach).ilog(4) + 1).map(|power| 4_usize.pow(power)) {
            let (start, end) = (stuck.saturating_sub(reach), all.len().min(stuck + reach));
            for search in [Search::Reusing, Search::Unconditional, Search::Exact] {
                if let Ending::Stuck(line) = self.sweep(&all[start..end], search)? {
                    let contradiction = self.shrink(all[start..count_until(line)].to_vec(), search);
                    return Ok(Attempt::Refuted(self.violation(&contradiction, line)));
                }
            }
        }
        Ok(Attempt::Undecided)
    }

    /// Leaves out ever smaller runs of operations while the rest still contradict each other.
    fn shrink(&self, mut required: Vec<usize>, search: Search) -> Vec<usize> {
        let (mut run, mut start) = (required.len().div_ceil(2), 0);
        for _ in 0..MOST_SHRINKS {
            let rest = [&required[..start], &required[required.len().min(start + run)..]].concat();
            match self.sweep(&rest, search) {
                Ok(Ending::Stuck(_)) => required = rest,
                Ok(_) => start += run,
                // Time is up, but the violation stands.
                Err(_) => break,
            }
            if start >= required.len() {
                if run == 1 {
                    break;
                }
                (run, start) = (run.div_ceil(2), 0);
            }
        }
        required
    }

    /// Adds the last write of each value that was seen, which is what a reader looks for next.
    fn violation(&self, contradiction: &[usize], line: Line) -> Violation<'h> {
        let all = &self.key.operations;
        let mut operations: Vec<_> = contradiction.iter().map(|index| &all[*index]).collect();
        let mut seen: FxHashMap<_, _> = operations
            .iter()
            .filter_map(|observer| observer.observed().zip(observer.acknowledged()))
            .collect();
        for write in all.iter().rev() {
            if let Some(value) = write.stores()
                && seen.get(&value).is_some_and(|end| write.may_precede(*end))
            {
                seen.remove(&value);
                operations.push(write);
            }
        }
        let problem =
            format!("is not linearizable: no order of its operations explains the results up to line {line}");
        Violation { key: self.key, problem, operations }
    }
}
