//! Holds many events in one run, to try many suspects at once. Shrinking finds the culprit afterwards.
//!
//! Most events pass at once, so that a held one is overtaken. Each kind of message is counted by itself, and half
//! of the holds go to the first events of a kind, so a rare message is not drowned by heartbeats. It needs no
//! earlier run to have seen an event, and so also reaches retries, elections and recoveries.
//!
//! Holds are long, but when the workload stands still the latest one ends. So an event that nothing waits for
//! is overtaken by much and costs no time, and one that is waited for costs only that lull.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::planner::LONGEST_HOLD;
use super::{Lull, Moment, Policy};
use crate::{Action, Course, Event, Kind, Layer, Op};

/// With more, events are too often held together with those that should overtake them.
const HIGHEST_CHANCE: f64 = 0.4;
/// Opening and closing matter less often than what is sent and written.
const SIDE_WEIGHT: f64 = 0.4;
/// How many events of a kind count as its first. Later ones may be heartbeats.
const FIRST_OCCURRENCES: u64 = 2;
/// The other holds are drawn on a log scale.
const LONGEST_CHANCE: f64 = 0.5;
/// The lulls that end a hold, in milliseconds, in the turns that they take. 0 only outlasts the workload's own
/// pauses, and the others let timeouts expire.
const LULLS: [u64; 7] = [0, 200, 0, 200, 0, 0, 1200];
const SHORTEST_LULL: Duration = Duration::from_millis(3);
/// About how much longer a run takes: this many times the undisturbed one, within the bounds.
const SLOWDOWN: u32 = 6;
const BUDGET: [Duration; 2] = [Duration::from_millis(300), Duration::from_millis(1500)];
const FEWEST_HOLDS: f64 = 4.0;
/// Start-up is held in one run of this many, since that changes much of what follows.
const BOOT_EVERY: usize = 3;

/// The settings of one run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scattering {
    /// For the workload and for start-up: the chance of a kind's first events, and that of later ones.
    chances: [[f64; 2]; 2],
    patience: Duration,
    /// How long the run should take. No hold is longer, and none begins after twice that.
    span: Duration,
    /// It holds functions and lines, and else file operations and packets.
    is_for_functions: bool,
}

pub fn is_holdable(op: Op) -> bool {
    matches!(op.layer(), Layer::Fs | Layer::Net | Layer::App) && !op.is_minor()
}

/// Which of the two chances the event has, and its share of that.
fn weight(op: Op, nth: u64) -> (usize, f64) {
    let is_central = matches!(op, Op::Send | Op::Read | Op::Write | Op::Rename) || op.layer() == Layer::App;
    let weight = if is_central { 1.0 } else { SIDE_WEIGHT };
    if nth <= FIRST_OCCURRENCES {
        (0, weight)
    } else {
        (1, weight / ((nth - FIRST_OCCURRENCES) as f64).sqrt())
    }
}

pub struct Scatterer {
    /// The sum of the weights that each chance applies to.
    exposures: [[f64; 2]; 2],
    length: Duration,
    /// The longest that the undisturbed workload went without an event.
    longest_pause: Duration,
    /// What a hold has cost, by the lull that ends it.
    costs: BTreeMap<Duration, Duration>,
    turn: usize,
    is_for_functions: bool,
}

impl Scatterer {
    /// `course` and `length` are those of an undisturbed run, and `nodes` all but the workload's. The course has
    /// only functions and lines, or none.
    pub fn new(course: &Course, length: Duration, nodes: &[String]) -> Self {
        let mut exposures = [[0.0; 2]; 2];
        for Kind { class, count, .. } in course.kinds.iter().filter(|kind| is_holdable(kind.class.op)) {
            for (which, weight) in (1..=*count).map(|nth| weight(class.op, nth)) {
                exposures[usize::from(class.boot)][which] += weight;
            }
        }
        let is_workload = |kind: &Kind| is_holdable(kind.class.op) && !nodes.contains(&kind.class.node);
        let steps = Vec::from_iter(course.beats.iter().filter(|beat| is_workload(course.kind(beat))));
        // A course lacks the later events of a kind, and what looks like a pause may be those.
        let known =
            steps.split_inclusive(|beat| beat.nth >= Course::BEATS_PER_KIND).next().unwrap_or_default();
        let longest_pause = Duration::from_micros(
            known.windows(2).map(|pair| pair[1].went - pair[0].went).max().unwrap_or(0),
        );
        let is_for_functions = course.kinds.iter().any(|kind| kind.class.op.layer() == Layer::App);
        Self { exposures, length, longest_pause, costs: BTreeMap::new(), turn: 0, is_for_functions }
    }

    pub fn propose(&mut self) -> Scattering {
        let (lull, holds_boot) = (LULLS[self.turn % LULLS.len()], self.turn.is_multiple_of(BOOT_EVERY));
        self.turn += 1;
        let patience =
            Duration::from_millis(lull).max(self.longest_pause * 3 / 2).clamp(SHORTEST_LULL, LONGEST_HOLD);
        let budget =
            (self.length * SLOWDOWN).max(Duration::from_millis(lull) * SLOWDOWN).clamp(BUDGET[0], BUDGET[1]);
        let cost = self.costs.get(&patience).copied().unwrap_or(patience / 2);
        let holds = budget.div_duration_f64(cost).max(FEWEST_HOLDS);
        let chances = |exposures: [f64; 2], holds: f64| {
            exposures.map(|exposure| (holds / 2.0 / exposure.max(1.0)).min(HIGHEST_CHANCE))
        };
        let [workload, boot] = self.exposures;
        let chances = [chances(workload, holds), chances(boot, if holds_boot { holds / 2.0 } else { 0.0 })];
        Scattering { chances, patience, span: self.length + budget, is_for_functions: self.is_for_functions }
    }

    /// A run with nothing but so many scattered `holds` took this long.
    pub fn observe(&mut self, Scattering { patience, .. }: Scattering, holds: usize, length: Duration) {
        if let Some(cost) = length.saturating_sub(self.length).checked_div(holds as u32) {
            let known = self.costs.entry(patience).or_insert(patience / 2);
            *known = (*known + cost.clamp(patience / 8, patience)) / 2;
        }
    }
}

pub struct Scatter {
    settings: Scattering,
    /// All but the workload's.
    nodes: Vec<String>,
    /// When the workload began, and start-up.
    began: [Option<Duration>; 2],
    last_progress: Duration,
    lottery: u64,
}

impl Scatter {
    pub fn new(settings: Scattering, nodes: Vec<String>) -> Self {
        Self { settings, nodes, began: [None; 2], last_progress: Duration::ZERO, lottery: 0 }
    }
}

impl Policy for Scatter {
    fn decide(&mut self, event: &Event<'_>, moment: Moment<'_>) -> Action {
        if !is_holdable(event.op) {
            return Action::Accept;
        }
        if moment.kind.nth <= FIRST_OCCURRENCES || !self.nodes.iter().any(|node| node == event.node) {
            self.last_progress = moment.now;
        }
        let (Scattering { chances, patience, span, is_for_functions }, mut dice) =
            (self.settings, moment.dice());
        let (phase, (which, weight)) = (usize::from(moment.boot), weight(event.op, moment.kind.nth));
        let is_late = moment.now > *self.began[phase].get_or_insert(moment.now) + span * 2;
        let is_aimed_at = is_for_functions == (event.op.layer() == Layer::App);
        if is_late || !is_aimed_at || !dice.chance(chances[phase][which] * weight) {
            return Action::Accept;
        }
        self.lottery = moment.dice().fork(1).roll();
        let longest = span.min(LONGEST_HOLD).max(patience);
        let shortest = if dice.chance(LONGEST_CHANCE) { longest } else { patience };
        Action::Hold(dice.log_between(shortest, longest))
    }

    fn disturbs(&self, op: Op) -> bool {
        is_holdable(op)
    }

    fn lull(&self) -> Option<Lull> {
        // Threads must take turns within each other's windows, which ending the latest hold never lets them.
        let lottery = self.settings.is_for_functions.then_some(self.lottery);
        Some(Lull { since: self.last_progress, patience: self.settings.patience, lottery })
    }
}
