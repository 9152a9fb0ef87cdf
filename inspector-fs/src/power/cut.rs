//! A power cut: which changes it loses.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use orchestrator_core::{Dice, Keep, Shape, stable_path};
use rustc_hash::{FxHashMap, FxHashSet};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::fate::{NOW, Sectors, Wish, any_time};
use super::history::{Change, History, Kind};
use super::journal::Entry;
use super::losses::Losses;
use super::undo::{Stale, Undo};
use super::{Model, PAGE, SECTOR, Tick, Unsynced};
use crate::inode::{Id, Inode};
use crate::tree::Tree;

/// Up to this many unsynced sectors and changes, comparing many cuts takes about a millisecond.
const FEW: u64 = 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Timing {
    /// The cut interrupts the program, an instant after its last change.
    Sudden,
    /// The program has been at rest.
    Later,
}

#[derive(Clone, Copy)]
pub struct Cut {
    pub keep: Keep,
    pub timing: Timing,
}

/// One step back from what the program sees to what is on the disk. Contents come before names.
pub enum Step<'a> {
    /// Starts a file whose content is affected.
    File {
        inode: &'a Arc<Inode>,
        synced_size: u64,
        size: u64,
    },
    Content {
        change: &'a Change,
        lost: &'a [Range<u64>],
        before: &'a [u8],
    },
    Entry(&'a Entry),
}

impl Unsynced {
    /// Cuts the power. What is left is durable.
    pub fn cut(&mut self, tree: &mut Tree, cut: Cut) -> io::Result<(Losses, Stale)> {
        let losses = self.preview(cut)?;
        let disorderly = matches!(cut.keep.shape, Shape::Reorder | Shape::Torn | Shape::Length);
        let mut undo = Undo::new(tree, disorderly && self.model == Model::Posix);
        self.walk(cut, |step| undo.take(&step))?;
        self.fingerprint = losses.fingerprint;
        self.sync_all();
        let (stale, failures) = undo.finish();
        Ok((Losses { failures, ..losses }, stale))
    }

    /// What a cut would lose.
    pub fn preview(&mut self, cut: Cut) -> io::Result<Losses> {
        let mut losses = Losses { overflowed: self.overflowed, ..Losses::default() };
        losses.fingerprint = self.foresee(cut, |step| losses.add(step))?;
        Ok(losses.in_order())
    }

    /// A failed sync drops the file's dirty pages. Its length is the journal's matter, and stays.
    pub fn lose_dirty_pages(&mut self, tree: &mut Tree, inode: &Inode) -> io::Result<Stale> {
        let mut undo = Undo::new(tree, false);
        if let Some(history) = self.histories.get(&inode.id) {
            self.walk_file(history, Wish::at(0, NOW), NOW, &mut |step| undo.take(&step))?;
            self.sync(inode);
        }
        Ok(undo.finish().0)
    }

    pub fn is_small(&self) -> bool {
        let sectors = self.histories.values().take(FEW as usize).map(History::sectors).sum::<Option<u64>>();
        sectors.is_some_and(|sectors| sectors + 8 * (self.journal.len() + self.histories.len()) as u64 <= FEW)
    }

    /// Shows `visit` what a cut would lose, and names the state that it would leave. The name is equal
    /// for cuts that keep the same changes, even at different times and in different runs.
    pub fn foresee(&mut self, cut: Cut, mut visit: impl FnMut(&Step<'_>)) -> io::Result<u64> {
        let durable = self.journal.settle();
        self.release(durable);
        let (mut fingerprint, mut file_size) = (self.fingerprint, 0);
        self.walk(cut, |step| {
            visit(&step);
            let (whole, left) = match step {
                Step::File { size, .. } => return file_size = size,
                Step::Entry(entry) => (entry.mark(), 0),
                Step::Content { change, lost, .. } => (change.mark(), mark_of_rest(change, lost, file_size)),
            };
            fingerprint = fingerprint.wrapping_sub(whole).wrapping_add(left);
        })?;
        Ok(fingerprint)
    }

    fn walk(&self, cut: Cut, mut visit: impl FnMut(Step<'_>)) -> io::Result<()> {
        if cut.keep.shape == Shape::All {
            return Ok(());
        }
        let dice = &mut Dice::new(cut.keep.seed);
        let journal = self.journal_time(cut.keep, dice).max(self.journal.committed);
        let lost = self.lost_entries(cut.keep, journal, dice);
        let unborn: FxHashSet<Id> = lost.iter().filter_map(|entry| entry.creates()).collect();
        let revived: FxHashSet<Id> = lost.iter().filter_map(|entry| Some(entry.deleted()?.id)).collect();

        let mut histories: Vec<&History> = self.histories.values().collect();
        histories.sort_by_key(|history| history.first_tick);
        // A file's dice depend on its name, so that other files coming and going leave them alone.
        let mut namesakes = FxHashMap::<u64, u64>::default();
        for history in histories {
            let inode = &history.inode;
            let name = xxh3_64_with_seed(stable_path(&inode.path()).as_bytes(), cut.keep.seed);
            let rank = *namesakes.entry(name).and_modify(|rank| *rank += 1).or_default();
            if unborn.contains(&inode.id) {
                self.walk_file(history, Wish::at(0, 0), 0, &mut visit)?;
            } else if !inode.is_gone() || revived.contains(&inode.id) {
                let wish = self.wish(history, cut, &mut Dice::new(name).fork(rank))?;
                self.walk_file(history, wish, journal, &mut visit)?;
            }
        }
        lost.into_iter().rev().for_each(|entry| visit(Step::Entry(entry)));
        Ok(())
    }

    fn walk_file(
        &self,
        history: &History,
        wish: Wish,
        journal: Tick,
        visit: &mut impl FnMut(Step<'_>),
    ) -> io::Result<()> {
        let mut fate = wish.resolve(history, &self.spill, self.model, journal)?;
        let (mut lost, mut announced) = (Vec::new(), false);
        history.newest_first(&self.spill, |change, before| {
            if fate.judge(change, &mut lost) {
                if !std::mem::replace(&mut announced, true) {
                    visit(Step::File {
                        inode: &history.inode,
                        synced_size: history.synced_size,
                        size: fate.size,
                    });
                }
                visit(Step::Content { change, lost: &lost, before });
            }
        })
    }

    /// How far the journal reached the disk.
    fn journal_time(&self, keep: Keep, dice: &mut Dice) -> Tick {
        match keep.shape {
            Shape::None => 0,
            Shape::Prefix => self.before_last(keep.seed),
            Shape::Reorder if self.model == Model::Linux && dice.chance(0.5) => {
                let oldest =
                    self.journal.entries.front().map_or(self.journal.committed, |entry| entry.tick - 1);
                oldest + dice.below(self.clock + 1 - oldest)
            }
            _ => NOW,
        }
    }

    fn before_last(&self, changes: u64) -> Tick {
        self.clock.saturating_sub(changes)
    }

    /// Oldest first.
    fn lost_entries(&self, keep: Keep, journal: Tick, dice: &mut Dice) -> Vec<&Entry> {
        if self.model == Model::Linux {
            return self.journal.entries.iter().filter(|entry| entry.tick > journal).collect();
        }
        let share = if keep.shape == Shape::Reorder { dice.unit() / 2.0 } else { 0.0 };
        self.journal.with_dependents(|entry| entry.tick > journal || dice.chance(share))
    }

    fn wish(&self, history: &History, Cut { keep, timing }: Cut, dice: &mut Dice) -> io::Result<Wish> {
        let (since, now) = (history.first_tick, self.clock);
        let mut wish = match keep.shape {
            Shape::None => Wish::at(0, 0),
            Shape::All => Wish::at(NOW, NOW),
            Shape::Prefix => Wish::at(self.before_last(keep.seed), self.before_last(keep.seed)),
            Shape::Length => Wish::at(0, NOW),
            Shape::Data => Wish::at(NOW, 0),
            Shape::Torn => {
                let sectors = Sectors::torn(history, &self.spill, dice)?;
                let careful_append = match sectors {
                    Sectors::Torn { tick, .. } if dice.chance(0.5) => tick,
                    _ => 0,
                };
                Wish { sectors, size_at: NOW, careful_append }
            }
            Shape::Reorder if dice.chance(0.5) => {
                let time = any_time(dice, since, now);
                Wish::at(time, time)
            }
            Shape::Reorder => {
                let unit = if self.model == Model::Linux { PAGE } else { SECTOR };
                let sectors = Sectors::Scattered { seed: dice.roll(), unit, since, now };
                let size_at = if dice.chance(0.5) { NOW } else { any_time(dice, since, now) };
                Wish { sectors, size_at, careful_append: 0 }
            }
        };
        // A length gets ahead of its data through a commit of the journal, which needs time or a cause.
        if self.model == Model::Linux && timing == Timing::Sudden && history.last_tick == now {
            wish.careful_append = now;
        }
        Ok(wish)
    }
}

/// 0 if nothing is left of the change, not even the length that it gave the file.
fn mark_of_rest(change: &Change, lost: &[Range<u64>], file_size: u64) -> u64 {
    let grown = file_size.clamp(change.old_size, change.new_size.max(change.old_size)) - change.old_size;
    let all_lost = matches!(lost, [only] if *only == (change.start..change.end));
    if change.reshapes() || (all_lost && (grown == 0 || change.kind() == Kind::Saved)) {
        return 0;
    }
    lost.iter()
        .fold(Dice::new(change.mark()).fork(grown), |dice, range| dice.fork(range.start).fork(range.end))
        .roll()
}
