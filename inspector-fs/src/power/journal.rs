//! The changes of names and attributes that are not yet durable, in their order.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use fuser::FileType;
use nix::sys::stat::Mode;
use orchestrator_core::{Dice, Op};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Tick;
use crate::caller::Caller;
use crate::inode::{Id, Inode, Slot};
use crate::sys::Stat;

pub struct Entry {
    pub tick: Tick,
    pub caller: Caller,
    pub op: Op,
    pub inode: Arc<Inode>,
    pub edit: Edit,
}

/// With what is needed to undo it.
pub enum Edit {
    /// `first` if the file had no other name.
    Add {
        slot: Slot,
        first: bool,
    },
    Remove(Slot),
    Rename {
        from: Slot,
        to: Slot,
        replaced: Option<Arc<Inode>>,
    },
    Exchange {
        from: Slot,
        to: Slot,
        other: Arc<Inode>,
    },
    Permissions(Permissions),
    /// An access list changes the mode too.
    Xattr {
        name: OsString,
        before: Option<Vec<u8>>,
        permissions: Permissions,
    },
}

#[derive(Clone, Copy)]
pub struct Permissions {
    pub uid: u32,
    pub gid: u32,
    pub mode: Mode,
}

impl Permissions {
    pub fn of(stat: &Stat) -> Self {
        Self { uid: stat.stx_uid, gid: stat.stx_gid, mode: stat.mode() }
    }
}

impl Entry {
    pub fn slots(&self) -> impl Iterator<Item = &Slot> {
        let slots = match &self.edit {
            Edit::Add { slot, .. } | Edit::Remove(slot) => [Some(slot), None],
            Edit::Rename { from, to, .. } | Edit::Exchange { from, to, .. } => [Some(from), Some(to)],
            Edit::Permissions(_) | Edit::Xattr { .. } => [None, None],
        };
        slots.into_iter().flatten()
    }

    /// The files whose names or attributes it changes.
    pub fn files(&self) -> impl Iterator<Item = &Arc<Inode>> {
        let other = match &self.edit {
            Edit::Rename { replaced, .. } => replaced.as_ref(),
            Edit::Exchange { other, .. } => Some(other),
            _ => None,
        };
        [&self.inode].into_iter().chain(other)
    }

    /// What POSIX has to be synced for it to last: a name's folder, or an attribute's file.
    fn homes(&self) -> impl Iterator<Item = Id> {
        let own = self.slots().next().is_none().then_some(self.inode.id);
        self.slots().map(|slot| slot.folder.id).chain(own)
    }

    pub fn creates(&self) -> Option<Id> {
        matches!(self.edit, Edit::Add { first: true, .. }).then_some(self.inode.id)
    }

    /// The file that it took a name from, without giving it another.
    pub fn deleted(&self) -> Option<&Arc<Inode>> {
        match &self.edit {
            Edit::Remove(_) => Some(&self.inode),
            Edit::Rename { replaced, .. } => replaced.as_ref(),
            _ => None,
        }
    }

    /// The same for this entry in every run of a program that does the same.
    pub fn mark(&self) -> u64 {
        Dice::new(self.tick).fork(self.op as u64).roll()
    }

    fn parts_read(&self) -> impl Iterator<Item = Part<'_>> {
        self.homes().map(Part::Links)
    }

    fn parts_written(&self) -> Vec<Part<'_>> {
        let mut parts: Vec<_> = self.slots().map(|slot| Part::Name(slot.folder.id, &slot.name)).collect();
        match parts.len() {
            0 => return vec![Part::Attributes(self.inode.id)],
            2 if self.files().any(|file| file.kind == FileType::Directory) => parts.push(Part::Nesting),
            _ => {}
        }
        parts.extend(self.files().map(|file| Part::Links(file.id)));
        parts
    }
}

/// Two entries must keep their order if one writes a part that the other reads or writes.
#[derive(PartialEq, Eq, Hash)]
enum Part<'a> {
    Name(Id, &'a OsStr),
    Links(Id),
    Attributes(Id),
    /// Which folder lies in which. Moves of folders, out of order, could put one inside itself.
    Nesting,
}

/// Extends a choice of entries to those that depend on them, in the direction of the walk.
#[derive(Default)]
struct Closure<'a> {
    read: FxHashSet<Part<'a>>,
    written: FxHashSet<Part<'a>>,
}

impl<'a> Closure<'a> {
    fn takes(&mut self, entry: &'a Entry, chosen: bool) -> bool {
        let written = entry.parts_written();
        let taken = chosen
            || entry.parts_read().any(|part| self.written.contains(&part))
            || written.iter().any(|part| self.written.contains(part) || self.read.contains(part));
        if taken {
            self.read.extend(entry.parts_read());
            self.written.extend(written);
        }
        taken
    }
}

#[derive(Default)]
pub struct Journal {
    pub entries: VecDeque<Entry>,
    /// In the Linux model, all up to this time is durable, changes of size included.
    pub committed: Tick,
    /// For each inode, the last entry that involved it.
    involved: FxHashMap<Id, Tick>,
    /// In the POSIX model, when each was last synced.
    synced: FxHashMap<Id, Tick>,
    settle_at: usize,
}

impl Journal {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn push(&mut self, entry: Entry) {
        self.involved
            .extend(entry.files().map(|file| file.id).chain(entry.homes()).map(|id| (id, entry.tick)));
        self.entries.push_back(entry);
    }

    /// Linux: a sync commits the journal as far as it concerns the file. Returns what became durable.
    pub fn commit_through(&mut self, file: Id, its_last_change: Tick) -> Vec<Entry> {
        let its_last_entry = self.involved.get(&file).copied().unwrap_or(0);
        self.committed = self.committed.max(its_last_change).max(its_last_entry);
        self.commit_oldest(self.entries.partition_point(|entry| entry.tick <= self.committed))
    }

    /// Either model allows this at any time.
    pub fn commit_oldest(&mut self, count: usize) -> Vec<Entry> {
        let durable: Vec<Entry> = self.entries.drain(..count.min(self.entries.len())).collect();
        self.committed = self.committed.max(durable.last().map_or(0, |entry| entry.tick));
        self.forget_idle_inodes();
        durable
    }

    /// POSIX: a sync covers a folder's names, or a file's attributes, and nothing else.
    pub fn commit_only(&mut self, home: Id, now: Tick) -> Vec<Entry> {
        if self.involved.contains_key(&home) {
            self.synced.insert(home, now);
        }
        if self.entries.len() >= self.settle_at { self.settle() } else { Vec::new() }
    }

    /// Takes out what syncs have made durable in the POSIX model, with all that it builds on. A sync
    /// of a folder counts only once the folder's own name is durable.
    pub fn settle(&mut self) -> Vec<Entry> {
        let mut durable = Vec::new();
        while !self.synced.is_empty() {
            let unborn: FxHashSet<Id> = self.entries.iter().filter_map(Entry::creates).collect();
            let is_synced = |entry| self.synced_homes(entry).any(|home| !unborn.contains(&home));
            let mut closure = Closure::default();
            let taken: Vec<bool> =
                self.entries.iter().rev().map(|entry| closure.takes(entry, is_synced(entry))).collect();
            if !taken.contains(&true) {
                break;
            }
            for (entry, taken) in std::mem::take(&mut self.entries).into_iter().zip(taken.into_iter().rev()) {
                if taken { durable.push(entry) } else { self.entries.push_back(entry) }
            }
        }
        self.settle_at = 2 * self.entries.len();
        self.forget_idle_inodes();
        durable
    }

    fn synced_homes(&self, entry: &Entry) -> impl Iterator<Item = Id> {
        entry.homes().filter(|home| self.synced.get(home).is_some_and(|synced| *synced >= entry.tick))
    }

    /// POSIX: the entries that go if the chosen ones do, oldest first. A synced entry can go only
    /// with the whole folder or file that was synced.
    pub fn with_dependents(&self, choose: impl FnMut(&Entry) -> bool) -> Vec<&Entry> {
        let chosen: Vec<bool> = self.entries.iter().map(choose).collect();
        let mut doomed = FxHashSet::default();
        loop {
            let mut closure = Closure::default();
            let is_doomed = |entry: &Entry| entry.creates().is_some_and(|new| doomed.contains(&new));
            let goes = self
                .entries
                .iter()
                .zip(&chosen)
                .filter(|(entry, chosen)| closure.takes(entry, **chosen || is_doomed(entry)));
            let (lost, known): (Vec<&Entry>, _) = (goes.map(|(entry, _)| entry).collect(), doomed.len());
            doomed.extend(lost.iter().flat_map(|entry| self.synced_homes(entry)));
            if doomed.len() == known {
                return lost;
            }
        }
    }

    fn forget_idle_inodes(&mut self) {
        // An entry involves at most four inodes.
        if self.involved.len() > 8 * self.entries.len() {
            let live =
                self.entries.iter().flat_map(|entry| entry.files().map(|file| file.id).chain(entry.homes()));
            let live: FxHashSet<Id> = live.collect();
            for table in [&mut self.involved, &mut self.synced] {
                table.retain(|id, _| live.contains(id));
                table.shrink_to(64);
            }
        }
    }
}
