//! A run's events as people look at them afterwards. Stores hold it as JSON, so fields can only be added.

use serde::{Deserialize, Serialize};

use crate::words::named_enum;
use crate::{Kind, Op, Outcome, Trigger};

/// Times are in microseconds, on the clock of [`Fired::at`](crate::Fired).
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Trail {
    /// When the workload began, or else start-up.
    pub zero: u64,
    pub kinds: Vec<Kind>,
    /// Of threads, processes and hosts. The first is empty.
    pub names: Vec<String>,
    /// In the order in which they came.
    pub steps: Vec<Step>,
    pub left_out: u64,
    pub bands: Vec<Band>,
    /// The chosen lines and functions that ran, in the order in which they first did.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub covered: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Step {
    pub at: u64,
    #[serde(skip_serializing_if = "is_usual")]
    pub held: u64,
    #[serde(skip_serializing_if = "is_usual")]
    pub fate: Option<Fate>,
    /// An index of the kinds.
    pub kind: u32,
    /// Among those of its kind. A line that came while nothing was counted has 0.
    pub nth: u64,
    /// Indices of the names.
    #[serde(skip_serializing_if = "is_usual")]
    pub actor: u32,
    #[serde(skip_serializing_if = "is_usual")]
    pub receiver: u32,
    #[serde(skip_serializing_if = "is_usual")]
    pub length: u64,
    /// The start of a log line or of a packet, or a path that differs from the target.
    #[serde(skip_serializing_if = "is_usual")]
    pub text: String,
}

fn is_usual<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

named_enum! {
    /// What nmz did to an event.
    Fate {
        Held = "held",
        ReplyHeld = "reply held",
        Failed = "failed",
        Short = "cut short",
        Dropped = "dropped",
        Duplicated = "duplicated",
        Reset = "reset",
        Rescheduled = "rescheduled",
    }
}

impl Fate {
    pub(crate) fn of(outcome: &Outcome) -> Option<Self> {
        match outcome {
            Outcome::Proceed | Outcome::ReportDone(_) => None,
            Outcome::Fail(_) | Outcome::Raise(_) => Some(Self::Failed),
            Outcome::Short => Some(Self::Short),
            Outcome::Drop => Some(Self::Dropped),
            Outcome::Duplicate => Some(Self::Duplicated),
            Outcome::Reset => Some(Self::Reset),
            Outcome::Schedule(_) | Outcome::Rank(_) | Outcome::Demote => Some(Self::Rescheduled),
        }
    }
}

/// A time during which nodes were cut off, paused or down.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Band {
    pub from: u64,
    /// `None` if it lasted to the end.
    pub to: Option<u64>,
    pub nodes: Vec<String>,
    pub text: String,
}

impl Step {
    /// So many of each kind are kept for comparing runs.
    const EARLY: u64 = 8;

    pub fn went(&self) -> u64 {
        self.at + self.held
    }

    pub fn is_notable(&self) -> bool {
        self.fate.is_some() || (1..=Self::EARLY).contains(&self.nth)
    }
}

impl Trail {
    pub fn kind(&self, step: &Step) -> &Kind {
        &self.kinds[step.kind as usize]
    }

    pub fn name(&self, index: u32) -> &str {
        &self.names[index as usize]
    }

    /// Into the workload. Start-up is negative.
    pub fn seconds(&self, time: u64) -> f64 {
        (time as f64 - self.zero as f64) / 1e6
    }

    pub fn end(&self) -> u64 {
        let bands = self.bands.iter().map(|band| band.to.unwrap_or(band.from));
        self.steps.iter().map(Step::went).chain(bands).max().unwrap_or(self.zero)
    }

    pub fn words(&self, step: &Step) -> String {
        match self.kind(step) {
            kind if kind.class.op == Op::Log => format!("{} prints", kind.class.node),
            kind => Trigger::only(kind.every(), step.nth).to_string(),
        }
    }

    /// Keeps the disturbed steps, then the early ones of each kind, and then the latest.
    pub fn abridge(&mut self, most: usize) {
        let Some(excess) = self.steps.len().checked_sub(most).filter(|excess| *excess > 0) else { return };
        let mut steps = Vec::from_iter(self.steps.drain(..).enumerate());
        steps.sort_by_key(|(place, step)| {
            (
                step.fate.is_some(),
                step.is_notable(),
                if step.is_notable() { usize::MAX - place } else { *place },
            )
        });
        steps.drain(..excess);
        steps.sort_by_key(|(place, _)| *place);
        self.steps.extend(steps.into_iter().map(|(_, step)| step));
        self.left_out += excess as u64;
        self.forget_unused();
    }

    pub(crate) fn forget_unused(&mut self) {
        compact(&mut self.kinds, self.steps.iter_mut().map(|step| &mut step.kind));
        let (mut nobody, names) =
            (0, self.steps.iter_mut().flat_map(|step| [&mut step.actor, &mut step.receiver]));
        compact(&mut self.names, std::iter::once(&mut nobody).chain(names));
    }
}

/// Keeps the entries that `indices` point to, in the order of their first use.
fn compact<'a, T>(table: &mut Vec<T>, indices: impl Iterator<Item = &'a mut u32>) {
    let mut old = Vec::from_iter(table.drain(..).map(|entry| (Some(entry), 0)));
    for index in indices {
        let (entry, new) = &mut old[*index as usize];
        if let Some(entry) = entry.take() {
            *new = table.len() as u32;
            table.push(entry);
        }
        *index = *new;
    }
}
