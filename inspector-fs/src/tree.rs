//! The inodes in use, and the calls that change their names. Nothing here follows a symbolic link.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::{Arc, Weak};

use fuser::{FileType, INodeNo};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{self, AT_FDCWD, AtFlags, OFlag, RenameFlags};
use nix::sys::stat::Mode;
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs};
use nix::unistd::{self, UnlinkatFlags};
use rustc_hash::FxHashMap;

use crate::descriptors::{Descriptor, Use};
use crate::inode::{Id, Identity, Inode, Slot};
use crate::sys::{self, Stat, path_of};

/// Files of further devices under the backing folder are told apart by these upper bits.
const DEVICE_SHIFT: u32 = 48;

/// A file, as it was a moment ago.
pub type Found = (Arc<Inode>, Stat);

pub struct Tree {
    /// What the kernel has cached, with the lookups that it has yet to give back.
    cached: FxHashMap<INodeNo, (Arc<Inode>, u64)>,
    /// Those too that only an unsynced change or a file inside them keeps alive.
    known: FxHashMap<INodeNo, Weak<Inode>>,
    prune_at: usize,
    last_id: Id,
    /// The root's device comes first.
    devices: Vec<u64>,
    root_number: u64,
    /// overlayfs gives a file a new time of birth when it is first changed.
    births_last: bool,
}

impl Tree {
    pub fn open(path: &Path, prefix: &str) -> Result<Self> {
        let pin = Descriptor::open(AT_FDCWD, path.as_os_str(), Use::Name, OFlag::O_DIRECTORY, Mode::empty())?;
        let stat = sys::stat(&pin, OsStr::new(""))?;
        let mut tree = Self {
            cached: FxHashMap::default(),
            known: FxHashMap::default(),
            prune_at: 0,
            last_id: 0,
            devices: vec![stat.device()],
            root_number: stat.stx_ino,
            births_last: fstatfs(&pin)?.filesystem_type() != OVERLAYFS_SUPER_MAGIC,
        };
        let root = tree.inode_of(&stat);
        root.make_root(pin, prefix);
        tree.lend(&root);
        Ok(tree)
    }

    /// Programs see the backing folder's inode numbers.
    pub fn number(&mut self, device: u64, backing_number: u64) -> INodeNo {
        let index = self.devices.iter().position(|known| *known == device).unwrap_or_else(|| {
            self.devices.push(device);
            self.devices.len() - 1
        });
        // FUSE wants the root to be 1, so the root and the backing file 1 trade numbers.
        match backing_number ^ ((index as u64) << DEVICE_SHIFT) {
            number if number == self.root_number => INodeNo::ROOT,
            1 => INodeNo(self.root_number),
            number => INodeNo(number),
        }
    }

    pub fn inode_of(&mut self, stat: &Stat) -> Arc<Inode> {
        let number = self.number(stat.device(), stat.stx_ino);
        let known = self.known.get(&number).and_then(Weak::upgrade);
        if let Some(known) = known.filter(|known| known.identity.fits(stat) && known.kind == stat.kind()) {
            return known;
        }
        if self.known.len() >= self.prune_at {
            self.known.retain(|_, inode| inode.strong_count() > 0);
            self.prune_at = 2 * self.known.len() + 1024;
        }
        self.last_id += 1;
        let birth = self.births_last.then(|| stat.birth());
        let identity = Identity { device: stat.device(), number: stat.stx_ino, birth };
        let inode = Inode::new(self.last_id, number, stat.kind(), identity);
        self.known.insert(number, Arc::downgrade(&inode));
        inode
    }

    pub fn get(&self, number: INodeNo) -> Result<Arc<Inode>> {
        self.cached.get(&number).map(|(inode, _)| Arc::clone(inode)).ok_or(Errno::ESTALE)
    }

    /// Counts one lookup, which the kernel gives back through [`Self::forget`].
    pub fn lend(&mut self, inode: &Arc<Inode>) {
        let lookups = self.cached.get(&inode.number).map_or(0, |(_, lookups)| *lookups);
        self.cached.insert(inode.number, (Arc::clone(inode), lookups + 1));
    }

    /// Returns the inode if the kernel is done with it.
    pub fn forget(&mut self, number: INodeNo, lookups: u64) -> Option<Arc<Inode>> {
        let (_, left) = self.cached.get_mut(&number).filter(|_| number != INodeNo::ROOT)?;
        *left = left.saturating_sub(lookups);
        if *left > 0 { None } else { self.cached.remove(&number).map(|(inode, _)| inode) }
    }

    pub fn open_for_writing(&self) -> Vec<INodeNo> {
        self.cached.values().filter(|(inode, _)| inode.has_writers()).map(|(inode, _)| inode.number).collect()
    }

    pub fn find(&mut self, slot: &Slot) -> Result<Found> {
        let stat = sys::stat(slot.folder.pin()?, &slot.name)?;
        let inode = self.inode_of(&stat);
        inode.add_name(slot);
        Ok((inode, stat))
    }

    pub fn link(&mut self, inode: &Arc<Inode>, slot: &Slot) -> Result<Found> {
        let (pin, folder) = (inode.pin()?, slot.folder.pin()?);
        unistd::linkat(AT_FDCWD, &*path_of(&pin), folder, &*slot.name, AtFlags::AT_SYMLINK_FOLLOW)?;
        self.find(slot)
    }
}

pub fn remove(slot: &Slot, (inode, stat): &Found) -> Result<()> {
    let pin = inode.pin()?;
    let is_folder = inode.kind == FileType::Directory;
    let flag = if is_folder { UnlinkatFlags::RemoveDir } else { UnlinkatFlags::NoRemoveDir };
    unistd::unlinkat(slot.folder.pin()?, &*slot.name, flag)?;
    inode.remove_name(slot, pin, stat.has_one_link());
    Ok(())
}

/// `other` is what stands at `to`.
pub fn rename(
    from: &Slot,
    to: &Slot,
    moved: &Inode,
    other: Option<&Found>,
    flags: RenameFlags,
) -> Result<()> {
    let other = other.map(|(inode, stat)| inode.pin().map(|pin| (inode, stat, pin))).transpose()?;
    fcntl::renameat2(from.folder.pin()?, &*from.name, to.folder.pin()?, &*to.name, flags)?;
    moved.drop_name(from);
    moved.add_name(to);
    match other {
        Some((other, ..)) if flags.contains(RenameFlags::RENAME_EXCHANGE) => {
            other.drop_name(to);
            other.add_name(from);
        }
        Some((other, stat, pin)) => other.remove_name(to, pin, stat.has_one_link()),
        None => {}
    }
    Ok(())
}
