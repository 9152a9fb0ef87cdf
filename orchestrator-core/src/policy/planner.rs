//! `auto` in a campaign: proposes a few rules for each run, from what an undisturbed run did.
//!
//! Most races need one mistimed event. So a run holds one to three, and over the runs every class
//! gets its turn: a class of a million heartbeats gets a few times the turns of a class of one, not
//! a million times. Half of the holds outlast the undisturbed run, so that everything which can
//! overtake the event does; the rest are drawn on a log scale, to land inside a window.

use std::num::NonZeroU64;
use std::time::Duration;

use super::Allowed;
use crate::{Action, Class, Dice, Op, Rule, Seen, ThreadPolicy, Trigger};

const SHORTEST_HOLD: Duration = Duration::from_micros(500);
/// Long enough for the timeouts and elections that are commonly set to a second.
const LONGEST_HOLD: Duration = Duration::from_secs(2);
/// A hold that is meant to outlast even the briefest run is at least this long.
const SHORTEST_OUTLASTING_HOLD: Duration = Duration::from_millis(20);
/// The most that the holds of one run add up to.
const BUDGET: Duration = Duration::from_secs(3);
/// Occurrences up to this one are tried in order; later ones are drawn at random.
const EARLY_OCCURRENCES: u64 = 8;
/// Start-up has many classes that occur once, and would take most turns from the workload.
const BOOT_WEIGHT: f64 = 0.25;

const LATENCY_CHANCE: f64 = 0.1;
const RESCHEDULE_CHANCE: f64 = 0.2;
const FAULT_CHANCE: f64 = 0.5;
/// A timeout that never expired does not show in the run's length, so some holds ignore that length.
const UNSCALED_CHANCE: f64 = 0.1;

struct Target {
    class: Class,
    count: u64,
    turns: u64,
}

impl Target {
    fn weight(&self) -> f64 {
        (1.0 + (self.count as f64).log2()) * if self.class.boot { BOOT_WEIGHT } else { 1.0 }
    }

    fn next_occurrence(&mut self, dice: &mut Dice) -> Trigger {
        let turn = self.turns;
        self.turns += 1;
        let nth = match self.count {
            ..=EARLY_OCCURRENCES => turn % self.count,
            _ if turn.is_multiple_of(2) => turn / 2 % EARLY_OCCURRENCES,
            _ => dice.below(self.count),
        };
        Trigger::nth_of(&self.class, nth + 1)
    }
}

pub struct Planner {
    holdable: Vec<Target>,
    /// The same classes again, where a fault is allowed, with turns of their own.
    faultable: Vec<Target>,
    thread_sets: Vec<Class>,
    allowed: Allowed,
    length: Duration,
}

impl Planner {
    /// `classes` and `length` are those of an undisturbed run.
    pub fn new(classes: &[Seen], length: Duration, allowed: Allowed) -> Self {
        let targets = |keep: &dyn Fn(&Class) -> bool| -> Vec<Target> {
            let kept = classes.iter().filter(|seen| !seen.class.op.is_minor() && keep(&seen.class));
            kept.map(|seen| Target { class: seen.class.clone(), count: seen.count, turns: 0 }).collect()
        };
        let is_traced = classes.iter().any(|seen| seen.class.op == Op::Exec);
        Self {
            holdable: targets(&|class| Action::Hold(length).applies_to(class.op) && !class.op.stops_thread()),
            faultable: targets(&|class| {
                allowed.fault(class.op, &class.target, class.boot, &mut Dice::new(0)).is_some()
            }),
            // Nice values are what is left where threads cannot be traced.
            thread_sets: targets(&|class| class.op == Op::Threads && !is_traced)
                .into_iter()
                .map(|t| t.class)
                .collect(),
            allowed,
            length,
        }
    }

    /// Whether it has no file operation or packet to hold.
    pub fn is_empty(&self) -> bool {
        self.holdable.is_empty()
    }

    pub fn propose(&mut self, seed: u64) -> Vec<Rule> {
        let dice = &mut Dice::new(seed);
        let mut rules = Vec::new();
        if dice.chance(FAULT_CHANCE) {
            rules.extend(self.fault(dice));
        }
        if dice.chance(LATENCY_CHANCE) {
            rules.extend(self.latency(dice));
        } else {
            rules.extend(self.holds(dice));
        }
        if dice.chance(RESCHEDULE_CHANCE) || rules.is_empty() {
            let mild = |class| Rule::new(Trigger::every(class), Action::Schedule(ThreadPolicy::Mild));
            rules.extend(self.thread_sets.iter().map(mild));
        }
        rules
    }

    fn holds(&mut self, dice: &mut Dice) -> Vec<Rule> {
        let mut rules: Vec<Rule> = Vec::new();
        let mut budget = BUDGET;
        for _ in 0..=dice.below(3) {
            let hold = self.hold_length(dice);
            let Some(rest) = budget.checked_sub(hold) else { continue };
            let Some(target) = take_turn(&mut self.holdable, dice) else { break };
            let when = target.next_occurrence(dice);
            if rules.iter().all(|rule| rule.when != when) {
                rules.push(Rule::new(when, Action::Hold(hold)));
                budget = rest;
            }
        }
        rules
    }

    fn hold_length(&self, dice: &mut Dice) -> Duration {
        let outlasting = self.length.clamp(SHORTEST_OUTLASTING_HOLD, LONGEST_HOLD / 2);
        if dice.chance(UNSCALED_CHANCE) {
            dice.log_between(outlasting, LONGEST_HOLD)
        } else if dice.chance(0.5) {
            dice.between(outlasting, outlasting * 2)
        } else {
            dice.log_between(SHORTEST_HOLD, outlasting)
        }
    }

    /// Slows one class steadily, as a slow disk or link would.
    fn latency(&self, dice: &mut Dice) -> Option<Rule> {
        let target = dice.pick(&self.holdable)?;
        let total = self.length.clamp(SHORTEST_OUTLASTING_HOLD, BUDGET);
        let times = target.count.min(total.div_duration_f64(SHORTEST_HOLD) as u64);
        let each = Duration::from_micros(total.as_micros() as u64 / times);
        Some(Rule::new(
            Trigger { times: NonZeroU64::new(times), ..Trigger::every(&target.class) },
            Action::Hold(each),
        ))
    }

    fn fault(&mut self, dice: &mut Dice) -> Option<Rule> {
        let target = take_turn(&mut self.faultable, dice)?;
        let Class { op, boot, .. } = target.class;
        let action = self.allowed.fault(op, &target.class.target, boot, dice)?;
        Some(Rule::new(target.next_occurrence(dice), action))
    }
}

/// The target that is furthest behind its share of turns, with ties broken by chance.
fn take_turn<'a>(targets: &'a mut [Target], dice: &mut Dice) -> Option<&'a mut Target> {
    let ranked =
        targets.iter_mut().map(|target| ((target.turns as f64 + dice.unit()) / target.weight(), target));
    ranked.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, target)| target)
}
