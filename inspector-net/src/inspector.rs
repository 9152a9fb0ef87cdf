//! The loop that receives packets and asks the orchestrator about them.

use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, PipeWriter};
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use nfq::Message;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use orchestrator_core::words::count;
use orchestrator_core::{Answer, Orchestrator, Outcome, Partition, Spinner, Ticket};
use parking_lot::Mutex;

use crate::capture::Capture;
use crate::firewall::{Diversion, Traffic};
use crate::flows::Flows;
use crate::forgery;
use crate::naming::Naming;
use crate::owners::Owners;
use crate::packet::Packet;
use crate::priority::Priority;
use crate::queue::{self, Counters};
use crate::wire::{Parcel, Wire};

/// How many packets may pass between two looks at whether to stop.
const BATCH: usize = 4096;

pub struct Config {
    pub traffic: Traffic,
    /// Names for addresses. A packet belongs to the node that has its sender's name.
    pub hosts: Vec<(IpAddr, String)>,
    /// The node of all other packets.
    pub node: String,
    /// Whether a datagram may have to be duplicated. Payloads are then copied from the kernel.
    pub duplicates: bool,
    /// Where to save the packets.
    pub capture: Option<File>,
}

pub struct Inspector {
    links: Links,
    counters: Counters,
    /// Closing it ends the thread.
    stop: PipeWriter,
    thread: JoinHandle<io::Result<()>>,
}

/// Cuts and mends the links that an [`Inspector`] serves.
#[derive(Clone)]
pub struct Links(Arc<Mutex<Shared>>);

/// What both the receiving thread and the releasing one need. It is locked before the orchestrator.
struct Shared {
    naming: Naming,
    flows: Flows<Parcel>,
    wire: Wire,
    diversion: Diversion,
}

impl Links {
    pub fn cut(&self, outage: Ticket, partition: Partition) -> Result<()> {
        let mut shared = self.0.lock();
        shared.wire.cut(outage, partition);
        shared.diversion.include_acks()
    }

    /// Ends one partition, or all.
    pub fn heal(&self, outage: Option<Ticket>) {
        self.0.lock().wire.heal(outage);
    }

    /// A host without power neither sends nor answers.
    pub fn set_power(&self, host: IpAddr, is_on: bool) -> Result<()> {
        let mut shared = self.0.lock();
        shared.wire.set_power(host, is_on);
        shared.diversion.include_acks()
    }

    /// The processes on a loopback that others have sent to.
    pub fn servers(&self) -> Vec<String> {
        self.0.lock().naming.servers.iter().cloned().collect()
    }
}

impl Inspector {
    /// Inspects the calling thread's network namespace.
    pub fn start(config: Config, orchestrator: Arc<dyn Orchestrator>) -> Result<Self> {
        let keeps_bytes = config.duplicates || config.capture.is_some();
        let number = if let Traffic::Queue(number) = config.traffic { number } else { queue::free_number() };
        let queue::Opened { queue, socket, verdicts, counters } = queue::open(number, keeps_bytes)?;
        let owners = (config.traffic == Traffic::Loopback).then(Owners::new).transpose();
        let owners = owners.context("cannot ask about sockets (the kernel needs the module sock_diag)")?;
        let mut diversion = Diversion::new(config.traffic, number)?;
        if config.capture.is_some() {
            diversion.include_acks()?;
        }
        let links = Links(Arc::new(Mutex::new(Shared {
            naming: Naming::new(config.hosts, config.node, owners)?,
            flows: Flows::default(),
            wire: Wire::new(verdicts, config.capture.map(Capture::new).transpose()?),
            diversion,
        })));
        let mut receiver = Receiver { queue, links: links.clone(), orchestrator, keeps_bytes };
        let (stopped, stop) = io::pipe()?;
        let thread = thread::spawn(move || receiver.run(&socket, &stopped));
        Ok(Self { links, counters, stop, thread })
    }

    pub fn links(&self) -> &Links {
        &self.links
    }

    /// Fails if packets were lost that no rule or policy dropped, and otherwise returns what went wrong
    /// with the capture. Calm the orchestrator first: the kernel drops what is still held when the
    /// queue closes.
    pub fn finish(self) -> Result<Option<String>> {
        self.links.0.lock().wire.restore();
        self.links.0.lock().diversion.stop()?;
        drop(self.stop);
        self.thread.join().expect("the packet thread panicked").context("cannot receive packets")?;
        let wire = &mut self.links.0.lock().wire;
        let warning = wire.capture.take().and_then(|capture| capture.finish().err());
        if let Some(error) = wire.verdicts.first_error.take() {
            return Err(error).context("the kernel refused a verdict on a packet");
        }
        if let Some(error) = wire.send_error.take() {
            return Err(error).context("cannot send a reset or a duplicate (that needs CAP_NET_RAW)");
        }
        let lost = self.counters.read()?.lost;
        anyhow::ensure!(
            lost == 0,
            "the packet queue overflowed, and the kernel dropped {}",
            count(lost, "packet")
        );
        Ok(warning.map(|error| format!("{error:#}")))
    }
}

struct Receiver {
    queue: nfq::Queue,
    links: Links,
    orchestrator: Arc<dyn Orchestrator>,
    keeps_bytes: bool,
}

impl Receiver {
    fn run(&mut self, socket: &OwnedFd, stopped: &PipeReader) -> io::Result<()> {
        let (mut spinner, mut priority) = (Spinner::default(), Priority::take_over());
        loop {
            let mut ready = [socket.as_fd(), stopped.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            match poll(&mut ready, PollTimeout::NONE) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
            for _ in 0..BATCH {
                // Verdicts go out together once no more packets wait.
                let next = self.receive().or_else(|| {
                    self.flush();
                    self.receive().or_else(|| spinner.spin(|| self.receive()))
                });
                let Some(message) = next.transpose()? else { break };
                priority.count(message.get_original_len());
                self.inspect(&message);
            }
            self.flush();
            if ready[1].any() == Some(true) {
                return Ok(());
            }
        }
    }

    fn flush(&self) {
        self.links.0.lock().wire.verdicts.flush();
    }

    fn receive(&mut self) -> Option<io::Result<Message>> {
        loop {
            match self.queue.recv() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                // ENOENT answers a verdict on a packet that the kernel has flushed, as when a link goes away.
                Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::NotFound) => {}
                received => return Some(received),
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

        let answer = op.map(|op| self.orchestrator.submit(&parcel.label.event(op, packet.length)));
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
