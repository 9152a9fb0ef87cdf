//! The command lines of `nmz`, `nmz-fs`, `nmz-net` and `nmz-proc`: arguments in, text out.

pub mod commands;
mod entry;
mod lazyfs;
mod namazu;
mod options;
mod session;
mod sharding;
mod terminal;

pub use campaign::Extension;
pub use entry::main;
pub use orchestrator_core::{Action, Detail, Event, Glob, Layer, Moment, Op, Policy, Watcher};

/// The whole of `nmz`, with a policy or a watcher of your own. See `examples/custom-policy`.
pub fn main_with(extension: Extension) -> std::process::ExitCode {
    extension.install();
    main(commands::nmz::execute)
}
