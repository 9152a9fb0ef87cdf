//! Proves that no thread of the run can ever go on. Where anything is in doubt, the timeout decides.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use procfs::process::all_processes;

use super::ptrace::{self, Resume, Status};
use super::waits::{self, CpuClock, Wait};
use super::{Inspector, POLL_INTERVAL};
use crate::code::{self, Registers, Role};

const GETITIMER: u64 = 36;
const SYSCALL_INSTRUCTION: [u8; 2] = [0x0f, 0x05];
/// A function may use this much below its stack pointer.
const RED_ZONE: u64 = 128;
const STOP_WAIT: Duration = Duration::from_secs(1);

pub struct Deadlock {
    /// Where the threads wait.
    pub lines: Vec<String>,
    /// Go programs were told to print their goroutines and end.
    pub is_dumping: bool,
}

impl Inspector {
    pub(super) fn deadlock(&mut self, horizon: Duration) -> Option<Deadlock> {
        let mut threads: Vec<i32> =
            self.family.threads.keys().copied().filter(|id| !self.is_gone(*id)).collect();
        threads.sort_unstable();
        self.are_stuck(&threads, horizon)?;

        let mut places = BTreeMap::<String, Vec<String>>::new();
        let mut go_programs = Vec::new();
        for &id in &threads {
            let registers = self.halt(id)?;
            let is_first = threads
                .iter()
                .find(|other| self.family.threads[other].process == self.family.threads[&id].process)
                == Some(&id);
            let has_no_alarm = !is_first || self.has_alarm(id, registers) == Some(false);
            let is_tool = self.family.process_of(id).program.role == Role::Tool;
            let stack = has_no_alarm.then(|| self.stack(id, &registers));
            self.resume(id, Resume::Run(0));
            let (stack, name) = (stack?, self.family.thread(id).name.clone());
            if !is_tool && stack.first().is_some_and(|(image, _)| image.goroutine_id.is_some()) {
                go_programs.extend(is_first.then_some((id, name)));
            } else if !is_tool
                || self.family.processes.values().all(|process| process.program.role == Role::Tool)
            {
                places.entry(code::describe_wait(&stack)).or_default().push(name);
            }
        }
        let waits = |names: &[String]| if names.len() == 1 { "waits" } else { "wait" };
        let mut lines = Vec::from_iter(
            places.iter().map(|(place, names)| format!("{} {}{place}", names.join(", "), waits(names))),
        );
        for (id, name) in &go_programs {
            ptrace::signal_thread(self.family.thread(*id).process, *id, libc::SIGQUIT);
            lines.push(format!("all goroutines of {name} wait, and its output says where"));
        }
        lines.sort();
        Some(Deadlock { lines, is_dumping: !go_programs.is_empty() })
    }

    fn are_stuck(&self, threads: &[i32], horizon: Duration) -> Option<()> {
        let waits = || threads.iter().map(|id| waits::wait_of(*id, horizon)).collect::<Option<Vec<Wait>>>();
        waits()?.iter().find(|wait| matches!(wait, Wait::Lock { .. }))?;
        // If none has run from before the first was seen waiting until after the last, all waited at once.
        let mut clocks: Vec<CpuClock> =
            threads.iter().map(|id| CpuClock::open(*id)).collect::<Option<_>>()?;
        let is_public = |(id, wait): (&i32, Wait)| matches!(wait, Wait::Lock { shared: Some(at) } if waits::is_public(*id, at));
        let is_known = |process: procfs::process::Process| {
            let traced = self.family.processes.get(&process.pid).map(|known| known.threads.len() as i64);
            process.pid == std::process::id() as i32
                || process.stat().is_ok_and(|stat| {
                    stat.state == 'Z' && traced.is_none() || traced == Some(stat.num_threads)
                })
        };
        let is_stuck = !threads.iter().zip(waits()?).any(is_public)
            && all_processes().ok()?.all(|process| process.is_ok_and(is_known))
            && threads.iter().all(|id| waits::state(*id) == Some('S') && !waits::has_timers(*id))
            && clocks.iter_mut().all(|clock| clock.lap().is_zero());
        is_stuck.then_some(())
    }

    /// Stops a thread that is in a system call, or returns `None` with the thread going on.
    fn halt(&mut self, id: i32) -> Option<Registers> {
        ptrace::interrupt(id);
        self.await_stop(id, Status::Paused)?;
        let registers =
            Registers::get(id).ok().map(|registers| registers.uninterrupted().unwrap_or(registers));
        if registers.is_none_or(|registers| registers.set(id).is_err() || !registers.will_restart()) {
            self.resume(id, Resume::Run(0));
            return None;
        }
        registers
    }

    fn await_stop(&mut self, id: i32, expected: Status) -> Option<()> {
        let deadline = Instant::now() + STOP_WAIT;
        while Instant::now() < deadline {
            match ptrace::take(id) {
                Some(status) if status == expected => return Some(()),
                Some(status) => return Some(self.handle(id, status)).and(None),
                None => thread::sleep(POLL_INTERVAL),
            }
        }
        None
    }

    /// /proc does not show a pending `alarm`, so the thread is made to ask for it.
    fn has_alarm(&mut self, id: i32, registers: Registers) -> Option<bool> {
        let (call, answer) = (registers.rip - 2, registers.rsp - RED_ZONE - 32);
        let space = self.space(id).filter(|space| space.read(call) == Some(SYSCALL_INSTRUCTION))?;
        let saved: [u8; 32] = space.read(answer)?;
        let mut asking = registers;
        (asking.rip, asking.rax, asking.call, asking.rdi, asking.rsi) =
            (call, GETITIMER, -1, libc::ITIMER_REAL as u64, answer);
        asking.set(id).ok()?;
        ptrace::step(id);
        let status = (0..STOP_WAIT.as_micros() / POLL_INTERVAL.as_micros())
            .find_map(|_| ptrace::take(id).or_else(|| Some(thread::sleep(POLL_INTERVAL)).and(None)));
        let has_asked = Registers::get(id).is_ok_and(|after| after.rip == registers.rip && after.rax == 0);
        let space = self.space(id)?;
        let timer: Option<[u8; 32]> = space.read(answer);
        space.write(answer, &saved);
        registers.set(id).ok()?;
        if let Some(Status::Signal(signal)) = status.filter(|status| *status != Status::Signal(libc::SIGTRAP))
        {
            ptrace::signal_thread(self.family.thread(id).process, id, signal);
        }
        timer.filter(|_| has_asked).map(|timer| timer != [0; 32])
    }
}
