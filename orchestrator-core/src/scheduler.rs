//! The one place where events are decided. The caller supplies the time, as a [`Duration`] since
//! any fixed start, and must never let it run backwards.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::event::class_hash;
use crate::policy::Moment;
use crate::rulebook::{Rulebook, Watch};
use crate::{
    Action, Class, Crash, Detail, Dice, Event, FileError, Key, Layer, Op, Outcome, Policy, Report, Rule,
    Seen, Tally, Trigger,
};

/// An inspector does not report when an event is done, so one that was waited for gets this long
/// to take effect before the waiting one is released.
const HEAD_START: Duration = Duration::from_millis(1);
/// Past this many classes, new targets of a node and operation share one class.
const MOST_CLASSES: usize = 100_000;
const OTHER_TARGETS: &str = "(other)";
/// An event waits at most this long for its node to be crashed.
const CRASH_PATIENCE: Duration = Duration::from_secs(5);

/// Names a held event. Tickets rise, so they also order events with equal deadlines.
pub type Ticket = u64;

#[derive(Debug, PartialEq)]
pub enum Decision {
    Now(Outcome),
    /// The event proceeds when [`Scheduler::pop_due`] returns the ticket.
    Held(Ticket),
}

/// What only the scheduler's owner can do. An event with a ticket is held until the owner is done.
#[derive(Debug, PartialEq)]
pub enum Order {
    Shell(String),
    Crash {
        node: String,
        crash: Crash,
        ticket: Ticket,
    },
    /// Note what a crash at this event could leave. The event is not held, so do it at once.
    Survey {
        class: Class,
        nth: u64,
    },
    /// A file operation of this node is being failed, so the node may give up.
    Excuse {
        node: String,
    },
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
    orders: VecDeque<Order>,
    /// The rule to apply when each of these operations is done.
    deferred: FxHashMap<Ticket, usize>,
    learning: bool,
    surveying: bool,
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
            orders: VecDeque::new(),
            deferred: FxHashMap::default(),
            learning: false,
            surveying: false,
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

    /// Sees every event, and with `crash_points` has those surveyed.
    pub fn learning(self, crash_points: bool) -> Self {
        Self { learning: true, surveying: crash_points, ..self }
    }

    pub fn watches(&self, node: &str, op: Op, target: &str) -> bool {
        let class = |boot| Class { boot, node: node.to_owned(), op, target: target.to_owned() };
        self.learning
            || self.policy.disturbs(op.layer())
            || [true, false].into_iter().any(|boot| self.rulebook.concerns(&class(boot)))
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
        if let Detail::Done { ticket } = event.detail {
            let rule = self.deferred.remove(&ticket).filter(|index| !self.rulebook.waits_in_vain(*index));
            let action = rule.map_or(Action::Accept, |index| self.rulebook.rule(index).action.clone());
            return self.act(event, action, rule, Key { class: 0, nth: 0 });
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
            None if event.op.is_minor() => Action::Accept,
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

        let deferred = ruling.filter(|index| self.rulebook.rule(*index).when.done);
        let happens_at = match action {
            Action::Hold(time) if deferred.is_none() => now + time,
            _ => now,
        };
        for index in hits.awaited_by {
            self.release_waiters(index, happens_at + HEAD_START);
        }
        if let Some(index) = deferred {
            self.last_ticket += 1;
            self.deferred.insert(self.last_ticket, index);
            Decision::Now(Outcome::ReportDone(self.last_ticket))
        } else {
            if self.surveying && event.op.is_crash_point() {
                self.orders.push_back(Order::Survey { class: named.class(boot), nth: key.nth });
            }
            self.act(event, action, ruling, key)
        }
    }

    fn act(&mut self, event: &Event<'_>, action: Action, ruling: Option<usize>, key: Key) -> Decision {
        if let Some(crash) = ruling.and_then(|index| self.rulebook.rule(index).as_crash()) {
            self.tally.crashes += 1;
            let ticket = self.enqueue(self.now + CRASH_PATIENCE);
            self.orders.push_back(Order::Crash { node: event.node.to_owned(), crash, ticket });
            return Decision::Held(ticket);
        }
        if event.op.layer() == Layer::Fs && action.fault().is_some() {
            self.orders.push_back(Order::Excuse { node: event.node.to_owned() });
        }
        let outcome = match (action, event.detail) {
            (Action::Hold(time), _) => return Decision::Held(self.hold(self.now + time, ruling)),
            (Action::IoError, _) => Outcome::Fail(FileError::Io),
            (Action::Fail(error), _) => Outcome::Fail(error),
            (Action::ShortWrite, _) => Outcome::Short,
            (Action::Drop, _) => Outcome::Drop,
            (Action::Schedule(policy), Detail::ThreadSet { threads, millicores }) => {
                self.rescheduled.insert(key.class);
                let dice = &mut Dice::for_event(!self.seed, key);
                Outcome::Schedule(policy.assign(threads.into(), millicores, dice))
            }
            (action, _) => {
                if let Action::Shell(command) = action {
                    self.orders.push_back(Order::Shell(command));
                }
                self.rescheduled.remove(&key.class);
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
                    self.orders.push_back(Order::Shell(command.clone()));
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
        let entry = (deadline, self.enqueue(deadline));
        if let Some(index) = ruling.filter(|index| self.rulebook.rule(*index).until.is_some()) {
            let waiters = self.awaiting.entry(index).or_default();
            while waiters.front().is_some_and(|oldest| !self.held.contains(oldest)) {
                waiters.pop_front();
            }
            waiters.push_back(entry);
        }
        self.last_ticket
    }

    fn enqueue(&mut self, deadline: Duration) -> Ticket {
        self.last_ticket += 1;
        self.held.insert((deadline, self.last_ticket));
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

    pub fn unhold(&mut self, ticket: Ticket, now: Duration) {
        self.advance(now);
        self.held.retain(|(_, held)| *held != ticket);
    }

    pub fn pop_order(&mut self) -> Option<Order> {
        self.orders.pop_front()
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
