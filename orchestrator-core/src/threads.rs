//! Ways to schedule threads: Namazu's three, and strict priorities.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Dice;
use crate::words::named_enum;

named_enum! {
    ThreadPolicy {
        /// Every thread gets SCHED_BATCH and a random nice value.
        Mild = "mild",
        /// Up to three threads get a real-time priority, and so run ahead of the rest.
        Extreme = "extreme",
        /// Threads get random shares of the CPU through SCHED_DEADLINE.
        Dirichlet = "dirichlet",
        /// Threads get random priorities at birth, and share one core.
        Pct = "pct",
        /// The same on all cores but one.
        PctWide = "pct-wide",
    }
}

/// The priorities of PCT (Burckhardt et al., ASPLOS 2010). Its change points are [`Demote`](crate::Action).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ranking {
    pub seed: u64,
    pub is_wide: bool,
}

impl Ranking {
    /// After this long the kernel schedules as usual, so that a long program keeps its cores.
    pub const LONGEST: Duration = Duration::from_secs(1);

    /// Below `levels`, and the same for a thread of this name whenever it is born.
    pub fn level(self, thread: &str, levels: u32) -> u32 {
        Dice::new(xxh3_64_with_seed(thread.as_bytes(), self.seed)).below(levels.into()) as u32
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Scheduling {
    /// What the thread had before nmz touched it.
    Own,
    Batch {
        nice: i8,
    },
    RoundRobin {
        priority: u8,
    },
    Deadline {
        runtime: Duration,
        period: Duration,
    },
    Ordinary {
        nice: i8,
    },
}

/// One setting for each of `mild`, `extreme` and `dirichlet`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tuning {
    pub uses_batch: bool,
    pub favoured: u16,
    pub reset_probability: f64,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { uses_batch: true, favoured: 3, reset_probability: 0.1 }
    }
}

const HIGHEST_PRIORITY: u64 = 9;
const PERIOD: Duration = Duration::from_millis(1);
/// The kernel refuses a runtime under 1024 ns.
const SHORTEST_RUNTIME: Duration = Duration::from_micros(2);
/// One core in full would be refused where real-time throttling is on.
const LONGEST_RUNTIME: Duration = Duration::from_micros(900);
/// This part of the CPU is divided evenly, so that no draw stops a thread outright.
const EVEN_PART: f64 = 0.25;

impl ThreadPolicy {
    /// Whether it takes threads at birth, and not as a set.
    pub fn ranks(self) -> bool {
        matches!(self, Self::Pct | Self::PctWide)
    }

    pub fn assign(self, threads: usize, millicores: u32, tuning: Tuning, dice: &mut Dice) -> Vec<Scheduling> {
        match self {
            Self::Mild => {
                let mild = |nice| {
                    if tuning.uses_batch { Scheduling::Batch { nice } } else { Scheduling::Ordinary { nice } }
                };
                (0..threads).map(|_| mild(dice.below(40) as i8 - 20)).collect()
            }
            Self::Extreme => extreme(threads, tuning.favoured, dice),
            Self::Dirichlet => {
                dirichlet(threads, f64::from(millicores) / 1000.0, tuning.reset_probability, dice)
            }
            Self::Pct | Self::PctWide => vec![Scheduling::Own; threads],
        }
    }
}

fn extreme(threads: usize, draws: u16, dice: &mut Dice) -> Vec<Scheduling> {
    let mut assigned = vec![Scheduling::Batch { nice: 0 }; threads];
    for _ in 0..draws {
        if let Some(favoured) = assigned.get_mut(dice.below(threads as u64) as usize) {
            *favoured = Scheduling::RoundRobin { priority: 1 + dice.below(HIGHEST_PRIORITY) as u8 };
        }
    }
    assigned
}

fn dirichlet(threads: usize, cores: f64, reset_probability: f64, dice: &mut Dice) -> Vec<Scheduling> {
    // Exponential draws, divided by their sum, are a flat Dirichlet sample.
    let weights: Vec<f64> = (0..threads).map(|_| f64::EPSILON - (1.0 - dice.unit()).ln()).collect();
    let total: f64 = weights.iter().sum();
    let assign = |weight: &f64| {
        if dice.chance(reset_probability) {
            return Scheduling::Own;
        }
        let share = EVEN_PART / threads as f64 + (1.0 - EVEN_PART) * weight / total;
        let runtime = PERIOD.mul_f64(share * cores).clamp(SHORTEST_RUNTIME, LONGEST_RUNTIME);
        Scheduling::Deadline { runtime, period: PERIOD }
    };
    weights.iter().map(assign).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn assignments_are_ones_the_kernel_takes() {
        for seed in 0..500 {
            let threads = seed as usize % 40;
            let assign =
                |policy: ThreadPolicy| policy.assign(threads, 1000, Tuning::default(), &mut Dice::new(seed));
            for policy in ThreadPolicy::ALL {
                assert_eq!(assign(*policy).len(), threads);
            }
            assert!(
                assign(ThreadPolicy::Mild).iter().all(|s| matches!(s, Scheduling::Batch { nice: -20..=19 }))
            );

            let extreme = assign(ThreadPolicy::Extreme);
            let favoured =
                extreme.iter().filter(|s| matches!(s, Scheduling::RoundRobin { priority: 1..=9 })).count();
            let others = extreme.iter().filter(|s| **s == Scheduling::Batch { nice: 0 }).count();
            assert!((threads.min(1)..=3).contains(&favoured) && favoured + others == threads);

            let reserved = assign(ThreadPolicy::Dirichlet).into_iter().map(|s| match s {
                Scheduling::Deadline { runtime, .. } => runtime,
                _ => Duration::ZERO,
            });
            assert!(reserved.sum::<Duration>() <= PERIOD + Duration::from_nanos(40));
        }
    }
}
