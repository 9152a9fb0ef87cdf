//! The search for crash points and failing operations.
//!
//! The undisturbed run notes at each change and each sync which states a crash could
//! leave on the disk. Many points can leave the same state. The latest is the one to try, since by
//! then the program has promised the most. So every state gets one run, and most of them fall just
//! before a sync or at the end.
//!
//! Classes take turns. Within one, plain losses go first, at the points where most is unsynced.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet, VecDeque};

use serde::{Deserialize, Serialize};

use super::Allowed;
use crate::{Action, Class, Crash, Dice, Fault, FileError, Keep, Op, Rule, Seen, Shape, Trigger};

/// At a sync or the end, seeds are tried until this many in a row give no new state. Elsewhere a few
/// do, as the next sync offers nearly all the same states.
const SEEDS_IN_VAIN: u64 = 24;
const SEEDS_AT_CHANGE: u64 = 2;
const MOST_STATES: usize = 48;
/// How many occurrences of a class are failed in turn. Later ones are left to chance.
const EARLY_OCCURRENCES: u64 = 64;
const SEED_BOUND: u64 = 1 << 16;
/// A turn at a change costs this many at a sync, a first write or the end.
const TURN_AT_CHANGE: f64 = 3.0;

/// What a crash at one event of the undisturbed run could leave.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Site {
    pub class: Class,
    pub nth: u64,
    /// How many changes were unsynced.
    at_risk: u64,
    /// The fingerprint of each state, where it could be worked out.
    states: Vec<(Crash, Option<u64>)>,
    /// Further seeds would give further states.
    open_ended: bool,
}

impl Site {
    /// `foresee` names the state that a cut would leave, if it can.
    pub fn survey(
        class: Class,
        nth: u64,
        at_risk: u64,
        faults: &[Fault],
        foresee: impl Fn(Keep) -> Option<u64>,
    ) -> Self {
        let mut site = Self { class, nth, at_risk, states: Vec::new(), open_ended: false };
        if faults.contains(&Fault::Kill) {
            site.states.push((Crash::Kill, foresee(Shape::All.into())));
        }
        if !faults.contains(&Fault::PowerLoss) {
            return site;
        }
        for shape in [Shape::None, Shape::Data, Shape::Torn, Shape::Length, Shape::All] {
            site.offer(shape.into(), &foresee);
        }
        let is_last_chance = site.class.op.ends_risk();
        let (mut seed, mut last_seed) = (0, if is_last_chance { SEEDS_IN_VAIN } else { SEEDS_AT_CHANGE });
        while seed < last_seed && !site.open_ended {
            seed += 1;
            for shape in [Shape::Reorder, Shape::Prefix, Shape::Torn] {
                if site.offer(Keep { shape, seed }, &foresee) && is_last_chance {
                    last_seed = seed + SEEDS_IN_VAIN;
                }
            }
            site.open_ended =
                site.states.len() >= MOST_STATES || site.states.iter().any(|(_, state)| state.is_none());
        }
        site
    }

    /// Returns whether the cut gives a new state.
    fn offer(&mut self, keep: Keep, foresee: impl Fn(Keep) -> Option<u64>) -> bool {
        let (crash, state) = (Crash::PowerLoss(keep), foresee(keep));
        let is_new =
            self.states.iter().all(|known| known.0 != crash && (state.is_none() || known.1 != state));
        self.states.extend(is_new.then_some((crash, state)));
        is_new
    }
}

pub struct FaultPlanner {
    agenda: VecDeque<Rule>,
    /// Where a crash can be put once the agenda is done.
    classes: Vec<Seen>,
    faults: Vec<Fault>,
    /// The states that the survey foresaw.
    foreseen: HashSet<u64>,
    /// The agenda leaves nothing out.
    exhaustive: bool,
    /// No crash has left a state that was not foreseen.
    repeatable: bool,
}

impl FaultPlanner {
    /// `sites` are in the order of their events. `can_crash` says so of a node.
    pub fn new(
        seen: &[Seen],
        sites: &[Site],
        allowed: &Allowed,
        can_crash: impl Fn(&str) -> bool,
        seed: u64,
    ) -> Self {
        let seen: Vec<&Seen> = seen.iter().filter(|seen| allowed.during_boot || !seen.class.boot).collect();
        let mut queues = Queues::default();
        let mut exhaustive = !sites.iter().any(|site| site.open_ended);

        let mut claimed = HashSet::new();
        for site in sites.iter().rev() {
            let unclaimed = site
                .states
                .iter()
                .filter(|(_, state)| state.is_none_or(|state| claimed.insert((&site.class.node, state))));
            queues.add(
                &site.class,
                (site.nth, site.at_risk),
                unclaimed.map(|(crash, _)| Rule::crash(Trigger::default(), *crash)),
            );
        }
        if allowed.faults.contains(&Fault::IoError) {
            for Seen { class, count } in seen.iter().filter(|seen| !seen.class.op.is_minor()) {
                exhaustive &= *count <= EARLY_OCCURRENCES;
                let failures = [Action::IoError, Action::Fail(FileError::NoSpace), Action::ShortWrite];
                let fitting = failures.iter().filter(|action| action.applies_to(class.op));
                for nth in 1..=EARLY_OCCURRENCES.min(*count) {
                    queues.add(
                        class,
                        (nth, 0),
                        fitting.clone().map(|action| Rule::new(Trigger::default(), action.clone())),
                    );
                }
            }
        }

        let crashes = allowed.faults.iter().any(|fault| fault.is_crash());
        let is_target =
            |seen: &&&Seen| crashes && can_crash(&seen.class.node) && seen.class.op.is_crash_point();
        let classes: Vec<Seen> = seen.iter().filter(is_target).map(|seen| (*seen).clone()).collect();
        exhaustive &= classes.iter().map(|seen| seen.count).sum::<u64>() == sites.len() as u64;
        let foreseen = claimed.into_iter().map(|(_, state)| state).collect();
        let agenda = queues.interleaved(&mut Dice::new(seed));
        Self { agenda, classes, faults: allowed.faults.clone(), foreseen, exhaustive, repeatable: true }
    }

    /// A state that the survey did not foresee shows that the program's runs differ.
    pub fn observe(&mut self, state: u64) {
        self.repeatable &= self.foreseen.contains(&state);
    }

    pub fn is_repeatable(&self) -> bool {
        self.repeatable
    }

    /// Whether further runs could only repeat earlier ones.
    pub fn is_exhausted(&self) -> bool {
        self.exhaustive && self.repeatable && self.agenda.is_empty()
    }

    pub fn next_on_agenda(&mut self) -> Option<Rule> {
        self.agenda.pop_front()
    }

    /// A crash anywhere, if crashes are allowed. Half of them come just before a sync.
    pub fn any_crash(&self, dice: &mut Dice) -> Option<Rule> {
        let syncs: Vec<&Seen> = self.classes.iter().filter(|seen| seen.class.op.ends_risk()).collect();
        let pool = if syncs.is_empty() || dice.chance(0.5) { self.classes.iter().collect() } else { syncs };
        let Seen { class, count } = dice.pick(&pool)?;
        let cuts = self.faults.contains(&Fault::PowerLoss)
            && !(self.faults.contains(&Fault::Kill) && dice.chance(0.25));
        let keep = any_keep(dice);
        let crash = if cuts { Crash::PowerLoss(keep) } else { Crash::Kill };
        Some(Rule::crash(Trigger::nth_of(class, 1 + dice.below(*count)), crash))
    }
}

pub(super) fn any_keep(dice: &mut Dice) -> Keep {
    let shapes = [
        Shape::None,
        Shape::Prefix,
        Shape::Torn,
        Shape::Torn,
        Shape::Reorder,
        Shape::Reorder,
        Shape::Reorder,
    ];
    match shapes[dice.below(shapes.len() as u64) as usize] {
        Shape::None => Keep::NONE,
        Shape::Prefix => Keep { shape: Shape::Prefix, seed: (1 << dice.below(8)) + dice.below(4) },
        shape => Keep { shape, seed: dice.below(SEED_BOUND) },
    }
}

/// For each class and occurrence: how much is at risk there, and what to try, the most telling first.
#[derive(Default)]
struct Queues<'a>(BTreeMap<&'a Class, BTreeMap<u64, (u64, Vec<Rule>)>>);

impl<'a> Queues<'a> {
    fn add(&mut self, class: &'a Class, (nth, at_risk): (u64, u64), rules: impl Iterator<Item = Rule>) {
        for rule in rules {
            let (_, queue) = self.0.entry(class).or_default().entry(nth).or_insert((at_risk, Vec::new()));
            queue.push(Rule { when: Trigger::nth_of(class, nth), ..rule });
        }
    }

    fn interleaved(self, dice: &mut Dice) -> VecDeque<Rule> {
        let mut timed: Vec<(f64, Rule)> = Vec::new();
        for (class, occurrences) in self.0 {
            let mut occurrences: Vec<_> = occurrences.into_iter().collect();
            if class.op != Op::Write {
                occurrences.sort_by_key(|(_, (at_risk, _))| Reverse(*at_risk));
            }
            // Whatever was promised and never synced is at risk at the end, so that goes first.
            let at_risk = occurrences.first().map_or(0, |(_, (at_risk, _))| *at_risk);
            let urgency = if class.op == Op::End && at_risk > 0 {
                1.0
            } else {
                1.0 - 1.0 / (at_risk as f64 + dice.unit() + 1.0)
            };

            let mut queue: Vec<(usize, u64, Rule)> = Vec::new();
            for (rank, (nth, (_, rules))) in occurrences.into_iter().enumerate() {
                queue.extend((rank..).zip(rules).map(|(depth, rule)| (depth, nth, rule)));
            }
            queue.sort_by_key(|(depth, _, rule)| (*depth, rule.keep != Some(Keep::NONE)));
            let mut time = -urgency;
            for (_, nth, rule) in queue {
                // The point before a second write is the one just after the first.
                let is_edge = class.op.ends_risk() || (class.op == Op::Write && nth <= 2);
                time += if is_edge { 1.0 } else { TURN_AT_CHANGE };
                timed.push((time, rule));
            }
        }
        timed.sort_by(|a, b| a.0.total_cmp(&b.0));
        timed.into_iter().map(|(_, rule)| rule).collect()
    }
}
