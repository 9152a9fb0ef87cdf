//! Takes packets from the queue, and asks the orchestrator about them.

use std::io::{self, ErrorKind, PipeReader};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use nfq::Message;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use orchestrator_core::message::OPENING;
use orchestrator_core::{Answer, Orchestrator, Outcome, Spinner};
use parking_lot::Mutex;

use crate::forgery;
use crate::links::{Links, Shared};
use crate::packet::Packet;
use crate::priority::Priority;
use crate::wire::Parcel;

/// How many packets may pass between two looks at whether to stop.
const BATCH: usize = 4096;

pub struct Receiver {
    /// Locked until its packet has been inspected, and before anything else.
    pub(crate) queue: Mutex<nfq::Queue>,
    pub(crate) links: Links,
    pub(crate) orchestrator: Arc<dyn Orchestrator>,
    pub(crate) keeps_bytes: bool,
}

impl Receiver {
    pub(crate) fn run(&self, socket: &OwnedFd, stopped: &PipeReader) -> io::Result<()> {
        let (mut spinner, mut priority) = (Spinner::default(), Priority::take_over());
        loop {
            let mut ready = [socket.as_fd(), stopped.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            match poll(&mut ready, PollTimeout::NONE) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
            let is_stopped = ready[1].any() == Some(true);
            for _ in 0..BATCH {
                // Verdicts go out together once no more packets wait.
                let next = self.receive().or_else(|| {
                    self.flush();
                    self.receive().or_else(|| if is_stopped { None } else { spinner.spin(|| self.receive()) })
                });
                let Some(length) = next.transpose()? else { break };
                priority.count(length);
            }
            self.flush();
            if is_stopped {
                return Ok(());
            }
        }
    }

    fn flush(&self) {
        self.links.0.lock().wire.verdicts.flush();
    }

    /// Returns once the packets that were sent before the call have been events.
    pub fn catch_up(&self) {
        std::iter::from_fn(|| self.receive()?.ok()).take(BATCH).for_each(drop);
        self.flush();
    }

    /// Inspects one packet if there is any, and returns its length.
    fn receive(&self) -> Option<io::Result<usize>> {
        let mut queue = self.queue.lock();
        loop {
            match queue.recv() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                // ENOENT answers a verdict on a packet that the kernel has flushed, as when a link goes away.
                Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::NotFound) => {}
                received => {
                    return Some(
                        received
                            .inspect(|message| self.inspect(message))
                            .map(|message| message.get_original_len()),
                    );
                }
            }
        }
    }

    fn inspect(&self, message: &Message) {
        let Shared { naming, flows, wire, .. } = &mut *self.links.0.lock();
        let (id, start, full_length) =
            (message.get_packet_id(), message.get_payload(), message.get_original_len());
        let packet = Packet::parse(start, full_length).filter(|packet| {
            message.get_nfmark() != forgery::MARK && (packet.is_message() || !wire.is_plain())
        });
        let Some(packet) = packet else { return wire.verdicts.give(id, true) };

        let (label, op) = flows.observe(&packet, |opposite| naming.label(&packet, opposite));
        // A batch of datagrams that the kernel has yet to cut up cannot be sent again as one.
        let keeps_bytes = self.keeps_bytes && (wire.capture.is_some() || !message.is_seg_offloaded());
        let bytes = if keeps_bytes { start.into() } else { Box::default() };
        let parcel = Parcel { id, packet, label, bytes, full_length, wait: None };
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
                    wire.verdicts.flush();
                });
            }
            (Answer::Later(slot), None) => {
                let (parcel, links) = (parcel.waiting("nmz"), self.links.clone());
                slot.fill(move |outcome| {
                    let wire = &mut links.0.lock().wire;
                    wire.deliver(parcel, outcome);
                    wire.verdicts.flush();
                });
            }
        }
    }
}
