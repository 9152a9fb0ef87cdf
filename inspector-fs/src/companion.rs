//! Moves the receiving thread onto the core of a busy caller, for as long as that is faster.
//!
//! Most of a request's cost is waking its caller on another core. On the caller's own core there is no
//! such cost, and one core does the work of two. But the kernel wakes a thread elsewhere unless the core
//! that it left looks idle, which it does only if we are in the idle class. There any other busy thread
//! would starve us. So a second thread measures the rate of requests, and ends the visit when it falls.

use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use caps::{CapSet, Capability};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::{Pid, gettid};
use procfs::process::Process;

/// How often the rate is measured.
const TICK: Duration = Duration::from_millis(2);
/// What a visit has gained lets it stall for at most this many ticks.
const MOST_CREDIT: f64 = 5.0;
/// After a visit in vain, the next comes twice as much later, up to this.
const LONGEST_PAUSE: Duration = Duration::from_millis(512);
/// The watcher looks after each so many requests, and stays while there are this many a second.
const BURST: u64 = 256;
const BUSY: f64 = 10_000.0;
/// A visit saves a core, so it may be a little slower.
const WORTHWHILE: f64 = 0.9;

#[derive(Default)]
pub struct Companion {
    requests: AtomicU64,
    caller: AtomicU32,
    receiver: AtomicI32,
    visiting: AtomicBool,
    /// The cores that the receiving thread may otherwise use.
    home: OnceLock<CpuSet>,
    watcher: OnceLock<Thread>,
}

impl Companion {
    /// Is called by the receiving thread, for each request.
    pub fn count(self: &Arc<Self>, caller: u32) {
        if caller != 0 {
            self.caller.store(caller, Relaxed);
        }
        if (self.requests.fetch_add(1, Relaxed) + 1).is_multiple_of(BURST) {
            self.watcher.get_or_init(|| self.start_watcher()).unpark();
        }
    }

    /// If so, waiting for the caller without sleeping would only be in its way.
    pub fn is_visiting(&self) -> bool {
        self.visiting.load(Relaxed)
    }

    /// Call it before the receiving thread starts another, which would inherit its class for good.
    pub fn go_home(&self) {
        if let Some(home) = self.home.get().filter(|_| self.is_visiting()) {
            self.settle(home, libc::SCHED_OTHER);
        }
    }

    fn start_watcher(self: &Arc<Self>) -> Thread {
        self.receiver.store(gettid().as_raw(), Relaxed);
        let companion = Arc::downgrade(self);
        thread::spawn(move || watch(&companion)).thread().clone()
    }

    fn rate(&self) -> f64 {
        let (started, before) = (Instant::now(), self.requests.load(Relaxed));
        thread::sleep(TICK);
        (self.requests.load(Relaxed) - before) as f64 / started.elapsed().as_secs_f64()
    }

    /// Stays until it has lost what it gained over `rate_to_beat`. Returns whether that took a while.
    fn visit(&self, home: CpuSet, rate_to_beat: f64) -> bool {
        let home = self.home.get_or_init(|| home);
        // The first tick includes the move.
        let (mut credit, mut behind, mut ticks) = (rate_to_beat / 2.0, true, 0);
        while credit > 0.0 && (!behind || self.join_caller(home).is_some()) && self.is_visiting() {
            let gain = self.rate() - rate_to_beat;
            (credit, behind, ticks) =
                ((credit + gain).min(MOST_CREDIT * rate_to_beat), gain < 0.0, ticks + 1);
        }
        self.go_home();
        ticks > MOST_CREDIT as u32
    }

    fn join_caller(&self, home: &CpuSet) -> Option<()> {
        let caller = Process::new(self.caller.load(Relaxed) as i32).ok()?;
        let core = caller.task_main_thread().ok()?.stat().ok()?.processor? as usize;
        let mut cores = CpuSet::new();
        home.is_set(core).ok().filter(|allowed| *allowed).and_then(|_| cores.set(core).ok())?;
        self.settle(&cores, libc::SCHED_IDLE);
        Some(())
    }

    fn settle(&self, cores: &CpuSet, policy: i32) {
        let receiver = self.receiver.load(Relaxed);
        self.visiting.store(policy == libc::SCHED_IDLE, Relaxed);
        // SAFETY: all zeros is a valid parameter. Both calls fail only once the thread has ended.
        unsafe { libc::sched_setscheduler(receiver, policy, &std::mem::zeroed()) };
        let _ = sched_setaffinity(Pid::from_raw(receiver), cores);
    }
}

fn watch(companion: &Weak<Companion>) -> Option<()> {
    // Only with this could the thread leave the idle class again.
    let may_return = caps::has_cap(None, CapSet::Effective, Capability::CAP_SYS_NICE).ok()?;
    // SAFETY: plain values only.
    let is_ordinary = unsafe { libc::sched_getscheduler(0) } == libc::SCHED_OTHER;
    let home = sched_getaffinity(Pid::from_raw(0)).ok().filter(|_| may_return && is_ordinary)?;
    let mut pause = TICK;
    loop {
        thread::park();
        let companion = companion.upgrade()?;
        let apart = companion.rate();
        if apart >= BUSY && companion.visit(home, apart * WORTHWHILE) {
            pause = TICK;
        } else {
            thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}
