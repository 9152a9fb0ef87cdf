//! What the tracer does when a thread stops, comes or goes.

use std::rc::Rc;
use std::time::Instant;

use nix::errno::Errno;
use nix::unistd::Pid;
use orchestrator_core::Op;

use super::family::Life;
use super::points::Points;
use super::ptrace::{self, Resume, Status};
use super::{Inspector, waits};
use crate::code::Registers;
use crate::scan::tree;

/// Threads are born while others are being seized.
const MOST_ATTACH_ROUNDS: usize = 8;

impl Inspector {
    pub(super) fn adopt(&mut self, child: i32, node: String) {
        match ptrace::seize_before_exec(child) {
            Ok(()) => drop(self.family.adopted.insert(child, node)),
            Err(errno) => self.refused(errno),
        }
    }

    pub(super) fn attach(&mut self, node: &str, root: i32) {
        let node: Rc<str> = node.into();
        for _ in 0..MOST_ATTACH_ROUNDS {
            self.catch_up(None);
            let mut found = tree::scan([root]);
            found.retain(|thread| !self.family.threads.contains_key(&thread.id));
            for tree::Thread { id, process, .. } in found {
                if id != process && !self.family.threads.contains_key(&process) {
                    continue;
                }
                match ptrace::seize(id) {
                    Ok(()) if id == process => {
                        self.family.found(id, node.clone());
                        self.begin_program(id);
                    }
                    Ok(()) => self.welcome(process, id),
                    // A descendant may be ending, or be traced already as the child of one that is.
                    Err(errno) if id == root => return self.refused(errno),
                    Err(_) => continue,
                }
                ptrace::interrupt(id);
            }
        }
    }

    fn refused(&mut self, errno: Errno) {
        self.warn(format!(
            "cannot trace threads ({errno:?}), so none is held or ranked, and deadlocks show as timeouts. It takes \
             CAP_SYS_PTRACE (--cap-add SYS_PTRACE), and no debugger on the program"
        ));
    }

    pub(super) fn handle(&mut self, id: i32, status: Status) {
        if !self.family.threads.contains_key(&id) {
            return self.handle_stranger(id, status);
        }
        let thread = self.family.thread(id);
        // Only a kill takes a thread out of a stop.
        let was_killed = thread.parked.take().is_some();
        if thread.life == Life::Unborn && matches!(status, Status::Paused | Status::Suspended) {
            self.start(id);
        }
        let mut how = Resume::Run(0);
        match status {
            Status::Ended(status) => {
                self.family.may_have_orphans |= status.code().is_none();
                self.ended.push((Pid::from_raw(id), status));
                return self.forget(id);
            }
            Status::Signal(libc::SIGTRAP) if self.is_own_trap(id) => {}
            Status::Signal(signal) => {
                self.uses_traps |= signal == libc::SIGTRAP;
                self.keep_calling(id, Some(signal));
                how = Resume::Run(signal);
            }
            Status::Paused => self.keep_calling(id, None),
            Status::Calling => self.follow_call(id).unwrap_or_default(),
            Status::Suspended => how = Resume::Listen,
            Status::Spawned => ptrace::newborn(id).into_iter().for_each(|child| self.spawned(id, child)),
            Status::Executed => self.executed(id),
            Status::Exiting => self.exiting(id, was_killed),
        }
        self.resume(id, how);
    }

    fn handle_stranger(&mut self, id: i32, status: Status) {
        match (status, self.family.adopted.get(&id)) {
            (Status::Ended(status), _) => {
                self.family.adopted.remove(&id);
                self.family.early.remove(&id);
                self.ended.push((Pid::from_raw(id), status));
            }
            (Status::Executed, Some(node)) => {
                let node = node.as_str().into();
                self.family.adopted.remove(&id);
                ptrace::follow_all(id);
                self.family.found(id, node);
                self.begin_program(id);
                self.resume(id, Resume::Run(0));
            }
            (Status::Signal(signal), _) => ptrace::resume(id, Resume::Run(signal)),
            (Status::Suspended, Some(_)) => ptrace::resume(id, Resume::Listen),
            (Status::Paused | Status::Suspended, None) => {
                self.family.early.insert(id, (status, Instant::now()));
            }
            _ => ptrace::resume(id, Resume::Run(0)),
        }
    }

    fn is_own_trap(&mut self, id: i32) -> bool {
        match (ptrace::signal_code(id), Registers::get(id)) {
            (Some(libc::TRAP_HWBKPT), Ok(registers)) => self.reach(id, &registers),
            (Some(libc::SI_KERNEL), Ok(registers)) => self.study_trap(id, registers),
            _ => false,
        }
    }

    fn spawned(&mut self, maker: i32, child: i32) {
        self.welcome(maker, child);
        let name = self.family.thread(child).name.clone();
        self.report(maker, Op::Spawn, &name);
        if let Some((status, _)) = self.family.early.remove(&child) {
            self.handle(child, status);
        } else if waits::state(child).is_none_or(|state| state == 'Z') {
            // It was killed, and its end may have been reported already.
            self.forget(child);
        }
    }

    fn welcome(&mut self, maker: i32, child: i32) {
        let is_thread = ptrace::signal_thread(self.family.thread(maker).process, child, 0);
        self.family.beget(maker, child, is_thread);
        self.rank_child(maker, child);
        self.study_child(maker, child);
        self.note_program(maker);
    }

    fn start(&mut self, id: i32) {
        let thread = self.family.thread(id);
        thread.life = Life::Alive;
        let name = thread.name.clone();
        self.study_start(id);
        self.begin_ticks(id);
        self.report(id, Op::Start, &name);
    }

    /// The thread that called `exec` now has the process's id, and no other is left.
    fn executed(&mut self, id: i32) {
        let former = ptrace::message(id).unwrap_or(id);
        let own = self.family.threads.get(&former).and_then(|thread| thread.own);
        let process = self.family.process_of(id);
        let (node, is_leaving) = (process.node.clone(), process.is_leaving);
        process.threads.clone().into_iter().for_each(|thread| self.forget(thread));
        self.family.found(id, node);
        self.family.process_of(id).is_leaving = is_leaving;
        self.family.thread(id).own = own.filter(|_| former != id);
        self.unrank(id);
        self.begin_program(id);
    }

    fn begin_program(&mut self, id: i32) {
        // The tracer may be started before the rules are known.
        if self.points.is_empty() {
            self.points = Points::new(self.orchestrator.places());
        }
        self.note_program(id);
        self.load(id);
        self.begin_ticks(id);
        let program = self.family.process_of(id).program.name.clone();
        self.report(id, Op::Exec, &program);
    }

    fn note_program(&mut self, id: i32) {
        let process = self.family.process_of(id);
        if process.is_worth_studying() && !self.findings.programs.contains(&process.program.name) {
            self.findings.programs.insert(process.program.name.clone());
        }
    }

    fn exiting(&mut self, id: i32, was_killed: bool) {
        let thread = self.family.thread(id);
        (thread.life, thread.holds, thread.update, thread.retry) = (Life::Ending, 0, None, None);
        let name = thread.name.clone();
        self.study_exit(id);
        if !was_killed && ptrace::message(id).is_some_and(|status| libc::WIFEXITED(status)) {
            self.report(id, Op::Exit, &name);
        }
    }

    pub(super) fn forget(&mut self, id: i32) {
        self.ranks.iter().for_each(|ranks| ranks.restore(id));
        let process = self.family.thread(id).process;
        self.family.remove(id);
        self.course.forget(id, Some(process).filter(|process| !self.family.processes.contains_key(process)));
    }

    /// Its whole process is let go, each thread at its next stop. Returns whether it is traced.
    pub(super) fn let_go(&mut self, id: i32) -> bool {
        let is_traced = self.family.threads.contains_key(&id);
        if is_traced && !std::mem::replace(&mut self.family.process_of(id).is_leaving, true) {
            self.unplant(id);
            for thread in self.family.process_of(id).threads.clone() {
                self.unrank(thread);
                match self.family.thread(thread).parked.take() {
                    Some(how) => self.resume(thread, how),
                    None => ptrace::interrupt(thread),
                }
            }
        }
        is_traced
    }

    pub(super) fn let_all_go(&mut self) {
        self.calm();
        for thread in Vec::from_iter(self.family.threads.keys().copied()) {
            self.let_go(thread);
        }
    }
}
