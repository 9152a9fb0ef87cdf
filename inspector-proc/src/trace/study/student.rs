//! Turns the stops of threads into a trace.

use std::ops::Range;
use std::rc::Rc;

use orchestrator_core::trace::{Actor, Step, Touch, Trace};
use procfs::process::MMPermissions;
use rustc_hash::FxHashMap;

use super::traps::Traps;
use super::visits::{Visit, Visits};
use crate::code::{Image, Kind, Module, Place, Registers, Space};

/// A thread may be about to block, so this many of the places where it looped wake for whoever is next.
const LATEST_RESTING: usize = 16;
const OWN_STACK: u64 = 1 << 16;
const OWN_STORAGE: u64 = 1 << 12;
const LARGEST_OBJECT: u64 = 256;
const SYSTEM_CELL: u64 = 0;

#[derive(Default)]
pub struct Student {
    pub trace: Trace,
    /// In the order of the trace's.
    places: Vec<Place>,
    place_numbers: FxHashMap<(*const Image, u64), usize>,
    visits: Visits,
    processes: FxHashMap<i32, Subject>,
    threads: FxHashMap<i32, Walker>,
    /// Address spaces, and the files that are mapped shared, are numbered from 1.
    last_memory: u64,
    shared_files: FxHashMap<u64, u64>,
}

#[derive(Clone, Default)]
struct Subject {
    memory: u64,
    traps: Traps,
    last_actor: Option<usize>,
    /// The actor of each, by its id.
    goroutines: FxHashMap<u64, usize>,
}

struct Walker {
    /// In Go, the goroutine that it last ran.
    actor: usize,
    last_stop: Registers,
}

/// A stopped thread.
pub struct Scene<'a> {
    pub thread: i32,
    pub process: i32,
    pub node: &'a str,
    pub name: &'a str,
    pub is_alone: bool,
    pub space: &'a mut Space,
}

impl Student {
    pub fn traps(&self, process: i32) -> Option<&Traps> {
        self.processes.get(&process).map(|subject| &subject.traps)
    }

    pub fn cover(&mut self, scene: &Scene<'_>) {
        self.subject(scene.process).traps.cover(scene.space);
    }

    pub fn forget(&mut self, thread: i32, process: Option<i32>) {
        self.threads.remove(&thread);
        process.and_then(|process| self.processes.remove(&process));
    }

    /// A forked child has a copy of its parent's traps.
    pub fn note_fork(&mut self, parent: i32, child: i32) {
        if let Some(subject) = self.processes.get(&parent).cloned() {
            self.last_memory += 1;
            self.processes.insert(child, Subject { memory: self.last_memory, ..subject });
        }
    }

    pub fn note_birth(&mut self, maker: &Scene<'_>, child: i32, name: &str) {
        let parent = self.walker(maker).actor;
        let actor = self.add_actor(maker.node, Some(name), Some(parent));
        self.threads.insert(child, Walker { actor, last_stop: Registers::default() });
        self.switch_to(maker, Some(parent));
    }

    pub fn note_start(&mut self, scene: &Scene<'_>) {
        let actor = self.walker(scene).actor;
        self.switch_to(scene, Some(actor));
    }

    /// Sets the traps for `actor`, or with `None` for whoever runs next.
    pub fn switch_to(&mut self, scene: &Scene<'_>, actor: Option<usize>) {
        let Some(Subject { traps, .. }) = self.processes.get_mut(&scene.process) else { return };
        traps.put_back(scene.space);
        let latest = if actor.is_some() { usize::MAX } else { LATEST_RESTING };
        traps.wake(scene.space, latest, |place| self.visits.wakes(place, actor));
    }

    /// The thread is at the start of a place's instruction. Returns the place.
    pub fn note_stop(&mut self, scene: &mut Scene<'_>, registers: &Registers, module: &Module) -> Place {
        let (image, address) = (&module.image, registers.rip.wrapping_sub(module.bias));
        let number = self.place_number(image, address);
        let place = self.places[number];
        let actor = self.actor(scene, registers, image, place.kind);
        // The same stop again means that the `int3` came back before the instruction had run.
        let walker = self.threads.insert(scene.thread, Walker { actor, last_stop: *registers });
        let is_repeat = walker.is_some_and(|walker| walker.last_stop == *registers);
        if self.subject(scene.process).last_actor.replace(actor) != Some(actor) {
            self.switch_to(scene, Some(actor));
        }

        let touch = place.touch(registers).filter(|_| !is_repeat);
        let is_lock = matches!(
            touch,
            Some((Touch::Claim | Touch::Release | Touch::Swap | Touch::Count | Touch::Free, _))
        );
        let visit = match is_repeat || place.kind == Kind::Birth || place.is_loader() {
            true => Visit { is_last: is_repeat, ..Visit::default() },
            false => self.visits.count(number, actor, is_lock, scene.is_alone),
        };
        if visit.nth == 1 && !scene.is_alone && matches!(place.kind, Kind::Call(_) | Kind::SystemCall) {
            self.switch_to(scene, None);
        }
        let traps = &mut self.subject(scene.process).traps;
        traps.put_back(scene.space);
        if visit.is_last {
            traps.rest(registers.rip, number)
        } else {
            traps.lift(registers.rip)
        }

        if let Some((touch, bytes)) = touch {
            let is_go = image.goroutine_id.is_some();
            let is_on_stack = bytes.start.wrapping_sub(registers.rsp) < OWN_STACK && !is_go;
            let is_own = match touch {
                Touch::Join => true,
                Touch::System => false,
                _ => is_on_stack || bytes.start.abs_diff(registers.fs_base) < OWN_STORAGE,
            };
            let (nth, is_last_seen) = (if is_go { visit.nth_of_all } else { visit.nth }, visit.is_last);
            let (cells, is_runtime) = (self.cells(scene, touch, bytes), place.is_runtime);
            log::trace!("actor {actor} at {} #{nth}: {touch:?} {cells:x?}", self.trace.places[number]);
            self.trace.steps.push(Step {
                actor,
                place: number,
                nth,
                is_last_seen,
                touch,
                cells,
                is_own,
                is_runtime,
            });
        }
        place
    }

    fn subject(&mut self, process: i32) -> &mut Subject {
        self.processes.entry(process).or_insert_with(|| {
            self.last_memory += 1;
            Subject { memory: self.last_memory, ..Subject::default() }
        })
    }

    fn walker(&mut self, scene: &Scene<'_>) -> &Walker {
        if !self.threads.contains_key(&scene.thread) {
            let actor = self.add_actor(scene.node, Some(scene.name), None);
            self.threads.insert(scene.thread, Walker { actor, last_stop: Registers::default() });
        }
        &self.threads[&scene.thread]
    }

    /// The thread, or the goroutine that it runs. Goroutines are made on the thread's own stack, on
    /// behalf of the one that it last ran.
    fn actor(&mut self, scene: &Scene<'_>, registers: &Registers, image: &Image, kind: Kind) -> usize {
        let (last, is_birth) = (self.walker(scene).actor, kind == Kind::Birth);
        let structure = if is_birth { registers.rax } else { registers.r14 };
        let Some(id) = image.goroutine_id.and_then(|offset| scene.space.word(structure.wrapping_add(offset)))
        else {
            return last;
        };
        let known = self.subject(scene.process).goroutines.get(&id).copied();
        let goroutine = known.unwrap_or_else(|| self.add_actor(scene.node, None, is_birth.then_some(last)));
        self.subject(scene.process).goroutines.insert(id, goroutine);
        if is_birth { last } else { goroutine }
    }

    fn add_actor(&mut self, node: &str, name: Option<&str>, parent: Option<usize>) -> usize {
        let born = self.trace.steps.len();
        self.trace.actors.push(Actor { node: node.to_owned(), name: name.map(str::to_owned), parent, born });
        self.trace.actors.len() - 1
    }

    fn place_number(&mut self, image: &Rc<Image>, address: u64) -> usize {
        *self.place_numbers.entry((Rc::as_ptr(image), address)).or_insert_with(|| {
            self.places.push(image.place(address));
            self.trace.places.push(image.name_of(address));
            self.places.len() - 1
        })
    }

    fn cells(&mut self, scene: &mut Scene<'_>, touch: Touch, bytes: Range<u64>) -> Range<u64> {
        let size = match touch {
            Touch::System => return SYSTEM_CELL..SYSTEM_CELL + 1,
            // glibc keeps a block's size, with flags and eight bytes of its own, just before it.
            Touch::Free => {
                scene.space.word(bytes.start.wrapping_sub(8)).map_or(0, |size| (size & !7).saturating_sub(8))
            }
            _ => bytes.end - bytes.start,
        };
        let map = scene.space.mapping(scene.thread, bytes.start);
        let Some(map) = map.filter(|map| map.perms.contains(MMPermissions::WRITE) || touch == Touch::Read)
        else {
            return 0..0;
        };
        let (memory, start) = if map.perms.contains(MMPermissions::SHARED) {
            self.last_memory += u64::from(!self.shared_files.contains_key(&map.inode));
            (
                *self.shared_files.entry(map.inode).or_insert(self.last_memory),
                bytes.start - map.address.0 + map.offset,
            )
        } else {
            (self.subject(scene.process).memory, bytes.start)
        };
        let cell = |offset: u64| memory << 46 | offset >> 2;
        cell(start)..cell(start + size.clamp(1, LARGEST_OBJECT) - 1) + 1
    }
}
