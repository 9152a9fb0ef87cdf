//! Reports the threads of a process tree as an event, again and again, and schedules them as the
//! orchestrator answers.
//!
//! Each answer lasts only until the next scan, and all is put back at the end.

mod attributes;
mod inspector;
mod threads;
mod tree;

pub use inspector::{Config, Inspector};
pub use tree::{find, own_children};
