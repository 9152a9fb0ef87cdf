//! The OpenFlow 1.3 controller of Open vSwitch bridges, as a source of packets.
//!
//! Two flows of the highest priority send a bridge's IP frames here. A frame goes back into the
//! bridge's first table with a mark that lets it pass those two, so the user's flows still decide
//! where it goes.

mod address;
mod bridges;
mod channel;
mod controller;
mod door;
mod frame;
mod incoming;
mod outgoing;
mod protocol;
mod server;
mod switch;
mod trouble;

pub use address::Address;
pub use controller::Controller;
