//! Walks through one key's history, keeping the states that the register can be in.
//!
//! Nothing takes effect until an acknowledgement forces it to: just-in-time linearization, after Gavin
//! Lowe. Memory therefore grows with the concurrency, and not with the length of the history.

use std::collections::VecDeque;

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::state::{Kinds, Slots, State};
use super::step::{Effort, Search, Step};
use crate::deadline::Deadline;
use crate::history::{Line, Operation, Outcome};
use crate::value::Value;

pub const MOST_OPEN: u32 = Slots::BITS;

pub enum Ending {
    Ordered,
    /// No state survived this line. That proves nothing if the search was `Hopeful`.
    Stuck(Line),
    GaveUp,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Effect {
    /// A write needs nothing.
    pub needs: Option<Value>,
    pub leaves: Value,
}

impl Effect {
    fn of(operation: &Operation, search: Search) -> Self {
        let leaves = operation.stores().or(operation.needs()).expect("an operation reads or stores");
        let loose = search == Search::Unconditional && operation.outcome == Outcome::Unknown;
        Self { needs: operation.needs().filter(|needs| !loose || *needs == leaves), leaves }
    }

    pub fn is_read(self) -> bool {
        self.needs == Some(self.leaves)
    }
}

#[derive(Clone, Copy)]
pub struct Open {
    pub effect: Effect,
    pub slot: Slots,
    pub end: Line,
}

/// Unknown operations with one effect. Once invoked, any of them serves as well as another.
pub struct Pool {
    pub effect: Effect,
    /// Sorted.
    pub indices: VecDeque<usize>,
}

/// What may take effect at the present line.
#[derive(Default)]
pub struct Pending {
    /// The next to be acknowledged comes first.
    pub open: Vec<Open>,
    pub kinds: Kinds,
    /// By the value that they leave, so that those which nobody observes are never looked at.
    pub pools: FxHashMap<Value, Vec<Pool>>,
    /// Above the index of every unknown operation so far.
    pub unknown_so_far: usize,
    /// How many operations of the whole sweep leave each value.
    pub sources: FxHashMap<Value, u32>,
}

/// Looks for an order that holds all the `required` operations, which are acknowledged ones. Any other may
/// take effect while it is open, or never, so if these cannot be ordered then neither can the history.
pub fn sweep(
    operations: &[Operation],
    required: &[usize],
    search: Search,
    effort: Effort,
    deadline: Deadline,
) -> Result<Ending> {
    deadline.check()?;
    let start = required.iter().map(|index| operations[*index].invoked).min().unwrap_or(0);
    let end = required.iter().filter_map(|index| operations[*index].acknowledged()).max().unwrap_or(0);
    let mut is_required = vec![false; operations.len()];
    required.iter().for_each(|index| is_required[*index] = true);

    let mut pending = Pending::default();
    let mut first_value = Value::ABSENT;
    let mut events = Vec::new();
    for (index, operation) in operations.iter().enumerate().take_while(|(_, each)| each.invoked < end) {
        let effect = Effect::of(operation, search);
        if operation.failed() || effect.is_read() && !is_required[index] {
            continue;
        }
        if operation.acknowledged().is_some_and(|line| line < start) {
            first_value = Value::ANY;
            continue;
        }
        *pending.sources.entry(effect.leaves).or_default() += u32::from(!effect.is_read());
        events.push((operation.invoked, index));
        events.extend(operation.acknowledged().filter(|line| *line <= end).map(|line| (line, index)));
    }
    events.sort_unstable();

    let effect_at = |index: usize| Effect::of(&operations[index], search);
    let mut states = vec![State::holding(first_value)];
    for (turn, (line, index)) in events.into_iter().enumerate() {
        deadline.check_now_and_then(turn)?;
        let effect = effect_at(index);
        match operations[index].outcome {
            Outcome::Ok(end) if line < end => {
                let Some(slot) = pending.invoke(effect, end, is_required[index]) else {
                    return Ok(Ending::GaveUp);
                };
                // A read changes nothing, so it is best done at the first chance.
                for state in
                    states.iter_mut().filter(|state| effect.is_read() && state.value == effect.leaves)
                {
                    state.done |= slot;
                }
            }
            Outcome::Ok(_) => {
                match Step::new(&pending, search, effort).take(states, deadline)? {
                    None => return Ok(Ending::GaveUp),
                    Some(next) if next.is_empty() => return Ok(Ending::Stuck(line)),
                    Some(next) => states = next,
                }
                pending.acknowledge();
                pending.retire_used(&mut states, effect_at);
            }
            _ => pending.invoke_unknown(effect, index),
        }
    }
    Ok(Ending::Ordered)
}

impl Pending {
    pub fn slots(&self) -> Slots {
        self.kinds.reads | self.kinds.writes | self.kinds.swaps
    }

    /// `None` if no slot is free.
    fn invoke(&mut self, effect: Effect, end: Line, required: bool) -> Option<Slots> {
        let slot = Slots::checked_shl(1, self.slots().trailing_ones())?;
        self.open.insert(self.open.partition_point(|open| open.end < end), Open { effect, slot, end });
        match effect.needs {
            None => self.kinds.writes |= slot,
            Some(_) if effect.is_read() => self.kinds.reads |= slot,
            Some(_) => self.kinds.swaps |= slot,
        }
        if !required {
            self.kinds.optional |= slot;
        }
        Some(slot)
    }

    fn invoke_unknown(&mut self, effect: Effect, index: usize) {
        self.pool(effect).push_back(index);
        self.unknown_so_far = index + 1;
    }

    fn acknowledge(&mut self) {
        let slot = self.open.remove(0).slot;
        let Kinds { reads, writes, swaps, optional } = &mut self.kinds;
        [reads, writes, swaps, optional].into_iter().for_each(|slots| *slots &= !slot);
    }

    /// Forgets the unknown operations that every state has used, which keeps states small.
    fn retire_used(&mut self, states: &mut [State], effect_at: impl Fn(usize) -> Effect) {
        let mut common = states[0].used.clone();
        common.retain(|index| states.iter().all(|state| state.used.binary_search(index).is_ok()));
        for index in common {
            states.iter_mut().for_each(|state| state.used.retain(|used| *used != index));
            let pool = self.pool(effect_at(index));
            pool.remove(pool.partition_point(|other| *other < index));
        }
    }

    fn pool(&mut self, effect: Effect) -> &mut VecDeque<usize> {
        let pools = self.pools.entry(effect.leaves).or_default();
        let place = pools.iter().position(|pool| pool.effect == effect).unwrap_or_else(|| {
            pools.push(Pool { effect, indices: VecDeque::new() });
            pools.len() - 1
        });
        &mut pools[place].indices
    }
}
