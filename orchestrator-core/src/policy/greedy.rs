//! Goes depth-first through the orders of events that no earlier run has had.
//!
//! Each step takes the last run, and holds one more of its events until the next one at the same node has
//! happened. Where every such exchange has been seen or tried, it goes back to the run before.

use std::collections::BTreeMap;
use std::time::Duration;

use rustc_hash::FxHashSet;

use super::scatter::is_holdable;
use crate::{Action, Beat, Course, Dice, Layer, Rule};

/// An exchange that cannot happen costs a whole hold.
const DEEPEST: usize = 6;
/// The bounds of how long an event waits for the other.
const PATIENCE: [Duration; 2] = [Duration::from_millis(20), Duration::from_millis(500)];
const MOST_ORDERS: usize = 50_000;

/// Which event has come directly before which, or has been held to that end.
pub type Orders = FxHashSet<u64>;

struct Level {
    rules: Vec<Rule>,
    /// Each exchange, and the order that it would bring about. The earliest is last.
    exchanges: Vec<(Rule, u64)>,
}

pub struct Greedy {
    pub orders: Orders,
    path: Vec<Level>,
    patience: Duration,
}

impl Greedy {
    /// `course` and `length` are those of an undisturbed run.
    pub fn new(orders: Orders, course: &Course, length: Duration) -> Self {
        let mut greedy = Self { orders, path: Vec::new(), patience: length.clamp(PATIENCE[0], PATIENCE[1]) };
        greedy.observe(Vec::new(), course);
        greedy
    }

    /// Skips the orders that others have tried.
    pub fn catch_up(&mut self, orders: &Orders) {
        orders.iter().for_each(|order| self.remember(*order));
    }

    /// `rules` are those that it proposed for the run.
    pub fn observe(&mut self, rules: Vec<Rule>, course: &Course) {
        let id = |beat: &Beat| course.kind(beat).id().wrapping_add(beat.nth);
        let order = |first, second| Dice::new(id(first)).fork(id(second)).roll();
        let mut exchanges = Vec::new();
        for (first, second) in neighbours(course) {
            self.remember(order(first, second));
            let (when, [one, other]) = (course.trigger(first), [first, second].map(|beat| course.kind(beat)));
            // Nothing overtakes within a connection.
            let is_one_line = one.class.op.layer() == Layer::Net
                && (&one.class.node, &one.class.target) == (&other.class.node, &other.class.target)
                && !one.class.target.ends_with("/udp");
            if !is_one_line
                && one.class.boot == other.class.boot
                && rules.iter().all(|rule| rule.when != when)
            {
                let until = Some(course.trigger(second));
                exchanges.push((
                    Rule { until, ..Rule::new(when, Action::Hold(self.patience)) },
                    order(second, first),
                ));
            }
        }
        exchanges.reverse();
        if rules.len() < DEEPEST {
            self.path.push(Level { rules, exchanges });
        }
    }

    /// With nothing left to try it proposes no rule, and that run may show new exchanges.
    pub fn propose(&mut self) -> Vec<Rule> {
        while let Some(level) = self.path.last_mut() {
            match level.exchanges.pop() {
                Some((_, order)) if self.orders.contains(&order) => {}
                Some((rule, order)) => {
                    let rules = level.rules.iter().cloned().chain([rule]).collect();
                    self.remember(order);
                    return rules;
                }
                None => drop(self.path.pop()),
            }
        }
        Vec::new()
    }

    fn remember(&mut self, order: u64) {
        self.orders.extend((self.orders.len() < MOST_ORDERS).then_some(order));
    }
}

/// The file operations and packets that took effect at one node, one directly after the other.
pub(super) fn neighbours(course: &Course) -> impl Iterator<Item = (&Beat, &Beat)> {
    let mut last = BTreeMap::new();
    let beats = course.beats.iter().filter(|beat| is_holdable(course.kind(beat).class.op));
    beats.filter_map(move |beat| Some((last.insert(course.kind(beat).scene(), beat)?, beat)))
}
