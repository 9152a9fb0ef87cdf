//! How often a plan fails, and when that is known well enough.

use std::fmt;

/// For 95% confidence.
const Z: f64 = 1.96;
/// The logarithms of the odds at which a sequential test ends. To take a plan for better than it is costs
/// the cause, while the opposite only leaves a rule too many.
const ACCEPTING_ODDS: f64 = 3.5;
const REJECTING_ODDS: f64 = -2.3;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rate {
    pub failed: u64,
    pub runs: u64,
}

impl Rate {
    pub fn add(&mut self, failed: bool) {
        (self.failed, self.runs) = (self.failed + u64::from(failed), self.runs + 1);
    }

    pub fn share(self) -> f64 {
        self.failed as f64 / self.runs.max(1) as f64
    }

    /// Wilson's score interval.
    pub fn interval(self) -> [f64; 2] {
        let (share, runs) = (self.share(), self.runs.max(1) as f64);
        let (middle, scale) = (share + Z * Z / (2.0 * runs), 1.0 + Z * Z / runs);
        let radius = Z * (share * (1.0 - share) / runs + Z * Z / (4.0 * runs * runs)).sqrt();
        [middle - radius, middle + radius].map(|bound| (bound / scale).clamp(0.0, 1.0))
    }

    /// Wald's sequential test of whether the true rate is `high` and not `low`. `None` asks for more runs.
    pub(crate) fn is_high(self, [low, high]: [f64; 2]) -> Option<bool> {
        let (failed, passed) = (self.failed as f64, (self.runs - self.failed) as f64);
        let odds = failed * (high / low).ln() + passed * ((1.0 - high) / (1.0 - low)).ln();
        (!(REJECTING_ODDS..ACCEPTING_ODDS).contains(&odds)).then_some(odds > 0.0)
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [low, high] = self.interval().map(|bound| 100.0 * bound);
        write!(f, "{:.0}% (between {low:.0}% and {high:.0}%, with 95% confidence)", 100.0 * self.share())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_is_wilson_s() {
        let percent =
            |failed, runs| Rate { failed, runs }.interval().map(|bound| (bound * 1000.0).round() / 10.0);
        assert_eq!(
            [percent(0, 10), percent(19, 20), percent(50, 100)],
            [[0.0, 27.8], [76.4, 99.1], [40.4, 59.6]]
        );
    }
}
