//! What no stop announces: that a thread has run, and that none can.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::{Duration, Instant};

use nix::sched::{sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use orchestrator_core::{Detail, Event, Op};
use rustc_hash::FxHashMap;

use super::Inspector;
use super::family::Life;
use super::ptrace::{self, Resume};
use super::waits::{self, CpuClock};

/// The pause between two looks is an eighth of the time gone by, within these bounds.
const TICK_PAUSE: [Duration; 2] = [Duration::from_micros(250), Duration::from_millis(100)];
const IDLE_PAUSE: [Duration; 2] = [Duration::from_micros(60), Duration::from_millis(20)];
/// A wait with a longer timeout than this is not worth holding a thread for.
const IDLE_HORIZON: Duration = Duration::from_secs(5);
/// A newborn whose maker was killed is never reported.
const ORPHAN_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Looks {
    pulses: FxHashMap<u64, Pulse>,
    due: BinaryHeap<Reverse<(Instant, u64)>>,
    last_pulse: u64,
    /// The thread that was last parked, since when, and the next look at whether all others wait.
    idleness: Option<(i32, Instant, Instant)>,
    /// The thread that did not wait last time, and so is asked first.
    busy: i32,
}

struct Pulse {
    thread: i32,
    /// The thread's name when it began. With `is_whole` the pulse is its process's.
    name: String,
    is_whole: bool,
    born: Instant,
    clock: CpuClock,
}

impl Looks {
    pub fn expect_idleness(&mut self, parked: i32) {
        let now = Instant::now();
        self.idleness = Some((parked, now, now + IDLE_PAUSE[0]));
    }
}

fn next_look(since: Instant, [least, most]: [Duration; 2]) -> Instant {
    Instant::now() + (since.elapsed() / 8).clamp(least, most)
}

fn target(name: &str, is_whole: bool) -> String {
    if is_whole { format!("process {name}") } else { name.to_owned() }
}

impl Inspector {
    pub(super) fn begin_ticks(&mut self, id: i32) {
        let (node, thread) = (self.family.process_of(id).node.clone(), self.family.thread(id));
        for is_whole in [false, true].into_iter().filter(|is_whole| !is_whole || thread.process == id) {
            if self.orchestrator.watches(&node, Op::Tick, &target(&thread.name, is_whole))
                && let Some(clock) = CpuClock::open(id)
            {
                let (born, looks) = (Instant::now(), &mut self.looks);
                looks.last_pulse += 1;
                looks.pulses.insert(
                    looks.last_pulse,
                    Pulse { thread: id, name: thread.name.clone(), is_whole, born, clock },
                );
                looks.due.push(Reverse((next_look(born, TICK_PAUSE), looks.last_pulse)));
            }
        }
    }

    /// Takes the looks that are due, and returns when the next is.
    pub(super) fn look(&mut self) -> Option<Instant> {
        let now = Instant::now();
        while let Some(&Reverse((_, pulse))) = self.looks.due.peek().filter(|next| next.0.0 <= now) {
            self.looks.due.pop();
            if self.tick(pulse).is_none() {
                self.looks.pulses.remove(&pulse);
            }
        }
        if let Some((parked, since, _)) = self.looks.idleness.take_if(|(.., next)| *next <= now) {
            self.look_for_idleness(parked, since);
        }
        for (orphan, _) in self.family.early.extract_if(|_, (_, since)| *since + ORPHAN_WAIT <= now) {
            let _ = sched_getaffinity(Pid::this()).and_then(|all| match &self.ranks {
                Some(ranks) if sched_getaffinity(Pid::from_raw(orphan))? == ranks.cores => {
                    sched_setaffinity(Pid::from_raw(orphan), &all)
                }
                _ => Ok(()),
            });
            ptrace::detach(orphan, Resume::Run(0));
        }
        let orphans = self.family.early.values().map(|(_, since)| *since + ORPHAN_WAIT).min();
        let (study, tick) = (self.tend_study(now), self.looks.due.peek().map(|next| next.0.0));
        [tick, self.looks.idleness.map(|(.., next)| next), orphans, study].into_iter().flatten().min()
    }

    /// `None` once its thread is gone.
    fn tick(&mut self, number: u64) -> Option<()> {
        let pulse = self.looks.pulses.get_mut(&number)?;
        let thread = self.family.threads.get(&pulse.thread).filter(|thread| thread.name == pulse.name)?;
        self.looks.due.push(Reverse((next_look(pulse.born, TICK_PAUSE), number)));
        let all = &self.family.processes[&thread.process].threads;
        let has_run = (pulse.is_whole && all.len() > 1) || !pulse.clock.lap().is_zero();
        let mut threads = if pulse.is_whole { all.clone() } else { vec![pulse.thread] };
        threads.retain(|id| self.family.threads[id].life != Life::Ending);
        let target = target(&pulse.name, pulse.is_whole);
        if has_run && !threads.is_empty() && self.report_for(threads.clone(), Op::Tick, &target) {
            threads.retain(|id| self.family.threads[id].parked.is_none());
            threads.into_iter().for_each(ptrace::interrupt);
        }
        Some(())
    }

    fn look_for_idleness(&mut self, parked: i32, since: Instant) {
        let threads = &self.family.threads;
        let is_parked = |id: &i32| threads.get(id).is_some_and(|thread| thread.parked.is_some());
        let Some(parked) = std::iter::once(parked).chain(threads.keys().copied()).find(is_parked) else {
            return;
        };
        let mut others = std::iter::once(self.looks.busy)
            .chain(threads.keys().copied())
            .filter(|id| threads.contains_key(id));
        match others
            .find(|id| !is_parked(id) && !self.is_gone(*id) && waits::wait_of(*id, IDLE_HORIZON).is_none())
        {
            Some(busy) => self.looks.busy = busy,
            None if !self.family.early.is_empty() || !self.family.adopted.is_empty() => {}
            None => {
                let (node, detail) = (&self.family.process_of(parked).node, Detail::Thread { name: "" });
                self.orchestrator.submit(&Event { node, op: Op::Idle, target: "", detail }).then(drop);
                // The thread that this releases needs time to be seen running.
                self.looks.idleness = Some((parked, since, Instant::now() + TICK_PAUSE[0] * 2));
                return;
            }
        }
        self.looks.idleness = Some((parked, since, next_look(since, IDLE_PAUSE)));
    }

    /// A main thread that has ended stays until the others have.
    pub(super) fn is_gone(&self, id: i32) -> bool {
        let thread = &self.family.threads[&id];
        thread.life == Life::Ending
            && thread.process == id
            && self.family.processes[&id].threads.len() > 1
            && waits::state(id) == Some('Z')
    }
}
