//! What a campaign leaves for the next one of the same scenario.

use std::collections::HashSet;

use anyhow::Result;
use history::Store;
use orchestrator_core::Rule;
use orchestrator_core::policy::{Held, Orders, Plan, Yields};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

const MOST_FAILURES: usize = 3;
const MOST_RULES: usize = 200;
const MOST_FAULTS: usize = 50_000;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Memory {
    pub yields: Yields,
    pub held: Held,
    pub orders: Orders,
    /// The crashes and I/O errors that were tried.
    faults: HashSet<u64>,
    /// By signature, the latest last.
    pub failures: Vec<(String, Plan)>,
}

impl Memory {
    pub fn recall(store: &Store, topic: &str) -> Result<Option<Self>> {
        Ok(store.recall(topic)?.map(|text| serde_json::from_str(&text)).transpose()?)
    }

    pub fn remember(&self, store: &Store, topic: &str) -> Result<()> {
        store.remember(topic, &serde_json::to_string(self)?)
    }

    pub fn note_fault(&mut self, fault: &Rule) {
        self.faults.extend((self.faults.len() < MOST_FAULTS).then(|| fingerprint(fault)));
    }

    pub fn has_tried(&self, fault: &Rule) -> bool {
        !self.faults.is_empty() && self.faults.contains(&fingerprint(fault))
    }

    /// Takes in what other shards have tried. Their failures are theirs to try again.
    pub fn absorb(&mut self, other: Self) {
        self.yields.absorb(other.yields);
        for (kind, turns) in other.held {
            self.held.entry(kind).and_modify(|own| *own = turns.max(*own)).or_insert(turns);
        }
        self.orders.extend(other.orders);
        self.faults.extend(other.faults.into_iter().take(MOST_FAULTS.saturating_sub(self.faults.len())));
    }

    pub fn note_failure(&mut self, signature: String, plan: Plan) {
        if (1..=MOST_RULES).contains(&plan.rules.len()) {
            self.failures.retain(|(known, _)| *known != signature);
            self.failures.push((signature, plan));
            self.failures.drain(..self.failures.len().saturating_sub(MOST_FAILURES));
        }
    }
}

pub(crate) fn fingerprint(fault: &Rule) -> u64 {
    xxh3_64(fault.to_string().as_bytes())
}
