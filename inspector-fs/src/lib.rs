//! A passthrough file system that reports each operation as an event before it happens, so that the
//! orchestrator can hold it or fail it.
//!
//! One thread receives and performs operations. Only held operations, and syncs that have to wait
//! for a disk, move to other threads.

mod backing;
mod filesystem;
mod gate;
mod inodes;
mod mount;
mod reply;
mod stable_path;
mod syncs;
mod sys;

pub use mount::{Config, Mount, Ownership, unmount};
