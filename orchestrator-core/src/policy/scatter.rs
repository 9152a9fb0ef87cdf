//! Holds many events in one run, to try many suspects at once. Shrinking finds the culprit afterwards.
//!
//! Most events pass at once, so that a held one is overtaken. Each kind of message is counted by itself and
//! later ones are held ever more rarely, so a rare one is held about as often as a thousand heartbeats are.
//! It needs no earlier run to have seen an event, and so also reaches retries, elections and recoveries.
//!
//! Holds are long, but when the workload stands still the latest one ends. So an event that nothing waits for
//! is overtaken by much and costs no time, and one that is waited for costs only that lull.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::planner::LONGEST_HOLD;
use super::{Lull, Moment, Policy};
use crate::{Action, Event, Kind, Layer, Op};

/// With more, events are too often held together with those that should overtake them.
const HIGHEST_CHANCE: f64 = 0.4;
/// Opening and closing matter less often than what is sent and written.
const SIDE_WEIGHT: f64 = 0.4;
/// The other holds are drawn on a log scale.
const LONGEST_CHANCE: f64 = 0.5;
/// Of a node's own events, only the first of a kind show that the run goes on. Later ones may be heartbeats.
const TELLING_OCCURRENCES: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scattering {
    /// For the first event of a kind. For the nth it is less by n to the power of `decay`.
    chance: f64,
    decay: f64,
    patience: Duration,
    /// No hold begins after this long, however wrong the guess of what they cost.
    span: Duration,
}

impl Scattering {
    /// For about so many `holds` in a run with these `kinds`.
    pub(super) fn new<'a>(
        kinds: impl Iterator<Item = &'a Kind>,
        holds: f64,
        decay: f64,
        [patience, span]: [Duration; 2],
    ) -> Self {
        let exposure = |kind: &Kind| {
            let later = ((kind.count as f64).powf(1.0 - decay) - 1.0) / (1.0 - decay);
            weight(kind.class.op) * (1.0 + later)
        };
        let chance = (holds / kinds.map(exposure).sum::<f64>()).min(HIGHEST_CHANCE);
        Self { chance, decay, patience, span }
    }

    pub fn patience(&self) -> Duration {
        self.patience
    }
}

pub(super) fn is_holdable(op: Op) -> bool {
    matches!(op.layer(), Layer::Fs | Layer::Net) && !op.is_minor()
}

fn weight(op: Op) -> f64 {
    if matches!(op, Op::Send | Op::Read | Op::Write | Op::Rename) { 1.0 } else { SIDE_WEIGHT }
}

pub struct Scatter {
    settings: Scattering,
    /// All but the workload's.
    nodes: Vec<String>,
    began: Option<Duration>,
    last_progress: Duration,
}

impl Scatter {
    pub fn new(settings: Scattering, nodes: Vec<String>) -> Self {
        Self { settings, nodes, began: None, last_progress: Duration::ZERO }
    }
}

impl Policy for Scatter {
    fn decide(&mut self, event: &Event<'_>, moment: Moment<'_>) -> Action {
        if !is_holdable(event.op) {
            return Action::Accept;
        }
        let (Scattering { chance, decay, patience, span }, mut dice) = (self.settings, moment.dice());
        if moment.kind.nth <= TELLING_OCCURRENCES || !self.nodes.iter().any(|node| node == event.node) {
            self.last_progress = moment.now;
        }
        let is_late = moment.now > *self.began.get_or_insert(moment.now) + span;
        if is_late || !dice.chance(chance * weight(event.op) / (moment.kind.nth as f64).powf(decay)) {
            return Action::Accept;
        }
        Action::Hold(if dice.chance(LONGEST_CHANCE) {
            LONGEST_HOLD
        } else {
            dice.log_between(patience, LONGEST_HOLD)
        })
    }

    fn disturbs(&self, op: Op) -> bool {
        is_holdable(op)
    }

    fn lull(&self) -> Option<Lull> {
        Some(Lull { since: self.last_progress, patience: self.settings.patience })
    }
}
