//! The one place where events are decided. The caller supplies the time, as a [`Duration`] since
//! any fixed start, and must never let it run backwards.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::casting::Casting;
use crate::census::{Census, Standing};
use crate::decisions::Decisions;
use crate::freeze::Freeze;
use crate::holds::{Holds, NEVER};
use crate::rulebook::Rulebook;
use crate::{
    Action, Class, Detail, Dice, Event, FileError, Glob, Key, Layer, Leader, Moment, Op, Order, Outcome,
    Policy, Ranking, Report, Rule, Span, Strike, Tally, ThreadPolicy, Ticket, Watcher,
};

/// An inspector does not report when an event is done, so one that was waited for gets this long
/// to take effect before the waiting one is released.
const HEAD_START: Duration = Duration::from_millis(1);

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

/// What is to be done with one event. Rules are given by their indices.
struct Ruling {
    action: Action,
    /// `None` if the policy chose the action.
    rule: Option<usize>,
    further_strikes: Vec<usize>,
    /// The rules that want to know if the event is held.
    observers: Vec<usize>,
}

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
    /// The time spent with something held or rescheduled, up to `now`.
    disturbed: Duration,
    /// When the program last did something, or waited for a deadline.
    last_activity: Duration,
    now: Duration,
}

/// A method would borrow the whole scheduler, with the policy that is to be told.
macro_rules! moment {
    ($scheduler:ident, $standing:ident) => {
        Moment {
            seed: $scheduler.seed,
            key: $standing.key,
            kind: $standing.kind,
            message: &$scheduler.census.message,
            boot: $scheduler.phase == Phase::Boot,
            now: $scheduler.now,
            probe: &*$scheduler.probe,
        }
    };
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
            disturbed: Duration::ZERO,
            last_activity: Duration::ZERO,
            now: Duration::ZERO,
        }
    }

    /// Keeps each disturbance that the policy chooses, as a rule, and the run's course. Memory then grows
    /// with the run.
    pub fn recording(mut self) -> Self {
        self.census.is_thorough = true;
        Self { decisions: Some(Decisions::default()), ..self }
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
        self.phase != Phase::Quiet && self.rulebook.awaits(&event.class(self.phase == Phase::Boot), event)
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
        self.rulebook.begin((phase != Phase::Quiet).then_some(phase == Phase::Boot), now);
    }

    pub fn decide(&mut self, event: &Event<'_>, now: Duration) -> Decision {
        self.advance(now);
        if self.phase == Phase::Quiet {
            self.rescheduled.clear();
            return Decision::Now(Outcome::Proceed);
        }
        if let Detail::Done { ticket } = event.detail {
            return self.decide_done(event, ticket);
        }
        if !event.op.is_look() {
            self.last_activity = now;
        }
        let boot = self.phase == Phase::Boot;
        self.tally.count_event(event.op.layer());

        let standing = self.census.count(event, boot, &self.rulebook);
        let decision = self.decide_counted(event, standing);
        let held = if let Decision::Held(ticket) = decision { Some(ticket) } else { None };
        if self.decisions.is_some() {
            self.census.note(standing, held, now);
        }
        decision
    }

    fn decide_counted(&mut self, event: &Event<'_>, standing: Standing) -> Decision {
        let (key, now) = (standing.key, self.now);
        let moment = moment!(self, standing);
        if !event.op.is_look()
            && let Some(reason) =
                self.watchers.iter_mut().find_map(|watcher| watcher.see(event, moment).err())
        {
            self.watchers.clear();
            self.orders.push_back(Order::Object { reason, event: self.census.trigger(standing).into() });
        }
        let hits = self.rulebook.consult(event, moment, self.census.watches(standing), &self.holds);

        let (ruling, further_strikes) = self.fire(&hits.due, Some(event.node));
        let action = match ruling {
            Some(index) => self.rulebook.rule(index).action.clone(),
            None if event.op.is_minor() => Action::Accept,
            None => self.ask_policy(event, standing),
        };
        let Event { node, op, target, detail } = event;
        log::debug!("{node} {op} {target} #{}: {action:?} {:?} ({detail:?})", key.nth, self.census.message);

        let deferred = ruling.filter(|index| self.rulebook.rule(*index).when.done);
        let happens_at = match action {
            Action::Hold(time) if deferred.is_none() => now + time,
            _ => now,
        };
        match event.op {
            Op::Idle => {
                // Waiting is in vain. Only one goes on, since it may do what the others wait for.
                let first = self.rulebook.first_waiting_thread(&self.holds);
                first.into_iter().for_each(|ticket| self.holds.hasten(ticket, now));
            }
            _ => self.end_waits(&hits.awaited_by, happens_at + HEAD_START),
        }
        if event.op == Op::End {
            while let Some(ticket) = self.poised.keys().next() {
                self.spring(*ticket);
            }
        }
        if let Some(index) = deferred {
            self.order_strikes(further_strikes, event.node, None);
            let ticket = self.holds.new_ticket();
            self.deferred.insert(ticket, (index, hits.observed_by));
            return Decision::Now(Outcome::ReportDone(ticket));
        }
        if self.surveying && (event.op.is_crash_point() || event.op == Op::Send) {
            let length = if let Detail::File { length, .. } = event.detail { length } else { 0 };
            self.orders.push_back(Order::Survey {
                class: self.census.class(standing).clone(),
                nth: key.nth,
                length,
            });
        }
        self.act(event, key, Ruling { action, rule: ruling, further_strikes, observers: hits.observed_by })
    }

    fn ask_policy(&mut self, event: &Event<'_>, standing: Standing) -> Action {
        let action = self.policy.decide(event, moment!(self, standing));
        if let Some(decisions) = self.decisions.as_mut().filter(|_| action != Action::Accept) {
            decisions.add(Rule::new(self.census.trigger(standing), action.clone()), self.now);
            self.casting.look(self.census.kinds());
        }
        action
    }

    fn decide_done(&mut self, event: &Event<'_>, ticket: Ticket) -> Decision {
        match self.deferred.remove(&ticket).filter(|(index, _)| !self.rulebook.waits_in_vain(*index)) {
            Some((index, observers)) => {
                let action = self.rulebook.rule(index).action.clone();
                let ruling = Ruling { action, rule: Some(index), further_strikes: Vec::new(), observers };
                self.act(event, Key { class: 0, nth: 0 }, ruling)
            }
            None => Decision::Now(Outcome::Proceed),
        }
    }

    fn act(&mut self, event: &Event<'_>, key: Key, ruling: Ruling) -> Decision {
        let Ruling { action, rule, further_strikes, observers } = ruling;
        let strike = rule.filter(|_| action.strikes());
        if let Some((index, time)) = strike.and_then(|index| Some((index, self.rulebook.rule(index).hold?))) {
            self.order_strikes(further_strikes, event.node, None);
            let ticket = self.hold(time.0, &observers);
            self.poised.insert(ticket, (index, event.node.to_owned()));
            return Decision::Held(ticket);
        }
        let release = self.order_strikes(strike.into_iter().chain(further_strikes), event.node, None);
        if let Some(ticket) = release.filter(|_| strike.is_some()) {
            return Decision::Held(ticket);
        }
        if event.op.layer() == Layer::Fs && action.fault().is_some() {
            self.orders.push_back(Order::Excuse { node: event.node.to_owned() });
        }
        let outcome = match (action, event.detail) {
            (Action::Hold(time), _) => {
                let ticket = self.hold(time, &observers);
                match (rule, self.decisions.as_mut().zip(self.policy.lull())) {
                    (Some(index), _) => self.rulebook.note_waiting(index, ticket, &self.holds),
                    (None, Some((decisions, _))) => decisions.let_yield(ticket, self.now),
                    (None, None) => {}
                }
                return Decision::Held(ticket);
            }
            (Action::IoError, _) => Outcome::Fail(FileError::Io),
            (Action::Fail(error), _) => Outcome::Fail(error),
            (Action::ShortWrite, _) => Outcome::Short,
            (Action::Drop, _) => Outcome::Drop,
            (Action::Duplicate, _) => Outcome::Duplicate,
            (Action::Reset, _) => Outcome::Reset,
            (Action::Schedule(policy), Detail::ThreadSet { threads, millicores }) => {
                self.rescheduled.insert(key.class);
                let dice = &mut Dice::for_event(!self.seed, key);
                Outcome::Schedule(policy.assign(threads.into(), millicores, dice))
            }
            (Action::Schedule(policy), _) => {
                self.ranked_until = self.now + Ranking::LONGEST;
                let seed = Dice::for_event(!self.seed, key).roll();
                Outcome::Rank(Ranking { seed, is_wide: policy == ThreadPolicy::PctWide })
            }
            (Action::Demote, _) => Outcome::Demote,
            (action, _) => {
                if let Action::Shell(command) = action {
                    self.orders
                        .push_back(Order::Shell { script: command, origin: Some(event.node.to_owned()) });
                }
                self.rescheduled.remove(&key.class);
                if let Some(ticket) = self.freeze.catch(event, &mut self.holds, self.now) {
                    return Decision::Held(ticket);
                }
                Outcome::Proceed
            }
        };
        self.tally.count_outcome(&outcome);
        Decision::Now(outcome)
    }

    fn hold(&mut self, time: Duration, observers: &[usize]) -> Ticket {
        self.tally.held += 1;
        let ticket = self.holds.add(self.now + time);
        self.rulebook.note_held(observers, ticket, &self.holds);
        ticket
    }

    /// Orders the strike that a held event was waiting for, if there is one.
    fn spring(&mut self, ticket: Ticket) -> bool {
        let poised = self.poised.remove(&ticket).filter(|_| self.phase != Phase::Quiet);
        poised.and_then(|(index, node)| self.order_strikes([index], &node, Some(ticket))).is_some()
    }

    /// Fires every due rule that leaves the event undecided, the first that decides it, and the
    /// strikes after that one, which it returns as well.
    fn fire(&mut self, due: &[usize], origin: Option<&str>) -> (Option<usize>, Vec<usize>) {
        let (mut ruling, mut further_strikes) = (None, Vec::new());
        if due.is_empty() {
            return (ruling, further_strikes);
        }
        let length = self.rulebook.rules().len() / self.casting.copies();
        let copy =
            self.casting.choose(self.census.kinds(), |copy| due.iter().any(|due| due / length == copy));
        for &index in due.iter().filter(|due| *due / length == copy) {
            let rule = self.rulebook.rule(index);
            match ruling.map(|first| &self.rulebook.rule(first).action) {
                _ if self.rulebook.waits_in_vain(index)
                    || self.rulebook.is_spent(index, self.casting.copies()) =>
                {
                    continue;
                }
                _ if !rule.action.decides() => {}
                None => ruling = Some(index),
                Some(first) if rule.action.strikes() && !rule.when.done && *first != Action::Accept => {
                    further_strikes.push(index);
                }
                Some(_) => continue,
            }
            self.casting.look(self.census.kinds());
            if let Action::Shell(command) = &self.rulebook.fire(index, self.now).action {
                self.orders
                    .push_back(Order::Shell { script: command.clone(), origin: origin.map(str::to_owned) });
            }
        }
        (ruling, further_strikes)
    }

    /// Returns the ticket that is released once they are done, if there are any: `held`, or a new one.
    fn order_strikes(
        &mut self,
        rules: impl IntoIterator<Item = usize>,
        origin: &str,
        held: Option<Ticket>,
    ) -> Option<Ticket> {
        let mut rules = rules.into_iter().peekable();
        rules.peek()?;
        rules.for_each(|index| self.order_strike(index, Some(origin)));
        let ticket = held.unwrap_or_else(|| self.holds.new_ticket());
        self.freeze.begin(ticket, &mut self.holds, self.now);
        self.orders.push_back(Order::Release(ticket));
        Some(ticket)
    }

    fn order_strike(&mut self, index: usize, origin: Option<&str>) {
        let Some(strike) = self.rulebook.rule(index).as_strike() else { return };
        let outage = self.admit(&strike, self.now);
        outage.into_iter().for_each(|outage| self.rulebook.note_waiting(index, outage, &self.holds));
        self.orders.push_back(Order::Strike { strike, origin: origin.map(str::to_owned), outage });
    }

    /// Counts a strike, and times the outage that it causes.
    pub fn admit(&mut self, strike: &Strike, now: Duration) -> Option<Ticket> {
        self.advance(now);
        self.tally.count_blow(&strike.blow);
        let outage = self.holds.add(match strike.span {
            Span::Instant => return None,
            Span::For(time) => now + time,
            Span::Open => NEVER,
        });
        self.outages.insert(outage);
        Some(outage)
    }

    fn end_waits(&mut self, rules: &[usize], at: Duration) {
        for index in rules {
            let waiting = self.rulebook.take_waiting(*index, &self.holds);
            waiting.into_iter().for_each(|ticket| self.holds.hasten(ticket, at));
        }
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        let hold = self.holds.first().map(|(deadline, _)| deadline).filter(|deadline| *deadline != NEVER);
        hold.into_iter().chain(self.rulebook.next_alarm()).chain(self.end_of_patience()).min()
    }

    fn end_of_patience(&self) -> Option<Duration> {
        self.decisions.as_ref()?.deadline(self.policy.lull()?)
    }

    /// The next event or outage to end, by deadline and then by arrival. Orders may come of it.
    pub fn pop_due(&mut self, now: Duration) -> Option<Ticket> {
        if self.next_deadline()? > now {
            return None;
        }
        self.advance(now);
        if self.end_of_patience().is_some_and(|end| end <= now) {
            self.decisions.iter_mut().for_each(|decisions| decisions.relent(&mut self.holds, now));
        }
        while let Some(hits) = self.rulebook.ring(now) {
            self.end_waits(&hits.awaited_by, now);
            self.fire(&hits.due, None).0.into_iter().for_each(|index| self.order_strike(index, None));
        }
        loop {
            let (_, ticket) = self.holds.first().filter(|(deadline, _)| *deadline <= now)?;
            if !self.spring(ticket) {
                return self.pop_early(now);
            }
        }
    }

    /// Like [`Self::pop_due`], but without waiting for the deadline.
    pub fn pop_early(&mut self, now: Duration) -> Option<Ticket> {
        let (_, ticket) = self.holds.first()?;
        self.unhold(ticket, now);
        Some(ticket)
    }

    pub fn unhold(&mut self, ticket: Ticket, now: Duration) {
        self.advance(now);
        self.holds.remove(ticket);
        self.poised.remove(&ticket);
        self.decisions.iter_mut().for_each(|decisions| decisions.forget(ticket));
        self.census.note_release(ticket, now);
        self.freeze.end(ticket, &mut self.holds, now);
        if self.outages.remove(&ticket) {
            self.orders.push_back(Order::Lift(ticket));
        }
    }

    /// Lets later events go on without waiting for the strikes under way.
    pub fn thaw(&mut self, now: Duration) {
        self.freeze.thaw(&mut self.holds, now);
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
            course: self.decisions.as_ref().map(|_| census.course()).unwrap_or_default(),
            leader: casting.leader(census.kinds()),
            stand_in: casting.stand_in(),
        }
    }
}
