//! Finds in a trace the places where a thread should be held, and weighs them.
//!
//! Two steps conflict if different threads touch the same memory and one of them changes it. Holding
//! a thread before such a step lets its rival in. Most conflicts are harmless, so the weights favour
//! those that look like bugs: no lock in common, a second visit to what the thread has just checked, and
//! locks taken in opposite orders. All of it is a guess from machine code, so nothing weighs zero but
//! what thread creation orders.

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use crate::trace::{Step, Touch, Trace};

const UNDER_ONE_LOCK: f64 = 0.02;
const AFTER_A_JOIN: f64 = 0.03;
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
const MOST_PER_PLACE: usize = 8;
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Window {
    pub at: Point,
    /// The place has more arrivals than the study saw.
    pub(super) repeats: bool,
    pub rival: Point,
    /// If the rival came first, where it can wait without holding a lock.
    pub(super) before_rival: Option<Point>,
    pub(super) after_rival: Option<Point>,
    pub weight: f64,
}

/// Steps are given by their indices.
struct Analysis<'a> {
    trace: &'a Trace,
    /// The steps of each actor.
    paths: Vec<Vec<usize>>,
    joins: Vec<Vec<usize>>,
    /// For each step, the claims whose locks it holds, outermost first.
    locks: Vec<Vec<usize>>,
    /// For each step, the lists in `visits` of the cells that it touches.
    lists: Vec<Vec<usize>>,
    visits: Vec<Vec<usize>>,
    /// Which actor took a lock inside another, by their cells.
    nestings: FxHashMap<(u64, u64), usize>,
}

#[derive(Clone, Copy)]
struct Conflict {
    step: usize,
    rival: usize,
    weight: f64,
}

impl Lesson {
    pub fn of(trace: &Trace) -> Self {
        let analysis = Analysis::new(trace);
        let mut conflicts: Vec<Conflict> =
            analysis.paths.iter().flat_map(|path| analysis.along(path)).collect();
        conflicts.sort_by(|a, b| b.weight.total_cmp(&a.weight).then(a.step.cmp(&b.step)));
        let mut taken = vec![0; trace.places.len()];
        conflicts.retain(|conflict| {
            let taken = &mut taken[trace.steps[conflict.step].place];
            *taken += 1;
            *taken <= MOST_PER_PLACE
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
            locks: vec![Vec::new(); steps],
            lists: vec![Vec::new(); steps],
            visits: Vec::new(),
            nestings: FxHashMap::default(),
        };
        for (index, step) in trace.steps.iter().enumerate() {
            analysis.paths[step.actor].push(index);
            analysis.joins[step.actor].extend((step.touch == Touch::Join).then_some(index));
        }
        analysis.list_visits();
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
                Touch::Swap | Touch::Count | Touch::Write => {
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
                if recent.iter().any(|earlier| self.is_second_visit(&conflict, earlier)) {
                    conflict.weight *= SECOND_VISIT;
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
        let conflicts =
            rivals.filter_map(|&rival| Some(Conflict { step, rival, weight: self.weigh(step, rival)? }));
        conflicts.min_by(|a, b| {
            b.weight.total_cmp(&a.weight).then(a.rival.abs_diff(step).cmp(&b.rival.abs_diff(step)))
        })
    }

    fn weigh(&self, index: usize, rival_index: usize) -> Option<f64> {
        let (step, rival) = (self.step(index), self.step(rival_index));
        let (first, second) = (index.min(rival_index), index.max(rival_index));
        if step.actor == rival.actor
            || (step.touch, rival.touch) == (Touch::Read, Touch::Read)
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
            Touch::Swap | Touch::Count => 2.0,
            Touch::Claim | Touch::Call | Touch::System | Touch::Join => 1.0,
        };
        let is_inverted =
            |outer| self.nestings.get(&(step.cells.start, outer)).is_some_and(|by| *by != step.actor);
        let factors = [
            (
                self.held_cells(index).any(|cell| self.held_cells(rival_index).any(|other| other == cell)),
                UNDER_ONE_LOCK,
            ),
            (self.is_joined(first, second), AFTER_A_JOIN),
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

    /// As when a thread acts on what it checked, or takes again a lock that it gave back.
    fn is_second_visit(&self, conflict: &Conflict, earlier: &Conflict) -> bool {
        let (step, before) = (self.step(conflict.step), self.step(earlier.step));
        let is_lock = |touch| touch == Touch::Claim;
        step.place != before.place
            && if is_lock(step.touch) && is_lock(before.touch) {
                step.cells == before.cells
            } else {
                !is_lock(before.touch)
                    && self.locks[earlier.step].is_empty()
                    && earlier.weight >= conflict.weight / SECOND_VISIT
                    && self.step(earlier.rival).actor == self.step(conflict.rival).actor
            }
    }

    fn window(&self, Conflict { step, rival, weight }: Conflict) -> Window {
        let rival_path = &self.paths[self.step(rival).actor];
        let own_places: FxHashSet<usize> =
            [step, rival].map(|step| self.step(step).place).into_iter().collect();
        let later = rival_path[rival_path.partition_point(|other| *other <= rival)..].iter().take(RECENT);
        let mut after_rival = later
            .filter(|next| self.locks[**next].is_empty() && !own_places.contains(&self.step(**next).place));
        let arrivals = &self.paths[self.step(step).actor];
        let repeats = |later: &usize| {
            self.step(*later).place == self.step(step).place && self.step(*later).is_last_seen
        };
        Window {
            at: self.point(step),
            repeats: arrivals.iter().any(repeats),
            rival: self.point(rival),
            before_rival: (rival < step)
                .then(|| self.point(self.locks[rival].first().copied().unwrap_or(rival))),
            after_rival: after_rival.next().map(|next| self.point(*next)),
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
