//! Where inspected packets go on: into the kernel, or back to a bridge.

use anyhow::Result;

use crate::forgery::Forged;

pub trait Outlet: Send + 'static {
    /// What stands for a packet while it waits.
    type Handle: Send;

    /// Called once for each packet. It takes effect with the next [`Self::flush`], at the latest.
    fn settle(&mut self, packet: &Self::Handle, accepted: bool);

    /// Sends a packet of nmz's own, after all that were settled. Returns whether it went.
    fn send(&mut self, forged: &Forged, heading: Heading, cause: &Self::Handle) -> bool;

    fn flush(&mut self);

    /// From now on, bare ACKs must be inspected too.
    fn include_acks(&mut self) -> Result<()>;
}

/// Of a forged packet, seen from the packet that caused it.
#[derive(Clone, Copy)]
pub enum Heading {
    Onward,
    Back,
}
