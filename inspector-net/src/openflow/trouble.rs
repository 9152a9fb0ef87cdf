//! What went wrong with bridges, for the user to hear of.

use anyhow::{Result, ensure};
use orchestrator_core::words::count;
use rustc_hash::FxHashSet;

const MOST_COMPLAINTS: usize = 1000;

#[derive(Default)]
pub struct Trouble {
    pub has_inspected: bool,
    /// Frames that a bridge diverted and never sent.
    pub unsent: u64,
    /// Frames that could not be given back.
    pub undelivered: u64,
    /// Frames that there was no room to hold.
    pub overflowed: u64,
    complaints: FxHashSet<String>,
}

impl Trouble {
    /// Says each thing once, since a bridge that is turned away keeps calling.
    pub fn complain(&mut self, complaint: String) {
        if self.complaints.len() < MOST_COMPLAINTS && !self.complaints.contains(&complaint) {
            log::warn!("{complaint}");
            self.complaints.insert(complaint);
        }
    }

    /// Fails if nmz itself lost frames, and otherwise returns warnings.
    pub fn sum_up(&self) -> Result<Vec<String>> {
        let [overflowed, unsent, undelivered] =
            [self.overflowed, self.unsent, self.undelivered].map(|frames| count(frames, "frame"));
        ensure!(self.overflowed == 0, "too much was held at once, and nmz-net dropped {overflowed}");
        let warnings = [
            (!self.has_inspected).then(|| "no bridge was inspected".to_owned()),
            (self.unsent > 0)
                .then(|| format!("Open vSwitch dropped at least {unsent} on the way to nmz-net")),
            (self.undelivered > 0).then(|| format!("lost {undelivered} that a bridge did not take back")),
        ];
        Ok(warnings.into_iter().flatten().collect())
    }
}
