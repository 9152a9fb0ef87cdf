//! Finds in a trace the places where a thread should be held, and weighs them.
//!
//! Two steps conflict if different threads touch the same memory and one of them changes it. Holding
//! a thread before such a step lets its rival in. Most conflicts are harmless, so the weights favour
//! those that look like bugs: no lock in common, a second visit to what the thread has just checked, and
//! locks taken in opposite orders. All of it is a guess from machine code, so nothing weighs zero but
//! what thread creation orders.

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::trace::{Step, Touch, Trace};

const UNDER_ONE_LOCK: f64 = 0.02;
const AFTER_A_JOIN: f64 = 0.03;
const AFTER_A_COUNTDOWN: f64 = 0.1;
const IN_THE_RUNTIME: f64 = 0.1;
const SECOND_VISIT: f64 = 3.0;
const LOCK_INVERSION: f64 = 8.0;
/// What follows a conflict may be a conflict that the study cannot see, as inside a library.
const SEQUEL: f64 = 0.1;
/// How far back a thread's first visit may lie, in its conflicts.
const RECENT: usize = 12;

/// These bound the work on large traces.
const MOST_VISITS_PER_CELL: usize = 128;
const MOST_VISITS_PER_PLACE: usize = 4;
const MOST_LOCKS_HELD: usize = 4;
const LOOK_AHEAD: usize = 100;
const MOST_PER_SITE: usize = 8;
const MOST_WINDOWS: usize = 2000;

/// What a study found.
#[derive(Serialize, Deserialize)]
pub struct Lesson {
    /// The heaviest first.
    pub(super) windows: Vec<Window>,
    pub(super) is_partial: bool,
}

/// A thread's `nth` arrival at a place.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Point {
    pub node: String,
    pub place: String,
    pub thread: Option<String>,
    pub nth: u64,
}

impl Point {
    /// Tells threads apart. Of goroutines, the nth to come to one place is likely the nth at the next.
    pub fn runner(&self) -> Result<&str, u64> {
        self.thread.as_deref().ok_or(self.nth)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Window {
    pub at: Point,
    /// How many steps the thread has taken by then.
    pub position: usize,
    /// The place has more arrivals than the study saw.
    pub repeats: bool,
    /// If the thread holds a lock there that the rival needs on its way, where it takes it.
    pub before: Option<Point>,
    /// Where the rival can wait for it without holding a lock.
    pub before_rival: Point,
    pub rival: Point,
    pub after_rival: Option<Point>,
    pub is_rival_first: bool,
    /// The step only follows one on the object.
    pub is_sequel: bool,
    /// The same for memory that the same places touch.
    pub object: u64,
    /// The same for windows in the same code. Unoptimised programs do all their locking at one place.
    pub site: u64,
    pub weight: f64,
}

/// Steps are given by their indices.
struct Analysis<'a> {
    trace: &'a Trace,
    /// The steps of each actor.
    paths: Vec<Vec<usize>>,
    joins: Vec<Vec<usize>>,
    counts: Vec<Vec<usize>>,
    /// For each step, the claims whose locks it holds, outermost first.
    locks: Vec<Vec<usize>>,
    /// For each step, the lists in `visits` of the cells that it touches.
    lists: Vec<Vec<usize>>,
    visits: Vec<Vec<usize>>,
    /// The shape of each list.
    objects: Vec<u64>,
    /// The shape of what each lock's claim guards.
    sections: FxHashMap<usize, u64>,
    /// Which actor took a lock inside another, by their cells.
    nestings: FxHashMap<(u64, u64), usize>,
}

#[derive(Clone, Copy)]
struct Conflict {
    step: usize,
    rival: usize,
    /// The rival's first step that has to do with the window.
    entry: usize,
    weight: f64,
}

impl Lesson {
    pub fn of(trace: &Trace) -> Self {
        let analysis = Analysis::new(trace);
        let mut conflicts: Vec<Conflict> =
            analysis.paths.iter().flat_map(|path| analysis.along(path)).collect();
        conflicts.sort_by(|a, b| b.weight.total_cmp(&a.weight).then(a.step.cmp(&b.step)));
        let mut taken = FxHashMap::<u64, usize>::default();
        conflicts.retain(|conflict| {
            let taken = taken.entry(analysis.site(conflict)).or_default();
            *taken += 1;
            *taken <= MOST_PER_SITE
        });
        let windows = conflicts.into_iter().take(MOST_WINDOWS).map(|conflict| analysis.window(conflict));
        let windows = windows.inspect(|window| log::debug!("{window:?}")).collect();
        Self { windows, is_partial: trace.is_partial }
    }
}

impl<'a> Analysis<'a> {
    fn new(trace: &'a Trace) -> Self {
        let (actors, steps) = (trace.actors.len(), trace.steps.len());
        let mut analysis = Self {
            trace,
            paths: vec![Vec::new(); actors],
            joins: vec![Vec::new(); actors],
            counts: vec![Vec::new(); actors],
            locks: vec![Vec::new(); steps],
            lists: vec![Vec::new(); steps],
            visits: Vec::new(),
            objects: Vec::new(),
            sections: FxHashMap::default(),
            nestings: FxHashMap::default(),
        };
        for (index, step) in trace.steps.iter().enumerate() {
            analysis.paths[step.actor].push(index);
            analysis.joins[step.actor].extend((step.touch == Touch::Join).then_some(index));
            analysis.counts[step.actor].extend((step.touch == Touch::Count).then_some(index));
        }
        analysis.list_visits();
        analysis.objects = analysis.visits.iter().map(|visits| analysis.shape(visits)).collect();
        (0..actors).for_each(|actor| analysis.find_locks(actor));
        analysis
    }

    fn step(&self, index: usize) -> &'a Step {
        &self.trace.steps[index]
    }

    fn list_visits(&mut self) {
        let mut current = FxHashMap::default();
        for (index, step) in self.trace.steps.iter().enumerate() {
            for cell in step.cells.clone() {
                let list = *current.entry(cell).or_insert(self.visits.len());
                self.visits.resize(self.visits.len().max(list + 1), Vec::new());
                self.lists[index].push(list);
                let alike = |other: &&usize| {
                    (self.step(**other).actor, self.step(**other).place) == (step.actor, step.place)
                };
                let visits = &self.visits[list];
                if visits.len() < MOST_VISITS_PER_CELL
                    && visits.iter().filter(alike).count() < MOST_VISITS_PER_PLACE
                {
                    self.visits[list].push(index);
                }
                // Whoever gets this memory next has nothing to do with its last owner.
                if step.touch == Touch::Free {
                    current.remove(&cell);
                }
            }
        }
    }

    /// A claim is a lock if the same thread later gives its cell back.
    fn find_locks(&mut self, actor: usize) {
        let (path, mut open) = (&self.paths[actor], FxHashMap::default());
        let mut sections = Vec::new();
        for (position, step) in path.iter().map(|index| self.step(*index)).enumerate() {
            match step.touch {
                Touch::Claim => drop(open.insert(step.cells.start, position)),
                Touch::Release | Touch::Count | Touch::Write => {
                    sections.extend(open.remove(&step.cells.start).map(|opened| (opened, position)));
                }
                _ => {}
            }
        }
        sections.sort_unstable();
        for (opened, closed) in sections {
            let claim = path[opened];
            for outer in &self.locks[claim] {
                self.nestings.insert((self.step(*outer).cells.start, self.step(claim).cells.start), actor);
            }
            if self.locks[claim].len() < MOST_LOCKS_HELD {
                path[opened + 1..=closed].iter().for_each(|inside| self.locks[*inside].push(claim));
                self.sections.insert(claim, self.shape(&path[opened..=closed]));
            }
        }
    }

    /// The conflicts of one actor.
    fn along(&self, path: &[usize]) -> Vec<Conflict> {
        let (mut conflicts, mut sequels) = (Vec::<Conflict>::new(), Vec::new());
        for (position, &step) in path.iter().enumerate() {
            let last = conflicts.last().filter(|last| position > 0 && last.step == path[position - 1]);
            if let Some(mut conflict) = self.worst_conflict(step) {
                let recent = &conflicts[conflicts.len().saturating_sub(RECENT)..];
                if let Some(first) = recent.iter().rfind(|earlier| self.is_second_visit(&conflict, earlier)) {
                    conflict.weight *= SECOND_VISIT;
                    if self.step(first.rival).actor == self.step(conflict.rival).actor {
                        conflict.entry = conflict.rival.min(first.rival);
                    }
                }
                conflicts.push(conflict);
            } else if let Some(last) = last.filter(|_| self.step(step).touch != Touch::Join) {
                sequels.push(Conflict { step, weight: last.weight * SEQUEL, ..*last });
            }
        }
        [conflicts, sequels].concat()
    }

    /// Of equals, a rival that is still to come, since one hold lets it in.
    fn worst_conflict(&self, step: usize) -> Option<Conflict> {
        let rivals = self.lists[step].iter().flat_map(|list| &self.visits[*list]);
        let conflicts = rivals.filter_map(|&rival| {
            Some(Conflict { step, rival, entry: rival, weight: self.weigh(step, rival)? })
        });
        conflicts.min_by(|a, b| {
            b.weight.total_cmp(&a.weight).then(a.rival.abs_diff(step).cmp(&b.rival.abs_diff(step)))
        })
    }

    fn weigh(&self, index: usize, rival_index: usize) -> Option<f64> {
        let (step, rival) = (self.step(index), self.step(rival_index));
        let (first, second) = (index.min(rival_index), index.max(rival_index));
        if step.actor == rival.actor
            || [step, rival].iter().all(|step| matches!(step.touch, Touch::Read | Touch::Join))
            || (step.is_own && rival.is_own)
            || self.lineage(second).any(|(actor, time)| actor == self.step(first).actor && first < time)
        {
            return None;
        }
        let is_release = self.held_cells(index).any(|cell| cell == step.cells.start);
        let base = match step.touch {
            _ if is_release => 0.1,
            Touch::Read | Touch::Write | Touch::Free => 4.0,
            Touch::Count if rival.touch == Touch::Count => 0.3,
            Touch::Swap | Touch::Release | Touch::Count => 2.0,
            Touch::Claim | Touch::Call | Touch::System => 1.0,
            Touch::Join => 0.5,
        };
        let is_inverted =
            |outer| self.nestings.get(&(step.cells.start, outer)).is_some_and(|by| *by != step.actor);
        let factors = [
            (
                self.held_cells(index).any(|cell| self.held_cells(rival_index).any(|other| other == cell)),
                UNDER_ONE_LOCK,
            ),
            (step.is_runtime, IN_THE_RUNTIME),
            (self.is_joined(first, second), AFTER_A_JOIN),
            (self.is_handed_over(first, second), AFTER_A_COUNTDOWN),
            (step.touch == Touch::Claim && self.held_cells(index).any(is_inverted), LOCK_INVERSION),
            // It then takes two holds.
            (rival_index < index, 0.6),
        ];
        Some(factors.iter().filter(|(applies, _)| *applies).map(|(_, factor)| factor).product::<f64>() * base)
    }

    fn held_cells(&self, step: usize) -> impl Iterator<Item = u64> {
        self.locks[step].iter().map(|claim| self.step(*claim).cells.start)
    }

    /// The step's actor and its ancestors, each with the time before which all that it did comes first.
    fn lineage(&self, step: usize) -> impl Iterator<Item = (usize, usize)> {
        let parent = |(actor, _): &(usize, usize)| {
            let actor = &self.trace.actors[*actor];
            Some((actor.parent?, actor.born))
        };
        std::iter::successors(Some((self.step(step).actor, step)), parent).take(RECENT)
    }

    /// Whether `second` seems to wait for the end of the thread that took `first`.
    fn is_joined(&self, first: usize, second: usize) -> bool {
        let ended = self.paths[self.step(first).actor].last().copied().unwrap_or(first);
        self.lineage(second).any(|(waiter, time)| {
            let last_join =
                self.joins[waiter][..self.joins[waiter].partition_point(|join| *join < time)].last();
            let begat = |(actor, born): (usize, usize)| {
                actor == waiter && last_join.is_some_and(|join| *join >= born)
            };
            ended < time && self.lineage(first).skip(1).any(begat)
        })
    }

    /// Whether the thread that took `first` ended by counting something down, which the other then looked at.
    fn is_handed_over(&self, first: usize, second: usize) -> bool {
        let [giver, taker] = [first, second].map(|step| self.step(step).actor);
        let is_seen = |count: &usize| {
            let mut visits = self.lists[*count].iter().flat_map(|list| &self.visits[*list]);
            visits.any(|visit| self.step(*visit).actor == taker && (*count..second).contains(visit))
        };
        self.paths[giver].last().is_some_and(|last| *last < second)
            && self.trace.actors[giver].parent == Some(taker)
            && self.counts[giver].iter().rev().take(RECENT).filter(|count| **count > first).any(is_seen)
    }

    /// As when a thread acts on what it checked, or takes again for something else a lock that it gave back.
    fn is_second_visit(&self, conflict: &Conflict, earlier: &Conflict) -> bool {
        let (step, before) = (self.step(conflict.step), self.step(earlier.step));
        match (self.sections.get(&conflict.step), self.sections.get(&earlier.step)) {
            (Some(section), Some(other)) => step.cells == before.cells && section != other,
            (_, Some(_)) => false,
            (_, None) => {
                step.place != before.place
                    && earlier.weight >= conflict.weight / SECOND_VISIT
                    && self.step(earlier.rival).actor == self.step(conflict.rival).actor
            }
        }
    }

    fn place_hash(&self, step: usize) -> u64 {
        xxh3_64(self.trace.places[self.step(step).place].as_bytes())
    }

    /// Of the set of their places.
    fn shape(&self, steps: &[usize]) -> u64 {
        FxHashSet::from_iter(steps.iter().map(|step| self.place_hash(*step)))
            .into_iter()
            .fold(0, u64::wrapping_add)
    }

    fn object(&self, conflict: &Conflict) -> u64 {
        self.lists[conflict.rival].first().map_or(0, |list| self.objects[*list])
    }

    fn site(&self, conflict: &Conflict) -> u64 {
        let context = self.sections.get(&conflict.step).copied().unwrap_or_else(|| self.object(conflict));
        self.place_hash(conflict.step) ^ context.rotate_left(1)
    }

    fn window(&self, conflict: Conflict) -> Window {
        let Conflict { step, rival, entry, weight } = conflict;
        let later = |step: usize| {
            let path = &self.paths[self.step(step).actor];
            path[path.partition_point(|other| *other < step)..].iter().copied()
        };
        let is_shared = |step: &usize| self.locks[*step].is_empty() && self.worst_conflict(*step).is_some();
        // The rival may have to do several things inside the window.
        let path = &self.paths[self.step(entry).actor];
        let earlier = path[..path.partition_point(|other| *other < entry)].iter().rev().take(RECENT);
        let is_against = |other: &&usize| {
            let conflict = self.worst_conflict(**other).filter(|_| self.locks[**other].is_empty());
            conflict.is_some_and(|conflict| self.step(conflict.rival).actor == self.step(step).actor)
        };
        let entry = earlier.take_while(is_against).last().copied().unwrap_or(entry);
        let is_needed = |claim: &&usize| {
            let on_the_way = path.iter().filter(|other| (step..entry).contains(other));
            on_the_way.map(|other| self.step(*other)).any(|other| other.cells == self.step(**claim).cells)
        };
        let is_cut_off =
            |other: usize| self.step(other).place == self.step(step).place && self.step(other).is_last_seen;
        Window {
            at: self.point(step),
            position: self.paths[self.step(step).actor].partition_point(|other| *other < step),
            repeats: later(step).any(is_cut_off),
            before: self.locks[step].first().filter(is_needed).map(|claim| self.point(*claim)),
            before_rival: self.point(self.locks[entry].first().copied().unwrap_or(entry)),
            rival: self.point(rival),
            after_rival: later(rival).skip(1).take(LOOK_AHEAD).find(is_shared).map(|next| self.point(next)),
            is_rival_first: entry < step,
            is_sequel: self.worst_conflict(step).is_none(),
            object: self.object(&conflict),
            site: self.site(&conflict),
            weight,
        }
    }

    fn point(&self, step: usize) -> Point {
        let Step { actor, place, nth, .. } = *self.step(step);
        let actor = &self.trace.actors[actor];
        Point {
            node: actor.node.clone(),
            place: self.trace.places[place].clone(),
            thread: actor.name.clone(),
            nth,
        }
    }
}
