//! Notes what a crash could leave at each point of the undisturbed run.

use std::collections::HashMap;
use std::sync::Arc;

use inspector_fs::{Disk, Losses, Timing};
use orchestrator_core::policy::{Allowed, Site};
use orchestrator_core::{Class, Op};

#[derive(Default)]
pub struct Survey {
    pub allowed: Allowed,
    /// Those of each node that can crash.
    pub disks: HashMap<String, Vec<Arc<Disk>>>,
    pub sites: Vec<Site>,
}

impl Survey {
    /// Call it before the event happens.
    pub fn take(&mut self, class: Class, nth: u64) {
        let Some(disks) = self.disks.get(&class.node).filter(|_| self.allowed.during_boot || !class.boot)
        else {
            return;
        };
        let timing = if class.op == Op::End { Timing::Later } else { Timing::Sudden };
        let foresee = |keep| {
            disks.iter().try_fold(0, |so_far, disk| {
                Some(Losses::joint_fingerprint(so_far, disk.foresee(keep, timing)?))
            })
        };
        let at_risk = disks.iter().map(|disk| disk.at_risk()).sum();
        self.sites.push(Site::survey(class, nth, at_risk, &self.allowed.faults, foresee));
    }
}
