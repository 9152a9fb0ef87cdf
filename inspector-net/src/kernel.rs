//! The outlet for packets that wait in an NFQUEUE.

use std::io;

use anyhow::Result;

use crate::firewall::Diversion;
use crate::forgery::{Forged, Sender};
use crate::outlet::{Heading, Outlet};
use crate::queue::Verdicts;

pub struct Kernel {
    pub verdicts: Verdicts,
    pub sender: Sender,
    /// Why a packet of nmz's own could not be sent.
    pub send_error: Option<io::Error>,
    pub diversion: Diversion,
}

impl Kernel {
    /// Returns whether it went.
    pub fn route(&mut self, forged: &Forged) -> bool {
        // Or it would overtake the packets before it.
        self.verdicts.flush();
        self.sender.send(forged).map_err(|error| self.send_error.get_or_insert(error)).is_ok()
    }
}

impl Outlet for Kernel {
    type Handle = u32;

    fn settle(&mut self, id: &u32, accepted: bool) {
        self.verdicts.give(*id, accepted);
    }

    fn send(&mut self, forged: &Forged, _: Heading, _: &u32) -> bool {
        self.route(forged)
    }

    fn flush(&mut self) {
        self.verdicts.flush();
    }

    fn include_acks(&mut self) -> Result<()> {
        self.diversion.include_acks()
    }
}
