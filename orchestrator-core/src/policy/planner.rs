//! Aims holds and single faults at the events of an undisturbed run.
//!
//! Most races need one mistimed event. So over the runs every kind gets its turn: a million heartbeats get a
//! few times the turns of a single message, not a million times. Many holds outlast the undisturbed run, so that
//! everything which can overtake the event does. Others are short, to land inside a window, or long, to let a
//! timeout expire.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Allowed;
use super::scatter::is_holdable;
use crate::{Action, Course, Crash, Dice, Fault, Glob, Group, Keep, Kind, Layer, Names, Rule, Seen, Trigger};

const SHORTEST_HOLD: Duration = Duration::from_micros(500);
/// Long enough for the timeouts and elections that are commonly set to a second.
pub(super) const LONGEST_HOLD: Duration = Duration::from_secs(2);
/// A hold that is meant to outlast even the briefest run is at least this long.
const SHORTEST_OUTLASTING_HOLD: Duration = Duration::from_millis(20);
/// The most that the holds of one run add up to.
const BUDGET: Duration = Duration::from_secs(3);
/// Occurrences up to this one are tried in order; later ones are drawn at random.
const EARLY_OCCURRENCES: u64 = 8;
/// Start-up has many kinds that occur once, and would take most turns from the workload.
const BOOT_WEIGHT: f64 = 0.25;
/// A timeout that never expired does not show in the run's length, so some holds ignore that length.
const UNSCALED_CHANCE: f64 = 0.1;
const MOST_PACKET_FAULTS: u64 = 3;

/// How often each kind has been held, by its id.
pub type Held = BTreeMap<u64, u64>;

#[derive(Clone)]
struct Target {
    kind: Kind,
    turns: u64,
}

impl Target {
    fn weight(&self) -> f64 {
        (1.0 + (self.kind.count as f64).log2()) * if self.kind.class.boot { BOOT_WEIGHT } else { 1.0 }
    }

    /// What goes wrong at the last event is not made good by a later one, so that comes early too.
    fn next_occurrence(&mut self, dice: &mut Dice) -> Trigger {
        let (turn, count) = (self.turns, self.kind.count);
        self.turns += 1;
        let nth = match count {
            ..=EARLY_OCCURRENCES => turn % count,
            _ if turn.is_multiple_of(2) => turn / 2 % EARLY_OCCURRENCES,
            _ if turn == 1 => count - 1,
            _ => dice.below(count),
        };
        self.kind.every().only(nth + 1)
    }
}

pub struct Planner {
    holdable: Vec<Target>,
    /// The same kinds again, with turns of their own: packets that can be lost, and nodes' packets after
    /// which they can crash.
    faultable: Vec<Target>,
    replies: Vec<Target>,
    allowed: Allowed,
    length: Duration,
}

impl Planner {
    /// `course`, `length` and the packets sent with unsynced changes are those of an undisturbed run.
    /// `held` is what earlier campaigns tried.
    pub fn new(course: &Course, hasty: &[Seen], length: Duration, allowed: Allowed, held: &Held) -> Self {
        let targets = |keep: &dyn Fn(&Kind) -> bool| {
            let kept = course.kinds.iter().filter(|kind| is_holdable(kind.class.op) && keep(kind));
            Vec::from_iter(kept.map(|kind| Target { kind: kind.clone(), turns: 0 }))
        };
        let holdable = targets(&|_| true);
        let faultable = targets(&|Kind { class, .. }| {
            class.op.layer() == Layer::Net
                && allowed.fault(class.op, &class.target, class.boot, &mut Dice::new(0)).is_some()
        });
        let replies = hasty.iter().filter(|_| allowed.faults.contains(&Fault::PowerLoss));
        let target = |Seen { class, count }: &Seen| Target {
            kind: Kind { class: class.clone(), message: None, count: *count },
            turns: 0,
        };
        let replies = replies.filter(|seen| allowed.victims.contains(&seen.class.node)).map(target).collect();
        let mut planner = Self { holdable, faultable, replies, allowed, length };
        planner.catch_up(held);
        planner
    }

    /// Skips the turns that others have taken.
    pub fn catch_up(&mut self, held: &Held) {
        for target in &mut self.holdable {
            target.turns = target.turns.max(held.get(&target.kind.id()).copied().unwrap_or(0));
        }
    }

    pub fn held(&self) -> Held {
        self.holdable.iter().map(|target| (target.kind.id(), target.turns)).collect()
    }

    pub fn can_hold(&self) -> bool {
        !self.holdable.is_empty()
    }

    pub fn can_fault_packets(&self) -> bool {
        !self.faultable.is_empty()
    }

    pub fn can_crash_at_replies(&self) -> bool {
        !self.replies.is_empty()
    }

    /// One to three.
    pub fn holds(&mut self, dice: &mut Dice) -> Vec<Rule> {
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

    pub fn packet_faults(&mut self, dice: &mut Dice) -> Vec<Rule> {
        let wanted = 1 + dice.below(MOST_PACKET_FAULTS);
        let fault = |_| {
            let target = take_turn(&mut self.faultable, dice)?;
            let class = &target.kind.class;
            let action = self.allowed.fault(class.op, &class.target, class.boot, dice)?;
            Some(Rule::new(target.next_occurrence(dice), action))
        };
        (0..wanted).filter_map(fault).collect()
    }

    /// A packet is a promise. A power cut right after it loses what the node had not yet synced.
    pub fn crash_at_reply(&mut self, dice: &mut Dice) -> Option<Rule> {
        let when = take_turn(&mut self.replies, dice)?.next_occurrence(dice);
        let while_unsynced = Some(Glob::from("*".to_owned()));
        let mut rule = Rule::crash(Trigger { while_unsynced, ..when }, Crash::PowerLoss(Keep::NONE));
        // Replicas hide what one node forgets.
        rule.on = (self.allowed.victims.len() > 1 && dice.chance(0.5)).then(|| Names::one(Group::All));
        Some(rule)
    }
}

/// The target that is furthest behind its share of turns, with ties broken by chance.
fn take_turn<'a>(targets: &'a mut [Target], dice: &mut Dice) -> Option<&'a mut Target> {
    let ranked =
        targets.iter_mut().map(|target| ((target.turns as f64 + dice.unit()) / target.weight(), target));
    ranked.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, target)| target)
}
