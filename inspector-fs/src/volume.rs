//! Each operation, carried out on the backing folder and noted as unsynced.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use fuser::{FileHandle, INodeNo, SetAttr, TimeOrNow};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{self, FallocateFlags, OFlag, RenameFlags};
use nix::sys::stat::Mode;
use nix::sys::time::TimeSpec;
use nix::sys::uio::pwrite;
use nix::unistd::ftruncate;
use orchestrator_core::Op;

use crate::caller::Caller;
use crate::descriptors::{Descriptor, Use};
use crate::inode::{Inode, Slot};
use crate::listings::Listings;
use crate::power::{Edit, Permissions, Unsynced};
use crate::reply::Attributes;
use crate::sys::{self, Stat};
use crate::tree::{self, Found, Tree};

pub struct Volume {
    pub tree: Tree,
    pub unsynced: Unsynced,
    pub listings: Listings,
    /// How long the kernel may trust a name or an attribute.
    pub ttl: Duration,
    pub last_handle: u64,
}

impl Volume {
    fn attributes(&self, inode: &Inode, stat: &Stat) -> Attributes {
        Attributes::new(inode, stat, self.ttl)
    }

    fn lend(&mut self, (inode, stat): &Found) -> Attributes {
        self.tree.lend(inode);
        self.attributes(inode, stat)
    }

    pub fn new_handle(&mut self) -> FileHandle {
        self.last_handle += 1;
        FileHandle(self.last_handle)
    }

    pub fn open(&mut self, inode: &Inode, purpose: Use) -> FileHandle {
        let handle = self.new_handle();
        inode.opened(handle, purpose);
        handle
    }

    /// The space that tracking takes must never be what a program lacks.
    pub fn with_room<T>(&mut self, work: impl Fn(&mut Self) -> Result<T>) -> Result<T> {
        match work(self) {
            Err(Errno::ENOSPC | Errno::EDQUOT) if self.unsynced.takes_room() => {
                self.unsynced.overflow();
                work(self)
            }
            result => result,
        }
    }

    pub fn lookup(&mut self, slot: &Slot) -> Result<Attributes> {
        self.tree.find(slot).map(|found| self.lend(&found))
    }

    pub fn forget(&mut self, number: INodeNo, lookups: u64) {
        if let Some(inode) = self.tree.forget(number, lookups) {
            self.unsynced.let_go(inode);
        }
    }

    pub fn getattr(&self, inode: &Arc<Inode>) -> Result<Attributes> {
        Ok(self.attributes(inode, &inode.stat()?))
    }

    pub fn setattr(&mut self, caller: Caller, inode: &Arc<Inode>, changes: SetAttr) -> Result<Attributes> {
        let changes_owner = changes.uid.is_some() || changes.gid.is_some();
        if changes_owner || changes.mode.is_some() {
            let before = Permissions::of(&inode.stat()?);
            if changes_owner {
                sys::set_owner(inode.pin()?, changes.uid, changes.gid)?;
            }
            if let Some(mode) = changes.mode {
                sys::set_mode(inode.pin()?, mode_of(mode))?;
            }
            self.unsynced.note(caller, Op::Setattr, inode, Edit::Permissions(before));
        }
        if let Some(size) = changes.size {
            let file = inode.descriptor(Use::Write)?;
            inode.rest();
            let truncate = || ftruncate(&file, size as i64);
            self.unsynced.reshape(caller, Op::Truncate, (inode, &file), size..u64::MAX, truncate)?;
        }
        if changes.atime.is_some() || changes.mtime.is_some() {
            sys::set_times(inode.pin()?, timespec_of(changes.atime), timespec_of(changes.mtime))?;
        }
        self.getattr(inode)
    }

    pub fn set_xattr(
        &mut self,
        caller: Caller,
        inode: &Arc<Inode>,
        (name, value): (&OsStr, Option<&[u8]>),
        flags: i32,
    ) -> Result<()> {
        let pin = inode.pin()?;
        let (before, permissions) = (sys::get_xattr(&pin, Some(name)).ok(), Permissions::of(&inode.stat()?));
        sys::set_xattr(&pin, name, value, flags)?;
        let op = if value.is_some() { Op::Setxattr } else { Op::Removexattr };
        self.unsynced.note(caller, op, inode, Edit::Xattr { name: name.to_owned(), before, permissions });
        Ok(())
    }

    /// Fills `slot` by calling `make` with its folder.
    pub fn make(
        &mut self,
        caller: Caller,
        op: Op,
        slot: Slot,
        make: impl FnOnce(&Descriptor, &OsStr) -> Result<()>,
    ) -> Result<Attributes> {
        make(&*slot.folder.pin()?, &slot.name)?;
        let made = self.tree.find(&slot)?;
        self.unsynced.note(caller, op, &made.0, Edit::Add { slot, first: true });
        Ok(self.lend(&made))
    }

    /// With `O_TMPFILE`, the slot's name only describes the file.
    pub fn create(
        &mut self,
        caller: Caller,
        slot: Slot,
        flags: OFlag,
        mode: Mode,
    ) -> Result<(Attributes, FileHandle)> {
        let unnamed = flags.contains(OFlag::O_TMPFILE);
        let (name, how) = match unnamed {
            true => (OsStr::new("."), OFlag::O_TMPFILE | (flags & OFlag::O_EXCL)),
            false => (&*slot.name, OFlag::O_CREAT | OFlag::O_EXCL),
        };
        let file = match Descriptor::open(slot.folder.pin()?, name, Use::Write, how, mode) {
            // It was made behind the mount. The kernel now looks again, and opens it as an old file.
            Err(Errno::EEXIST) if !flags.contains(OFlag::O_EXCL) => Err(Errno::ESTALE),
            opened => opened,
        }?;
        let stat = sys::stat(&file, OsStr::new(""))?;
        let inode = self.tree.inode_of(&stat);
        let handle = self.open(&inode, use_of(flags));
        if unnamed {
            inode.remove_name(&slot, file, true);
        } else {
            inode.add_name(&slot);
            inode.keep(file);
            self.unsynced.note(caller, Op::Create, &inode, Edit::Add { slot, first: true });
        }
        Ok((self.lend(&(inode, stat)), handle))
    }

    pub fn link(&mut self, caller: Caller, inode: &Arc<Inode>, slot: Slot) -> Result<Attributes> {
        let linked = self.tree.link(inode, &slot)?;
        self.unsynced.note(caller, Op::Link, inode, Edit::Add { slot, first: linked.1.has_one_link() });
        Ok(self.lend(&linked))
    }

    pub fn remove(&mut self, caller: Caller, op: Op, slot: Slot) -> Result<()> {
        let found = self.tree.find(&slot)?;
        tree::remove(&slot, &found)?;
        self.unsynced.note(caller, op, &found.0, Edit::Remove(slot));
        Ok(())
    }

    pub fn rename(&mut self, caller: Caller, from: Slot, to: Slot, flags: RenameFlags) -> Result<()> {
        let (moved, _) = self.tree.find(&from)?;
        let other = self.tree.find(&to).ok();
        tree::rename(&from, &to, &moved, other.as_ref(), flags)?;
        let edit = match other {
            Some((other, _)) if flags.contains(RenameFlags::RENAME_EXCHANGE) => {
                Edit::Exchange { from, to, other }
            }
            other => Edit::Rename { from, to, replaced: other.map(|(inode, _)| inode) },
        };
        self.unsynced.note(caller, Op::Rename, &moved, edit);
        Ok(())
    }

    /// Without an `offset`, appends.
    pub fn write(
        &mut self,
        caller: Caller,
        inode: &Arc<Inode>,
        (offset, data): (Option<u64>, &[u8]),
        unprivileged: bool,
    ) -> Result<usize> {
        let file = inode.descriptor(Use::Write)?;
        let (size, mode) = sys::size_and_mode(&file)?;
        // The caller's own write would take these bits away. Ours, being privileged, does not.
        let bits = if mode.contains(Mode::S_IXGRP) { Mode::S_ISUID | Mode::S_ISGID } else { Mode::S_ISUID };
        if unprivileged && mode.intersects(bits) {
            sys::set_mode(&file, mode - bits)?;
        }
        let start = offset.unwrap_or(size);
        self.unsynced.write(caller, (inode, &file), size, start..start + data.len() as u64, || match offset {
            Some(offset) => pwrite(&file, data, offset as i64),
            None => sys::append(&file, data),
        })
    }

    pub fn fallocate(
        &mut self,
        caller: Caller,
        inode: &Arc<Inode>,
        (offset, length): (u64, u64),
        mode: FallocateFlags,
    ) -> Result<()> {
        let file = inode.descriptor(Use::Write)?;
        let clears =
            mode.intersects(FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_ZERO_RANGE);
        let cleared = if clears { offset..offset + length } else { u64::MAX..u64::MAX };
        let allocate = || fcntl::fallocate(&file, mode, offset as i64, length as i64);
        self.unsynced.reshape(caller, Op::Fallocate, (inode, &file), cleared, allocate)
    }
}

pub fn use_of(flags: OFlag) -> Use {
    if flags & OFlag::O_ACCMODE == OFlag::O_RDONLY { Use::Read } else { Use::Write }
}

pub fn mode_of(mode: fuser::Mode) -> Mode {
    Mode::from_bits_truncate(mode.bits().into())
}

fn timespec_of(time: Option<TimeOrNow>) -> TimeSpec {
    match time {
        None => TimeSpec::UTIME_OMIT,
        Some(TimeOrNow::Now) => TimeSpec::UTIME_NOW,
        Some(TimeOrNow::SpecificTime(time)) => time
            .duration_since(UNIX_EPOCH)
            .map_or_else(|before| -TimeSpec::from_duration(before.duration()), TimeSpec::from_duration),
    }
}
