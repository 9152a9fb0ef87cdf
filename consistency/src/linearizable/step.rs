//! One acknowledgement: every way in which the operation that is due can have taken effect.
//!
//! It ends a run of swaps from the present value, perhaps with one write on the way, or it lies in a run
//! at the hiding place. A run with two writes is needless, as the first can be hidden later.

use std::collections::{BTreeMap, VecDeque};
use std::hash::Hash;

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

use super::state::{Slots, State};
use super::sweep::{Effect, Open, Pending};
use crate::deadline::Deadline;
use crate::value::Value;

/// How many half-way states a step may make for each that it may keep.
const WORK_PER_STATE: usize = 32;
/// So many used operations take as much memory as the rest of a state.
const USED_PER_STATE: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Search {
    /// Drops the states that exceed the effort. An order that it finds is real.
    Hopeful,
    /// Gives up rather than drop a state.
    Exact,
    /// Like `Exact`, but an unknown operation may happen many times, which spares counting them. That
    /// only adds orders, so a contradiction is still real.
    Reusing,
    /// Likewise, but an unknown swap acts as a write, which leaves only one count for each value.
    Unconditional,
}

#[derive(Clone, Copy)]
pub struct Effort {
    pub states: usize,
    /// For `Hopeful`: how many states may differ only in which unknown operations they have used.
    pub variants: usize,
    /// For `Hopeful`: how much more than the cheapest state another may cost.
    pub slack: usize,
    /// For the others: roughly how many operations they look at on each side of where `Hopeful` got stuck.
    pub reach: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Phase {
    BeforeWrite,
    AfterWrite,
    /// At the hiding place, while the register really holds `present`.
    Hidden {
        present: Value,
    },
}

struct Move<'p> {
    effect: Effect,
    by: Mover<'p>,
    /// Open operations with the same effect and less time left, which are better spent first.
    rivals: Slots,
    /// Whether the due operation can follow from it without another write.
    leads_to_due: bool,
}

enum Mover<'p> {
    Open(Slots),
    Unknown(&'p VecDeque<usize>),
}

pub struct Step<'p> {
    pending: &'p Pending,
    due: Open,
    search: Search,
    effort: Effort,
    /// By cost.
    queue: BTreeMap<usize, Vec<(Phase, State)>>,
    work: usize,
    finished: Vec<State>,
    /// Known once a state has finished.
    highest_cost: usize,
}

impl<'p> Step<'p> {
    pub fn new(pending: &'p Pending, search: Search, mut effort: Effort) -> Self {
        if search != Search::Hopeful {
            (effort.variants, effort.slack) = (usize::MAX, usize::MAX);
        }
        let (due, queue, finished) = (pending.open[0], BTreeMap::new(), Vec::new());
        Self { pending, due, search, effort, queue, work: 0, finished, highest_cost: usize::MAX }
    }

    /// The states after the acknowledgement, or `None` if an exhaustive search cannot keep them all.
    pub fn take(mut self, states: Vec<State>, deadline: Deadline) -> Result<Option<Vec<State>>> {
        let kinds = self.pending.kinds;
        // Backwards, since the best come first and the queue gives the newest first.
        for state in states.into_iter().rev() {
            if state.done & self.due.slot != 0 {
                self.finish(state);
                continue;
            }
            if kinds.optional & self.due.slot != 0 {
                self.finish(state.clone());
            }
            self.enqueue(Phase::BeforeWrite, state);
        }

        let moves = if self.queue.is_empty() { Vec::new() } else { self.moves() };
        let mut visited = FxHashMap::default();
        for turn in 1.. {
            deadline.check_now_and_then(turn)?;
            let Some((phase, state)) = self.dequeue() else { break };
            if self.work > self.effort.states * WORK_PER_STATE {
                if self.search == Search::Hopeful {
                    break;
                }
                return Ok(None);
            }
            let group = (phase, state.done & self.due.slot, state.family(kinds));
            if self.admit(&mut visited, group, &state) {
                self.expand(phase, &state, &moves);
            }
        }

        let mut finished = std::mem::take(&mut self.finished);
        finished.sort_by_cached_key(|state| state.rank(kinds));
        let (mut kept, mut families) = (Vec::new(), FxHashMap::default());
        for (turn, state) in (1..).zip(finished).filter(|(_, state)| state.cost <= self.highest_cost) {
            deadline.check_now_and_then(turn)?;
            if self.admit(&mut families, state.family(kinds), &state) {
                if kept.len() == self.effort.states {
                    return Ok((self.search == Search::Hopeful).then_some(kept));
                }
                kept.push(state);
            }
        }
        Ok(Some(kept))
    }

    /// The open operations, and the unknown ones that lead to a value which an open one needs.
    fn moves(&self) -> Vec<Move<'p>> {
        let Pending { open, kinds, pools, .. } = self.pending;
        let new = |effect, by, sooner: &[Open], eligible: Slots| {
            let same = sooner.iter().filter(|rival| rival.effect == effect);
            let rivals = same.fold(0, |slots, rival| slots | rival.slot) & eligible;
            Move { effect, by, rivals, leads_to_due: false }
        };
        let mut moves = Vec::with_capacity(open.len());
        for (place, each) in open.iter().enumerate() {
            // An optional operation cannot stand in for a required one.
            let eligible = if kinds.optional & each.slot == 0 { !kinds.optional } else { Slots::MAX };
            moves.push(new(each.effect, Mover::Open(each.slot), &open[..place], eligible));
        }
        let mut wanted = FxHashSet::default();
        let mut place = 0;
        while let Some(needs) = moves.get(place).map(|each| each.effect.needs) {
            let found = needs.and_then(|value| pools.get(&value).filter(|_| wanted.insert(value)));
            for pool in found.into_iter().flatten().filter(|pool| !pool.indices.is_empty()) {
                moves.push(new(pool.effect, Mover::Unknown(&pool.indices), open, Slots::MAX));
            }
            place += 1;
        }

        moves[0].leads_to_due = true;
        let mut needed = Vec::from_iter(self.due.effect.needs);
        while let Some(value) = needed.pop() {
            for each in moves.iter_mut().filter(|each| each.effect.leaves == value && !each.leads_to_due) {
                each.leads_to_due = true;
                needed.extend(each.effect.needs);
            }
        }
        moves
    }

    fn expand(&mut self, phase: Phase, state: &State, moves: &[Move]) {
        let due_is_done = state.done & self.due.slot != 0;
        if let (Phase::Hidden { present }, true) = (phase, due_is_done) {
            self.finish(State { value: present, ..state.clone() });
        }
        for each in moves {
            let possible = match each.effect.needs {
                None => phase == Phase::BeforeWrite && each.leads_to_due,
                Some(_) if state.value == Value::ANY => true,
                Some(value) if value != state.value || each.effect.is_read() => false,
                Some(_) => each.leads_to_due || phase == Phase::BeforeWrite || due_is_done,
            };
            if !possible {
                continue;
            }
            if each.effect.needs.is_some() {
                self.apply(each, phase, state);
                continue;
            }
            self.apply(each, Phase::AfterWrite, state);
            if state.early & self.due.slot != 0 {
                self.apply(each, Phase::Hidden { present: state.value }, state);
            }
        }
    }

    /// Makes a move that leads into `phase`, if it is available and no other is better.
    fn apply(&mut self, chosen: &Move, phase: Phase, state: &State) {
        let hidden = matches!(phase, Phase::Hidden { .. });
        let (early, early_unknown) = match chosen.effect.needs {
            None if !hidden => (self.pending.slots(), self.pending.unknown_so_far),
            _ => (state.early, state.early_unknown),
        };
        let available = !state.done & if hidden { early } else { Slots::MAX };
        let (slot, unknown, is_early) = match chosen.by {
            Mover::Open(slot) if slot & available == 0 => return,
            Mover::Open(slot) => (slot, None, slot & early != 0),
            Mover::Unknown(pool) => {
                let unused = |index: &&usize| state.used.binary_search(index).is_err();
                let split = pool.partition_point(|index| *index < early_unknown);
                // Early ones are kept if possible, since only they can be hidden.
                let late = pool.range(split..).find(unused).filter(|_| !hidden);
                let Some(&index) = late.or_else(|| pool.range(..split).find(unused)) else { return };
                (0, Some(index), late.is_none())
            }
        };
        if chosen.rivals & available & if is_early { Slots::MAX } else { !early } != 0 {
            return;
        }

        let value = chosen.effect.leaves;
        let reads = self.pending.open.iter().filter(|open| open.effect.needs == Some(value));
        let reads = reads.fold(0, |slots, open| slots | open.slot) & self.pending.kinds.reads & available;
        let mut next =
            State { value, done: state.done | slot | reads, early, early_unknown, ..state.clone() };
        if let Some(index) = unknown.filter(|_| self.search != Search::Reusing) {
            next.used.insert(next.used.partition_point(|used| *used < index), index);
            // Nothing is gained by saving the only source of a value.
            next.cost += usize::from(self.pending.sources[&value] > 1);
        }
        if hidden || next.done & self.due.slot == 0 { self.enqueue(phase, next) } else { self.finish(next) }
    }

    fn enqueue(&mut self, phase: Phase, state: State) {
        if state.cost <= self.highest_cost {
            self.work += 1 + state.used.len() / USED_PER_STATE;
            self.queue.entry(state.cost).or_default().push((phase, state));
        }
    }

    fn dequeue(&mut self) -> Option<(Phase, State)> {
        let mut cheapest = self.queue.first_entry().filter(|entry| *entry.key() <= self.highest_cost)?;
        let next = cheapest.get_mut().pop();
        if cheapest.get().is_empty() {
            cheapest.remove();
        }
        next
    }

    fn finish(&mut self, mut state: State) {
        state.done &= !self.due.slot;
        state.early &= !self.due.slot;
        self.highest_cost = self.highest_cost.min(state.cost.saturating_add(self.effort.slack));
        self.work += 1 + state.used.len() / USED_PER_STATE;
        self.finished.push(state);
    }

    /// Adds `state` to its group, unless those before it make it needless.
    fn admit<G: Eq + Hash>(&self, groups: &mut FxHashMap<G, Vec<State>>, group: G, state: &State) -> bool {
        let group = groups.entry(group).or_default();
        let needless = (1..)
            .zip(group.iter().filter(|other| other.covers(state, self.pending.kinds)))
            .any(|(count, other)| count == self.effort.variants || other.used_no_more_than(state));
        if !needless {
            group.push(state.clone());
        }
        !needless
    }
}
