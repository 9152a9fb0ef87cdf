//! Namazu's protocols, translated to and from the core's events and outcomes.
//!
//! [`Endpoints`] serves an [`Orchestrator`](orchestrator_core::Orchestrator) over REST, protobuf and
//! syslog. [`Client`] is an orchestrator that asks such a server over REST.

mod access;
mod client;
mod endpoints;
mod hub;
mod protobuf;
mod rest;
mod signal;
mod syslog;

use std::time::Duration;

pub use access::{Access, Address, Token};
pub use client::Client;
pub use endpoints::{Endpoints, Socket, Transport};
pub use hub::{Options, Witness};
pub use signal::{hint_of, shell_action};

use self::signal::Signal;

/// Of a request's body, and of a protobuf frame.
const LARGEST_MESSAGE: usize = 1 << 20;
/// How long a peer may take over one message. No round number, because an idle HTTP connection is
/// closed after it too, and a client that polls at that very interval would run into the close.
const PATIENCE: Duration = Duration::from_secs(7);
/// How many answers one client may leave untaken: as many as the packet inspector can hold.
const MOST_OWED: usize = 100_000;
