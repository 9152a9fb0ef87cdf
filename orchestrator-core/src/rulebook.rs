//! Finds the rules that an event sets off, without trying every rule on every event.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::event::class_hash;
use crate::holds::Holds;
use crate::{Action, Class, Event, Fired, Key, Moment, Op, Rule, Ticket, Trigger, message};

/// One trigger of one rule.
#[derive(Clone, Copy)]
pub(crate) struct Watch {
    rule: usize,
    part: Part,
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    When,
    Until,
    WhileHeld,
}

impl Part {
    fn of(self, rule: &Rule) -> Option<&Trigger> {
        match self {
            Self::When => Some(&rule.when),
            Self::Until => rule.until.as_ref(),
            Self::WhileHeld => rule.when.while_held.as_deref(),
        }
    }
}

struct Entry {
    rule: Rule,
    /// For each [`Part`].
    matched: [u64; 3],
    fired: u64,
    first_fired: Option<Duration>,
    was_awaited: bool,
    /// What its `until` ends, oldest first.
    waiting: VecDeque<Ticket>,
    /// The events that met its `while_held` and were held, oldest first.
    held: VecDeque<Ticket>,
}

pub(crate) struct Rulebook {
    entries: Vec<Entry>,
    /// Rules that name one event. A failure file of the `random` policy has many thousands.
    by_key: FxHashMap<Key, Vec<usize>>,
    keyed_classes: FxHashSet<u64>,
    /// The triggers that name a moment, the earliest first.
    alarms: Vec<(Duration, Watch)>,
    /// Those that are still to ring in this phase.
    armed: VecDeque<(Duration, Watch)>,
    /// All other triggers.
    watches: Vec<Watch>,
    phase_began: Duration,
}

/// The rules that one event or moment set off, as indices in the order they were written.
#[derive(Default)]
pub(crate) struct Hits {
    pub due: Vec<usize>,
    pub awaited_by: Vec<usize>,
    /// Those that want to know if the event is held.
    pub observed_by: Vec<usize>,
}

impl Hits {
    fn add(&mut self, watch: Watch) {
        match watch.part {
            Part::When => self.due.push(watch.rule),
            Part::Until => self.awaited_by.push(watch.rule),
            Part::WhileHeld => self.observed_by.push(watch.rule),
        }
    }
}

impl Rulebook {
    pub fn new(rules: Vec<Rule>) -> Self {
        let mut by_key = FxHashMap::<Key, Vec<usize>>::default();
        let (mut watches, mut alarms) = (Vec::new(), Vec::new());
        for (index, rule) in rules.iter().enumerate() {
            for part in [Part::When, Part::Until, Part::WhileHeld] {
                let (Some(trigger), watch) = (part.of(rule), Watch { rule: index, part }) else { continue };
                // Only a watch tells when it has had its last event, and then a place or a function need cost no more.
                let is_costly = trigger.place().is_some() || trigger.is_about_functions();
                let key = trigger.key().filter(|_| part == Part::When && !is_costly);
                match (key, trigger.alarm()) {
                    (Some(key), _) => by_key.entry(key).or_default().push(index),
                    (_, Some(time)) => alarms.push((time, watch)),
                    _ => watches.push(watch),
                }
            }
        }
        alarms.sort_by_key(|(time, _)| *time);
        let entry = |rule| Entry {
            rule,
            matched: [0; 3],
            fired: 0,
            first_fired: None,
            was_awaited: false,
            waiting: VecDeque::new(),
            held: VecDeque::new(),
        };
        Self {
            entries: rules.into_iter().map(entry).collect(),
            keyed_classes: by_key.keys().map(|key| key.class).collect(),
            by_key,
            alarms,
            armed: VecDeque::new(),
            watches,
            phase_began: Duration::ZERO,
        }
    }

    /// Starts the clock of `after`, for start-up or the workload, or with `None` stops it.
    pub fn begin(&mut self, boot: Option<bool>, now: Duration) {
        let belongs =
            |(_, watch): &(Duration, Watch)| self.trigger(*watch).map(|trigger| trigger.boot) == boot;
        self.armed = self.alarms.iter().copied().filter(belongs).collect();
        self.phase_began = now;
    }

    pub fn next_alarm(&self) -> Option<Duration> {
        self.armed.front().map(|(time, _)| self.phase_began + *time)
    }

    pub fn ring(&mut self, now: Duration) -> Option<Hits> {
        self.next_alarm().filter(|time| *time <= now)?;
        let ((_, watch), mut hits) = (self.armed.pop_front()?, Hits::default());
        self.entries[watch.rule].matched[watch.part as usize] = u64::MAX;
        hits.add(watch);
        Some(hits)
    }

    fn trigger(&self, watch: Watch) -> Option<&Trigger> {
        watch.part.of(self.rule(watch.rule))
    }

    pub fn concerns(&self, class: &Class) -> bool {
        self.is_keyed(class_hash(class.boot, &class.node, class.op, &class.target))
            || !self.watches_for(class).is_empty()
    }

    /// Whether a rule names one event of this class or kind.
    pub fn is_keyed(&self, hash: u64) -> bool {
        self.keyed_classes.contains(&hash)
    }

    /// Whether a trigger could still select such an event.
    pub fn awaits(&self, class: &Class, event: &Event<'_>) -> bool {
        let mut message = String::new();
        message::read(event, &mut message);
        self.watches_for(class).into_iter().any(|watch| {
            let matched = self.entries[watch.rule].matched[watch.part as usize];
            self.trigger(watch).is_some_and(|trigger| {
                matched < *trigger.occurrences().end()
                    && trigger.matches_detail(event)
                    && trigger.matches_message(&message)
            })
        })
    }

    pub fn places(&self) -> BTreeSet<String> {
        let triggers = self.entries.iter().flat_map(|entry| entry.rule.triggers());
        triggers.filter_map(Trigger::place).map(str::to_owned).collect()
    }

    /// Of the threads that wait for an `until`, the one with the shortest hold. Deadlines would depend on timing.
    pub fn first_waiting_thread(&self, holds: &Holds) -> Option<Ticket> {
        let first = |Entry { rule, waiting, .. }: &Entry| match rule.action {
            Action::Hold(time) if rule.when.op.is_some_and(Op::stops_thread) => {
                waiting.iter().find(|ticket| holds.contains(**ticket)).map(|ticket| (time, *ticket))
            }
            _ => None,
        };
        self.entries.iter().filter_map(first).min().map(|(_, ticket)| ticket)
    }

    /// The triggers worth trying on events of `class`. The caller keeps the answer.
    pub fn watches_for(&self, class: &Class) -> Vec<Watch> {
        let fits = |watch: &Watch| {
            self.trigger(*watch).is_some_and(|trigger| trigger.matches_class(class))
                && (watch.part != Part::When || self.rule(watch.rule).action.applies_to(class.op))
        };
        self.watches.iter().copied().filter(fits).collect()
    }

    pub fn consult(
        &mut self,
        event: &Event<'_>,
        moment: Moment<'_>,
        watches: &[Watch],
        holds: &Holds,
    ) -> Hits {
        let mut hits = Hits::default();
        for watch in watches {
            let Entry { rule, matched, held, .. } = &mut self.entries[watch.rule];
            let (Some(trigger), count) = (watch.part.of(rule), &mut matched[watch.part as usize]) else {
                continue;
            };
            let matches = *count < *trigger.occurrences().end()
                && trigger.matches_detail(event)
                && trigger.matches_message(moment.message)
                && trigger.after.is_none_or(|after| moment.now >= self.phase_began + after.0)
                && (trigger.while_held.is_none() || any_held(held, holds))
                && trigger.while_unsynced.as_ref().is_none_or(|path| moment.is_unsynced(event.node, path));
            *count += u64::from(matches);
            if matches && trigger.occurrences().contains(count) {
                hits.add(*watch);
            }
        }
        let keys = [Some(moment.key), Some(moment.kind).filter(|kind| *kind != moment.key)];
        for exact in keys.iter().flatten().filter_map(|key| self.by_key.get(key)) {
            hits.due.extend(exact);
            hits.due.sort_unstable();
        }
        hits
    }

    pub fn rule(&self, index: usize) -> &Rule {
        &self.entries[index].rule
    }

    pub fn note_held(&mut self, observers: &[usize], ticket: Ticket, holds: &Holds) {
        for index in observers {
            enlist(&mut self.entries[*index].held, ticket, holds);
        }
    }

    /// Lets the rule's `until` end `ticket`.
    pub fn note_waiting(&mut self, index: usize, ticket: Ticket, holds: &Holds) {
        if self.rule(index).until.is_some() {
            enlist(&mut self.entries[index].waiting, ticket, holds);
        }
    }

    /// The event of the rule's `until` has come.
    pub fn take_waiting(&mut self, index: usize, holds: &Holds) -> VecDeque<Ticket> {
        let entry = &mut self.entries[index];
        entry.was_awaited |= any_held(&mut entry.waiting, holds);
        std::mem::take(&mut entry.waiting)
    }

    /// Whether the event that the rule waits for has already happened and cannot come again.
    pub fn waits_in_vain(&self, index: usize) -> bool {
        let Entry { rule, matched, .. } = &self.entries[index];
        rule.until.as_ref().is_some_and(|until| matched[Part::Until as usize] >= *until.occurrences().end())
    }

    /// The rule's event has come after that of its `until`, with no need of a hold.
    pub fn note_in_order(&mut self, index: usize, now: Duration) {
        self.entries[index].was_awaited = true;
        self.fire(index, now);
    }

    pub fn fire(&mut self, index: usize, now: Duration) -> &Rule {
        self.entries[index].first_fired.get_or_insert(now);
        self.entries[index].fired += 1;
        self.rule(index)
    }

    pub fn rules(&self) -> impl ExactSizeIterator<Item = &Rule> {
        self.entries.iter().map(|entry| &entry.rule)
    }

    /// The same rule in each of so many copies.
    fn copies_of(&self, index: usize, copies: usize) -> impl Iterator<Item = &Entry> {
        let length = self.entries.len() / copies;
        self.entries[index % length..].iter().step_by(length)
    }

    /// Whether it is about one event, and has had that in any copy.
    pub fn is_spent(&self, index: usize, copies: usize) -> bool {
        self.rule(index).when.is_single() && self.copies_of(index, copies).any(|entry| entry.fired > 0)
    }

    /// Each rule as it fired, or else as the `chosen` copy has it.
    pub fn fired(&self, copies: usize, chosen: usize) -> Vec<Fired> {
        let length = self.entries.len() / copies;
        let fired = |index: usize| {
            let busiest =
                self.copies_of(index, copies).max_by_key(|entry| entry.fired).filter(|entry| entry.fired > 0);
            let Entry { rule, fired, first_fired, was_awaited, .. } =
                busiest.unwrap_or(&self.entries[chosen * length + index]);
            let at = first_fired.unwrap_or_default().as_micros() as u64;
            Fired { rule: rule.clone(), times: *fired, was_awaited: *was_awaited, at }
        };
        (0..length).map(fired).collect()
    }
}

/// Forgets the oldest of `tickets` until one is still held.
fn any_held(tickets: &mut VecDeque<Ticket>, holds: &Holds) -> bool {
    while tickets.front().is_some_and(|oldest| !holds.contains(*oldest)) {
        tickets.pop_front();
    }
    !tickets.is_empty()
}

fn enlist(tickets: &mut VecDeque<Ticket>, ticket: Ticket, holds: &Holds) {
    any_held(tickets, holds);
    tickets.push_back(ticket);
}
