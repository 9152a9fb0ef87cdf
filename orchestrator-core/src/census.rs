//! Counts events by class and by kind, which gives each its keys.

use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::event::{class_hash, kind_hash};
use crate::rulebook::{Rulebook, Watch};
use crate::{Beat, Class, Course, Event, Key, Kind, Layer, Op, Seen, Ticket, Trigger, message};

/// Past this many classes, new targets of a node and operation share one class.
const MOST_CLASSES: usize = 100_000;
const OTHER_TARGETS: &str = "(other)";
/// Past these, a class's messages differ too much to tell anything.
const MOST_MESSAGES: usize = 16;
const MOST_LOG_MESSAGES: usize = 256;
const MOST_BEATS: usize = 4096;

struct Known {
    seen: Seen,
    watches: Vec<Watch>,
    messages: usize,
}

/// Where an event stands among others.
#[derive(Clone, Copy)]
pub(crate) struct Standing {
    pub key: Key,
    /// Among those with its message, if that is told apart. Otherwise the key again.
    pub kind: Key,
    /// An index of the course's kinds.
    entry: Option<usize>,
}

#[derive(Default)]
pub(crate) struct Census {
    classes: FxHashMap<u64, Known>,
    /// Indices of the course's kinds.
    kinds: FxHashMap<u64, usize>,
    course: Course,
    /// The beats that are held.
    held: FxHashMap<Ticket, usize>,
    /// Whether kinds are told apart, which a lone inspector spares itself.
    pub is_thorough: bool,
    /// That of the last event.
    pub message: String,
}

impl Census {
    pub fn count(&mut self, event: &Event<'_>, boot: bool, rulebook: &Rulebook) -> Standing {
        let mut named = *event;
        let mut class = class_hash(boot, named.node, named.op, named.target);
        if self.classes.len() >= MOST_CLASSES && !self.classes.contains_key(&class) {
            named.target = OTHER_TARGETS;
            class = class_hash(boot, named.node, named.op, named.target);
        }
        let known = self.classes.entry(class).or_insert_with(|| {
            let class = named.class(boot);
            Known { watches: rulebook.watches_for(&class), seen: Seen { class, count: 0 }, messages: 0 }
        });
        known.seen.count += 1;
        let key = Key { class, nth: known.seen.count };
        if !self.is_thorough {
            return Standing { key, kind: key, entry: None };
        }
        message::read(event, &mut self.message);
        if event.op.is_minor() || event.op.layer() == Layer::Proc {
            return Standing { key, kind: key, entry: None };
        }

        let most = if event.op == Op::Log { MOST_LOG_MESSAGES } else { MOST_MESSAGES };
        let told = (!self.message.is_empty()).then(|| kind_hash(class, &self.message)).filter(|kind| {
            known.messages < most || self.kinds.contains_key(kind) || rulebook.is_keyed(*kind)
        });
        let entry = *self.kinds.entry(told.unwrap_or(class)).or_insert_with(|| {
            known.messages += 1;
            let message = told.map(|_| self.message.clone());
            self.course.kinds.push(Kind { class: known.seen.class.clone(), message, count: 0 });
            self.course.kinds.len() - 1
        });
        self.course.kinds[entry].count += 1;
        let kind = told.map_or(key, |class| Key { class, nth: self.course.kinds[entry].count });
        Standing { key, kind, entry: Some(entry) }
    }

    pub fn class(&self, standing: Standing) -> &Class {
        &self.classes[&standing.key.class].seen.class
    }

    /// The one among which `standing.kind` counts, with no events yet.
    pub fn kind(&self, standing: Standing) -> Kind {
        let message = standing.entry.and_then(|entry| self.course.kinds[entry].message.clone());
        Kind { class: self.class(standing).clone(), message, count: 0 }
    }

    /// The triggers worth trying on the event.
    pub fn watches(&self, standing: Standing) -> &[Watch] {
        &self.classes[&standing.key.class].watches
    }

    /// Selects the event in another run.
    pub fn trigger(&self, standing: Standing) -> Trigger {
        let by_kind = standing.entry.map(|entry| self.course.kinds[entry].every());
        by_kind.unwrap_or_else(|| Trigger::every(self.class(standing))).only(standing.kind.nth)
    }

    /// Adds the event to the course, if there is room.
    pub fn note(&mut self, standing: Standing, held: Option<Ticket>, now: Duration) {
        let Some(kind) = standing.entry else { return };
        let (nth, beats) = (self.course.kinds[kind].count, &mut self.course.beats);
        let room = if held.is_some() || nth == 1 { 2 * MOST_BEATS } else { MOST_BEATS };
        if beats.len() < room && (nth <= Course::BEATS_PER_KIND || held.is_some()) {
            self.held.extend(held.map(|ticket| (ticket, beats.len())));
            let came = now.as_micros() as u64;
            beats.push(Beat { kind, nth, position: standing.key.nth, came, went: came });
        }
    }

    pub fn note_release(&mut self, ticket: Ticket, now: Duration) {
        if let Some(beat) = self.held.remove(&ticket) {
            self.course.beats[beat].went = now.as_micros() as u64;
        }
    }

    pub fn kinds(&self) -> &[Kind] {
        &self.course.kinds
    }

    /// Sorted.
    pub fn classes(&self) -> Vec<Seen> {
        let mut classes = Vec::from_iter(self.classes.values().map(|known| known.seen.clone()));
        classes.sort_by(|a, b| a.class.cmp(&b.class));
        classes
    }

    pub fn course(&self) -> Course {
        let mut course = self.course.clone();
        course.beats.sort_by_key(|beat| beat.went);
        course
    }
}
