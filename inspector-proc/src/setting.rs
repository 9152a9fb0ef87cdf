//! How a thread is scheduled, and on which cores.

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::attributes::Attributes;

#[derive(Clone, Copy, PartialEq)]
pub struct Setting {
    pub attributes: Attributes,
    pub cores: CpuSet,
}

impl Setting {
    pub fn get(thread: i32) -> nix::Result<Self> {
        Ok(Self { attributes: Attributes::get(thread)?, cores: sched_getaffinity(Pid::from_raw(thread))? })
    }

    /// `self` with the change from `before` to `after`.
    pub fn with_change(self, before: Self, after: Self) -> Self {
        Self {
            attributes: self.attributes.with_change(before.attributes, after.attributes),
            cores: if before.cores == after.cores { self } else { after }.cores,
        }
    }

    /// Takes the steps in the order that never leaves a real-time thread on the spare core, or a
    /// deadline thread with cores taken away, which the kernel refuses.
    pub fn replace(self, new: Self, thread: i32) -> nix::Result<()> {
        if self == new {
            return Ok(());
        }
        if self.cores == new.cores {
            return self.attributes.change(new.attributes, thread);
        }
        let ordinary = Attributes::default().with_nice_of(self.attributes);
        self.attributes.change(ordinary, thread)?;
        sched_setaffinity(Pid::from_raw(thread), &new.cores)?;
        ordinary.change(new.attributes, thread)
    }
}

pub fn members(cores: CpuSet) -> impl Iterator<Item = usize> {
    (0..CpuSet::count()).filter(move |core| cores.is_set(*core) == Ok(true))
}

/// `None` if no core would be left.
pub fn without(mut cores: CpuSet, core: usize) -> Option<CpuSet> {
    cores.unset(core).ok()?;
    members(cores).next().map(|_| cores)
}
