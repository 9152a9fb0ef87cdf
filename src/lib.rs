//! The command lines of `nmz`, `nmz-fs`, `nmz-net` and `nmz-proc`: arguments in, text out.

pub mod commands;
mod entry;
mod lazyfs;
mod options;
mod session;
mod terminal;

pub use entry::main;
