//! The one place where events are decided. The caller supplies the time, as a [`Duration`] since
//! any fixed start, and must never let it run backwards.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::event::class_hash;
use crate::policy::Moment;
use crate::rulebook::{Rulebook, Watch};
use crate::{Action, Detail, Dice, Event, Key, Outcome, Policy, Report, Rule, Seen, Tally, Trigger};

/// An inspector does not report when an event is done, so one that was waited for gets this long
/// to take effect before the waiting one is released.
const HEAD_START: Duration = Duration::from_millis(1);
/// Past this many classes, new targets of a node and operation share one class.
const MOST_CLASSES: usize = 100_000;
const OTHER_TARGETS: &str = "(other)";

/// Names a held event. Tickets rise, so they also order events with equal deadlines.
pub type Ticket = u64;

#[derive(Debug, PartialEq)]
pub enum Decision {
    Now(Outcome),
    /// The event proceeds when [`Scheduler::pop_due`] returns the ticket.
    Held(Ticket),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Boot,
    Workload,
    /// New events pass, and are not counted.
    Quiet,
}

struct Known {
    seen: Seen,
    watches: Vec<Watch>,
}

pub struct Scheduler {
    seed: u64,
    policy: Box<dyn Policy>,
    rulebook: Rulebook,
    phase: Phase,
    classes: FxHashMap<u64, Known>,
    held: BTreeSet<(Duration, Ticket)>,
    last_ticket: Ticket,
    /// For each rule with an `until`, its entries in `held`, oldest first.
    awaiting: FxHashMap<usize, VecDeque<(Duration, Ticket)>>,
    /// The thread sets that are not on their own scheduling, by class.
    rescheduled: FxHashSet<u64>,
    commands: VecDeque<String>,
    tally: Tally,
    decisions: Option<Vec<Rule>>,
    /// The time spent with something held or rescheduled, up to `now`.
    disturbed: Duration,
    now: Duration,
}

impl Scheduler {
    /// Starts in [`Phase::Workload`].
    pub fn new(seed: u64, policy: Box<dyn Policy>, rules: Vec<Rule>) -> Self {
        Self {
            seed,
            policy,
            rulebook: Rulebook::new(rules),
            phase: Phase::Workload,
            classes: FxHashMap::default(),
            held: BTreeSet::new(),
            last_ticket: 0,
            awaiting: FxHashMap::default(),
            rescheduled: FxHashSet::default(),
            commands: VecDeque::new(),
            tally: Tally::default(),
            decisions: None,
            disturbed: Duration::ZERO,
            now: Duration::ZERO,
        }
    }

    /// Keeps each disturbance that the policy chooses, as a rule. Memory then grows with the run.
    pub fn recording(self) -> Self {
        Self { decisions: Some(Vec::new()), ..self }
    }

    pub fn seed(&self) -> u64 {
        self.seed
    }

    pub fn enter(&mut self, phase: Phase) {
        self.phase = phase;
    }

    pub fn decide(&mut self, event: &Event<'_>, now: Duration) -> Decision {
        self.advance(now);
        if self.phase == Phase::Quiet {
            self.rescheduled.clear();
            return Decision::Now(Outcome::Proceed);
        }
        let boot = self.phase == Phase::Boot;
        self.tally.count_event(event.op.layer());

        let mut named = *event;
        let mut class = class_hash(boot, named.node, named.op, named.target);
        if self.classes.len() >= MOST_CLASSES && !self.classes.contains_key(&class) {
            named.target = OTHER_TARGETS;
            class = class_hash(boot, named.node, named.op, named.target);
        }
        let known = self.classes.entry(class).or_insert_with(|| {
            let class = named.class(boot);
            Known { watches: self.rulebook.watches_for(&class), seen: Seen { class, count: 0 } }
        });
        known.seen.count += 1;
        let key = Key { class, nth: known.seen.count };
        let hits = self.rulebook.consult(event, key, &known.watches);

        let ruling = self.fire(&hits.due);
        let action = match ruling {
            Some(index) => self.rulebook.rule(index).action.clone(),
            None => {
                let action = self.policy.decide(event, Moment { seed: self.seed, key, boot, now });
                if let Some(decisions) = self.decisions.as_mut().filter(|_| action != Action::Accept) {
                    decisions.push(Rule::new(Trigger::nth_of(&named.class(boot), key.nth), action.clone()));
                }
                action
            }
        };
        log::debug!(
            "{} {} {} #{}: {action:?} ({:?})",
            event.node,
            event.op,
            event.target,
            key.nth,
            event.detail
        );

        let happens_at = if let Action::Hold(time) = action { now + time } else { now };
        for index in hits.awaited_by {
            self.release_waiters(index, happens_at + HEAD_START);
        }
        let outcome = match (action, event.detail) {
            (Action::Hold(_), _) => return Decision::Held(self.hold(happens_at, ruling)),
            (Action::IoError | Action::Drop, _) => Outcome::Fail,
            (Action::Schedule(policy), Detail::ThreadSet { threads, millicores }) => {
                self.rescheduled.insert(class);
                Outcome::Schedule(policy.assign(
                    threads.into(),
                    millicores,
                    &mut Dice::for_event(!self.seed, key),
                ))
            }
            (action, _) => {
                if let Action::Shell(command) = action {
                    self.commands.push_back(command);
                }
                self.rescheduled.remove(&class);
                Outcome::Proceed
            }
        };
        self.tally.count_outcome(&outcome);
        Decision::Now(outcome)
    }

    /// Fires every due rule that leaves the event undecided, and the first that decides it.
    fn fire(&mut self, due: &[usize]) -> Option<usize> {
        let mut ruling = None;
        for &index in due {
            if !self.rulebook.rule(index).action.decides() {
                if let Action::Shell(command) = &self.rulebook.fire(index).action {
                    self.commands.push_back(command.clone());
                }
            } else if ruling.is_none() && !self.rulebook.waits_in_vain(index) {
                self.rulebook.fire(index);
                ruling = Some(index);
            }
        }
        ruling
    }

    fn hold(&mut self, deadline: Duration, ruling: Option<usize>) -> Ticket {
        self.tally.held += 1;
        self.last_ticket += 1;
        let entry = (deadline, self.last_ticket);
        self.held.insert(entry);
        if let Some(index) = ruling.filter(|index| self.rulebook.rule(*index).until.is_some()) {
            let waiters = self.awaiting.entry(index).or_default();
            while waiters.front().is_some_and(|oldest| !self.held.contains(oldest)) {
                waiters.pop_front();
            }
            waiters.push_back(entry);
        }
        self.last_ticket
    }

    fn release_waiters(&mut self, index: usize, at: Duration) {
        for (deadline, ticket) in self.awaiting.remove(&index).unwrap_or_default() {
            if self.held.remove(&(deadline, ticket)) {
                self.held.insert((deadline.min(at), ticket));
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.held.first().map(|(deadline, _)| *deadline)
    }

    /// The next event to release, by deadline and then by arrival.
    pub fn pop_due(&mut self, now: Duration) -> Option<Ticket> {
        if self.next_deadline()? > now { None } else { self.pop_early(now) }
    }

    /// Like [`Self::pop_due`], but without waiting for the deadline.
    pub fn pop_early(&mut self, now: Duration) -> Option<Ticket> {
        self.advance(now);
        self.held.pop_first().map(|(_, ticket)| ticket)
    }

    /// The next shell command that an action asked for.
    pub fn pop_command(&mut self) -> Option<String> {
        self.commands.pop_front()
    }

    /// How long the program has had something held or rescheduled. Overlapping time counts once.
    pub fn disturbed(&mut self, now: Duration) -> Duration {
        self.advance(now);
        self.disturbed
    }

    fn advance(&mut self, now: Duration) {
        if !self.held.is_empty() || !self.rescheduled.is_empty() {
            self.disturbed += now - self.now;
        }
        self.now = now;
    }

    pub fn report(&self) -> Report {
        let mut classes: Vec<Seen> = self.classes.values().map(|known| known.seen.clone()).collect();
        classes.sort_by(|a, b| a.class.cmp(&b.class));
        let decisions = self.decisions.clone().unwrap_or_default();
        Report { tally: self.tally, classes, rules: self.rulebook.fired().collect(), decisions }
    }
}
