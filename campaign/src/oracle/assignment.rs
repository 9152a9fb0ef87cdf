//! Gives each pattern a line of its own, as the lines come.
//!
//! A line may fit several patterns, so taking the first free one could starve another. This is bipartite matching by
//! augmenting paths. It is complete at the earliest line at which any assignment is.

use std::collections::{HashMap, VecDeque};

/// Equal patterns share one.
#[derive(Default)]
struct Slot {
    wanted: usize,
    /// The numbers of the lines that it has.
    lines: Vec<usize>,
    /// No path from here leads to a free slot, and none ever will.
    is_dead_end: bool,
}

#[derive(Default)]
pub struct Assignment {
    slots: HashMap<usize, Slot>,
    /// The patterns that each assigned line fits.
    fits: HashMap<usize, Vec<usize>>,
    lacking: usize,
}

impl Assignment {
    pub fn new(patterns: impl Iterator<Item = usize>) -> Self {
        let mut assignment = Self::default();
        for pattern in patterns {
            assignment.slots.entry(pattern).or_default().wanted += 1;
            assignment.lacking += 1;
        }
        assignment
    }

    pub fn is_complete(&self) -> bool {
        self.lacking == 0
    }

    pub fn lines_of(&self, pattern: usize) -> &[usize] {
        &self.slots[&pattern].lines
    }

    pub fn lacks(&self, pattern: usize) -> bool {
        self.lines_of(pattern).len() < self.slots[&pattern].wanted
    }

    /// `fits` may name patterns that are not wanted here.
    pub fn offer(&mut self, line: usize, fits: &[usize]) {
        self.fits.insert(line, fits.iter().copied().filter(|fit| self.slots.contains_key(fit)).collect());
        // For each pattern reached, the line that would move to it, and the pattern that has that line now.
        let mut moves = HashMap::new();
        let mut queue = VecDeque::from([(line, None)]);
        while let Some((mover, holder)) = queue.pop_front() {
            for &pattern in &self.fits[&mover] {
                if self.slots[&pattern].is_dead_end || moves.contains_key(&pattern) {
                    continue;
                }
                moves.insert(pattern, (mover, holder));
                if self.lacks(pattern) {
                    return self.shift(pattern, &moves);
                }
                queue.extend(self.lines_of(pattern).iter().map(|line| (*line, Some(pattern))));
            }
        }
        self.fits.remove(&line);
        for pattern in moves.into_keys() {
            self.slots.entry(pattern).or_default().is_dead_end = true;
        }
    }

    fn shift(&mut self, free: usize, moves: &HashMap<usize, (usize, Option<usize>)>) {
        let mut taker = Some(free);
        while let Some(pattern) = taker {
            let (line, holder) = moves[&pattern];
            self.slots.entry(pattern).or_default().lines.push(line);
            if let Some(holder) = holder {
                self.slots.entry(holder).or_default().lines.retain(|held| *held != line);
            }
            taker = holder;
        }
        self.lacking -= 1;
    }
}
