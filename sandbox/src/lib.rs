//! Where the program under test runs: namespaces that end with nmz, hosts and the links between
//! them, and the user and privileges of each process.

mod calls;
pub mod connections;
mod halt;
mod launcher;
pub mod mounts;
mod netlink;
mod network;
pub mod privileges;
mod signals;
mod user;
mod worker;

pub use calls::watch_calls;
pub use halt::{Dying, halt, pause, resume, when_ended};
pub use launcher::Launcher;
pub use network::{Home, Host, MOST_HOSTS, Router, in_network_of};
pub use signals::{Received, Signals, reap};
pub use user::Invoker;
pub use worker::{Network, exit_code, guarded, isolated, isolated_anew};
