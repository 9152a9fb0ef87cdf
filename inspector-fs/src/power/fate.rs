//! What a cut leaves of one file.
//!
//! The kernel writes pages back whenever it likes. So each sector on the disk holds what it held in
//! memory at some time since the last sync, and the size is that of some time too. A fate is these times.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use orchestrator_core::Dice;

use super::history::{Change, History, Kind};
use super::spill::Spill;
use super::{Model, PAGE, SECTOR, Tick};

pub const NOW: Tick = Tick::MAX;

/// When each sector was last written back.
#[derive(Clone, Copy)]
pub enum Sectors {
    At(Tick),
    /// Each block of `unit` bytes at a time of its own, up to `now`.
    Scattered {
        seed: u64,
        unit: u64,
        since: Tick,
        now: Tick,
    },
    /// Of the write at `tick`, only the sectors on one side of `split` were written.
    Torn {
        tick: Tick,
        split: u64,
        keeps_head: bool,
    },
}

impl Sectors {
    /// Tears the last write that can be torn.
    pub fn torn(history: &History, spill: &Spill, dice: &mut Dice) -> io::Result<Self> {
        let mut last = None;
        history.oldest_first(spill, |change| {
            let boundaries = change.start / SECTOR + 1..change.end.div_ceil(SECTOR);
            if change.kind() == Kind::Write && !boundaries.is_empty() {
                last = Some((change.tick, boundaries));
            }
        })?;
        Ok(last.map_or(Self::At(NOW), |(tick, boundaries)| {
            let split = (boundaries.start + dice.below(boundaries.end - boundaries.start)) * SECTOR;
            Self::Torn { tick, split, keeps_head: dice.chance(0.75) }
        }))
    }

    /// The time of the sector at `offset`, and where the next with another time may start.
    fn at(&self, offset: u64) -> (Tick, u64) {
        match *self {
            Self::At(tick) => (tick, u64::MAX),
            Self::Scattered { seed, unit, since, now } => {
                let tick = any_time(&mut Dice::new(seed).fork(offset / unit), since, now);
                (tick, (offset / unit + 1) * unit)
            }
            Self::Torn { tick, split, keeps_head } => {
                let in_head = offset < split;
                (if in_head == keeps_head { NOW } else { tick - 1 }, if in_head { split } else { u64::MAX })
            }
        }
    }
}

/// Before the first change, after the last, or in between, each as likely.
pub fn any_time(dice: &mut Dice, first: Tick, last: Tick) -> Tick {
    [0, NOW, first + dice.below((last + 1).saturating_sub(first))][dice.below(3) as usize]
}

/// What a cut would like to leave. [`Self::resolve`] makes it something that the model allows.
pub struct Wish {
    pub sectors: Sectors,
    pub size_at: Tick,
    /// The write whose length must not get ahead of its data, if any.
    pub careful_append: Tick,
}

pub struct Fate {
    pub size: u64,
    sectors: Sectors,
    /// Truncates and fallocates up to this time are kept.
    reshaped_at: Tick,
    /// All from this time on is lost, since it builds on something that the journal lost.
    ceiling: Tick,
    /// In the walk back: where kept truncates and holes have removed what earlier changes did, as
    /// starts and ends that do not overlap.
    cleared: BTreeMap<u64, u64>,
}

impl Wish {
    pub fn at(sectors: Tick, size_at: Tick) -> Self {
        Self { sectors: Sectors::At(sectors), size_at, careful_append: 0 }
    }

    pub fn resolve(
        mut self,
        history: &History,
        spill: &Spill,
        model: Model,
        journal: Tick,
    ) -> io::Result<Fate> {
        let (reshaped_at, unit) =
            if model == Model::Linux { (journal, PAGE) } else { (self.size_at, SECTOR) };
        let (size, sectors) = (history.synced_size, self.sectors);
        let mut fate = Fate { size, sectors, reshaped_at, ceiling: NOW, cleared: BTreeMap::new() };
        history.oldest_first(spill, |change| {
            if model == Model::Linux && change.tick > journal && change.needs_journal() {
                fate.ceiling = fate.ceiling.min(change.tick);
            }
            let known_until = if change.reshapes() { reshaped_at } else { self.size_at };
            if change.tick >= fate.ceiling || change.tick > known_until || change.kind() == Kind::Saved {
                return;
            }
            fate.size = change.new_size;
            let appended = change.old_size.max(change.start)..change.end;
            let gap = (change.tick == self.careful_append).then(|| fate.missed(change, appended).next());
            if let Some(gap) = gap.flatten() {
                fate.size = change.old_size.max(gap.start - gap.start % unit);
                self.size_at = change.tick;
            }
        })?;
        Ok(fate)
    }
}

impl Fate {
    /// The parts of `range` in which `change` did not reach the disk.
    fn missed(&self, change: &Change, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let (tick, mut start) = (change.tick, range.start);
        let runs = std::iter::from_fn(move || {
            let (written_back, next) = self.sectors.at(start);
            let run = std::mem::replace(&mut start, next.min(range.end))..start;
            (!run.is_empty()).then_some((run, written_back))
        });
        runs.filter(move |(_, written_back)| tick > *written_back || tick >= self.ceiling).map(|(run, _)| run)
    }

    /// Is given every change, newest first, and puts in `lost` what is lost of it. Returns whether
    /// anything is: a truncate that made the file longer has no bytes to lose.
    pub fn judge(&mut self, change: &Change, lost: &mut Vec<Range<u64>>) -> bool {
        lost.clear();
        if change.reshapes() {
            let kept = change.tick <= self.reshaped_at && change.tick < self.ceiling;
            if kept {
                self.clear(change.start..if change.kind() == Kind::Truncate { u64::MAX } else { change.end });
            }
            return !kept;
        }
        for Range { start, end } in self.uncleared(change.start..change.end) {
            let inside = start..end.min(self.size).max(start);
            let cut_off =
                Some(inside.end..end).filter(|range| !range.is_empty() && change.kind() == Kind::Write);
            for range in self.missed(change, inside).chain(cut_off) {
                match lost.last_mut() {
                    Some(last) if last.end == range.start => last.end = range.end,
                    _ => lost.push(range),
                }
            }
        }
        !lost.is_empty()
    }

    fn clear(&mut self, range: Range<u64>) {
        let new: Vec<_> = self.uncleared(range).map(|part| (part.start, part.end)).collect();
        self.cleared.extend(new);
    }

    fn uncleared(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let before = self.cleared.range(..range.start).next_back();
        let mut start = before.map_or(range.start, |(_, end)| range.start.max(*end));
        let within = self.cleared.range(range.clone()).map(|(start, end)| (*start, *end));
        let gaps = within
            .chain([(range.end, range.end)])
            .map(move |(from, to)| std::mem::replace(&mut start, to)..from);
        gaps.filter(|gap| !gap.is_empty())
    }
}
