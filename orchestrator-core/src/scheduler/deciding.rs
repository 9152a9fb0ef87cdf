//! From an event to its decision: watchers, rules, the policy, and what their action comes to.

use std::time::Duration;

use super::{Decision, Phase, Scheduler};
use crate::census::Standing;
use crate::{
    Action, Detail, Dice, Event, FileError, Key, Layer, Moment, Op, Order, Outcome, Ranking, Rule,
    ThreadPolicy, Ticket, Tuning,
};

/// An inspector does not report when an event is done, so one that was waited for gets this long
/// to take effect before the waiting one is released.
const HEAD_START: Duration = Duration::from_millis(1);

/// What is to be done with one event. Rules are given by their indices.
struct Ruling {
    action: Action,
    /// `None` if the policy chose the action.
    rule: Option<usize>,
    further_strikes: Vec<usize>,
    /// The rules that want to know if the event is held.
    observers: Vec<usize>,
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
    pub fn decide(&mut self, event: &Event<'_>, now: Duration) -> Decision {
        self.advance(now);
        if self.phase == Phase::Quiet {
            self.rescheduled.clear();
            self.recorder.iter_mut().for_each(|recorder| recorder.note_line(event, now));
            return Decision::Now(Outcome::Proceed);
        }
        if let Detail::Done { ticket } = event.detail {
            let decision = self.decide_done(event, ticket);
            self.recorder.iter_mut().for_each(|recorder| recorder.note_done(ticket, &decision));
            return decision;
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
        if let Some(recorder) = &mut self.recorder {
            let Key { class, nth } = standing.kind;
            recorder.note(event, (class, nth), || self.census.kind(standing), &decision, now);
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
            None if event.op.is_minor() || event.is_alone() => Action::Accept,
            None => self.ask_policy(event, standing),
        };
        let Event { node, op, target, detail } = event;
        log::debug!("{node} {op} {target} #{}: {action:?} {:?} ({detail:?})", key.nth, self.census.message);

        let deferred = ruling.filter(|index| self.rulebook.rule(*index).when.done);
        let happens_at = match action {
            // A thread that arrives at a function has done what it did before, held or not.
            Action::Hold(time) if deferred.is_none() && event.op.layer() != Layer::App => now + time,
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
        if matches!(event.op.layer(), Layer::Fs | Layer::App) && action.fault().is_some() {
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
                Outcome::Schedule(policy.assign(threads.into(), millicores, Tuning::default(), dice))
            }
            (Action::Schedule(policy), _) => {
                self.ranked_until = self.now + Ranking::LONGEST;
                let seed = Dice::for_event(!self.seed, key).roll();
                Outcome::Rank(Ranking { seed, is_wide: policy == ThreadPolicy::PctWide })
            }
            (Action::Demote, _) => Outcome::Demote,
            (Action::Raise(class), _) => Outcome::Raise(class),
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

    /// Fires every due rule that leaves the event undecided, the first that decides it, and the
    /// strikes after that one, which it returns as well.
    pub(super) fn fire(&mut self, due: &[usize], origin: Option<&str>) -> (Option<usize>, Vec<usize>) {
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
                _ if self.rulebook.waits_in_vain(index) && rule.when.is_about_functions() => {
                    self.rulebook.note_in_order(index, self.now);
                    continue;
                }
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
}
