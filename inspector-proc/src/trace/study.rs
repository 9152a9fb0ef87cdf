//! Notes which thread touches what, by putting an `int3` on every [place](crate::code::Place).
//!
//! A thread that stops at one gets the instruction's own byte back and goes on. The `int3` returns at the
//! next stop, which costs a third of stepping over it. So that a loop costs little, a place that a thread
//! has visited a few times rests until another thread runs. The longer a study takes, the fewer visits
//! that is.
//!
//! The code differs from its file only in these bytes. So a stop is ours, even after the study's end, if the
//! file has no `int3` there.

use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use orchestrator_core::trace::{Actor, Step, Study, Touch, Trace};
use procfs::process::MMPermissions;
use rustc_hash::FxHashMap;

use super::Inspector;
use crate::code::{Image, Kind, Module, Place, Registers, Role, Space};

const INT3: u8 = 0xcc;
/// Up to so many stops, a thread may visit each place so many times.
const VISITS: [(usize, u64); 3] = [(4_000, 32), (40_000, 4), (usize::MAX, 1)];
/// Before a process has spawned, a stop counts as this many. Such stops only keep the count of arrivals.
const LONE_COST: usize = 8;
/// Locks get this many since the thread last came to new code, or what they guard would look unguarded.
const LOCK_VISITS: u64 = 8;
const MOST_WAKINGS: u32 = 64;
/// A thread may be about to block, so this many of the places where it looped wake for whoever is next.
const LATEST_RESTING: usize = 16;
/// What the kernel takes to stop and resume a thread, roughly.
const STOP_COST: Duration = Duration::from_micros(15);
const OWN_STACK: u64 = 1 << 16;
const OWN_STORAGE: u64 = 1 << 12;
const LARGEST_OBJECT: u64 = 256;
const SYSTEM_CELL: u64 = 0;

pub struct Student {
    phase: Phase,
    budget: Duration,
    stops: usize,
    /// Those in processes that had yet to spawn.
    lone_stops: usize,
    trace: Trace,
    /// In the order of the trace's places.
    places: Vec<Known>,
    place_numbers: FxHashMap<(*const Image, u64), usize>,
    visits: FxHashMap<(usize, usize), Visits>,
    processes: FxHashMap<i32, Planted>,
    threads: FxHashMap<i32, Walker>,
    /// For each actor, how many places it has been to.
    progress: Vec<u64>,
    /// Numbers the address spaces and the files that are mapped shared.
    memories: FxHashMap<(bool, u64), u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Waiting(Instant),
    Studying,
    Over,
}

struct Known {
    place: Place,
    arrivals: u64,
    wakings: u32,
}

#[derive(Default)]
struct Visits {
    total: u64,
    /// Those since it first spawned.
    counted: u64,
    /// Those since the actor's progress was last what it is here.
    recent: (u64, u64),
    is_spent: bool,
}

#[derive(Clone, Default)]
struct Planted {
    number: u64,
    modules: Vec<Module>,
    lifted: Option<u64>,
    /// Addresses, with their places.
    resting: Vec<(u64, usize)>,
    last_actor: Option<usize>,
    goroutines: FxHashMap<u64, usize>,
}

struct Walker {
    /// In Go, the goroutine that it last ran.
    actor: usize,
    last_stop: Registers,
}

impl Student {
    pub fn new(Study { after, budget }: Study) -> Self {
        Self {
            phase: Phase::Waiting(Instant::now() + after),
            budget,
            stops: 0,
            lone_stops: 0,
            trace: Trace::default(),
            places: Vec::new(),
            place_numbers: FxHashMap::default(),
            visits: FxHashMap::default(),
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            progress: Vec::new(),
            memories: FxHashMap::default(),
        }
    }

    pub fn budget(&self) -> Duration {
        self.budget
    }

    pub fn into_trace(self) -> Trace {
        Trace { is_partial: self.budget.is_zero(), ..self.trace }
    }

    pub fn forget(&mut self, id: i32) {
        self.threads.remove(&id);
        self.processes.remove(&id);
    }

    fn add_actor(&mut self, node: &str, name: Option<&str>, parent: Option<usize>) -> usize {
        let born = self.trace.steps.len();
        self.trace.actors.push(Actor { node: node.to_owned(), name: name.map(str::to_owned), parent, born });
        self.progress.push(0);
        self.progress.len() - 1
    }

    fn memory(&mut self, is_file: bool, id: u64) -> u64 {
        let next = self.memories.len() as u64 + 1;
        *self.memories.entry((is_file, id)).or_insert(next)
    }

    fn place_number(&mut self, image: &Rc<Image>, address: u64) -> usize {
        *self.place_numbers.entry((Rc::as_ptr(image), address)).or_insert_with(|| {
            self.places.push(Known { place: image.place(address), arrivals: 0, wakings: 0 });
            self.trace.places.push(image.name_of(address));
            self.places.len() - 1
        })
    }

    /// Puts the `int3` back on the resting places that `actor` has yet to use up, or without one on the latest.
    fn wake(&mut self, process: i32, space: &Space, actor: Option<usize>) {
        let Some(planted) = self.processes.get_mut(&process).filter(|_| self.phase == Phase::Studying) else {
            return;
        };
        let first = actor.map_or(planted.resting.len().saturating_sub(LATEST_RESTING), |_| 0);
        let is_spent = |place: usize| {
            actor.and_then(|actor| self.visits.get(&(place, actor))).is_some_and(|visits| visits.is_spent)
        };
        for (address, place) in planted.resting.extract_if(first.., |(_, place)| !is_spent(*place)) {
            self.places[place].wakings += 1;
            if self.places[place].wakings <= MOST_WAKINGS {
                space.write(address, &[INT3]);
            }
        }
    }

    /// Counts a visit, and returns which it is and whether the place should now rest.
    fn visit(&mut self, place: usize, actor: usize, is_lock: bool, is_alone: bool) -> (u64, bool) {
        let stops = if is_alone { self.lone_stops * LONE_COST } else { self.stops };
        let allowed = VISITS.iter().find(|(limit, _)| stops < *limit).map_or(1, |(_, visits)| *visits);
        *(if is_alone { &mut self.lone_stops } else { &mut self.stops }) += 1;
        let visits = self.visits.entry((place, actor)).or_default();
        self.progress[actor] += u64::from(visits.total == 0);
        let progress = self.progress[actor];
        (visits.total, visits.counted) = (visits.total + 1, visits.counted + 1);
        visits.recent = (if visits.recent.1 == progress { visits.recent.0 + 1 } else { 1 }, progress);
        visits.is_spent =
            visits.counted >= allowed && (!is_lock || is_alone || visits.recent.0 >= LOCK_VISITS);
        self.places[place].arrivals += 1;
        let is_goroutine = self.trace.actors[actor].name.is_none();
        (if is_goroutine { self.places[place].arrivals } else { visits.total }, visits.is_spent)
    }

    fn cells(
        &mut self,
        process: i32,
        thread: i32,
        space: &mut Space,
        touch: Touch,
        bytes: Range<u64>,
    ) -> Range<u64> {
        let size = match touch {
            Touch::System => return SYSTEM_CELL..SYSTEM_CELL + 1,
            // glibc keeps a block's size, with flags and eight bytes of its own, just before it.
            Touch::Free => {
                space.word(bytes.start.wrapping_sub(8)).map_or(0, |size| (size & !7).saturating_sub(8))
            }
            _ => bytes.end - bytes.start,
        };
        let Some(map) = space
            .mapping(thread, bytes.start)
            .filter(|map| map.perms.contains(MMPermissions::WRITE) || touch == Touch::Read)
        else {
            return 0..0;
        };
        let (memory, start) = match map.perms.contains(MMPermissions::SHARED) {
            true => (self.memory(true, map.inode), bytes.start - map.address.0 + map.offset),
            false => (self.processes[&process].number, bytes.start),
        };
        let cell = |offset: u64| memory << 46 | offset >> 2;
        cell(start)..cell(start + size.clamp(1, LARGEST_OBJECT) - 1) + 1
    }
}

/// Writes `int3` on each place of the module, or takes it away.
fn rewrite(space: &Space, module: &Module, plants: bool) -> Option<()> {
    let places = module.image.places();
    let (first, last) = (*places.first()?, *places.last()?);
    let (start, file) = (first.wrapping_add(module.bias), module.image.bytes(first..last + 1));
    let mut code = vec![0; file.len()];
    space.read_into(start, &mut code).filter(|()| module.range.contains(&start))?;
    for offset in places.iter().map(|place| (place - first) as usize).filter(|offset| *offset < file.len()) {
        let (from, to) = if plants { (file[offset], INT3) } else { (INT3, file[offset]) };
        if code[offset] == from {
            code[offset] = to;
        }
    }
    Some(space.write(start, &code))
}

impl Inspector {
    /// Begins or ends the study when it is time. Returns when it will begin.
    pub(super) fn tend_study(&mut self, now: Instant) -> Option<Instant> {
        let student = self.student.as_mut()?;
        match student.phase {
            Phase::Waiting(start) if start > now => return Some(start),
            Phase::Waiting(_) => {
                student.phase = Phase::Studying;
                let threads =
                    self.family.processes.values().filter_map(|process| process.threads.last().copied());
                Vec::from_iter(threads).into_iter().for_each(|thread| self.load(thread));
            }
            Phase::Studying if student.budget.is_zero() => self.end_study(),
            _ => {}
        }
        None
    }

    pub(super) fn end_study(&mut self) {
        let Some(student) = self.student.as_mut().filter(|student| student.phase != Phase::Over) else {
            return;
        };
        student.phase = Phase::Over;
        for process in Vec::from_iter(student.processes.keys().copied()) {
            self.unplant(process);
        }
    }

    pub(super) fn is_studied(&self, process: i32) -> bool {
        let process = &self.family.processes[&process];
        process.is_worth_studying()
            && !process.is_leaving
            && self.student.as_ref().is_some_and(|student| student.phase == Phase::Studying)
    }

    /// Covers the modules of the thread's process that are new.
    pub(super) fn plant(&mut self, id: i32) -> Option<()> {
        let (process, began) = (self.family.thread(id).process, Instant::now());
        self.is_studied(process).then(|| self.space(id))??;
        let (student, space) = (self.student.as_mut()?, self.family.process_of(id).space.as_ref()?);
        let number = student.memory(false, student.memories.len() as u64);
        let planted =
            student.processes.entry(process).or_insert_with(|| Planted { number, ..Planted::default() });
        let modules =
            Vec::from_iter(space.modules.iter().filter(|module| module.image.role == Role::Subject).cloned());
        for module in &modules {
            if !planted
                .modules
                .iter()
                .any(|old| old.range == module.range && Rc::ptr_eq(&old.image, &module.image))
            {
                rewrite(space, module, true);
            }
        }
        let is_mapped = |address: &u64| modules.iter().any(|module| module.range.contains(address));
        planted.resting.retain(|(address, _)| is_mapped(address));
        (planted.lifted, planted.modules) = (planted.lifted.filter(is_mapped), modules);
        student.budget = student.budget.saturating_sub(began.elapsed());
        Some(())
    }

    pub(super) fn unplant(&mut self, id: i32) -> Option<()> {
        let modules =
            self.student.as_ref()?.processes.get(&self.family.threads.get(&id)?.process)?.modules.clone();
        let space = self.space(id)?;
        for module in &modules {
            rewrite(space, module, false);
        }
        Some(())
    }

    /// The actor that the thread was last seen to be.
    fn walker(&mut self, id: i32, parent: Option<usize>) -> Option<usize> {
        let student = self.student.as_mut()?;
        if !student.threads.contains_key(&id) {
            let node = self.family.process_of(id).node.clone();
            let actor = student.add_actor(&node, Some(&self.family.thread(id).name), parent);
            student.threads.insert(id, Walker { actor, last_stop: Registers::default() });
        }
        Some(student.threads[&id].actor)
    }

    pub(super) fn study_child(&mut self, maker: i32, child: i32) -> Option<()> {
        let (parent, process) = (self.family.thread(maker).process, self.family.thread(child).process);
        if !self.student.as_ref()?.processes.contains_key(&parent) {
            self.plant(maker)?;
        }
        let actor = self.walker(maker, None);
        self.walker(child, actor);
        if self.family.thread(maker).children == 1 {
            let visits =
                self.student.as_mut()?.visits.iter_mut().filter(|((_, visitor), _)| Some(*visitor) == actor);
            visits.for_each(|(_, visits)| (visits.counted, visits.is_spent) = (0, false));
        }
        if process != parent {
            let student = self.student.as_mut()?;
            let number = student.memory(false, student.memories.len() as u64);
            student.processes.insert(process, Planted { number, ..student.processes.get(&parent)?.clone() });
            if !self.is_studied(process) && self.family.process_of(child).is_leaving {
                self.unplant(child);
            }
        }
        self.stir(maker, actor)
    }

    pub(super) fn study_start(&mut self, id: i32) {
        self.stir(
            id,
            self.student.as_ref().and_then(|student| student.threads.get(&id)).map(|walker| walker.actor),
        );
    }

    pub(super) fn study_exit(&mut self, id: i32) {
        self.stir(id, None);
    }

    fn stir(&mut self, id: i32, actor: Option<usize>) -> Option<()> {
        let process = self.family.thread(id).process;
        self.is_studied(process).then(|| self.space(id))??;
        let (student, space) = (self.student.as_mut()?, self.family.process_of(id).space.as_ref()?);
        student.wake(process, space, actor);
        Some(space.write(student.processes.get_mut(&process)?.lifted.take()?, &[INT3]))
    }

    /// Returns whether the `int3` that stopped the thread was ours.
    pub(super) fn study_trap(&mut self, id: i32, registers: Registers) -> bool {
        let (began, registers, process) =
            (Instant::now(), registers.rewound(), self.family.thread(id).process);
        let planted = self.student.as_ref().and_then(|student| student.processes.get(&process));
        let module = planted
            .and_then(|planted| planted.modules.iter().find(|module| module.range.contains(&registers.rip)));
        let Some(Module { image, bias, .. }) = module.cloned() else { return false };
        let address = registers.rip.wrapping_sub(bias);
        let Some(&byte) = image.bytes(address..address + 1).first().filter(|byte| **byte != INT3) else {
            return false;
        };

        let _ = registers.set(id);
        self.note_stop(id, &registers, &image, address);
        self.space(id).inspect(|space| space.write(registers.rip, &[byte]));
        if let Some(student) = self.student.as_mut().filter(|student| student.phase == Phase::Studying) {
            student.budget = student.budget.saturating_sub(began.elapsed() + STOP_COST);
        }
        true
    }

    fn note_stop(&mut self, id: i32, registers: &Registers, image: &Rc<Image>, address: u64) -> Option<()> {
        let process = self.family.thread(id).process;
        self.is_studied(process).then(|| self.space(id))??;
        let mut actor = self.walker(id, None)?;
        let student = self.student.as_mut()?;
        let number = student.place_number(image, address);
        let place = student.places[number].place;
        let thread = self.family.thread(id);
        let was_loading = std::mem::replace(&mut thread.is_loading, place.is_loader());
        thread.is_stale |= was_loading != place.is_loader();
        let family = self.family.process_of(id);
        let space = family.space.as_mut()?;
        if was_loading {
            space.refresh(id, &mut self.library);
        }

        if let Some(id_offset) = image.goroutine_id {
            let is_birth = place.kind == Kind::Birth;
            let goroutine =
                space.word((if is_birth { registers.rax } else { registers.r14 }).wrapping_add(id_offset));
            let known = goroutine
                .and_then(|goroutine| student.processes[&process].goroutines.get(&goroutine).copied());
            let found =
                known.unwrap_or_else(|| student.add_actor(&family.node, None, is_birth.then_some(actor)));
            student.processes.get_mut(&process)?.goroutines.insert(goroutine.unwrap_or(0), found);
            actor = if is_birth { actor } else { found };
        }
        // The same stop again means that the `int3` came back before the instruction had run.
        let walker = student.threads.insert(id, Walker { actor, last_stop: *registers });
        let is_repeat = walker.is_some_and(|walker| walker.last_stop == *registers);

        let planted = student.processes.get_mut(&process)?;
        planted
            .lifted
            .take()
            .filter(|lifted| *lifted != registers.rip)
            .inspect(|lifted| space.write(*lifted, &[INT3]));
        if planted.last_actor.replace(actor) != Some(actor) {
            student.wake(process, space, Some(actor));
        }
        let mut rests = is_repeat;
        let (touch, mut nth) = (place.touch(registers).filter(|_| !is_repeat), 0);
        if !is_repeat && place.kind != Kind::Birth && !place.is_loader() {
            let is_lock = touch.as_ref().is_some_and(|(touch, _)| {
                matches!(touch, Touch::Claim | Touch::Release | Touch::Swap | Touch::Count | Touch::Free)
            });
            (nth, rests) = student.visit(number, actor, is_lock, !family.has_spawned);
        }
        if nth == 1 && family.has_spawned && matches!(place.kind, Kind::Call(_) | Kind::SystemCall) {
            student.wake(process, space, None);
        }
        if let Some((touch, bytes)) = touch {
            let is_own = touch == Touch::Join
                || bytes.start.wrapping_sub(registers.rsp) < OWN_STACK && image.goroutine_id.is_none()
                || bytes.start.abs_diff(registers.fs_base) < OWN_STORAGE;
            let cells = student.cells(process, id, space, touch, bytes);
            log::trace!("actor {actor} at {} #{nth}: {touch:?} {cells:x?}", student.trace.places[number]);
            student.trace.steps.push(Step {
                actor,
                place: number,
                nth,
                is_last_seen: rests,
                touch,
                cells,
                is_own,
                is_runtime: image.runtime.contains(&address),
            });
        }
        let planted = student.processes.get_mut(&process)?;
        if rests {
            planted.resting.push((registers.rip, number))
        } else {
            planted.lifted = Some(registers.rip)
        }
        Some(())
    }
}
