//! Puts the steps of several threads on one object in a random order, for races that take more than one hold.
//!
//! Every thread is held at each of its steps, and the shortest hold ends first. Each thread's holds grow
//! longer, which makes all interleavings equally likely. Or they grow at the same pace, so that all threads
//! are in the middle of something at once.

use std::collections::BTreeMap;
use std::time::Duration;

use super::windows::{Point, Window};
use crate::Dice;

pub const MOST_STEPS: usize = 10;
const IN_STEP_CHANCE: f64 = 0.6;
/// Steps that weigh less than this share of the heaviest are left out.
const LEAST_SHARE: f64 = 0.05;

/// Each object has the windows of one study, heaviest first.
#[derive(Default)]
pub struct Shuffler(BTreeMap<u64, Vec<Window>>);

impl Shuffler {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `windows` has the heaviest first.
    pub fn learn(&mut self, windows: &[Window]) {
        let mut objects = BTreeMap::<u64, Vec<Window>>::new();
        for window in windows.iter().filter(|window| !window.is_sequel) {
            let steps = objects.entry(window.object).or_default();
            if steps.first().is_none_or(|heaviest| window.weight >= heaviest.weight * LEAST_SHARE) {
                steps.push(window.clone());
            }
        }
        for (object, steps) in objects {
            if threads(&steps) > 1 && self.0.get(&object).is_none_or(|known| known.len() <= steps.len()) {
                self.0.insert(object, steps);
            }
        }
    }

    /// Objects are drawn by their weight, and by how many steps and threads there are to shuffle.
    pub fn propose(&self, longest: Duration, dice: &mut Dice) -> Vec<(&Point, Duration)> {
        let promise = |steps: &&Vec<Window>| {
            steps[0].weight * (steps.len().min(MOST_STEPS) * threads(steps).min(3)).pow(2) as f64
        };
        let objects = Vec::from_iter(self.0.values());
        let windows = dice.pick_by(&objects, promise).into_iter().copied().flatten();
        let mut steps = Vec::from_iter(windows.map(|window| (window.weight * (0.5 + dice.unit()), window)));
        steps.sort_by(|a, b| b.0.total_cmp(&a.0));
        steps.truncate(MOST_STEPS);
        steps.sort_by_key(|(_, window)| (window.at.runner(), window.position));

        let (mut holds, is_in_step) = (Vec::new(), dice.chance(IN_STEP_CHANCE));
        for path in steps.chunk_by(|a, b| a.1.at.runner() == b.1.at.runner()) {
            let share = |step: usize| {
                if is_in_step { (step as f64 + dice.unit()) / path.len() as f64 } else { dice.unit() }
            };
            let mut lengths = Vec::from_iter(
                (0..path.len()).map(share).map(|share| longest.mul_f64((1.0 + 2.0 * share) / 3.0)),
            );
            lengths.sort();
            holds.extend(path.iter().map(|(_, window)| &window.at).zip(lengths));
        }
        holds
    }
}

fn threads(steps: &[Window]) -> usize {
    let runners = steps.iter().map(|window| window.at.runner());
    // Goroutines at different places may all be the first there.
    let goroutines = if steps[0].at.thread.is_none() { steps.len().min(2) } else { 0 };
    runners.collect::<std::collections::BTreeSet<_>>().len().max(goroutines)
}
