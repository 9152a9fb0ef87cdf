//! The search for partitions, pauses and crashes of several nodes.
//!
//! A cluster goes wrong when it changes its mind about who leads while the old leader lives on. That
//! takes an outage that outlasts its timeouts, with a client that can still reach both sides. The
//! timeouts are unknown, but the leader is usually the busiest node. So that one first gets a long and
//! plain outage of each kind early in the workload, and then every other turn. Later runs draw shapes,
//! moments and lengths, and add outages that overlap the first or follow it.

use std::cmp::Reverse;
use std::num::NonZeroU64;
use std::time::Duration;

use super::faults::any_keep;
use crate::duration::Written;
use crate::{Action, Dice, Fault, Group, Keep, Layer, Names, Op, Rule, Seen, Trigger, Way};

/// The shortest outage is this many times shorter than a long one.
const SHORT_TO_LONG: u32 = 15;
/// Failure detectors are commonly set to a second or two, and a failover takes as long again.
const LONG: Duration = Duration::from_secs(3);
const LEAST_LONG: Duration = Duration::from_millis(500);
const LONG_IN_WORKLOADS: u32 = 3;
const UNSCALED_CHANCE: f64 = 0.1;
/// How likely a second outage is, and after that a third.
const ANOTHER_CHANCE: f64 = 0.5;
const ABSENCE_CHANCE: f64 = 0.25;
const INTERLUDE_CHANCE: f64 = 0.4;
/// Partitions have the most shapes, and take some turns of the other kinds.
const EXTRA_PARTITION_CHANCE: f64 = 0.2;
const MOST_OUTAGES: usize = 3;
const REJECT_CHANCE: f64 = 0.2;
/// For each of the two sides.
const CLIENT_CHANCE: f64 = 0.15;

/// Who takes part in a run.
pub struct Cast {
    /// What can be paused or crashed.
    pub nodes: Vec<String>,
    /// What a partition can part: the nodes, or the servers that share a loopback.
    pub servers: Vec<String>,
    /// The workload's node.
    pub client: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Isolate,
    /// Into a minority and a majority.
    Split,
    /// One node reaches both sides.
    Bridge,
    OneWay,
}

pub struct OutagePlanner {
    cast: Cast,
    faults: Vec<Fault>,
    /// The classes of the undisturbed workload.
    classes: Vec<Seen>,
    length: Duration,
    turn: usize,
}

impl OutagePlanner {
    /// `seen` and the workload's `length` are those of an undisturbed run.
    pub fn new(seen: &[Seen], length: Duration, mut cast: Cast, allowed: &[Fault]) -> Self {
        let is_moment = |Seen { class, .. }: &&Seen| {
            !class.boot && !class.op.is_minor() && matches!(class.op.layer(), Layer::Fs | Layer::Net)
        };
        let classes: Vec<Seen> = seen.iter().filter(is_moment).cloned().collect();
        for names in [&mut cast.nodes, &mut cast.servers] {
            names.sort_by_cached_key(|name| Reverse(sends(&classes, name)));
        }
        // The crashes of a single node have a search of their own.
        let is_planned_here = |fault: &Fault| match fault {
            Fault::Partition => !cast.servers.is_empty(),
            Fault::Pause => true,
            other => other.is_crash() && cast.nodes.len() > 1,
        };
        let faults =
            Fault::ALL.iter().copied().filter(|fault| allowed.contains(fault)).filter(is_planned_here);
        Self { faults: faults.collect(), cast, classes, length, turn: 0 }
    }

    /// How many kinds of outage there are to try.
    pub fn kinds(&self) -> u64 {
        self.faults.len() as u64
    }

    pub fn propose(&mut self, seed: u64) -> Vec<Rule> {
        let Some(round) = self.turn.checked_div(self.faults.len()) else { return Vec::new() };
        let (mut fault, dice) = (self.faults[self.turn % self.faults.len()], &mut Dice::new(seed));
        self.turn += 1;
        if round > 0 && self.faults.contains(&Fault::Partition) && dice.chance(EXTRA_PARTITION_CHANCE) {
            fault = Fault::Partition;
        }
        let victims = self.victims(fault);
        // Every other round is the busiest node's.
        let rank = if round.is_multiple_of(2) { 0 } else { 1 + round / 2 };
        let victim = &victims[rank % victims.len()];
        if round == 0 || ((1..victims.len()).contains(&rank) && !fault.is_crash()) {
            let long = self.long(dice);
            return vec![Rule {
                time: Some(Written(dice.between(long, long * 2))),
                ..self.plain(fault, victim, dice)
            }];
        }
        if let Some(pair) = self.absence(dice) {
            return pair.into();
        }
        if let Some(pair) = self.interlude(fault, dice) {
            return pair.into();
        }
        let mut rules = vec![Rule { when: self.any_event(victim, dice), ..self.drawn(fault, victim, dice) }];
        while rules.len() < MOST_OUTAGES && dice.chance(ANOTHER_CHANCE) {
            // The first outage changes which events occur, but not that time passes.
            let when = Trigger::at(dice.between(Duration::ZERO, self.length));
            let fault = dice.pick(&self.faults).copied().unwrap_or(fault);
            rules.extend(self.any(fault, when, dice));
        }
        rules
    }

    /// One node, mostly the leader, is away while the others crash. It comes back to nodes that may have
    /// forgotten what they promised it, and mostly just as they do.
    fn absence(&self, dice: &mut Dice) -> Option<[Rule; 2]> {
        let (crashes, absences): (Vec<Fault>, _) = self.faults.iter().partition(|fault| fault.is_crash());
        let is_due = dice.chance(ABSENCE_CHANCE);
        let (crash, fault) = (*dice.pick(&crashes).filter(|_| is_due)?, *dice.pick(&absences)?);
        let absent = if dice.chance(0.7) { self.cast.nodes.first() } else { dice.pick(&self.cast.nodes) }?;
        let (start, long) = (dice.between(Duration::ZERO, self.length / 2), self.long(dice));
        let time = dice.log_between(long / 6, long);
        let earliest = if dice.chance(0.7) { time * 3 / 4 } else { Duration::ZERO };
        let meanwhile = dice.between(earliest, time);
        let away =
            Rule { when: Trigger::at(start), time: Some(Written(time)), ..self.plain(fault, absent, dice) };
        let on = Some(self.others(absent).iter().collect());
        Some([away, Rule { when: Trigger::at(start + meanwhile), on, ..self.plain(crash, absent, dice) }])
    }

    /// One node crashes and recovers while another is in the middle of something.
    fn interlude(&self, fault: Fault, dice: &mut Dice) -> Option<[Rule; 2]> {
        let victim = dice.pick(&self.cast.nodes).filter(|_| fault.is_crash())?;
        let is_elsewhere = |Seen { class, .. }: &&Seen| {
            class.node != *victim
                && class.node != self.cast.client
                && matches!(class.op, Op::Send | Op::Write)
        };
        let elsewhere = Vec::from_iter(self.classes.iter().filter(is_elsewhere));
        let Seen { class, count } = dice.chance(INTERLUDE_CHANCE).then(|| dice.pick(&elsewhere)).flatten()?;
        let (when, long) = (Trigger::nth_of(class, 1 + dice.below(count.div_ceil(2))), self.long(dice));
        let hold = Action::Hold(dice.between(long / 6, long / 2));
        Some([Rule::new(when.clone(), hold), Rule { when, ..self.plain(fault, victim, dice) }])
    }

    /// Of any victim, shape and length.
    pub(super) fn any(&self, fault: Fault, when: Trigger, dice: &mut Dice) -> Option<Rule> {
        dice.pick(self.victims(fault)).map(|victim| Rule { when, ..self.drawn(fault, victim, dice) })
    }

    /// A workload that is meant to see a failover lasts about as long as one. But it may not be meant to.
    fn long(&self, dice: &mut Dice) -> Duration {
        if dice.chance(UNSCALED_CHANCE) {
            LONG
        } else {
            (self.length * LONG_IN_WORKLOADS).clamp(LEAST_LONG, LONG)
        }
    }

    fn victims(&self, fault: Fault) -> &[String] {
        if fault == Fault::Partition { &self.cast.servers } else { &self.cast.nodes }
    }

    fn plain(&self, fault: Fault, victim: &str, dice: &mut Dice) -> Rule {
        let action = match fault {
            Fault::Partition => Action::Partition,
            Fault::Pause => Action::Pause,
            Fault::Kill => Action::Kill,
            _ => Action::PowerLoss,
        };
        let from = (fault == Fault::Partition).then(|| other_side(&self.others(victim)));
        Rule { on: Some(Names::one(victim)), from, ..Rule::new(self.early_request(dice), action) }
    }

    fn drawn(&self, fault: Fault, victim: &str, dice: &mut Dice) -> Rule {
        let mut rule = self.plain(fault, victim, dice);
        let long = self.long(dice);
        let longest = if fault.is_crash() { long } else { long * 2 };
        rule.time = Some(Written(dice.log_between(long / SHORT_TO_LONG, longest)));
        if fault == Fault::Partition {
            self.shape_partition(&mut rule, victim, dice);
        } else {
            // Replicas hide what one node forgets, so crashes mostly take several.
            let several = dice.chance(if fault.is_crash() { 0.7 } else { 0.3 });
            let group = dice.pick(&[Group::All, Group::Majority]).filter(|_| several);
            rule.on = group.map(|group| Names::one(group).among(&self.cast.nodes, Some(victim))).or(rule.on);
        }
        rule.keep =
            (fault == Fault::PowerLoss).then(|| if dice.chance(0.5) { Keep::NONE } else { any_keep(dice) });
        rule
    }

    fn shape_partition(&self, rule: &mut Rule, victim: &str, dice: &mut Dice) {
        let (mut near, mut far) = (vec![victim], self.others(victim));
        far.sort_by_cached_key(|_| dice.roll());
        let shape = *dice
            .pick(&[Shape::Isolate, Shape::Split, Shape::Bridge, Shape::OneWay])
            .unwrap_or(&Shape::Isolate);
        if matches!(shape, Shape::Split | Shape::Bridge) {
            near.extend(far.drain(..(far.len() / 2).saturating_sub(1)));
        }
        if shape == Shape::Bridge && far.len() > 1 {
            far.pop();
        }
        // Where the client is no node of its own, it has no name to go by.
        if !far.is_empty() && !self.cast.nodes.contains(&self.cast.client) {
            let side = [&mut near, &mut far].into_iter().find(|_| dice.chance(CLIENT_CHANCE));
            side.into_iter().for_each(|side| side.push(&self.cast.client));
        }
        (rule.on, rule.from) = (Some(near.iter().collect()), Some(other_side(&far)));
        rule.one_way = dice.pick(Way::ALL).copied().filter(|_| shape == Shape::OneWay);
        rule.reject = dice.chance(REJECT_CHANCE);
    }

    fn others(&self, victim: &str) -> Vec<&str> {
        self.cast.servers.iter().map(String::as_str).filter(|server| *server != victim).collect()
    }

    /// The client's messages come in every run, whichever node leads.
    fn early_request(&self, dice: &mut Dice) -> Trigger {
        let client = &self.cast.client;
        match sends(&self.classes, client) {
            0 => Trigger::at(dice.between(Duration::ZERO, self.length / 4)),
            count => Trigger {
                node: Some(client.clone().into()),
                op: Some(Op::Send),
                nth: NonZeroU64::new(1 + count / 16 + dice.below(count / 4)),
                ..Trigger::default()
            },
        }
    }

    /// Every class of the victim is as likely, so that rare messages get their share.
    fn any_event(&self, victim: &str, dice: &mut Dice) -> Trigger {
        let own: Vec<&Seen> = self.classes.iter().filter(|seen| seen.class.node == victim).collect();
        match dice.pick(&own).filter(|_| dice.chance(0.5)) {
            Some(Seen { class, count }) => Trigger::nth_of(class, 1 + dice.below(count.div_ceil(2))),
            None => self.early_request(dice),
        }
    }
}

/// A lone server can only be parted from its clients.
fn other_side(names: &[&str]) -> Names {
    if names.is_empty() { Names::everyone() } else { names.iter().collect() }
}

fn sends(classes: &[Seen], node: &str) -> u64 {
    classes
        .iter()
        .filter(|seen| seen.class.node == node && seen.class.op == Op::Send)
        .map(|seen| seen.count)
        .sum()
}
