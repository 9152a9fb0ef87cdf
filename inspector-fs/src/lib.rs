//! A passthrough file system that reports each operation as an event, so that the orchestrator can
//! hold it or fail it, and that can undo whatever a power cut would lose.
//!
//! One thread receives and performs operations. Only held operations, and syncs that have to wait
//! for a disk, move to other threads.

mod caller;
mod companion;
mod descriptors;
mod disk;
mod filesystem;
mod gate;
mod inode;
mod listings;
mod mount;
mod power;
mod reply;
mod syncs;
mod sys;
mod tree;
mod volume;

pub use disk::Disk;
pub use mount::{Config, Mount, Ownership, unmount};
pub use power::{Loss, Losses, Model, Timing};
