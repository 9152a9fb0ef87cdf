//! A campaign runs a [`Scenario`] again and again, each time disturbed differently, until a run fails.

mod agenda;
mod conduct;
pub mod control;
mod extension;
mod interleaving;
mod loosen;
mod memory;
mod node;
mod oracle;
mod rate;
mod replay;
pub mod run;
mod scenario;
mod script;
mod search;
mod shard;
mod shrink;
mod signature;
mod summary;
pub mod toml_file;
mod trials;
mod validation;
mod wire;

pub use conduct::run_build;
pub use extension::Extension;
pub use oracle::{Stream, Vector};
pub use rate::Rate;
pub use replay::{Divergence, Fidelity, replay};
pub use run::{JUDGING_TIME, Log, VIOLATION_LOG};
pub use scenario::{CommandLine, Scenario};
pub use search::{Options, search};
pub use shard::{Standing, search_as_shard, until_found};
pub use shrink::{Shrinking, Shrunk, shrink};
pub use summary::{FAILURE_FILE, Finding, Observer, Records, Summary};
pub use trials::Interrupt;
