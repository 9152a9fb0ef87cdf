//! The search for crash points and failing operations.
//!
//! The undisturbed run notes at each change and each sync which states a crash could
//! leave on the disk. Many points can leave the same state. The latest is the one to try, since by
//! then the program has promised the most. So every state gets one run, and most of them fall just
//! before a sync or at the end.
//!
//! A program does the same thing a hundred times and something else once, and the bug is in the latter. So the
//! points are grouped by their context: the operation, its size, and the operations before and after it. Each
//! context takes turns with each variety of fault, and the varieties that most often do harm get more.

use std::collections::{HashSet, VecDeque};

use serde::{Deserialize, Serialize};

use super::Allowed;
use super::queues::Queues;
use crate::{Action, Class, Crash, Dice, Fault, FileError, Keep, Rule, Seen, Shape, Trigger};

/// At a sync or the end, seeds are tried until this many in a row give no new state. Elsewhere a few
/// do, as the next sync offers nearly all the same states.
const SEEDS_IN_VAIN: u64 = 24;
const SEEDS_AT_CHANGE: u64 = 2;
const MOST_STATES: usize = 48;
/// How many occurrences of a class are failed in turn, besides those that were surveyed.
const EARLY_OCCURRENCES: u64 = 64;
/// What an earlier campaign tried waits this many times as long.
const POSTPONEMENT: usize = 8;
const SEED_BOUND: u64 = 1 << 16;

/// What a crash at one event of the undisturbed run could leave.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Site {
    pub class: Class,
    pub nth: u64,
    pub(super) length: u64,
    /// How many changes were unsynced.
    pub(super) at_risk: u64,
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
        [length, at_risk]: [u64; 2],
        faults: &[Fault],
        foresee: impl Fn(Keep) -> Option<u64>,
    ) -> Self {
        let mut site = Self { class, nth, length, at_risk, states: Vec::new(), open_ended: false };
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
        let mut queues = Queues::new(sites, !allowed.victims.is_empty());
        let mut exhaustive = !sites.iter().any(|site| site.open_ended);

        let mut claimed = HashSet::new();
        for site in sites.iter().rev() {
            let unclaimed = site
                .states
                .iter()
                .filter(|(_, state)| state.is_none_or(|state| claimed.insert((&site.class.node, state))));
            queues.add(
                &site.class,
                site.nth,
                unclaimed.map(|(crash, _)| Rule::crash(Trigger::default(), *crash)),
            );
        }
        if allowed.faults.contains(&Fault::IoError) {
            let surveyed: HashSet<_> = sites.iter().map(|site| (&site.class, site.nth)).collect();
            for Seen { class, count } in seen.iter().filter(|seen| !seen.class.op.is_minor()) {
                exhaustive &= *count <= EARLY_OCCURRENCES;
                let failures = [Action::IoError, Action::Fail(FileError::NoSpace), Action::ShortWrite];
                let fitting = failures.iter().filter(|action| action.applies_to(class.op));
                for nth in
                    (1..=*count).filter(|nth| *nth <= EARLY_OCCURRENCES || surveyed.contains(&(class, *nth)))
                {
                    queues.add(
                        class,
                        nth,
                        fitting.clone().map(|action| Rule::new(Trigger::default(), action.clone())),
                    );
                }
            }
        }

        let crashes = allowed.faults.iter().any(|fault| fault.is_crash());
        let is_target =
            |seen: &&&Seen| crashes && can_crash(&seen.class.node) && seen.class.op.is_crash_point();
        let classes: Vec<Seen> = seen.iter().filter(is_target).map(|seen| (*seen).clone()).collect();
        exhaustive &= !crashes || classes.iter().map(|seen| seen.count).sum::<u64>() == sites.len() as u64;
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

    pub fn has_work(&self) -> bool {
        !self.agenda.is_empty() || !self.classes.is_empty()
    }

    /// The program may have changed since these were tried, so they only come later.
    pub fn postpone(&mut self, was_tried: impl Fn(&Rule) -> bool) {
        let mut places = 1..;
        self.agenda.make_contiguous().sort_by_cached_key(|rule| {
            places.next().map(|place: usize| if was_tried(rule) { place * POSTPONEMENT } else { place })
        });
    }

    /// These are another shard's, and come after all others.
    pub fn put_last(&mut self, is_taken: impl Fn(&Rule) -> bool) {
        self.agenda.make_contiguous().sort_by_cached_key(is_taken);
    }

    pub fn next_on_agenda(&mut self) -> Option<Rule> {
        self.agenda.pop_front()
    }

    /// A crash anywhere, if crashes are allowed. Half of them come just before a sync.
    pub fn any_crash(&self, dice: &mut Dice) -> Option<Rule> {
        let syncs: Vec<&Seen> = self.classes.iter().filter(|seen| seen.class.op.ends_risk()).collect();
        let pool = if syncs.is_empty() || dice.chance(0.5) { self.classes.iter().collect() } else { syncs };
        let Seen { class, count } = dice.pick(&pool)?;
        any_crash(Trigger::nth_of(class, 1 + dice.below(*count)), &self.faults, dice)
    }
}

pub(super) fn any_crash(when: Trigger, faults: &[Fault], dice: &mut Dice) -> Option<Rule> {
    let (can_cut, can_kill) = (faults.contains(&Fault::PowerLoss), faults.contains(&Fault::Kill));
    let cuts = can_cut && !(can_kill && dice.chance(0.25));
    let crash = if cuts { Crash::PowerLoss(any_keep(dice)) } else { Crash::Kill };
    (can_cut || can_kill).then(|| Rule::crash(when, crash))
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
