//! Descriptors of backing files. A program may use more files than this process can have open, so
//! all mounts share a budget, and the oldest descriptors are closed when it is spent.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Weak};

use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::Mode;
use parking_lot::Mutex;

use crate::inode::Inode;

const LARGEST_BUDGET: u64 = 1 << 16;

static BUDGET: LazyLock<usize> = LazyLock::new(|| {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| (soft / 2).min(LARGEST_BUDGET) as usize)
});
static OPEN: AtomicUsize = AtomicUsize::new(0);
static RAN_OUT: AtomicBool = AtomicBool::new(false);
/// The inodes that may have a descriptor to give up, oldest first.
static HOLDERS: Mutex<VecDeque<Weak<Inode>>> = Mutex::new(VecDeque::new());

/// What a descriptor is good for. Each includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Use {
    Name,
    Read,
    Write,
}

pub struct Descriptor {
    file: OwnedFd,
    pub good_for: Use,
}

impl Descriptor {
    pub fn open(
        folder: impl AsFd,
        name: &OsStr,
        good_for: Use,
        flags: OFlag,
        mode: Mode,
    ) -> nix::Result<Arc<Self>> {
        let access = match good_for {
            Use::Name => OFlag::O_PATH,
            Use::Read => OFlag::O_RDONLY,
            Use::Write => OFlag::O_RDWR,
        };
        let file =
            openat(folder, name, access | flags | OFlag::O_CLOEXEC, mode).inspect_err(note_shortage)?;
        OPEN.fetch_add(1, Relaxed);
        Ok(Arc::new(Self { file, good_for }))
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Relaxed);
    }
}

/// Puts `newcomer` in line, and takes descriptors from those at the front until the budget holds.
pub fn make_room(newcomer: Option<&Arc<Inode>>) {
    let mut holders = HOLDERS.lock();
    holders.extend(newcomer.map(Arc::downgrade));
    for _ in 1..holders.len() {
        let over_budget = OPEN.load(Relaxed) > *BUDGET;
        if !over_budget && holders.len() <= 2 * *BUDGET {
            break;
        }
        let Some(oldest) = holders.pop_front().and_then(|oldest| oldest.upgrade()) else { continue };
        if over_budget || !oldest.is_open() {
            oldest.give_up_descriptor();
        } else {
            holders.push_back(Arc::downgrade(&oldest));
        }
    }
}

/// Whether a mount may go on holding `deleted` files, which no name could open again.
pub fn suffice_for(deleted: usize) -> bool {
    deleted <= *BUDGET / 2 && OPEN.load(Relaxed) <= *BUDGET + *BUDGET / 2
}

pub fn note_shortage(errno: &Errno) {
    if matches!(errno, Errno::EMFILE | Errno::ENFILE) {
        RAN_OUT.store(true, Relaxed);
    }
}

pub fn ran_out() -> bool {
    RAN_OUT.load(Relaxed)
}
