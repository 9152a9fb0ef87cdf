//! Notes which thread touches what, by stopping threads at every [place](crate::code::Place) until a
//! budget of time is spent.

mod student;
mod traps;
mod visits;

use std::time::{Duration, Instant};

use orchestrator_core::trace::{Study, Trace};

use self::student::{Scene, Student};
use super::Inspector;
use crate::code::Registers;

/// What the kernel takes to stop and resume a thread, roughly.
const STOP_COST: Duration = Duration::from_micros(15);

#[derive(Default)]
pub struct Course {
    phase: Phase,
    /// What is left of it.
    pub budget: Duration,
    student: Student,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Unwanted,
    Waiting(Instant),
    Studying,
    Over,
}

impl Course {
    pub fn new(Study { after, budget }: Study) -> Self {
        Self { phase: Phase::Waiting(Instant::now() + after), budget, student: Student::default() }
    }

    pub fn into_trace(self) -> Option<Trace> {
        (self.phase != Phase::Unwanted)
            .then_some(Trace { is_partial: self.budget.is_zero(), ..self.student.trace })
    }

    pub fn forget(&mut self, thread: i32, process: Option<i32>) {
        self.student.forget(thread, process);
    }
}

impl Inspector {
    /// Begins or ends the study when it is time. Returns when it will begin.
    pub(super) fn tend_study(&mut self, now: Instant) -> Option<Instant> {
        match self.course.phase {
            Phase::Waiting(start) if start > now => return Some(start),
            Phase::Waiting(_) => {
                self.course.phase = Phase::Studying;
                self.family.one_of_each_process().into_iter().for_each(|thread| self.load(thread));
            }
            Phase::Studying if self.course.budget.is_zero() => self.end_study(),
            _ => {}
        }
        None
    }

    pub(super) fn end_study(&mut self) {
        if matches!(self.course.phase, Phase::Waiting(_) | Phase::Studying) {
            self.course.phase = Phase::Over;
            self.family.one_of_each_process().into_iter().for_each(|thread| self.unplant(thread));
        }
    }

    pub(super) fn is_studied(&self, process: i32) -> bool {
        let process = &self.family.processes[&process];
        self.course.phase == Phase::Studying && process.is_worth_studying() && !process.is_leaving
    }

    /// Does `work`, at the budget's expense, if the thread's process is being studied.
    fn study<T>(&mut self, id: i32, work: impl FnOnce(&mut Student, &mut Scene<'_>) -> T) -> Option<T> {
        let (began, process) = (Instant::now(), self.family.thread(id).process);
        self.is_studied(process).then(|| self.space(id))??;
        let (name, family) = (&self.family.threads[&id].name, self.family.processes.get_mut(&process)?);
        let (node, is_alone, space) = (&*family.node, !family.has_spawned, family.space.as_mut()?);
        let result =
            work(&mut self.course.student, &mut Scene { thread: id, process, node, name, is_alone, space });
        self.course.budget = self.course.budget.saturating_sub(began.elapsed() + STOP_COST);
        Some(result)
    }

    /// Covers the code of the thread's process that is new.
    pub(super) fn plant(&mut self, id: i32) {
        self.study(id, |student, scene| student.cover(scene));
    }

    pub(super) fn unplant(&mut self, id: i32) {
        if let Some(traps) = self.course.student.traps(self.family.thread(id).process).cloned() {
            self.space(id).inspect(|space| traps.clear(space));
        }
    }

    pub(super) fn study_child(&mut self, maker: i32, child: i32) {
        let (parent, process) = (self.family.thread(maker).process, self.family.thread(child).process);
        // A program of the system is studied from its first thread on.
        if self.is_studied(parent) && self.course.student.traps(parent).is_none() {
            self.load(maker);
        }
        let name = self.family.thread(child).name.clone();
        self.study(maker, |student, scene| student.note_birth(scene, child, &name));
        if process != parent {
            self.course.student.note_fork(parent, process);
            if self.family.process_of(child).is_leaving {
                self.unplant(child);
            }
        }
    }

    pub(super) fn study_start(&mut self, id: i32) {
        self.study(id, |student, scene| student.note_start(scene));
    }

    pub(super) fn study_exit(&mut self, id: i32) {
        self.study(id, |student, scene| student.switch_to(scene, None));
    }

    /// Returns whether the `int3` that stopped the thread was ours.
    pub(super) fn study_trap(&mut self, id: i32, registers: Registers) -> bool {
        let (registers, process) = (registers.rewound(), self.family.thread(id).process);
        let Some((module, byte)) =
            self.course.student.traps(process).and_then(|traps| traps.find(registers.rip))
        else {
            return false;
        };
        let _ = registers.set(id);
        if self.family.thread(id).is_loading {
            self.refresh(id);
        }
        let place = self.study(id, |student, scene| student.note_stop(scene, &registers, &module));
        let (thread, is_loading) = (self.family.thread(id), place.is_some_and(|place| place.is_loader()));
        thread.is_stale |= std::mem::replace(&mut thread.is_loading, is_loading) != is_loading;
        self.space(id).inspect(|space| space.write(registers.rip, &[byte]));
        true
    }
}
