//! Syncs wait for a disk, so they run beside the thread that serves all other operations.

use std::sync::Arc;
use std::thread;

use crossbeam_channel::Sender;
use fuser::InitFlags;
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use nix::unistd::{fdatasync, fsync};

use crate::Ownership;
use crate::descriptors::Use;
use crate::inode::Inode;

/// Enough for concurrent syncs to share a journal commit.
const THREADS: usize = 8;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Clone, Copy)]
pub enum Extent {
    Data,
    All,
}

/// `None` where nothing needs to reach a disk.
pub struct Syncs(Option<Sender<Job>>);

impl Syncs {
    pub fn new(ownership: Ownership) -> Self {
        Self((ownership == Ownership::Shared).then(|| {
            let (jobs, queue) = crossbeam_channel::unbounded::<Job>();
            for queue in std::iter::repeat_n(queue, THREADS) {
                thread::spawn(move || queue.iter().for_each(|job| job()));
            }
            jobs
        }))
    }

    /// A run's own calls of sync(2) are noticed elsewhere, and those of the rest of the machine must
    /// not reach its folders.
    pub fn wanted_capabilities(&self) -> InitFlags {
        if self.0.is_some() { InitFlags::FUSE_HAS_SYNCFS } else { InitFlags::empty() }
    }

    pub fn sync(
        &self,
        inode: &Arc<Inode>,
        extent: Extent,
        done: impl FnOnce(nix::Result<()>) + Send + 'static,
    ) {
        let Some(jobs) = &self.0 else { return done(Ok(())) };
        let file = match inode.descriptor(Use::Read) {
            Ok(file) if !fstatfs(&file).is_ok_and(|fs| fs.filesystem_type() == TMPFS_MAGIC) => file,
            in_memory_or_gone => return done(in_memory_or_gone.map(drop)),
        };
        let job = move || match extent {
            Extent::Data => done(fdatasync(file)),
            Extent::All => done(fsync(file)),
        };
        jobs.send(Box::new(job)).expect("the sync threads live as long as their queue");
    }
}
