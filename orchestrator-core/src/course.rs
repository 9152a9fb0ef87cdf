//! What happened in a run, and in which order.

use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::event::{class_hash, kind_hash, role};
use crate::{Class, Layer, Trigger, message};

const FEW_SIZES: usize = 5;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Course {
    /// In the order in which they first came.
    pub kinds: Vec<Kind>,
    /// The first events of each kind and those that were disturbed, in the order in which they happened.
    pub beats: Vec<Beat>,
}

/// The file operations, packets or log lines of one class that carry the same message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kind {
    pub class: Class,
    /// `None` stands for the events that have none, or that came after the class had too many.
    pub message: Option<String>,
    pub count: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Beat {
    /// An index of the kinds.
    pub kind: usize,
    /// Which occurrence of its kind it is, and of its class.
    pub nth: u64,
    pub position: u64,
    /// When it came and when it was let go, in microseconds.
    pub came: u64,
    pub went: u64,
}

impl Kind {
    /// The same in every run.
    pub fn id(&self) -> u64 {
        let Class { boot, node, op, target } = &self.class;
        let class = class_hash(*boot, node, *op, target);
        self.message.as_ref().map_or(class, |message| kind_hash(class, message))
    }

    pub fn every(&self) -> Trigger {
        Trigger { message: self.message.clone().map(Into::into), ..Trigger::every(&self.class) }
    }

    /// Where it takes effect: a packet at its receiver, and all else at its node.
    pub fn scene(&self) -> &str {
        if self.class.op.layer() == Layer::Net { receiver(&self.class.target) } else { &self.class.node }
    }
}

impl Beat {
    pub fn delay(&self) -> Duration {
        Duration::from_micros(self.went - self.came)
    }
}

impl Course {
    pub const BEATS_PER_KIND: u64 = 64;

    pub fn kind(&self, beat: &Beat) -> &Kind {
        &self.kinds[beat.kind]
    }

    /// The events of functions and lines, and then all others.
    pub fn split_off_functions(&self) -> [Self; 2] {
        let mut parts = [Self::default(), Self::default()];
        let places = Vec::from_iter(self.kinds.iter().map(|kind| {
            let part = usize::from(kind.class.op.layer() != Layer::App);
            parts[part].kinds.push(kind.clone());
            (part, parts[part].kinds.len() - 1)
        }));
        for beat in &self.beats {
            let (part, kind) = places[beat.kind];
            parts[part].beats.push(Beat { kind, ..*beat });
        }
        parts
    }

    /// For each kind, whether its message says something. Where a class has many sizes, a new one does not.
    pub(crate) fn telling(&self) -> Vec<bool> {
        let is_size =
            |kind: &Kind| kind.message.as_ref().is_some_and(|message| message.ends_with(message::BYTES));
        let mut sizes = FxHashMap::<&Class, usize>::default();
        self.kinds
            .iter()
            .filter(|kind| is_size(kind))
            .for_each(|kind| *sizes.entry(&kind.class).or_default() += 1);
        self.kinds.iter().map(|kind| !is_size(kind) || sizes[&kind.class] <= FEW_SIZES).collect()
    }

    /// Whether nodes that run the same command talk to each other, as replicas do.
    pub fn has_replicas(&self) -> bool {
        let is_sibling =
            |kind: &Kind| kind.scene() != kind.class.node && role(kind.scene()) == role(&kind.class.node);
        self.kinds.iter().any(is_sibling)
    }

    /// Selects this one event in another run.
    pub fn trigger(&self, beat: &Beat) -> Trigger {
        let kind = self.kind(beat);
        kind.every().only(if kind.message.is_some() { beat.nth } else { beat.position })
    }

    /// The event that `trigger` names in full.
    pub fn find(&self, trigger: &Trigger) -> Option<&Beat> {
        let key = trigger.key()?;
        let is_named = |beat: &&Beat| match trigger.message {
            Some(_) => beat.nth == key.nth && self.kind(beat).id() == key.class,
            None => beat.position == key.nth && trigger.matches_class(&self.kind(beat).class),
        };
        self.beats.iter().find(is_named)
    }

    /// How many events had the class and the message that `trigger` asks for.
    pub fn count(&self, trigger: &Trigger) -> u64 {
        let fits = |kind: &&Kind| {
            trigger.matches_class(&kind.class)
                && trigger.matches_message(kind.message.as_deref().unwrap_or(""))
        };
        self.kinds.iter().filter(fits).map(|kind| kind.count).sum()
    }
}

/// The host or process with which a packet's target begins.
pub(crate) fn receiver(target: &str) -> &str {
    target.split([':', ' ', '/']).next().unwrap_or(target)
}
