//! One order for inspectors in several processes, over a unix socket.

mod codec;
mod remote;
mod server;

use std::time::Duration;

pub use remote::Remote;
pub use server::{Server, listen_privately};

/// A peer that neither reads nor writes for this long, when it should, counts as dead.
const PATIENCE: Duration = Duration::from_secs(5);
/// How often a server with nothing to say shows that it lives.
const HEARTBEAT: Duration = Duration::from_secs(1);
