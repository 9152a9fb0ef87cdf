//! Reports packets from an NFQUEUE or an OpenFlow bridge as events, and accepts or drops them when the
//! orchestrator says.
//!
//! Holds overlap, so datagrams and the segments of different connections overtake each other. Within
//! one direction of a TCP connection nothing overtakes a held segment: TCP would only resend it.

mod capture;
mod firewall;
mod flows;
mod forgery;
mod inspector;
mod kernel;
mod links;
mod naming;
mod netlink;
pub mod openflow;
mod outlet;
mod owners;
mod packet;
mod pipeline;
mod priority;
mod queue;
mod receiver;
mod wire;

pub use firewall::Traffic;
pub use inspector::{Config, Inspector};
pub use links::Links;
pub use outlet::Outlet;
pub use receiver::Receiver;
