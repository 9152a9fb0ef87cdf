//! Stops threads at the places that rules name.
//!
//! Hardware breakpoints do it. They belong to one thread, so others pass at full speed, and they leave
//! the code as it is, so a rule that was made for another build can do no harm.

use std::collections::{BTreeMap, BTreeSet};

use orchestrator_core::{Detail, Event, Op};

use super::Inspector;
use super::family::Life;
use super::holds::Update;
use super::ptrace;
use crate::code::{self, Frame, Kind, Registers, Role, Space, Spot};

struct Target {
    text: String,
    spot: Spot,
    is_found: bool,
    /// That of the first thread to be held there, or else of the first to arrive.
    stack: Vec<Frame>,
}

#[derive(Default)]
pub struct Points(Vec<Target>);

impl Points {
    pub fn new(targets: BTreeSet<String>) -> Self {
        Self(
            targets
                .into_iter()
                .map(|text| Target { spot: Spot::parse(&text), text, is_found: false, stack: Vec::new() })
                .collect(),
        )
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The search's own addresses may well be in a library that one run does not load.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter(|target| !target.is_found).filter_map(|Target { text, spot, .. }| match spot {
            Spot::Address { .. } => None,
            Spot::Line { .. } => Some(format!("no program has code at `{text}`; was it built with -g?")),
            Spot::Function(_) => {
                Some(format!("no program has a function `{text}`; if it was inlined, name a line"))
            }
        })
    }

    pub fn describe(&self) -> BTreeMap<String, String> {
        let bare = self
            .0
            .iter()
            .filter(|target| matches!(target.spot, Spot::Address { .. }) && !target.text.ends_with(']'));
        bare.filter_map(|Target { text, stack, .. }| {
            Some((text.clone(), format!("{} [{text}]", code::describe(stack)?)))
        })
        .collect()
    }
}

impl Inspector {
    /// The memory of the thread's process.
    pub(super) fn space(&mut self, id: i32) -> Option<&mut Space> {
        let space = &mut self.family.process_of(id).space;
        if space.is_none() {
            *space = Space::open(id, &mut self.library).ok();
        }
        space.as_mut()
    }

    pub(super) fn stack(&mut self, id: i32, registers: &Registers) -> Vec<Frame> {
        self.refresh(id);
        self.space(id).map(|space| space.stack(registers)).unwrap_or_default()
    }

    pub(super) fn refresh(&mut self, id: i32) {
        if let Some(space) = &mut self.family.process_of(id).space {
            space.refresh(id, &mut self.library);
        }
    }

    /// Takes stock of the code in the thread's process, after a change.
    pub(super) fn load(&mut self, id: i32) {
        self.refresh(id);
        self.plant(id);
        if self.points.is_empty() {
            return;
        }
        let (modules, mut points) = (self.space(id).map(|space| space.modules.clone()), Vec::new());
        for module in modules.iter().flatten() {
            for (index, Target { spot, .. }) in self.points.0.iter().enumerate() {
                // Reading a tool's debugging information would take long, and find nothing.
                if module.image.role != Role::Tool || matches!(spot, Spot::Address { .. }) {
                    let addresses =
                        spot.find(&module.image).into_iter().map(|address| address.wrapping_add(module.bias));
                    points.extend(
                        addresses
                            .filter(|address| module.range.contains(address))
                            .map(|address| (address, index)),
                    );
                }
            }
        }
        points.iter().for_each(|(_, index)| self.points.0[*index].is_found = true);
        let process = self.family.process_of(id);
        if std::mem::replace(&mut process.points, points) != process.points {
            process.threads.clone().into_iter().for_each(|thread| self.make_stale(thread, thread != id));
        }
    }

    pub(super) fn rearm(&mut self) {
        let processes = self.family.processes.values().filter(|process| !process.points.is_empty());
        for thread in Vec::from_iter(processes.flat_map(|process| process.threads.clone())) {
            self.make_stale(thread, true);
        }
    }

    fn make_stale(&mut self, id: i32, may_run: bool) {
        let is_changed = self.breakpoints(id) != self.family.thread(id).armed;
        let thread = self.family.thread(id);
        thread.is_stale |= is_changed;
        if is_changed && may_run && thread.parked.is_none() && thread.life == Life::Alive {
            ptrace::interrupt(id);
        }
    }

    /// The thread must be stopped.
    pub(super) fn arm(&mut self, id: i32) {
        let wanted = self.breakpoints(id);
        if wanted == self.family.thread(id).armed {
            return;
        }
        match Registers::set_breakpoints(id, &wanted) {
            Ok(()) | Err(nix::Error::ESRCH) => {}
            Err(errno) => self.warn(format!(
                "hardware breakpoints were refused with {errno:?}, so no thread is held at a place"
            )),
        }
        self.family.thread(id).armed = wanted;
    }

    fn breakpoints(&mut self, id: i32) -> Vec<u64> {
        let thread = &self.family.threads[&id];
        let process = &self.family.processes[&thread.process];
        if process.is_leaving {
            return Vec::new();
        }
        let is_awaited = |index: usize| {
            let (target, detail) = (&self.points.0[index].text, Detail::Thread { name: &thread.name });
            self.orchestrator.awaits(&Event { node: &process.node, op: Op::Reach, target, detail })
        };
        let awaited = process.points.iter().filter(|(_, index)| is_awaited(*index));
        let mut addresses = Vec::from_iter(BTreeSet::from_iter(awaited.map(|(address, _)| *address)));
        // While a breakpoint is set, each switch to the thread costs more, so not all watch the loader.
        let is_missing = |index| {
            process.points.iter().all(|(_, found)| *found != index)
                && (thread.process == id || is_awaited(index))
        };
        let awaits_code =
            (0..self.points.0.len()).any(is_missing) || thread.is_loading && self.is_studied(thread.process);
        if addresses.len() > Registers::BREAKPOINTS {
            self.warn("a thread can be watched at four addresses at a time, and rules named more");
        }
        addresses.extend(awaits_code.then(|| self.loader_hook(id)).flatten());
        addresses.truncate(Registers::BREAKPOINTS);
        addresses
    }

    fn loader_hook(&mut self, id: i32) -> Option<u64> {
        let mut loaders =
            self.space(id)?.modules.iter().filter(|module| module.image.name.starts_with("ld-"));
        loaders.find_map(|loader| Some(loader.image.loader_hook()?.wrapping_add(loader.bias)))
    }

    /// Returns whether the breakpoint was one of ours.
    pub(super) fn reach(&mut self, id: i32, registers: &Registers) -> bool {
        let thread = self.family.thread(id);
        thread.is_stale = true;
        let is_ours = thread.armed.contains(&registers.rip);
        let points =
            self.family.process_of(id).points.iter().filter(|(address, _)| *address == registers.rip);
        let targets = Vec::from_iter(points.map(|(_, index)| *index));
        if is_ours && targets.is_empty() {
            self.load(id);
        }
        for index in targets {
            let is_held = self.report(id, Op::Reach, &self.points.0[index].text.clone());
            if is_held || self.points.0[index].stack.is_empty() {
                self.points.0[index].stack = self.stack(id, registers);
            }
            if is_held {
                self.family.thread(id).update =
                    self.space(id).and_then(|space| update_at(id, space, registers));
            }
        }
        is_ours
    }
}

fn update_at(thread: i32, space: &Space, registers: &Registers) -> Option<Update> {
    // Only one core touches what a restartable sequence updates.
    if ptrace::sequence_pointer(thread).is_some_and(|pointer| space.word(pointer) != Some(0)) {
        return None;
    }
    let module = space.module_at(registers.rip)?;
    let place = module.image.place(registers.rip.wrapping_sub(module.bias));
    let (_, operand) = place.touch(registers).filter(|_| place.kind == Kind::Update)?;
    let mut bytes = vec![0; (operand.end - operand.start) as usize];
    space.read_into(operand.start, &mut bytes)?;
    Some(Update { address: operand.start, bytes })
}
