//! The bridges that are connected, as the outlet for their frames.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::Result;

use super::frame::Frame;
use super::outgoing;
use super::switch::Switch;
use super::trouble::Trouble;
use crate::forgery::Forged;
use crate::outlet::{Heading, Outlet};

const MOST_HELD_BYTES: usize = 128 << 20;
/// More than nmz needs to keep track of a frame, so that small ones are bounded too.
const BOOKKEEPING: usize = 1 << 10;

pub struct Bridges {
    pub switches: Vec<Switch>,
    pub trouble: Trouble,
    /// Wakes the server.
    pub bell: UnixStream,
    held_bytes: usize,
}

pub struct Held {
    pub frame: Frame,
    connection: u16,
    datapath: Option<u64>,
}

impl Held {
    fn cost(&self) -> usize {
        let Frame { bytes, context, .. } = &self.frame;
        context.iter().map(|field| size_of_val(field) + field.len()).sum::<usize>()
            + bytes.len()
            + BOOKKEEPING
    }
}

impl Bridges {
    pub fn new(bell: UnixStream) -> Self {
        Self { switches: Vec::new(), trouble: Trouble::default(), bell, held_bytes: 0 }
    }

    /// The frames that a switch has sent, as far as there is room for them.
    pub fn receive(&mut self, index: usize) -> Result<Vec<Held>> {
        let switch = &mut self.switches[index];
        let mut admitted = Vec::new();
        for frame in switch.receive(&mut self.trouble)? {
            let held = Held { frame, connection: switch.id, datapath: switch.datapath };
            if self.held_bytes < MOST_HELD_BYTES {
                self.held_bytes += held.cost();
                admitted.push(held);
            } else {
                self.trouble.overflowed += 1;
            }
        }
        Ok(admitted)
    }

    /// Returns whether there was a message, and a bridge to take it.
    fn post(&mut self, held: &Held, message: Option<Vec<u8>>) -> bool {
        // The bridge may have connected anew meanwhile.
        let candidates = self.switches.iter_mut().filter(|switch| switch.datapath == held.datapath);
        let switch = candidates.max_by_key(|switch| switch.id == held.connection);
        let is_posted = switch.zip(message).map(|(switch, message)| switch.channel.send(&message)).is_some();
        self.trouble.undelivered += u64::from(!is_posted);
        is_posted
    }
}

impl Outlet for Bridges {
    type Handle = Arc<Held>;

    fn settle(&mut self, held: &Arc<Held>, accepted: bool) {
        self.held_bytes -= held.cost();
        if accepted {
            self.post(held, outgoing::resume(&held.frame, &held.frame.bytes));
        }
    }

    fn send(&mut self, forged: &Forged, heading: Heading, cause: &Arc<Held>) -> bool {
        let route = match heading {
            Heading::Onward => outgoing::resume,
            Heading::Back => outgoing::answer,
        };
        cause
            .frame
            .around(&forged.bytes, heading)
            .is_some_and(|bytes| self.post(cause, route(&cause.frame, &bytes)))
    }

    fn flush(&mut self) {
        for switch in &mut self.switches {
            if !switch.channel.flush().unwrap_or(false) {
                // The server sees to the rest, or to the error. A bell that is full has been rung.
                let _ = self.bell.write(&[0]);
            }
        }
    }

    /// No flow can tell them from other segments, so they always are.
    fn include_acks(&mut self) -> Result<()> {
        Ok(())
    }
}
