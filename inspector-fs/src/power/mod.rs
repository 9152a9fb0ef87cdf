//! What is not yet durable, and what a power cut makes of it. docs/power-loss.md states the models.
//!
//! The backing folder always holds what the program sees. Beside it stands what is needed to go back:
//! the [`Journal`] for names and attributes, and a [`History`] for each file's content. A clock that
//! ticks at each change orders them all.

mod cut;
mod fate;
mod history;
mod journal;
mod losses;
mod pages;
mod spill;
mod undo;

use std::ops::Range;
use std::sync::Arc;

use nix::Result;
use orchestrator_core::{Op, named_enum};
use rustc_hash::FxHashMap;

pub use cut::{Cut, Timing};
pub use journal::{Edit, Permissions};
pub use losses::{Loss, Losses};
pub use spill::Spill;
pub use undo::Stale;

use self::history::{Change, History, Kind};
use self::journal::{Entry, Journal};
use crate::caller::Caller;
use crate::descriptors::{self, Descriptor};
use crate::inode::{Id, Inode, Slot};
use crate::sys;

/// What a disk writes at once.
pub const SECTOR: u64 = 512;
/// What the kernel writes back at once.
const PAGE: u64 = 4096;
/// Past this many unsynced files and names, the oldest are written back, as a kernel would long have done.
const MOST_TRACKED: usize = 100_000;
const COMMITTED_AT_ONCE: usize = 32;
/// Histories move to the spill file once they take this much memory between them.
const MOST_BUFFERED: usize = 32 << 20;
const LARGEST_BATCH: usize = 256 << 10;

named_enum! {
    /// Which states a power cut may leave.
    #[derive(Default)]
    Model {
        /// Only what a journaling file system can really leave.
        #[default]
        Linux = "linux",
        /// Nothing is ordered but by a sync.
        Posix = "posix",
    }
}

/// The time of a change, counted from 1.
type Tick = u64;

pub struct Unsynced {
    model: Model,
    clock: Tick,
    journal: Journal,
    histories: FxHashMap<Id, History>,
    spill: Spill,
    /// The changes in all histories, and the memory that they take.
    changes: u64,
    buffered: usize,
    /// Deleted files stay open, and on the disk, until their deletion is durable. Each has its size.
    deleted: FxHashMap<Id, u64>,
    deleted_bytes: u64,
    most_deleted_bytes: u64,
    /// A limit was reached, so older changes can no longer be lost.
    overflowed: bool,
    /// The sum of the marks of all changes so far.
    pub fingerprint: u64,
}

impl Unsynced {
    pub fn new(model: Model, spill: Spill, most_deleted_bytes: u64) -> Self {
        Self {
            model,
            clock: 0,
            journal: Journal::default(),
            histories: FxHashMap::default(),
            spill,
            changes: 0,
            buffered: 0,
            deleted: FxHashMap::default(),
            deleted_bytes: 0,
            most_deleted_bytes,
            overflowed: false,
            fingerprint: 0,
        }
    }

    /// Notes a change of a name or an attribute, which has just happened.
    pub fn note(&mut self, caller: Caller, op: Op, inode: &Arc<Inode>, edit: Edit) {
        self.clock += 1;
        let entry = Entry { tick: self.clock, caller, op, inode: Arc::clone(inode), edit };
        self.fingerprint = self.fingerprint.wrapping_add(entry.mark());
        self.journal.push(entry);
        self.keep_within_limits();
    }

    /// Calls `write`, which writes at most `range` of a file that is `size` bytes long.
    pub fn write(
        &mut self,
        caller: Caller,
        (inode, file): (&Arc<Inode>, &Descriptor),
        size: u64,
        range: Range<u64>,
        write: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        let tick = self.clock + 1;
        let history = self.histories.entry(inode.id).or_insert_with(|| History::new(inode, tick, size));
        if history.absorbs(&range) {
            (self.clock, history.last_tick) = (tick, tick);
            let change = Change::new(tick, caller, Kind::Write, range, (size, size));
            self.fingerprint = self.fingerprint.wrapping_add(change.mark());
            return write();
        }
        let noted = history.widened(&range, size);
        let before = history.read_before(file, noted.start..noted.end.min(size))?;
        let written = write().inspect_err(|_| history.forget_before(before))?;
        let range = if range.end <= size { noted } else { range.start..range.start + written as u64 };
        let sizes = (size, size.max(range.end));
        self.record(inode, Change::new(tick, caller, Kind::Write, range, sizes), before);
        self.keep_within_limits();
        Ok(written)
    }

    /// Calls `reshape`, which may change a file's size and takes away its data in `cleared`.
    pub fn reshape(
        &mut self,
        caller: Caller,
        op: Op,
        (inode, file): (&Arc<Inode>, &Descriptor),
        cleared: Range<u64>,
        reshape: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (tick, (old_size, _)) = (self.clock + 1, sys::size_and_mode(file)?);
        let mut all_saved = true;
        for piece in sys::data_in(file, cleared.start..cleared.end.min(old_size), LARGEST_BATCH as u64) {
            let history =
                self.histories.entry(inode.id).or_insert_with(|| History::new(inode, tick, old_size));
            let before = history.read_before(file, piece.clone())?;
            self.record(inode, Change::new(tick, caller, Kind::Saved, piece, (old_size, old_size)), before);
            if self.spill.is_full() {
                all_saved = false;
                break;
            }
        }
        let result = reshape();
        let (new_size, _) = sys::size_and_mode(file)?;
        let cleared = cleared.start..cleared.end.min(old_size).max(cleared.start);
        if result.is_ok() && all_saved && (new_size != old_size || !cleared.is_empty()) {
            self.histories.entry(inode.id).or_insert_with(|| History::new(inode, tick, old_size));
            let kind = if op == Op::Truncate { Kind::Truncate } else { Kind::Fallocate };
            self.record(inode, Change::new(tick, caller, kind, cleared, (old_size, new_size)), 0);
        }
        self.keep_within_limits();
        result
    }

    fn record(&mut self, inode: &Inode, change: Change, before: usize) {
        self.clock = change.tick;
        self.fingerprint = self.fingerprint.wrapping_add(change.mark());
        let Some(history) = self.histories.get_mut(&inode.id) else { return };
        self.changes += 1;
        self.buffered += history.push(change, before);
        if history.buffered() >= LARGEST_BATCH {
            self.buffered -= history.spill(&mut self.spill);
        }
        if self.buffered >= MOST_BUFFERED {
            self.buffered -= self.histories.values_mut().map(|all| all.spill(&mut self.spill)).sum::<usize>();
        }
    }

    fn keep_within_limits(&mut self) {
        while self.is_over_limit() {
            if self.spill.is_full() || self.journal.len() == 0 {
                return self.overflow();
            }
            // The latest changes are the ones that a cut should still be able to lose.
            let oldest = self.journal.commit_oldest(COMMITTED_AT_ONCE);
            self.release(oldest);
            self.overflowed = true;
        }
    }

    fn is_over_limit(&self) -> bool {
        self.journal.len() + self.histories.len() > MOST_TRACKED
            || self.spill.is_full()
            || self.deleted_bytes > self.most_deleted_bytes
            || (!self.deleted.is_empty() && !descriptors::suffice_for(self.deleted.len()))
    }

    pub fn overflow(&mut self) {
        self.sync_all();
        self.overflowed = true;
    }

    pub fn takes_room(&self) -> bool {
        self.deleted_bytes > 0 || !self.spill.is_empty()
    }

    pub fn count(&self) -> u64 {
        self.changes + self.journal.len() as u64
    }

    /// Where content or a name has changed.
    pub fn paths(&self) -> impl Iterator<Item = String> {
        let names = self.journal.entries.iter().flat_map(Entry::slots).map(Slot::path);
        self.histories.values().map(|history| history.inode.path()).chain(names)
    }

    /// fsync(2) of a file or a folder.
    pub fn sync(&mut self, inode: &Inode) {
        let last_change = self.drop_history(inode.id);
        let durable = match self.model {
            Model::Linux => self.journal.commit_through(inode.id, last_change),
            Model::Posix => self.journal.commit_only(inode.id, self.clock),
        };
        self.release(durable);
    }

    pub fn sync_all(&mut self) {
        self.journal = Journal::default();
        self.histories = FxHashMap::default();
        self.spill.clear();
        self.deleted.clear();
        (self.changes, self.buffered, self.deleted_bytes, self.overflowed) = (0, 0, 0, false);
    }

    fn release(&mut self, durable: Vec<Entry>) {
        let deleted: Vec<_> = durable
            .iter()
            .flat_map(Entry::files)
            .filter(|file| self.deleted.contains_key(&file.id))
            .cloned()
            .collect();
        drop(durable);
        deleted.into_iter().for_each(|file| self.drop_if_unreachable(file));
    }

    /// Is told when the kernel is done with a file.
    pub fn let_go(&mut self, inode: Arc<Inode>) {
        if inode.is_nameless() {
            let stat = inode.stat().ok().filter(|stat| stat.stx_nlink == 0);
            let bytes = stat.map_or(0, |stat| stat.stx_blocks * 512);
            self.deleted_bytes += bytes;
            self.deleted_bytes -= self.deleted.insert(inode.id, bytes).unwrap_or(0);
            self.drop_if_unreachable(inode);
            self.keep_within_limits();
        }
    }

    fn drop_if_unreachable(&mut self, inode: Arc<Inode>) {
        // A history holds a reference too. It must stay if the file has a name that is not known here.
        let has_history = self.histories.contains_key(&inode.id);
        if Arc::strong_count(&inode) == 1 + usize::from(has_history) && (!has_history || inode.is_gone()) {
            self.drop_history(inode.id);
            self.deleted_bytes -= self.deleted.remove(&inode.id).unwrap_or(0);
        }
    }

    /// Returns the time of its last change.
    fn drop_history(&mut self, file: Id) -> Tick {
        let Some(history) = self.histories.remove(&file) else { return 0 };
        self.changes -= history.changes();
        self.buffered -= history.buffered();
        history.discard(&mut self.spill)
    }
}
