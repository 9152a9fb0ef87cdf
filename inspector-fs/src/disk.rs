//! The disk under a mount, whose power can be cut. It keeps the kernel's caches true.
//!
//! Emptying those caches can wait for the file system, so the thread that receives requests must
//! not cut, list or sync.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use fuser::{INodeNo, Notifier};
use nix::errno::Errno;
use orchestrator_core::{Glob, Keep, Shape};
use parking_lot::Mutex;

use crate::inode::Inode;
use crate::power::{Cut, Losses, Stale, Timing};
use crate::volume::Volume;

pub struct Disk {
    pub(crate) volume: Mutex<Volume>,
    pub(crate) notifier: OnceLock<Notifier>,
    pub(crate) hears_sync_calls: AtomicBool,
    hindrance: OnceLock<String>,
}

impl Disk {
    pub(crate) fn new(volume: Volume) -> Arc<Self> {
        Arc::new(Self {
            volume: Mutex::new(volume),
            notifier: OnceLock::new(),
            hears_sync_calls: AtomicBool::new(false),
            hindrance: OnceLock::new(),
        })
    }

    pub(crate) fn inode(&self, number: INodeNo) -> nix::Result<Arc<Inode>> {
        self.volume.lock().tree.get(number)
    }

    /// Notes why calls of sync(2) cannot be watched.
    pub fn hinder(&self, cause: &anyhow::Error) {
        self.hindrance.get_or_init(|| format!("{cause:#}"));
    }

    /// Why a cut must be refused, if it must.
    pub fn hindrance(&self) -> Option<&String> {
        self.hindrance.get()
    }

    pub fn cut_power(&self, keep: Keep, timing: Timing) -> io::Result<Losses> {
        self.collect_mapped_pages();
        let (losses, stale) = {
            let Volume { unsynced, tree, .. } = &mut *self.volume.lock();
            unsynced.cut(tree, Cut { keep, timing })?
        };
        self.drop_from_caches(stale);
        Ok(losses)
    }

    /// All that a cut could lose now.
    pub fn unsynced(&self) -> io::Result<Losses> {
        self.collect_mapped_pages();
        self.volume.lock().unsynced.preview(Cut { keep: Keep::NONE, timing: Timing::Later })
    }

    /// About how many changes are unsynced.
    pub fn at_risk(&self) -> u64 {
        self.volume.lock().unsynced.count()
    }

    pub fn has_unsynced(&self, path: &Glob) -> bool {
        self.volume.lock().unsynced.paths().any(|unsynced| path.matches_path(&unsynced))
    }

    /// Makes everything durable.
    pub fn sync(&self) {
        self.collect_mapped_pages();
        self.volume.lock().unsynced.sync_all();
    }

    /// The account of a crash that loses nothing.
    pub fn intact(&self) -> Losses {
        Losses { fingerprint: self.volume.lock().unsynced.fingerprint, ..Losses::default() }
    }

    /// Names the state that a cut would leave, unless that would take long.
    pub fn foresee(&self, keep: Keep, timing: Timing) -> Option<u64> {
        let unsynced = &mut self.volume.lock().unsynced;
        let is_quick = keep.shape == Shape::All || unsynced.is_small();
        is_quick.then(|| unsynced.foresee(Cut { keep, timing }, |_| ()).ok()).flatten()
    }

    pub(crate) fn fail_sync(&self, inode: &Inode, errno: Errno) {
        self.drop_from_caches(Stale { inodes: [inode.number].into_iter().collect(), ..Stale::default() });
        let stale = {
            let Volume { unsynced, tree, .. } = &mut *self.volume.lock();
            inode.owe_error(errno);
            unsynced.lose_dirty_pages(tree, inode)
        };
        self.drop_from_caches(stale.unwrap_or_default());
    }

    /// Before the kernel drops a dirty page of a shared mapping, it sends it as a write.
    fn collect_mapped_pages(&self) {
        let inodes = self.volume.lock().tree.open_for_writing().into_iter().collect();
        self.drop_from_caches(Stale { inodes, ..Stale::default() });
    }

    /// The kernel refuses only what it has not cached.
    fn drop_from_caches(&self, stale: Stale) {
        let Some(notifier) = self.notifier.get() else { return };
        for (folder, name) in stale.names {
            let _ = notifier.inval_entry(folder, &name);
        }
        for inode in stale.inodes {
            let _ = notifier.inval_inode(inode, 0, 0);
        }
    }
}
