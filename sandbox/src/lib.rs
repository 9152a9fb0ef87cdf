//! Where the program under test runs: namespaces that end with nmz, hosts and the links between
//! them, and the user and privileges of each process.

mod launcher;
pub mod mounts;
mod netlink;
mod network;
pub mod privileges;
mod signals;
mod user;
mod worker;

pub use launcher::Launcher;
pub use network::{Host, MOST_HOSTS, Router};
pub use signals::{Received, Signals, reap};
pub use user::Invoker;
pub use worker::{Network, exit_code, guarded, isolated};
