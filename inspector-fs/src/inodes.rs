//! The files that the kernel knows, each pinned by an `O_PATH` descriptor.
//!
//! The pin keeps an unlinked file reachable, and keeps the backing file system from giving its
//! number to another file. So the backing inode number can serve as ours.

use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use fuser::INodeNo;
use nix::errno::Errno;
use nix::sys::stat::FileStat;
use rustc_hash::FxHashMap;

/// Files of further devices under the backing folder are told apart by these upper bits.
const DEVICE_SHIFT: u32 = 48;
/// Renames behind the mount can leave two folders recorded as each other's parent.
const DEEPEST: usize = 2048;

struct Inode {
    pin: Arc<OwnedFd>,
    lookups: u64,
    /// Where the file was last seen. A file with several links has only one of them here.
    parent: INodeNo,
    name: OsString,
}

pub struct Inodes {
    table: FxHashMap<INodeNo, Inode>,
    /// The root's device comes first.
    devices: Vec<u64>,
    root_number: u64,
}

impl Inodes {
    pub fn new(root: OwnedFd, stat: &FileStat) -> Self {
        let inode = Inode { pin: Arc::new(root), lookups: 1, parent: INodeNo::ROOT, name: OsString::new() };
        let table = FxHashMap::from_iter([(INodeNo::ROOT, inode)]);
        Self { table, devices: vec![stat.st_dev], root_number: stat.st_ino }
    }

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

    pub fn pin(&self, number: INodeNo) -> nix::Result<Arc<OwnedFd>> {
        self.table.get(&number).map(|inode| Arc::clone(&inode.pin)).ok_or(Errno::ESTALE)
    }

    /// Counts one lookup, which the kernel gives back through [`Self::forget`].
    pub fn remember(&mut self, pin: OwnedFd, stat: &FileStat, parent: INodeNo, name: &OsStr) -> INodeNo {
        let number = self.number(stat.st_dev, stat.st_ino);
        let fresh = || Inode { pin: Arc::new(pin), lookups: 0, parent, name: OsString::new() };
        self.table.entry(number).or_insert_with(fresh).lookups += 1;
        self.moved(stat, parent, name);
        number
    }

    pub fn moved(&mut self, stat: &FileStat, parent: INodeNo, name: &OsStr) {
        let number = self.number(stat.st_dev, stat.st_ino);
        if let Some(inode) = self.table.get_mut(&number) {
            inode.parent = parent;
            name.clone_into(&mut inode.name);
        }
    }

    pub fn forget(&mut self, number: INodeNo, lookups: u64) {
        if let Some(inode) = self.table.get_mut(&number) {
            inode.lookups = inode.lookups.saturating_sub(lookups);
            if inode.lookups == 0 && number != INodeNo::ROOT {
                self.table.remove(&number);
            }
        }
    }

    /// The names that lead to a file, from the file up to the root.
    pub fn names(&self, mut number: INodeNo) -> impl Iterator<Item = &OsStr> {
        let up = move || {
            let inode = self.table.get(&number).filter(|_| number != INodeNo::ROOT)?;
            number = inode.parent;
            Some(inode.name.as_os_str())
        };
        std::iter::from_fn(up).take(DEEPEST)
    }
}
