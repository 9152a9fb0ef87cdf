//! Holds and reschedules the threads of a process tree.
//!
//! The [`Tracer`] follows each thread from its birth through ptrace. The [`Scanner`] finds threads in
//! /proc, which needs no permission to trace, and reschedules them as a set.

mod attributes;
mod code;
mod scan;
mod setting;
mod trace;

pub use scan::tree::{find, own_children, own_descendants};
pub use scan::{Config, Scanner};
pub use trace::{Deadlock, Findings, Tracer, lacks};
