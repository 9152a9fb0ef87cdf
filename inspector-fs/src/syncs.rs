//! Syncs wait for a disk, so they run beside the thread that serves all other operations.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread;

use crossbeam_channel::Sender;
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use nix::unistd::{fdatasync, fsync};

use crate::Ownership;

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

    pub fn sync(
        &self,
        file: Arc<OwnedFd>,
        extent: Extent,
        done: impl FnOnce(nix::Result<()>) + Send + 'static,
    ) {
        let in_memory = || fstatfs(&file).is_ok_and(|fs| fs.filesystem_type() == TMPFS_MAGIC);
        let Some(jobs) = self.0.as_ref().filter(|_| !in_memory()) else { return done(Ok(())) };
        let job = move || match extent {
            Extent::Data => done(fdatasync(file)),
            Extent::All => done(fsync(file)),
        };
        jobs.send(Box::new(job)).expect("the sync threads live as long as their queue");
    }
}
