//! A campaign runs a [`Scenario`] again and again, each time disturbed differently, until a run fails.

mod agenda;
pub mod control;
mod node;
pub mod run;
mod scenario;
mod search;
mod summary;
pub mod toml_file;
mod trials;
mod validation;
mod wire;

pub use run::{JUDGING_TIME, Log};
pub use scenario::{CommandLine, Scenario};
pub use search::{Mode, Options, search};
pub use summary::{FAILURE_FILE, Finding, Observer, Summary};
pub use trials::Interrupt;
