//! Names a packet, asks the orchestrator about it, and hands it to the wire when its turn has come.

use std::sync::Arc;

use orchestrator_core::message::OPENING;
use orchestrator_core::{Answer, Orchestrator, Outcome};

use crate::links::{Links, Shared};
use crate::outlet::Outlet;
use crate::packet::Packet;
use crate::wire::Parcel;

pub struct Pipeline<O: Outlet> {
    pub links: Links<O>,
    pub orchestrator: Arc<dyn Orchestrator>,
    /// Whether packets may be captured or duplicated.
    pub keeps_bytes: bool,
}

/// An IP packet as its source hands it over.
pub struct Arrival<'a> {
    /// Its first bytes, from the IP header on.
    pub start: &'a [u8],
    pub full_length: usize,
    /// Whether the kernel has yet to cut it up.
    pub is_batch: bool,
}

impl<O: Outlet> Pipeline<O> {
    pub fn flush(&self) {
        self.links.0.lock().wire.outlet.flush();
    }

    /// Lets a packet go on without a look at it.
    pub fn pass(&self, handle: &O::Handle) {
        self.links.0.lock().wire.outlet.settle(handle, true);
    }

    pub fn inspect(&self, handle: O::Handle, Arrival { start, full_length, is_batch }: Arrival<'_>) {
        let Shared { naming, flows, wire } = &mut *self.links.0.lock();
        let packet =
            Packet::parse(start, full_length).filter(|packet| packet.is_message() || !wire.is_plain());
        let Some(packet) = packet else { return wire.outlet.settle(&handle, true) };

        let (label, op) = flows.observe(&packet, |opposite| naming.label(&packet, opposite));
        // A batch of datagrams cannot be sent again as one.
        let keeps_bytes = self.keeps_bytes && (wire.capture.is_some() || !is_batch);
        let bytes = if keeps_bytes { start.into() } else { Box::default() };
        let parcel = Parcel { handle, packet, label, bytes, full_length, wait: None };
        if wire.is_dark(packet.direction.from.ip()) {
            return wire.silence(&parcel);
        }

        let payload = packet.payload(start, full_length);
        let opening = &payload[..payload.len().min(OPENING)];
        let answer = op.map(|op| self.orchestrator.submit(&parcel.label.event(op, packet.length, opening)));
        // Holding a bare ACK would only make the peer resend.
        let line = packet.segment().filter(|_| packet.is_message()).map(|_| packet.direction);
        match (answer.unwrap_or(Answer::Now(Outcome::Proceed)), line) {
            (Answer::Now(outcome), Some(line)) if flows.is_blocked(line) => {
                flows.join(line, parcel.waiting("an earlier segment"), Some(outcome));
            }
            (Answer::Now(outcome), _) => wire.deliver(parcel, outcome),
            (Answer::Later(slot), Some(line)) => {
                let (place, links) = (flows.join(line, parcel.waiting("nmz"), None), self.links.clone());
                slot.fill(move |outcome| {
                    let Shared { flows, wire, .. } = &mut *links.0.lock();
                    flows.decide(line, place, outcome, |parcel, outcome| wire.deliver(parcel, outcome));
                    wire.outlet.flush();
                });
            }
            (Answer::Later(slot), None) => {
                let (parcel, links) = (parcel.waiting("nmz"), self.links.clone());
                slot.fill(move |outcome| {
                    let wire = &mut links.0.lock().wire;
                    wire.deliver(parcel, outcome);
                    wire.outlet.flush();
                });
            }
        }
    }
}
