//! What the operations so far can have left behind, and when one such state makes another needless.

use crate::value::Value;

/// A set of open operations. Each has one bit, its slot, from invocation to acknowledgement.
pub type Slots = u128;

/// The open operations by kind.
#[derive(Clone, Copy, Default)]
pub struct Kinds {
    pub reads: Slots,
    pub writes: Slots,
    pub swaps: Slots,
    /// Those that the search may leave out.
    pub optional: Slots,
}

/// A write wipes out whatever came just before it. So the instant before the latest write is a *hiding
/// place*: another write, with the reads and swaps that follow from it, can be put there afterwards and
/// change nothing else. Deciding that late spares the search a state for each subset of the open writes.
#[derive(Clone)]
pub struct State {
    pub value: Value,
    /// Those that have taken effect.
    pub done: Slots,
    /// Those that were open at the hiding place.
    pub early: Slots,
    /// Unknown operations with a lower index were invoked before the hiding place.
    pub early_unknown: usize,
    /// The unknown operations that have taken effect, except those that have in all states.
    pub used: Vec<usize>,
    /// How many unknown operations it has used that might have been saved for later.
    pub cost: usize,
}

impl State {
    pub fn holding(value: Value) -> Self {
        Self { value, done: 0, early: 0, early_unknown: 0, used: Vec::new(), cost: 0 }
    }

    /// Equal for states of which one may cover the other.
    pub fn family(&self, kinds: Kinds) -> (Value, Slots) {
        (self.value, self.done & kinds.swaps & !kinds.optional)
    }

    /// Sorts a state before those that it covers.
    pub fn rank(&self, kinds: Kinds) -> impl Ord + use<> {
        let lost_choices = (self.done ^ kinds.reads).count_ones();
        (
            self.cost,
            self.used.len(),
            lost_choices,
            (self.early | self.done).count_zeros(),
            !self.early_unknown,
        )
    }

    /// Whether it can go on in every way that `other`, of its family, can, given the same unknown operations.
    pub fn covers(&self, other: &Self, kinds: Kinds) -> bool {
        let dispensable = kinds.optional | kinds.writes & self.early;
        self.done & !other.done & !kinds.reads == 0
            && other.done & !self.done & !dispensable == 0
            && other.early & !other.done & !self.done & !self.early == 0
            && self.early_unknown >= other.early_unknown
    }

    pub fn used_no_more_than(&self, other: &Self) -> bool {
        let mut theirs = other.used.iter();
        // Both are sorted.
        self.used.iter().all(|mine| theirs.find(|index| *index >= mine) == Some(mine))
    }
}
