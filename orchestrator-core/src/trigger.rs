//! Which events a rule is about.

use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::course::receiver;
use crate::duration::Written;
use crate::event::{class_hash, kind_hash};
use crate::pattern::Renaming;
use crate::{Class, Detail, Event, Glob, Key, Layer, Op, Pattern, Protocol};

/// Selects the events that meet every condition given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a trigger such as { node = \"db1\", op = \"fsync\" }")]
pub struct Trigger {
    /// Looks at the nodes' start-up instead of the workload.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub boot: bool,
    pub node: Option<Glob>,
    pub op: Option<Op>,
    /// The class's target. Except in a place, `*` stands for any characters.
    pub target: Option<String>,
    pub path: Option<Glob>,
    pub caller: Option<Glob>,
    pub to: Option<Glob>,
    pub port: Option<u16>,
    pub protocol: Option<Protocol>,
    pub log: Option<Pattern>,
    /// What a packet or a log line [says](crate::message).
    pub message: Option<Glob>,
    /// Earlier events do not count. By itself, it is that moment.
    pub after: Option<Written>,
    pub while_held: Option<Box<Trigger>>,
    /// A path at which the event's node has changes that are not yet durable.
    pub while_unsynced: Option<Glob>,
    pub nth: Option<NonZeroU64>,
    /// How many matching events are selected, from the `nth` on.
    pub times: Option<NonZeroU64>,
    /// Acts once the file operation has happened, before its reply.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub done: bool,
}

impl Trigger {
    /// Every event of `class`.
    pub fn every(class: &Class) -> Self {
        Self {
            boot: class.boot,
            node: Some(class.node.clone().into()),
            op: Some(class.op),
            target: Some(class.target.clone()),
            ..Self::default()
        }
    }

    pub fn nth_of(class: &Class, nth: u64) -> Self {
        Self::every(class).only(nth)
    }

    pub fn only(self, nth: u64) -> Self {
        Self { nth: NonZeroU64::new(nth), ..self }
    }

    pub(crate) fn rename(&mut self, names: &Renaming<'_>) {
        self.node.iter_mut().chain(&mut self.to).for_each(|name| name.rename(names));
        if let Some(target) =
            self.target.as_mut().filter(|_| self.op.is_some_and(|op| op.layer() == Layer::Net))
        {
            let mut name = Glob::from(receiver(target).to_owned());
            name.rename(names);
            target.replace_range(..receiver(target).len(), &name.to_string());
        }
        self.while_held.iter_mut().for_each(|held| held.rename(names));
    }

    /// The place in the code that it is about.
    pub(crate) fn place(&self) -> Option<&str> {
        self.target.as_deref().filter(|_| self.op == Some(Op::Reach))
    }

    pub fn is_about_functions(&self) -> bool {
        self.op.is_some_and(|op| op.layer() == Layer::App)
    }

    /// The one event that this trigger names in full, if it does.
    pub(crate) fn key(&self) -> Option<Key> {
        let (node, target) = (self.node.as_ref()?.literal()?, self.target.clone()?);
        let (class, nth) = (Class { boot: self.boot, node, op: self.op?, target }, self.nth?.get());
        let plain = Self { done: self.done, message: self.message.clone(), ..Self::nth_of(&class, nth) };
        let hash = class_hash(class.boot, &class.node, class.op, &class.target);
        let hash =
            if let Some(message) = &self.message { kind_hash(hash, &message.literal()?) } else { hash };
        (*self == plain && !self.has_loose_target()).then_some(Key { class: hash, nth })
    }

    fn has_loose_target(&self) -> bool {
        self.place().is_none() && self.target.as_ref().is_some_and(|target| target.contains('*'))
    }

    pub fn at(time: Duration) -> Self {
        Self { after: Some(Written(time)), ..Self::default() }
    }

    /// The time that it names, if it names no event.
    pub fn alarm(&self) -> Option<Duration> {
        self.after.map(|after| after.0).filter(|time| *self == Self { boot: self.boot, ..Self::at(*time) })
    }

    /// Whether it selects no more than one event or moment.
    pub fn is_single(&self) -> bool {
        self.alarm().is_some() || self.occurrences().start() == self.occurrences().end()
    }

    /// Which of the matching events are selected, counted from 1.
    pub(crate) fn occurrences(&self) -> RangeInclusive<u64> {
        let first = self.nth.map_or(1, NonZeroU64::get);
        match (self.nth, self.times) {
            (_, Some(times)) => first..=first.saturating_add(times.get() - 1),
            (Some(_), None) => first..=first,
            (None, None) => first..=u64::MAX,
        }
    }

    pub fn matches_class(&self, class: &Class) -> bool {
        self.boot == class.boot
            && self.matches_op(class.op)
            && self.target.as_ref().is_none_or(|target| {
                *target == class.target
                    || (self.has_loose_target() && Glob::from(target.clone()).matches(&class.target))
            })
            && self.protocol.is_none_or(|protocol| protocol == Protocol::of(&class.target))
            && self.node.as_ref().is_none_or(|node| node.matches(&class.node))
    }

    pub(crate) fn matches_message(&self, message: &str) -> bool {
        self.message.as_ref().is_none_or(|glob| glob.matches(message))
    }

    /// The conditions on the event itself that [`Self::matches_class`] cannot judge.
    pub(crate) fn matches_detail(&self, event: &Event<'_>) -> bool {
        match event.detail {
            Detail::File { path, caller, .. } => {
                self.path.as_ref().is_none_or(|glob| glob.matches_path(path))
                    && self.caller.as_ref().is_none_or(|glob| glob.matches(caller))
            }
            Detail::Packet { to, port, sender, receiver, .. } => {
                self.to.as_ref().is_none_or(|glob| glob.matches(to) || glob.matches(receiver))
                    && self.caller.as_ref().is_none_or(|glob| glob.matches(sender))
                    && (self.port.is_none() || self.port == port)
            }
            Detail::Log { line } => self.log.as_ref().is_none_or(|pattern| pattern.is_match(line)),
            Detail::Thread { name } | Detail::Function { thread: name, .. } => {
                self.caller.as_ref().is_none_or(|glob| glob.matches(name))
            }
            Detail::ThreadSet { .. } | Detail::Done { .. } => true,
            Detail::End => self.log.is_none(),
        }
    }

    fn matches_op(&self, op: Op) -> bool {
        let demands = [
            (self.path.is_some() || self.done).then_some(Layer::Fs),
            (self.to.is_some() || self.port.is_some() || self.protocol.is_some()).then_some(Layer::Net),
            self.log.is_some().then_some(Layer::Log),
        ];
        // Most thread events and lines occur only because a rule names them, and would shift the counts of other rules.
        self.op.map_or(!op.is_minor() && op.layer() != Layer::Proc && op != Op::Line, |named| named == op)
            && (self.caller.is_none()
                || matches!(op.layer(), Layer::Fs | Layer::Net | Layer::App)
                || op.stops_thread())
            && (self.message.is_none() || matches!(op, Op::Send | Op::Log | Op::Line))
            && !(self.done && op == Op::Sync)
            && demands.into_iter().flatten().all(|demand| demand == op.layer())
    }

    pub(crate) fn ops(&self) -> impl Iterator<Item = Op> {
        Op::ALL.iter().copied().filter(|op| self.matches_op(*op))
    }
}
