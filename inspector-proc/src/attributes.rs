//! `sched_getattr` and `sched_setattr`, which nix lacks.

use caps::{CapSet, Capability};
use nix::errno::Errno;
use orchestrator_core::Scheduling;

const SIZE: u32 = size_of::<libc::sched_attr>() as u32;
const RESET_ON_FORK: u64 = libc::SCHED_FLAG_RESET_ON_FORK as u64;
const SHORTEST_RUNTIME: u64 = 1024;
/// When a sleeping thread leaves SCHED_DEADLINE, the kernel keeps its bandwidth booked, machine-wide
/// and for good. So the thread is first given this one, which rounds to no bandwidth at all.
const EMPTY_RESERVATION: [u64; 3] = [SHORTEST_RUNTIME, 2_000_000_000, 2_000_000_000];

/// Without CAP_SYS_NICE there are no real-time priorities, and a nice value once raised stays so.
pub fn may_reschedule() -> bool {
    caps::has_cap(None, CapSet::Effective, Capability::CAP_SYS_NICE).unwrap_or(false)
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Attributes {
    policy: i32,
    flags: u64,
    nice: i32,
    priority: u32,
    /// Runtime, deadline and period, in nanoseconds.
    reservation: [u64; 3],
}

impl Attributes {
    /// `None` for [`Scheduling::Own`].
    pub fn of(scheduling: Scheduling) -> Option<Self> {
        match scheduling {
            Scheduling::Own => None,
            Scheduling::Batch { nice } => {
                Some(Self { policy: libc::SCHED_BATCH, nice: nice.into(), ..Self::default() })
            }
            Scheduling::Ordinary { nice } => Some(Self { nice: nice.into(), ..Self::default() }),
            Scheduling::RoundRobin { priority } => Some(Self::real_time(libc::SCHED_RR, priority.into())),
            Scheduling::Deadline { runtime, period } => {
                let reservation = [runtime, period, period].map(|time| time.as_nanos() as u64);
                // Without the flag, a deadline thread may not fork at all.
                Some(Self {
                    policy: libc::SCHED_DEADLINE,
                    flags: RESET_ON_FORK,
                    reservation,
                    ..Self::default()
                })
            }
        }
    }

    /// Children do not inherit it: they would be real-time before any scan had seen them.
    pub fn real_time(policy: i32, priority: u32) -> Self {
        Self { policy, priority, flags: RESET_ON_FORK, ..Self::default() }
    }

    /// For a thread that gets the core only when no ordinary one wants it.
    pub fn idle() -> Self {
        Self { policy: libc::SCHED_IDLE, ..Self::default() }
    }

    pub fn with_nice_of(self, other: Self) -> Self {
        Self { nice: other.nice, ..self }
    }

    /// Whether the thread can keep a core from all ordinary threads for good.
    pub fn has_fixed_priority(self) -> bool {
        matches!(self.policy, libc::SCHED_FIFO | libc::SCHED_RR)
    }

    pub fn is_real_time(self) -> bool {
        self.has_fixed_priority() || self.policy == libc::SCHED_DEADLINE
    }

    /// `self` with the change from `before` to `after`. `setpriority` alters the nice value alone.
    pub fn with_change(self, before: Self, after: Self) -> Self {
        match (before == Self { nice: before.nice, ..after }, before.nice == after.nice) {
            (true, true) => self,
            (true, false) => Self { nice: after.nice, ..self },
            (false, true) => Self { nice: self.nice, ..after },
            (false, false) => after,
        }
    }

    pub fn get(thread: i32) -> nix::Result<Self> {
        let mut raw = Self::default().raw();
        // SAFETY: the kernel writes at most SIZE bytes to `raw`.
        Errno::result(unsafe { libc::syscall(libc::SYS_sched_getattr, thread, &raw mut raw, SIZE, 0) })?;
        let policy = raw.sched_policy as i32;
        // For ordinary threads the runtime is the default time slice, which setting would make a custom one.
        let reservation = if policy == libc::SCHED_DEADLINE {
            [raw.sched_runtime, raw.sched_deadline, raw.sched_period]
        } else {
            [0; 3]
        };
        Ok(Self {
            policy,
            flags: raw.sched_flags,
            nice: raw.sched_nice,
            priority: raw.sched_priority,
            reservation,
        })
    }

    /// Gives a thread that has `self` the attributes `new`.
    pub fn change(self, new: Self, thread: i32) -> nix::Result<()> {
        if new.policy == libc::SCHED_DEADLINE {
            return new.reserve(thread);
        }
        if self.policy == libc::SCHED_DEADLINE {
            Self { reservation: EMPTY_RESERVATION, ..self }.set(thread)?;
        }
        new.set(thread)
    }

    /// Others may have reserved much of the machine, so this settles for less until it is admitted.
    fn reserve(mut self, thread: i32) -> nix::Result<()> {
        loop {
            match self.set(thread) {
                Err(Errno::EBUSY) if self.reservation[0] / 2 >= SHORTEST_RUNTIME => self.reservation[0] /= 2,
                result => return result,
            }
        }
    }

    fn set(self, thread: i32) -> nix::Result<()> {
        let raw = self.raw();
        // SAFETY: the kernel only reads `raw`, whose size field is right.
        Errno::result(unsafe { libc::syscall(libc::SYS_sched_setattr, thread, &raw const raw, 0) }).map(drop)
    }

    fn raw(self) -> libc::sched_attr {
        let [sched_runtime, sched_deadline, sched_period] = self.reservation;
        libc::sched_attr {
            size: SIZE,
            sched_policy: self.policy as u32,
            sched_flags: self.flags,
            sched_nice: self.nice,
            sched_priority: self.priority,
            sched_runtime,
            sched_deadline,
            sched_period,
        }
    }
}
