//! The changes to one file's content since its last sync, each with the bytes that it replaced.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use orchestrator_core::{Dice, Op};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::pages::Pages;
use super::spill::{Extent, Spill};
use super::{PAGE, Tick};
use crate::caller::Caller;
use crate::descriptors::Descriptor;
use crate::inode::Inode;
use crate::sys;

/// A file's history holds every version of every byte until it has this much of them.
const ALL_VERSIONS: u64 = 4 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Write,
    Truncate,
    Fallocate,
    /// A piece of the data that the following truncate or fallocate takes away.
    Saved,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Change {
    pub tick: Tick,
    /// What was written, or cleared.
    pub start: u64,
    pub end: u64,
    pub old_size: u64,
    pub new_size: u64,
    pub caller: Caller,
    kind: u32,
    /// How many replaced bytes are kept, from `start` on. Any others were zeros, or beyond the end.
    before: u32,
    /// It replaced zeros, which may have been a hole.
    on_zeros: u32,
}

impl Change {
    pub fn new(tick: Tick, caller: Caller, kind: Kind, range: Range<u64>, sizes: (u64, u64)) -> Self {
        let (Range { start, end }, (old_size, new_size)) = (range, sizes);
        Self { tick, start, end, old_size, new_size, caller, kind: kind as u32, before: 0, on_zeros: 0 }
    }

    pub fn kind(&self) -> Kind {
        [Kind::Write, Kind::Truncate, Kind::Fallocate, Kind::Saved][self.kind as usize]
    }

    pub fn op(&self) -> Op {
        match self.kind() {
            Kind::Write => Op::Write,
            Kind::Fallocate => Op::Fallocate,
            Kind::Truncate | Kind::Saved => Op::Truncate,
        }
    }

    pub fn reshapes(&self) -> bool {
        matches!(self.kind(), Kind::Truncate | Kind::Fallocate)
    }

    /// Whether it changes the size or may need new blocks, which only the journal makes durable.
    pub fn needs_journal(&self) -> bool {
        self.kind() != Kind::Write || self.new_size > self.old_size || self.on_zeros != 0
    }

    /// The same for this change in every run of a program that does the same.
    pub fn mark(&self) -> u64 {
        Dice::new(self.tick).fork(self.start).fork(self.end).fork(self.kind.into()).roll()
    }
}

#[derive(Default)]
struct Batch {
    changes: Vec<Change>,
    /// The replaced bytes of all these changes, in their order.
    before: Vec<u8>,
}

struct Spilled {
    extent: Extent,
    changes: usize,
    before: usize,
}

pub struct History {
    pub inode: Arc<Inode>,
    pub first_tick: Tick,
    pub synced_size: u64,
    pub last_tick: Tick,
    spilled: Vec<Spilled>,
    recent: Batch,
    /// How many replaced bytes it holds.
    replaced: u64,
    /// The pages that their last change filled.
    filled: Pages,
}

impl History {
    pub fn new(inode: &Arc<Inode>, first_tick: Tick, synced_size: u64) -> Self {
        let (inode, (recent, filled)) = (Arc::clone(inode), Default::default());
        Self {
            inode,
            first_tick,
            synced_size,
            last_tick: 0,
            spilled: Vec::new(),
            recent,
            replaced: 0,
            filled,
        }
    }

    /// Whether a write can count as part of the earlier ones that filled its pages, and be lost or kept
    /// with them. A file that is overwritten for hours then needs no more room than its own size.
    pub fn absorbs(&self, write: &Range<u64>) -> bool {
        self.replaced >= ALL_VERSIONS && self.filled.cover(write)
    }

    /// What to note for an overwrite, so that later ones can be absorbed: by then, whole pages.
    pub fn widened(&self, write: &Range<u64>, size: u64) -> Range<u64> {
        if self.replaced < ALL_VERSIONS || write.end > size {
            return write.clone();
        }
        write.start - write.start % PAGE..write.end.next_multiple_of(PAGE).min(size)
    }

    /// Keeps what the next change will replace. Returns its length.
    pub fn read_before(&mut self, file: &Descriptor, range: Range<u64>) -> nix::Result<usize> {
        match range.end.saturating_sub(range.start) as usize {
            0 => Ok(0),
            length => sys::read_into(&mut self.recent.before, file, range.start, length),
        }
    }

    pub fn forget_before(&mut self, length: usize) {
        self.recent.before.truncate(self.recent.before.len() - length);
    }

    /// Returns the memory that it takes.
    pub fn push(&mut self, change: Change, mut before: usize) -> usize {
        let replaced = &self.recent.before[self.recent.before.len() - before..];
        let (head, pages) = replaced.split_at(before.min((PAGE - change.start % PAGE) as usize));
        let is_zeros = |page: &[u8]| !page.is_empty() && *page == [0; PAGE as usize][..page.len()];
        let on_zeros = is_zeros(head) || pages.chunks(PAGE as usize).any(is_zeros);
        // Preallocated files are common, and zeros need no keeping.
        if on_zeros && replaced.chunks(PAGE as usize).all(is_zeros) {
            self.forget_before(std::mem::take(&mut before));
        }
        self.recent.changes.push(Change { before: before as u32, on_zeros: on_zeros.into(), ..change });
        self.last_tick = change.tick;
        self.replaced += before as u64;
        match change.kind() {
            Kind::Write => self.filled.replace(change.start..change.end),
            _ => self.filled = Pages::default(),
        }
        size_of::<Change>() + before
    }

    pub fn changes(&self) -> u64 {
        (self.spilled.iter().map(|spilled| spilled.changes).sum::<usize>() + self.recent.changes.len()) as u64
    }

    pub fn buffered(&self) -> usize {
        self.recent.changes.as_bytes().len() + self.recent.before.len()
    }

    /// Returns the memory that it gave up.
    pub fn spill(&mut self, spill: &mut Spill) -> usize {
        let (freed, Batch { changes, before }) = (self.buffered(), &self.recent);
        let stored = (freed > 0).then(|| spill.store([changes.as_bytes(), before])).flatten();
        let Some(extent) = stored else { return 0 };
        self.spilled.push(Spilled { extent, changes: changes.len(), before: before.len() });
        self.recent = Batch::default();
        freed
    }

    /// Returns the time of the last change.
    pub fn discard(self, spill: &mut Spill) -> Tick {
        if !self.spilled.is_empty() {
            spill.free(self.spilled.into_iter().map(|spilled| spilled.extent));
        }
        self.last_tick
    }

    /// Its changes and the sectors that they cover, added up. `None` once some have been spilled.
    pub fn sectors(&self) -> Option<u64> {
        let writes = self.recent.changes.iter().filter(|change| !change.reshapes());
        let sectors = writes.map(|change| (change.end - change.start) / super::SECTOR).sum::<u64>();
        self.spilled.is_empty().then_some(sectors + self.recent.changes.len() as u64)
    }

    pub fn oldest_first(&self, spill: &Spill, mut visit: impl FnMut(&Change)) -> io::Result<()> {
        for spilled in &self.spilled {
            spilled.changes(spill)?.iter().for_each(&mut visit);
        }
        self.recent.changes.iter().for_each(visit);
        Ok(())
    }

    /// Gives each change with the bytes that it replaced.
    pub fn newest_first(&self, spill: &Spill, mut visit: impl FnMut(&Change, &[u8])) -> io::Result<()> {
        let mut walk = |batch: &Batch| {
            let mut rest = &batch.before[..];
            for change in batch.changes.iter().rev() {
                let (earlier, before) = rest.split_at(rest.len() - change.before as usize);
                visit(change, before);
                rest = earlier;
            }
        };
        walk(&self.recent);
        for spilled in self.spilled.iter().rev() {
            let (changes, mut before) = (spilled.changes(spill)?, vec![0; spilled.before]);
            spill.load(&spilled.extent, changes.as_bytes().len(), &mut before)?;
            walk(&Batch { changes, before });
        }
        Ok(())
    }
}

impl Spilled {
    fn changes(&self, spill: &Spill) -> io::Result<Vec<Change>> {
        let mut changes = vec![Change::new_zeroed(); self.changes];
        spill.load(&self.extent, 0, changes.as_mut_bytes()).map(|()| changes)
    }
}
