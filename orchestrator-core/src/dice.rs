//! Randomness as a function of seed and key, so that one extra event shifts no other decision.
//!
//! Failure files depend on these values, which is why the generator (SplitMix64) and the sampling
//! live here and not in a library that may change them.

use std::time::Duration;

use crate::Key;

pub struct Dice(u64);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub fn for_event(seed: u64, key: Key) -> Self {
        Self::new(seed).fork(key.class).fork(key.nth)
    }

    /// An independent stream for each `label`.
    pub fn fork(mut self, label: u64) -> Self {
        Self(Self(self.roll() ^ label).roll())
    }

    pub fn roll(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// Uniform in `0..bound`.
    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.roll()) * u128::from(bound)) >> 64) as u64
    }

    pub fn pick<'a, T>(&mut self, choices: &'a [T]) -> Option<&'a T> {
        choices.get(self.below(choices.len() as u64) as usize)
    }

    /// Each as likely as it is heavy.
    pub fn pick_by<'a, T>(&mut self, choices: &'a [T], weight: impl Fn(&T) -> f64) -> Option<&'a T> {
        let mut left = self.unit() * choices.iter().map(&weight).sum::<f64>();
        let is_hit = |choice: &&T| {
            left -= weight(choice);
            left < 0.0
        };
        choices.iter().find(is_hit).or(choices.last())
    }

    /// Uniform in `0.0..1.0`.
    pub fn unit(&mut self) -> f64 {
        (self.roll() >> 11) as f64 / (1u64 << 53) as f64
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.unit() < probability
    }

    /// Uniform, in steps of a microsecond.
    pub fn between(&mut self, shortest: Duration, longest: Duration) -> Duration {
        let extra = self.below(longest.saturating_sub(shortest).as_micros() as u64 + 1);
        Duration::from_micros(shortest.as_micros() as u64 + extra)
    }

    /// Each order of magnitude is equally likely.
    pub fn log_between(&mut self, shortest: Duration, longest: Duration) -> Duration {
        let drawn = shortest.mul_f64(longest.div_duration_f64(shortest).powf(self.unit()));
        Duration::from_micros(drawn.as_micros() as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_generator_is_splitmix64() {
        assert_eq!(Dice::new(0).roll(), 0xe220_a839_7b1d_cdaf);
    }
}
