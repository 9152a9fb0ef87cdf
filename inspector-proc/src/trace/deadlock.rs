//! Proves that no thread of the run can ever go on. Where anything is in doubt, the timeout decides.

use std::collections::{BTreeMap, HashSet};
use std::thread;
use std::time::{Duration, Instant};

use procfs::process::all_processes;

use super::family::Thread;
use super::ptrace::{self, Resume, Status};
use super::waits::{self, CpuClock, Wait};
use super::{Inspector, POLL_INTERVAL};
use crate::code::{self, Frame, Registers, Role};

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
        let mut threads = Vec::from_iter(self.family.threads.keys().copied().filter(|id| !self.is_gone(*id)));
        threads.sort_unstable();
        // The workload may be among those that have ended, and the rest only what it left behind.
        self.ended.is_empty().then_some(())?;
        self.are_stuck(&threads, horizon)?;

        let (mut stacks, mut asked) = (Vec::new(), HashSet::new());
        for id in threads {
            let registers = self.halt(id)?;
            let has_no_alarm =
                !asked.insert(self.family.thread(id).process) || self.has_alarm(id, registers) == Some(false);
            let stack = has_no_alarm.then(|| self.stack(id, &registers));
            self.resume(id, Resume::Run(0));
            stacks.push((id, stack?));
        }
        Some(self.describe(stacks))
    }

    /// Leaves out the shells and test runners that only wait for the program.
    fn describe(&mut self, mut stacks: Vec<(i32, Vec<Frame>)>) -> Deadlock {
        if self.family.processes.values().any(|process| process.program.role != Role::Tool) {
            stacks.retain(|(id, _)| self.family.process_of(*id).program.role != Role::Tool);
        }
        let (mut places, mut lines) = (BTreeMap::<String, Vec<&str>>::new(), Vec::new());
        let mut dumping = HashSet::new();
        for (id, stack) in &stacks {
            let Thread { process, name, .. } = &self.family.threads[id];
            // The threads of a Go program all wait in its scheduler.
            if stack.first().is_none_or(|(image, _)| image.goroutine_id.is_none()) {
                places.entry(code::describe_wait(stack)).or_default().push(name);
            } else if dumping.insert(process) {
                ptrace::signal_thread(*process, *id, libc::SIGQUIT);
                lines.push(format!("all goroutines of {name} wait, and its output says where"));
            }
        }
        for (place, names) in places {
            lines.push(format!(
                "{} wait{}{place}",
                names.join(", "),
                if names.len() == 1 { "s" } else { "" }
            ));
        }
        lines.sort();
        Deadlock { lines, is_dumping: !dumping.is_empty() }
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
            && threads.iter().all(|id| waits::state(*id) == Some('S'))
            && !self.family.one_of_each_process().into_iter().any(waits::expects_signal)
            && clocks.iter_mut().all(|clock| clock.lap().is_zero());
        is_stuck.then_some(())
    }

    /// Stops a thread that is in a system call, or returns `None` with the thread going on.
    fn halt(&mut self, id: i32) -> Option<Registers> {
        ptrace::interrupt(id);
        let mut status = await_stop(id)?;
        if status == Status::Calling {
            self.handle(id, status);
            status = await_stop(id)?;
        }
        if status != Status::Paused {
            self.handle(id, status);
            return None;
        }
        self.family.thread(id).retry = None;
        let registers = Registers::get(id).ok().map(Registers::restarted);
        if registers.is_none_or(|registers| registers.set(id).is_err() || !registers.will_restart()) {
            self.resume(id, Resume::Run(0));
            return None;
        }
        registers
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
        let status = await_stop(id);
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

fn await_stop(thread: i32) -> Option<Status> {
    let deadline = Instant::now() + STOP_WAIT;
    loop {
        match ptrace::take(thread) {
            None if Instant::now() < deadline => thread::sleep(POLL_INTERVAL),
            status => return status,
        }
    }
}
