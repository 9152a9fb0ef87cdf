//! What the scheduler saw and did.

use std::fmt;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use crate::words::count;
use crate::{Blow, Class, Course, Layer, Leader, Op, Outcome, Rule};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub tally: Tally,
    /// Sorted by class.
    pub classes: Vec<Seen>,
    /// The rules given, in their order, whether they fired or not.
    pub rules: Vec<Fired>,
    /// The policy's decisions as rules, if the scheduler was recording.
    pub decisions: Vec<Fired>,
    /// How many more it made, past the limit.
    pub unrecorded: u64,
    /// Empty unless it was recording.
    pub course: Course,
    /// Who led, if a node clearly did.
    pub leader: Option<Leader>,
    /// Who took the part of the leader that the given rules name. `rules` has this name.
    pub stand_in: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seen {
    pub class: Class,
    pub count: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fired {
    pub rule: Rule,
    pub times: u64,
    /// The event of its `until` came before its time was up.
    #[serde(default)]
    pub was_awaited: bool,
    /// When it first fired, in microseconds.
    #[serde(default)]
    pub at: u64,
}

impl Fired {
    /// Whether events took the order that the rule asks for.
    pub fn took_effect(&self) -> bool {
        let awaits = self.rule.until.as_ref().is_some_and(|until| until.op != Some(Op::Idle));
        if awaits { self.was_awaited } else { self.times > 0 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    events: [u64; Layer::ALL.len()],
    pub held: u64,
    pub failed: u64,
    pub rescheduled: u64,
    pub crashes: u64,
    pub pauses: u64,
    pub partitions: u64,
}

impl Tally {
    pub fn events(&self, layer: Layer) -> u64 {
        self.events[layer as usize]
    }

    pub(crate) fn count_event(&mut self, layer: Layer) {
        self.events[layer as usize] += 1;
    }

    pub(crate) fn count_blow(&mut self, blow: &Blow) {
        match blow {
            Blow::Crash(_) => self.crashes += 1,
            Blow::Pause => self.pauses += 1,
            Blow::Partition { .. } => self.partitions += 1,
            Blow::Heal | Blow::Resume => {}
        }
    }

    pub fn count_outcome(&mut self, outcome: &Outcome) {
        match outcome {
            Outcome::Proceed | Outcome::ReportDone(_) => {}
            Outcome::Fail(_) | Outcome::Short | Outcome::Raise(_) => self.failed += 1,
            Outcome::Drop | Outcome::Duplicate | Outcome::Reset => self.failed += 1,
            Outcome::Schedule(_) | Outcome::Rank(_) | Outcome::Demote => self.rescheduled += 1,
        }
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        for (mine, theirs) in self.events.iter_mut().zip(other.events) {
            *mine += theirs;
        }
        self.held += other.held;
        self.failed += other.failed;
        self.rescheduled += other.rescheduled;
        self.crashes += other.crashes;
        self.pauses += other.pauses;
        self.partitions += other.partitions;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nouns = [
            (Layer::Fs, "file operation"),
            (Layer::Net, "packet"),
            (Layer::Proc, "thread event"),
            (Layer::App, "function event"),
        ];
        let seen: Vec<String> = (nouns.into_iter().filter(|(layer, _)| self.events(*layer) > 0))
            .map(|(layer, noun)| count(self.events(layer), noun))
            .collect();
        if seen.is_empty() {
            return f.write_str("saw no events");
        }
        write!(f, "saw {}; held {}, failed {}", seen.join(", "), self.held, self.failed)?;
        if self.events(Layer::Proc) > 0 {
            write!(f, ", rescheduled {}", self.rescheduled)?;
        }
        let strikes = [("partitioned", self.partitions), ("paused", self.pauses), ("crashed", self.crashes)];
        strikes
            .iter()
            .filter(|(_, times)| *times > 0)
            .try_for_each(|(verb, times)| write!(f, ", {verb} {times}"))
    }
}
