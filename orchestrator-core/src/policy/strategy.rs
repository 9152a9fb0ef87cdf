//! Shares the runs of `auto` among its strategies, by what they have yielded.
//!
//! The yield is new kinds of event and new orders of two kinds, for each CPU-second. Whole traces would be a
//! bad guide, since noise makes each one new. Kinds and their pairs run out, and then only real news counts.

use std::collections::BTreeMap;
use std::time::Duration;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::greedy::neighbours;
use crate::words::named_enum;
use crate::{Course, Dice};

/// A new order is worth this share of a new kind.
const ORDER_WORTH: f64 = 0.25;
/// What a strategy has yielded counts this much less with each further run of it.
const FADING: f64 = 0.9;
/// The least and the most by which its yield multiplies a strategy's share.
const FLOOR: f64 = 0.5;
const CEILING: f64 = 2.0;
const MOST_REMEMBERED: usize = 50_000;

named_enum! {
    Strategy {
        Scatter = "scatter",
        Hold = "hold",
        Threads = "threads",
        Disk = "disk",
        Reply = "reply",
        Packets = "packets",
        Outage = "outage",
        Recovery = "recovery",
        Functions = "functions",
    }
}

/// An id for each two kinds that followed each other at a node.
pub fn orders(course: &Course) -> impl Iterator<Item = u64> {
    let telling = course.telling();
    neighbours(course)
        .filter(move |(first, second)| telling[first.kind] && telling[second.kind])
        .map(|(first, second)| Dice::new(course.kind(first).id()).fork(course.kind(second).id()).roll())
}

/// What the runs of a scenario have shown.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Yields {
    seen: FxHashSet<u64>,
    /// News and CPU-seconds.
    accounts: BTreeMap<Strategy, (f64, f64)>,
}

impl Yields {
    pub fn observe(&mut self, strategy: Option<Strategy>, course: &Course, cpu: Duration) {
        if self.seen.len() >= MOST_REMEMBERED {
            self.seen.clear();
        }
        let telling = course.telling();
        let kinds =
            course.kinds.iter().zip(&telling).filter(|(_, tells)| **tells).map(|(kind, _)| (kind.id(), 1.0));
        let orders = orders(course).map(|order| (order, ORDER_WORTH));
        let is_new = |(id, _): &(u64, f64)| self.seen.insert(*id);
        let news: f64 = kinds.chain(orders).filter(is_new).map(|(_, worth)| worth).sum();
        if let Some(strategy) = strategy {
            let (gain, cost) = self.accounts.entry(strategy).or_default();
            // One run that opens up much, such as the first crash, must not decide all.
            (*gain, *cost) = (*gain * FADING + news.ln_1p(), *cost * FADING + cpu.as_secs_f64());
        }
    }

    /// What another shard has seen is no news here.
    pub fn absorb(&mut self, other: Self) {
        self.seen.extend(other.seen.into_iter().take(MOST_REMEMBERED.saturating_sub(self.seen.len() + 1)));
        for (strategy, account) in other.accounts {
            self.accounts.entry(strategy).or_insert(account);
        }
    }

    /// By how much the strategy's share is multiplied.
    fn merit(&self, strategy: Strategy) -> f64 {
        let rate = |(gain, cost): &(f64, f64)| gain / cost.max(f64::MIN_POSITIVE);
        let mean = self.accounts.values().map(rate).sum::<f64>() / self.accounts.len() as f64;
        let own = self.accounts.get(&strategy).filter(|_| mean > 0.0);
        own.map_or(1.0, |account| (rate(account) / mean).clamp(FLOOR, CEILING))
    }
}

/// Hands out turns evenly, where drawing them would leave gaps.
#[derive(Default)]
pub struct Turns {
    /// How many runs each strategy is owed.
    owed: BTreeMap<Strategy, f64>,
}

impl Turns {
    /// `shares` has those that can make a run now. The first wins a tie.
    pub fn next(&mut self, shares: &[(Strategy, f64)], yields: &Yields) -> Option<Strategy> {
        let weight = |(strategy, share): &(Strategy, f64)| share * yields.merit(*strategy);
        let total: f64 = shares.iter().map(weight).sum();
        for entry in shares {
            *self.owed.entry(entry.0).or_default() += weight(entry) / total;
        }
        let (next, _) = shares.iter().rev().max_by(|a, b| self.owed[&a.0].total_cmp(&self.owed[&b.0]))?;
        self.owed.entry(*next).and_modify(|owed| *owed -= 1.0);
        Some(*next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Class, Kind, Op};

    #[test]
    fn a_fruitful_strategy_gets_more_runs_and_a_barren_one_keeps_a_floor() {
        let (mut yields, mut turns, mut fruitful) = (Yields::default(), Turns::default(), 0);
        for run in 0..100 {
            let strategy = turns.next(&[(Strategy::Hold, 1.0), (Strategy::Disk, 1.0)], &yields);
            fruitful += u32::from(strategy == Some(Strategy::Disk));
            let target = if strategy == Some(Strategy::Disk) { run.to_string() } else { String::new() };
            let class = Class { boot: false, node: "a".into(), op: Op::Write, target };
            let course = Course { kinds: vec![Kind { class, message: None, count: 1 }], beats: Vec::new() };
            yields.observe(strategy, &course, Duration::from_millis(10));
        }
        assert!((70..=80).contains(&fruitful), "{fruitful}");
    }
}
