//! Strict priorities through SCHED_FIFO, which make the kernel a PCT scheduler.
//!
//! A thread that spins would then starve the one that it waits for, and with real-time throttling off it
//! would own its core. So one core stays free, and a watchdog that outranks all puts each thread that
//! uses up a slice behind the others. It takes no lock that they can hold, and at its deadline it gives
//! every thread its own scheduling back.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sched::{CpuSet, sched_getcpu};
use nix::unistd::gettid;
use orchestrator_core::Ranking;
use parking_lot::Mutex;

use super::waits::CpuClock;
use crate::attributes::Attributes;
use crate::setting::{Setting, members, without};

/// Threads start at one of so many priorities, above those for demotions.
const LEVELS: u32 = 35;
const DEMOTIONS: u32 = 12;
/// Both stay below the kernel's interrupt threads, which have 50.
const TRACER: u32 = DEMOTIONS + LEVELS + 1;
const WATCHDOG: u32 = TRACER + 1;
/// The watchdog reads the clock of each.
const MOST_THREADS: usize = 100;
const SLICE: Duration = Duration::from_millis(2);

struct Ranked {
    own: Setting,
    given: Setting,
    /// The tracer has none, and is never demoted.
    clock: Option<CpuClock>,
}

#[derive(Default)]
struct State {
    threads: HashMap<i32, Ranked>,
    /// The priority of the next thread to be demoted. At 0 it is an ordinary one.
    lowest: u32,
    is_over: bool,
}

pub struct Ranks {
    state: Arc<Mutex<State>>,
    pub cores: CpuSet,
}

impl Ranks {
    /// The caller joins the threads on their cores, where a stop costs a quarter and lets no other run.
    pub fn begin(is_wide: bool, longest: Duration) -> nix::Result<Self> {
        let (tracer, own) = (gettid().as_raw(), Setting::get(0)?);
        let mut cores =
            members(own.cores).next().and_then(|spare| without(own.cores, spare)).ok_or(Errno::EBUSY)?;
        if !is_wide {
            let (here, all) = (sched_getcpu()?, std::mem::take(&mut cores));
            cores
                .set(members(all).find(|core| *core >= here).or(members(all).last()).ok_or(Errno::EBUSY)?)?;
        }
        let ranks =
            Self { state: Arc::new(Mutex::new(State { lowest: DEMOTIONS, ..State::default() })), cores };
        let (state, (report, reported)) = (Arc::clone(&ranks.state), crossbeam_channel::bounded(1));
        thread::spawn(move || {
            let _ = report.send(own.replace(fifo(WATCHDOG, cores), 0));
            watch(&state, Instant::now() + longest);
        });
        reported.recv().expect("the watchdog panicked")?;
        ranks.state.lock().enlist(tracer, own, fifo(TRACER, cores), None)?;
        Ok(ranks)
    }

    pub fn is_over(&self) -> bool {
        self.state.lock().is_over
    }

    /// Once it is over, the thread gets `own`. So it does if the program has its own plans for it.
    pub fn rank(&self, thread: i32, name: &str, own: Setting, ranking: Ranking) -> nix::Result<()> {
        let (clock, mut state) = (CpuClock::open(thread), self.state.lock());
        let is_allowed = members(self.cores).all(|core| own.cores.is_set(core) == Ok(true));
        if state.is_over
            || state.threads.len() > MOST_THREADS
            || own.attributes.is_real_time()
            || !is_allowed
            || clock.is_none()
        {
            return Setting::get(thread)?.replace(own, thread);
        }
        // Equals would take turns at each stop.
        let level = ranking.level(name, LEVELS);
        let setting = |step: u32| fifo(DEMOTIONS + 1 + (level + step) % LEVELS, self.cores);
        let is_free = |wanted: &Setting| {
            state.threads.values().all(|other| other.given.attributes != wanted.attributes)
        };
        let given = (0..LEVELS).map(setting).find(is_free).unwrap_or(setting(0));
        state.enlist(thread, own, given, clock)
    }

    /// Returns whether it is ranked.
    pub fn demote(&self, thread: i32) -> bool {
        self.state.lock().demote(thread)
    }

    pub fn restore(&self, thread: i32) {
        if let Some(ranked) = self.state.lock().threads.remove(&thread) {
            ranked.restore(thread);
        }
    }

    pub fn end(&self) {
        self.state.lock().end();
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        self.end();
    }
}

impl State {
    fn enlist(
        &mut self,
        thread: i32,
        own: Setting,
        given: Setting,
        clock: Option<CpuClock>,
    ) -> nix::Result<()> {
        self.threads.insert(thread, Ranked { own, given, clock });
        Setting::get(thread)?.replace(given, thread)
    }

    fn demote(&mut self, thread: i32) -> bool {
        let Some(Ranked { own, given, .. }) = self.threads.get_mut(&thread) else { return false };
        let lower = if self.lowest == 0 { own.attributes } else { fifo(self.lowest, given.cores).attributes };
        if Attributes::get(thread) == Ok(given.attributes) && given.attributes.change(lower, thread).is_ok() {
            (given.attributes, self.lowest) = (lower, self.lowest.saturating_sub(1));
        }
        true
    }

    fn end(&mut self) {
        self.is_over = true;
        // The tracer goes last, or it could be starved while it holds the lock.
        let (tracer, others): (Vec<_>, Vec<_>) =
            self.threads.drain().partition(|(_, ranked)| ranked.clock.is_none());
        others.into_iter().chain(tracer).for_each(|(thread, ranked)| ranked.restore(thread));
    }
}

impl Ranked {
    /// What the program has changed meanwhile stays.
    fn restore(self, thread: i32) {
        let _ = Setting::get(thread)
            .and_then(|current| current.replace(self.own.with_change(self.given, current), thread));
    }
}

fn fifo(priority: u32, cores: CpuSet) -> Setting {
    Setting { attributes: Attributes::real_time(libc::SCHED_FIFO, priority), cores }
}

fn watch(state: &Mutex<State>, deadline: Instant) {
    loop {
        thread::sleep(SLICE);
        let mut state = state.lock();
        if state.is_over || Instant::now() >= deadline {
            return state.end();
        }
        let spinners = state.threads.iter_mut().filter_map(|(thread, ranked)| {
            let is_real_time = ranked.given.attributes.is_real_time();
            (is_real_time && ranked.clock.as_mut()?.lap() > SLICE * 3 / 4).then_some(*thread)
        });
        for thread in Vec::from_iter(spinners) {
            state.demote(thread);
        }
    }
}
