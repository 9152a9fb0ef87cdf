//! Changing the scheduling of threads, safely, and changing it back.
//!
//! Real-time throttling may be off, and then a spinning real-time thread owns its core. So such
//! threads are kept off one core, and the inspector's thread outranks them.

use std::collections::{BTreeMap, HashMap};

use nix::errno::Errno;
use orchestrator_core::Scheduling;
use orchestrator_core::words::count;

use super::tree::{self, Thread};
use crate::attributes::{Attributes, may_reschedule};
use crate::setting::{Setting, members, without};

/// Above every priority that a policy gives out.
const WATCHDOG_PRIORITY: u32 = 20;

#[derive(Clone, Copy)]
struct Known {
    own: Setting,
    /// What the thread had when we last looked or set it.
    current: Setting,
}

#[derive(Default)]
pub struct Threads {
    /// In the order of the last scan.
    order: Vec<Thread>,
    known: HashMap<i32, Known>,
    /// Whether a thread born since the last scan may have inherited a change of ours.
    meddling: bool,
    spare_core: Option<usize>,
    refusals: BTreeMap<i32, u64>,
}

impl Threads {
    /// Returns the number of threads. Processes seen before stay in view when they are orphaned.
    pub fn scan(&mut self, roots: Vec<i32>) -> usize {
        let seen_before = self.order.iter().map(|thread| thread.process);
        self.order = tree::scan(roots.into_iter().chain(seen_before));
        let before = std::mem::take(&mut self.known);
        let eldest = self.order.first().and_then(|thread| before.get(&thread.id));
        for thread in &self.order {
            let Ok(current) = Setting::get(thread.id) else { continue };
            let own = match before.get(&thread.id) {
                // What differs from our setting is the program's own change.
                Some(known) => known.own.with_change(known.current, current),
                None => match thread.origin.and_then(|origin| self.known.get(&origin)).or(eldest) {
                    Some(origin) if self.meddling => self.inherited(current, origin.own),
                    _ => current,
                },
            };
            self.known.insert(thread.id, Known { own, current });
        }
        self.order.retain(|thread| self.known.contains_key(&thread.id));
        self.order.len()
    }

    /// What a new thread would have had without us, given what its origin would have had.
    fn inherited(&self, current: Setting, origin: Setting) -> Setting {
        let confined =
            self.spare_core.is_some_and(|spare| without(origin.cores, spare) == Some(current.cores));
        Setting {
            attributes: if current.attributes.is_real_time() { current } else { origin }.attributes,
            cores: if confined { origin } else { current }.cores,
        }
    }

    /// Threads beyond the end of `assigned` get their own scheduling back.
    pub fn apply(&mut self, assigned: &[Scheduling]) {
        // A thread that is put back only now may still have passed our change on.
        self.meddling = !assigned.is_empty() || self.known.values().any(|known| known.own != known.current);
        if !self.meddling {
            return;
        }
        for index in 0..self.order.len() {
            let id = self.order[index].id;
            let Known { own, current } = self.known[&id];
            // A program may rely on a real-time priority that it set itself.
            let wanted = assigned
                .get(index)
                .and_then(|s| Attributes::of(*s))
                .filter(|_| !own.attributes.is_real_time());
            let new = wanted.map_or(Ok(own), |attributes| self.safe_setting(attributes, own));
            match new.and_then(|new| current.replace(new, id)) {
                Ok(()) | Err(Errno::ESRCH) => {}
                Err(errno) => *self.refusals.entry(errno as i32).or_default() += 1,
            }
            if let Ok(current) = Setting::get(id) {
                self.known.insert(id, Known { own, current });
            }
        }
    }

    pub fn is_meddling(&self) -> bool {
        self.meddling
    }

    fn safe_setting(&mut self, attributes: Attributes, own: Setting) -> nix::Result<Setting> {
        let cores = own.cores;
        if !attributes.has_fixed_priority() {
            let attributes =
                if may_reschedule() { attributes } else { attributes.with_nice_of(own.attributes) };
            return Ok(Setting { attributes, cores });
        }
        let spare = match self.spare_core {
            Some(spare) => spare,
            None => *self.spare_core.insert(become_watchdog()?),
        };
        Ok(Setting { attributes, cores: without(cores, spare).ok_or(Errno::EBUSY)? })
    }

    pub fn refusals(&self) -> Vec<String> {
        let describe = |(errno, times): (&i32, &u64)| {
            let hint = match Errno::from_raw(*errno) {
                Errno::EBUSY => "real-time threads need a core or CPU time to spare",
                _ => "a container or cpuset may forbid real-time scheduling",
            };
            format!(
                "{} refused with {:?}: {hint}",
                count(*times, "scheduling change"),
                Errno::from_raw(*errno)
            )
        };
        self.refusals.iter().map(describe).collect()
    }
}

/// Raises the calling thread above its targets, and returns the core that stays free of both.
fn become_watchdog() -> nix::Result<usize> {
    let own = Setting::get(0)?;
    let spare = members(own.cores).next().ok_or(Errno::EBUSY)?;
    let attributes = Attributes::real_time(libc::SCHED_FIFO, WATCHDOG_PRIORITY);
    own.replace(Setting { attributes, cores: without(own.cores, spare).ok_or(Errno::EBUSY)? }, 0)?;
    Ok(spare)
}
