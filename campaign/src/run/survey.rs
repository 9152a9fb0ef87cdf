//! Notes what a crash could leave at each point of the undisturbed run.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use inspector_fs::{Disk, Losses, Timing};
use orchestrator_core::policy::{Allowed, Site};
use orchestrator_core::{Class, Op};

/// Every point is surveyed up to this many. Then as many again are, where they stand out.
const ALL_POINTS: usize = 2000;

#[derive(Default)]
pub struct Survey {
    pub allowed: Allowed,
    /// Those of each node that can crash.
    pub disks: HashMap<String, Vec<Arc<Disk>>>,
    pub sites: Vec<Site>,
    /// How many packets of each class were sent while their node had unsynced changes.
    pub hasty: BTreeMap<Class, u64>,
    /// The most that has been at risk at a sync of each class.
    pub records: BTreeMap<Class, u64>,
}

impl Survey {
    /// Call it before the event happens.
    pub fn take(&mut self, class: Class, nth: u64, length: u64) {
        let Some(disks) = self.disks.get(&class.node).filter(|_| self.allowed.during_boot || !class.boot)
        else {
            return;
        };
        let at_risk: u64 = disks.iter().map(|disk| disk.at_risk()).sum();
        if class.op == Op::Send {
            if at_risk > 0 {
                *self.hasty.entry(class).or_default() += 1;
            }
            return;
        }
        let timing = if class.op == Op::End { Timing::Later } else { Timing::Sudden };
        let foresee = |keep| {
            disks.iter().try_fold(0, |so_far, disk| {
                Some(Losses::joint_fingerprint(so_far, disk.foresee(keep, timing)?))
            })
        };
        let record = self.records.entry(class.clone()).or_default();
        let stands_out = nth.is_power_of_two() || (class.op.ends_risk() && at_risk > *record);
        *record = at_risk.max(*record);
        if self.sites.len() < if stands_out { 2 * ALL_POINTS } else { ALL_POINTS } || class.op == Op::End {
            self.sites.push(Site::survey(class, nth, [length, at_risk], &self.allowed.faults, foresee));
        }
    }
}
