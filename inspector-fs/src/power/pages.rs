//! A set of a file's pages.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::PAGE;

/// Each word stands for 64 pages.
#[derive(Default)]
pub struct Pages(FxHashMap<u64, u64>);

impl Pages {
    /// Adds the pages that `bytes` fills, and takes out those that it only touches.
    pub fn replace(&mut self, bytes: Range<u64>) {
        for page in touched_by(&bytes) {
            let bit = 1 << (page % 64);
            if bytes.start <= page * PAGE && (page + 1) * PAGE <= bytes.end {
                *self.0.entry(page / 64).or_default() |= bit;
            } else if let Some(word) = self.0.get_mut(&(page / 64)) {
                *word &= !bit;
            }
        }
    }

    pub fn cover(&self, bytes: &Range<u64>) -> bool {
        touched_by(bytes)
            .all(|page| self.0.get(&(page / 64)).is_some_and(|word| word >> (page % 64) & 1 == 1))
    }
}

fn touched_by(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / PAGE..bytes.end.div_ceil(PAGE)
}
