//! How often a thread may stop at a place.
//!
//! So that a loop costs little, a place that a thread has visited a few times rests until another thread
//! runs. The longer a study takes, the fewer visits that is.

use rustc_hash::FxHashMap;

/// Up to so many stops, a thread may visit each place so many times.
const ALLOWED: [(usize, u64); 2] = [(4_000, 32), (40_000, 4)];
/// Before a process has spawned, a stop counts as this many. Such stops only keep the count of arrivals.
const LONE_COST: usize = 8;
/// Locks get this many since the thread last came to new code, or what they guard would look unguarded.
const LOCK_VISITS: u64 = 8;
const MOST_WAKINGS: u32 = 64;

/// Places and actors go by their numbers in the trace.
#[derive(Default)]
pub struct Visits {
    stops: usize,
    lone_stops: usize,
    by_place_and_actor: FxHashMap<(usize, usize), Record>,
    /// For each place, the arrivals of all actors, and how often it was woken.
    places: FxHashMap<usize, (u64, u32)>,
    /// For each actor, how many places it has been to.
    progress: FxHashMap<usize, u64>,
}

#[derive(Default)]
struct Record {
    total: u64,
    /// Those before the process had spawned.
    lone: u64,
    /// Those since the actor's progress became what it is here.
    recent: (u64, u64),
    is_spent: bool,
}

#[derive(Default)]
pub struct Visit {
    pub nth: u64,
    pub nth_of_all: u64,
    pub is_last: bool,
}

impl Visits {
    pub fn count(&mut self, place: usize, actor: usize, is_lock: bool, is_alone: bool) -> Visit {
        let stops = if is_alone { self.lone_stops * LONE_COST } else { self.stops };
        let allowed = ALLOWED.iter().find(|(limit, _)| stops < *limit).map_or(1, |(_, visits)| *visits);
        *(if is_alone { &mut self.lone_stops } else { &mut self.stops }) += 1;

        let (record, progress) = (
            self.by_place_and_actor.entry((place, actor)).or_default(),
            self.progress.entry(actor).or_default(),
        );
        *progress += u64::from(record.total == 0);
        record.total += 1;
        record.lone += u64::from(is_alone);
        record.recent = (if record.recent.1 == *progress { record.recent.0 + 1 } else { 1 }, *progress);
        record.is_spent =
            record.total - record.lone >= allowed && (!is_lock || record.recent.0 >= LOCK_VISITS);

        let (arrivals, _) = self.places.entry(place).or_default();
        *arrivals += 1;
        let is_last = if is_alone { record.lone >= allowed } else { record.is_spent };
        Visit { nth: record.total, nth_of_all: *arrivals, is_last }
    }

    /// Whether a resting place is to wake for `actor`, or with `None` for whoever comes.
    pub fn wakes(&mut self, place: usize, actor: Option<usize>) -> bool {
        let record = actor.and_then(|actor| self.by_place_and_actor.get(&(place, actor)));
        let (_, wakings) = self.places.entry(place).or_default();
        let wakes = *wakings < MOST_WAKINGS && !record.is_some_and(|record| record.is_spent);
        *wakings += u32::from(wakes);
        wakes
    }
}
