//! Takes lost changes back in the backing folder.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use fuser::{FileType, INodeNo};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{OFlag, RenameFlags, readlinkat};
use nix::sys::stat::{Mode, SFlag, mkdirat, mknodat};
use nix::sys::time::TimeSpec;
use nix::unistd::{ftruncate, symlinkat};
use rustc_hash::{FxHashMap, FxHashSet};

use super::cut::Step;
use super::history::Change;
use super::journal::{Edit, Entry, Permissions};
use crate::descriptors::{Descriptor, Use};
use crate::inode::{Id, Inode, Slot};
use crate::sys::{self, Stat};
use crate::tree::{self, Found, Tree};

const COPY_PIECE: u64 = 1 << 20;
/// Stands for whatever a block held before it was given to the file.
const GARBAGE: u8 = 0xa5;
const MOST_FAILURES: usize = 20;

/// What the kernel may have cached that is no longer true.
#[derive(Default)]
pub struct Stale {
    pub inodes: FxHashSet<INodeNo>,
    pub names: FxHashSet<(INodeNo, OsString)>,
}

pub struct Undo<'a> {
    tree: &'a mut Tree,
    /// What a file shows where it has grown without its data.
    filler: u8,
    /// The file whose content is being taken back, from its synced size to its size on the disk.
    current: Option<(Arc<Inode>, Arc<Descriptor>, Range<u64>)>,
    /// A deleted file cannot be linked again, so a copy takes its place.
    copies: FxHashMap<Id, Arc<Inode>>,
    stale: Stale,
    failures: Vec<String>,
}

impl<'a> Undo<'a> {
    pub fn new(tree: &'a mut Tree, with_garbage: bool) -> Self {
        let filler = if with_garbage { GARBAGE } else { 0 };
        let (copies, stale) = Default::default();
        Self { tree, filler, current: None, copies, stale, failures: Vec::new() }
    }

    /// Also returns what could not be undone.
    pub fn finish(self) -> (Stale, Vec<String>) {
        (self.stale, self.failures)
    }

    pub fn take(&mut self, step: &Step<'_>) {
        let (result, inode) = match *step {
            Step::File { inode, synced_size, size } => (self.resize(inode, synced_size..size), Some(inode)),
            Step::Content { change, lost, before } => {
                (self.restore(change, lost, before), self.current.as_ref().map(|(inode, ..)| inode))
            }
            Step::Entry(entry) => (self.reverse(entry), Some(&entry.inode)),
        };
        if let (Err(errno), Some(inode), true) = (result, inode, self.failures.len() < MOST_FAILURES) {
            let cause = match errno {
                Errno::ESTALE | Errno::ENOENT | Errno::EEXIST | Errno::ENOTEMPTY => {
                    "changed behind the mount"
                }
                other => other.desc(),
            };
            self.failures.push(format!("{}: {cause}", inode.path()));
        }
    }

    fn resize(&mut self, inode: &Arc<Inode>, growth: Range<u64>) -> Result<()> {
        self.current = None;
        let file = inode.descriptor(Use::Write)?;
        inode.rest();
        self.stale.inodes.insert(inode.number);
        ftruncate(&file, growth.end as i64)?;
        self.current = Some((Arc::clone(inode), file, growth));
        Ok(())
    }

    fn restore(&self, change: &Change, lost: &[Range<u64>], before: &[u8]) -> Result<()> {
        let Some((_, file, growth)) = &self.current else { return Ok(()) };
        for range in lost.iter().filter(|range| range.start < growth.end) {
            let [from, to] =
                [range.start, range.end.min(growth.end)].map(|offset| (offset - change.start) as usize);
            let mut old = before[from.min(before.len())..to.min(before.len())].to_vec();
            let within_synced_size =
                (growth.start.saturating_sub(range.start) as usize).clamp(old.len(), to - from);
            old.resize(within_synced_size, 0);
            old.resize(to - from, self.filler);
            sys::write_all(file, &old, range.start)?;
        }
        Ok(())
    }

    fn reverse(&mut self, entry: &Entry) -> Result<()> {
        for slot in entry.slots().map(|slot| self.present_slot(slot)).collect::<Vec<_>>() {
            self.stale.inodes.insert(slot.folder.number);
            self.stale.names.insert((slot.folder.number, slot.name));
        }
        self.stale.inodes.extend(entry.files().map(|file| file.number));
        let inode = self.present(&entry.inode);
        match &entry.edit {
            Edit::Add { slot, .. } => {
                let slot = self.present_slot(slot);
                tree::remove(&slot, &self.expect(&slot, &inode)?)
            }
            Edit::Remove(slot) => self.bring_back(&entry.inode, slot),
            Edit::Rename { from, to, replaced } => {
                let (old, new) = (self.present_slot(from), self.present_slot(to));
                self.expect(&new, &inode)?;
                tree::rename(&new, &old, &inode, None, RenameFlags::RENAME_NOREPLACE)?;
                replaced.iter().try_for_each(|replaced| self.bring_back(replaced, to))
            }
            Edit::Exchange { from, to, other } => {
                let (old, new) = (self.present_slot(from), self.present_slot(to));
                self.expect(&new, &inode)?;
                let other = self.expect(&old, &self.present(other))?;
                tree::rename(&new, &old, &inode, Some(&other), RenameFlags::RENAME_EXCHANGE)
            }
            Edit::Permissions(before) => set_permissions(&inode, *before),
            Edit::Xattr { name, before, permissions } => {
                sys::set_xattr(inode.pin()?, name, before.as_deref(), 0)?;
                if inode.stat()?.mode() == permissions.mode {
                    Ok(())
                } else {
                    sys::set_mode(inode.pin()?, permissions.mode)
                }
            }
        }
    }

    fn present(&self, inode: &Arc<Inode>) -> Arc<Inode> {
        Arc::clone(self.copies.get(&inode.id).unwrap_or(inode))
    }

    fn present_slot(&self, slot: &Slot) -> Slot {
        Slot { folder: self.present(&slot.folder), name: slot.name.clone() }
    }

    /// Another file in this place is not ours to touch.
    fn expect(&mut self, slot: &Slot, inode: &Inode) -> Result<Found> {
        Some(self.tree.find(slot)?).filter(|(found, _)| found.id == inode.id).ok_or(Errno::ESTALE)
    }

    fn bring_back(&mut self, original: &Arc<Inode>, slot: &Slot) -> Result<()> {
        let (inode, slot) = (self.present(original), self.present_slot(slot));
        let stat = inode.stat()?;
        if stat.stx_nlink > 0 && inode.kind != FileType::Directory {
            return self.tree.link(&inode, &slot).map(drop);
        }
        make_like(&inode, &stat, &slot)?;
        let (copy, _) = self.tree.find(&slot)?;
        self.copies.insert(original.id, Arc::clone(&copy));
        set_permissions(&copy, Permissions::of(&stat))?;

        let (from, to) = (inode.pin()?, copy.pin()?);
        let names = sys::get_xattr(&from, None).unwrap_or_default();
        for name in names.split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(OsStr::from_bytes) {
            sys::set_xattr(&to, name, Some(&sys::get_xattr(&from, Some(name))?), 0)?;
        }
        let time = |time: libc::statx_timestamp| TimeSpec::new(time.tv_sec, time.tv_nsec.into());
        sys::set_times(to, time(stat.stx_atime), time(stat.stx_mtime))
    }
}

fn make_like(inode: &Arc<Inode>, stat: &Stat, slot: &Slot) -> Result<()> {
    let (folder, name) = (slot.folder.pin()?, &*slot.name);
    match inode.kind {
        FileType::RegularFile => {
            let from = inode.descriptor(Use::Read)?;
            let to =
                Descriptor::open(folder, name, Use::Write, OFlag::O_CREAT | OFlag::O_EXCL, Mode::empty())?;
            ftruncate(&to, stat.stx_size as i64)?;
            sys::data_in(&from, 0..stat.stx_size, COPY_PIECE).try_for_each(|piece| {
                let mut data = Vec::new();
                sys::read_into(&mut data, &from, piece.start, (piece.end - piece.start) as usize)?;
                sys::write_all(&to, &data, piece.start)
            })
        }
        FileType::Directory => mkdirat(folder, name, Mode::empty()),
        FileType::Symlink => symlinkat(&*readlinkat(inode.pin()?, "")?, folder, name),
        _ => {
            let kind = SFlag::from_bits_truncate(stat.stx_mode.into());
            mknodat(folder, name, kind, Mode::empty(), stat.special_device())
        }
    }
}

fn set_permissions(inode: &Arc<Inode>, Permissions { uid, gid, mode }: Permissions) -> Result<()> {
    let pin = inode.pin()?;
    sys::set_owner(&pin, Some(uid), Some(gid))?;
    if inode.kind == FileType::Symlink { Ok(()) } else { sys::set_mode(&pin, mode) }
}
