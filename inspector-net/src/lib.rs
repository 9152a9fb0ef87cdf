//! Reports packets from an NFQUEUE as events, and accepts or drops them when the orchestrator says.
//!
//! Holds overlap, so datagrams and the segments of different connections overtake each other. Within
//! one direction of a TCP connection nothing overtakes a held segment: TCP would only resend it.

mod firewall;
mod flows;
mod inspector;
mod naming;
mod packet;
mod queue;

pub use firewall::{Traffic, divert};
pub use inspector::{Config, Inspector};
