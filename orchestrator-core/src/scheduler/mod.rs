//! The one place where events are decided. The caller supplies the time, as a [`Duration`] since
//! any fixed start, and must never let it run backwards.

mod deciding;
mod holding;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::casting::Casting;
use crate::census::Census;
use crate::decisions::Decisions;
use crate::freeze::Freeze;
use crate::holds::Holds;
use crate::recorder::Recorder;
use crate::rulebook::Rulebook;
use crate::{
    Class, Event, Glob, Layer, Leader, Op, Order, Outcome, Policy, Report, Rule, Tally, Ticket, Trail,
    Watcher,
};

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

/// Tells whether a node has changes that are not yet durable at such a path.
type Probe = Box<dyn Fn(&str, &Glob) -> bool + Send>;

pub struct Scheduler {
    seed: u64,
    policy: Box<dyn Policy>,
    rulebook: Rulebook,
    phase: Phase,
    watchers: Vec<Box<dyn Watcher>>,
    probe: Probe,
    census: Census,
    casting: Casting,
    holds: Holds,
    /// The tickets in `holds` that stand for no event.
    outages: FxHashSet<Ticket>,
    freeze: Freeze,
    /// The thread sets that are not on their own scheduling, by class.
    rescheduled: FxHashSet<u64>,
    ranked_until: Duration,
    orders: VecDeque<Order>,
    /// The rule to apply when each of these operations is done, and the rules that observe it.
    deferred: FxHashMap<Ticket, (usize, Vec<usize>)>,
    /// The rule that strikes when each of these holds ends, and the event's node.
    poised: BTreeMap<Ticket, (usize, String)>,
    learning: bool,
    surveying: bool,
    tally: Tally,
    decisions: Option<Decisions>,
    recorder: Option<Recorder>,
    /// The time spent with something held or rescheduled, up to `now`.
    disturbed: Duration,
    /// When the program last did something, or waited for a deadline.
    last_activity: Duration,
    now: Duration,
}

impl Scheduler {
    /// Starts in [`Phase::Workload`].
    pub fn new(seed: u64, policy: Box<dyn Policy>, rules: Vec<Rule>) -> Self {
        Self::cast(seed, policy, rules, Vec::new(), None)
    }

    /// `siblings` are the nodes that run the same command, one of which may take the `leader`'s part in the rules.
    pub fn cast(
        seed: u64,
        policy: Box<dyn Policy>,
        rules: Vec<Rule>,
        siblings: Vec<Vec<String>>,
        leader: Option<Leader>,
    ) -> Self {
        let mut census = Census::default();
        census.is_thorough = leader.is_some()
            || rules.iter().flat_map(Rule::triggers).any(|trigger| trigger.message.is_some());
        let casting = Casting::new(siblings, leader, rules.len());
        let mut rulebook = Rulebook::new(casting.multiply(rules));
        rulebook.begin(Some(false), Duration::ZERO);
        Self {
            seed,
            policy,
            rulebook,
            phase: Phase::Workload,
            watchers: Vec::new(),
            probe: Box::new(|_, _| false),
            census,
            casting,
            holds: Holds::default(),
            outages: FxHashSet::default(),
            freeze: Freeze::default(),
            rescheduled: FxHashSet::default(),
            ranked_until: Duration::ZERO,
            orders: VecDeque::new(),
            deferred: FxHashMap::default(),
            poised: BTreeMap::new(),
            learning: false,
            surveying: false,
            tally: Tally::default(),
            decisions: None,
            recorder: None,
            disturbed: Duration::ZERO,
            last_activity: Duration::ZERO,
            now: Duration::ZERO,
        }
    }

    /// Keeps each disturbance that the policy chooses, as a rule, and the run's course.
    pub fn recording(mut self) -> Self {
        self.census.is_thorough = true;
        Self { decisions: Some(Decisions::default()), ..self }
    }

    pub fn trailing(self) -> Self {
        Self { recorder: Some(Recorder::new()), ..self }
    }

    /// Ends the trail, if there is one.
    pub fn take_trail(&mut self) -> Option<Trail> {
        self.recorder.take().map(Recorder::finish)
    }

    /// Sees every event, and with `crash_points` has those surveyed.
    pub fn learning(self, crash_points: bool) -> Self {
        Self { learning: true, surveying: crash_points, ..self }
    }

    /// `probe` answers `while_unsynced`, given a node and a path. It must not submit an event.
    pub fn probing(mut self, probe: impl Fn(&str, &Glob) -> bool + Send + 'static) -> Self {
        self.probe = Box::new(probe);
        self
    }

    pub fn watched_by(mut self, watchers: Vec<Box<dyn Watcher>>) -> Self {
        self.census.is_thorough |= !watchers.is_empty();
        Self { watchers, ..self }
    }

    pub fn watches(&self, node: &str, op: Op, target: &str) -> bool {
        let class = |boot| Class { boot, node: node.to_owned(), op, target: target.to_owned() };
        self.learning
            || (!self.watchers.is_empty() && op.layer() != Layer::Proc)
            || self.policy.disturbs(op)
            || [true, false].into_iter().any(|boot| self.rulebook.concerns(&class(boot)))
    }

    /// See [`Orchestrator::awaits`](crate::Orchestrator::awaits).
    pub fn awaits(&self, event: &Event<'_>) -> bool {
        let in_phase = |boot| self.rulebook.awaits(&event.class(boot), event);
        match event.op {
            Op::Call | Op::Return if !self.watchers.is_empty() => true,
            // An agent that is told to be silent stays so.
            op if op.layer() == Layer::App => in_phase(true) || in_phase(false),
            _ => self.phase != Phase::Quiet && in_phase(self.phase == Phase::Boot),
        }
    }

    pub fn places(&self) -> BTreeSet<String> {
        self.rulebook.places()
    }

    pub fn seed(&self) -> u64 {
        self.seed
    }

    pub fn enter(&mut self, phase: Phase, now: Duration) {
        self.advance(now);
        (self.phase, self.last_activity) = (phase, now);
        self.recorder.iter_mut().filter(|_| phase != Phase::Quiet).for_each(|recorder| recorder.begin(now));
        self.rulebook.begin((phase != Phase::Quiet).then_some(phase == Phase::Boot), now);
    }

    pub fn pop_order(&mut self) -> Option<Order> {
        self.orders.pop_front()
    }

    /// How long the program has had something held, rescheduled or struck. Overlapping time counts once.
    pub fn disturbed(&mut self, now: Duration) -> Duration {
        self.advance(now);
        self.disturbed
    }

    /// How long there has been no event of the program's own, and no deadline to wait for.
    pub fn idle(&mut self, now: Duration) -> Duration {
        self.advance(now);
        now - self.last_activity
    }

    fn advance(&mut self, now: Duration) {
        let is_disturbed = self.holds.first().is_some() || !self.rescheduled.is_empty();
        self.disturbed +=
            if is_disturbed { now } else { self.ranked_until.min(now) }.saturating_sub(self.now);
        if self.next_deadline().is_some() {
            self.last_activity = now;
        }
        self.now = now;
    }

    pub fn report(&self) -> Report {
        let Self { census, casting, .. } = self;
        Report {
            tally: self.tally,
            classes: census.classes(),
            rules: self.rulebook.fired(casting.copies(), casting.chosen()),
            decisions: self.decisions.as_ref().map(|decisions| decisions.made.clone()).unwrap_or_default(),
            unrecorded: self.decisions.as_ref().map_or(0, |decisions| decisions.unrecorded),
            course: self.decisions.as_ref().map(|_| census.course()).unwrap_or_default(),
            leader: casting.leader(census.kinds()),
            stand_in: casting.stand_in(),
        }
    }
}
