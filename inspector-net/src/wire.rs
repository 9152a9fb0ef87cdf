//! The last step of a packet whose turn has come: across whatever links are cut, to its verdict.
//!
//! A silent partition keeps TCP segments back and does not drop them. The program cannot tell the two
//! apart, since TCP would resend them. But they arrive as soon as the partition heals, where the
//! sender, which doubles its pause after each try, would stall for as long again as the partition lasted.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use orchestrator_core::duration::brief;
use orchestrator_core::{Outcome, Partition, Ticket};
use rustc_hash::FxHashSet;

use crate::capture::Capture;
use crate::forgery::Forged;
use crate::kernel::Kernel;
use crate::naming::Label;
use crate::outlet::{Heading, Outlet};
use crate::packet::{Direction, Kind, Packet};

/// Further segments are dropped, which leaves the queue room for holds.
const MOST_KEPT_BACK: usize = 30_000;

/// A packet that waits for its verdict.
pub struct Parcel<O: Outlet> {
    pub handle: O::Handle,
    pub packet: Packet,
    pub label: Arc<Label>,
    /// From the IP header on. Empty unless packets are captured or duplicated.
    pub bytes: Box<[u8]>,
    pub full_length: usize,
    /// Since when it has waited, and for what.
    pub wait: Option<(Instant, &'static str)>,
}

impl<O: Outlet> Parcel<O> {
    pub fn waiting(self, cause: &'static str) -> Self {
        Self { wait: Some((self.wait.map_or_else(Instant::now, |(since, _)| since), cause)), ..self }
    }
}

pub struct Wire<O: Outlet> {
    pub outlet: O,
    pub capture: Option<Capture>,
    /// Each with the outages that want it. A rule that fires again and again adds no more.
    partitions: Vec<(Partition, FxHashSet<Ticket>)>,
    /// The hosts without power.
    dark: Vec<IpAddr>,
    kept_back: Vec<Parcel<O>>,
}

impl Wire<Kernel> {
    /// A connection answers a stray SYN with an ACK, which can then be [silenced](Self::silence).
    pub fn provoke(&mut self, direction: Direction) {
        if let Some(syn) = Forged::syn(direction)
            && self.outlet.route(&syn)
        {
            self.record(&syn, "a SYN");
        }
    }
}

impl<O: Outlet> Wire<O> {
    pub fn new(outlet: O, capture: Option<Capture>) -> Self {
        Self { outlet, capture, partitions: Vec::new(), dark: Vec::new(), kept_back: Vec::new() }
    }

    /// Whether a packet that is no event can be accepted without a look at it.
    pub fn is_plain(&self) -> bool {
        self.partitions.is_empty() && self.dark.is_empty() && self.capture.is_none()
    }

    pub fn is_dark(&self, host: IpAddr) -> bool {
        self.dark.contains(&host)
    }

    pub fn deliver(&mut self, parcel: Parcel<O>, outcome: Outcome) {
        let (packet, label) = (parcel.packet, &parcel.label);
        let cuts =
            |(partition, _): &&(Partition, _)| partition.cuts(label.sender.names(), label.receiver.names());
        let rejects = self.partitions.iter().filter(cuts).map(|(partition, _)| partition.reject).max();
        match (outcome, rejects) {
            (Outcome::Drop, _) => self.settle(&parcel, Some("dropped")),
            (_, Some(true)) => self.refuse(&parcel, "rejected by a partition"),
            (_, Some(false)) => self.keep_back(parcel, "a partition"),
            _ if self.is_dark(packet.direction.to.ip()) => self.keep_back(parcel, "a power cut"),
            (Outcome::Reset, _) if packet.segment().is_none_or(|segment| !segment.rst) => {
                self.refuse(&parcel, "replaced by a reset");
                let onward = packet
                    .segment()
                    .and_then(|segment| Forged::reset(packet.direction, segment.sequence, None));
                self.send(onward, Heading::Onward, &parcel, "a reset");
            }
            (Outcome::Duplicate, _) if packet.kind == Kind::Udp => {
                self.settle(&parcel, None);
                let payload =
                    parcel.bytes.get(parcel.full_length - packet.length as usize..parcel.full_length);
                self.send(
                    payload.and_then(|payload| Forged::datagram(packet.direction, payload)),
                    Heading::Onward,
                    &parcel,
                    "a duplicate",
                );
            }
            _ => self.settle(&parcel, None),
        }
    }

    fn keep_back(&mut self, parcel: Parcel<O>, cause: &'static str) {
        if parcel.packet.segment().is_some() && self.kept_back.len() < MOST_KEPT_BACK {
            self.kept_back.push(parcel.waiting(cause));
        } else {
            self.settle(&parcel, Some(&format!("dropped by {cause}")));
        }
    }

    fn refuse(&mut self, parcel: &Parcel<O>, fate: &str) {
        self.settle(parcel, Some(fate));
        self.send(Forged::refusal(&parcel.packet), Heading::Back, parcel, "a refusal");
    }

    /// What the kernel still sends for a host without power reaches nobody. The answer makes it forget
    /// the connection, as a reboot would.
    pub fn silence(&mut self, parcel: &Parcel<O>) {
        self.refuse(parcel, "dropped by a power cut");
    }

    /// Accepts the packet, unless it has another fate.
    fn settle(&mut self, parcel: &Parcel<O>, fate: Option<&str>) {
        self.outlet.settle(&parcel.handle, fate.is_none());
        if let Some(capture) = &mut self.capture {
            let wait =
                parcel.wait.map(|(since, cause)| format!("held {} by {cause}", brief(since.elapsed())));
            let remarks: Vec<&str> = wait.as_deref().into_iter().chain(fate).collect();
            capture.add(&parcel.bytes, parcel.full_length, (!remarks.is_empty()).then(|| remarks.join(", ")));
        }
    }

    fn send(&mut self, forged: Option<Forged>, heading: Heading, cause: &Parcel<O>, what: &str) {
        if let Some(forged) = forged
            && self.outlet.send(&forged, heading, &cause.handle)
        {
            self.record(&forged, what);
        }
    }

    fn record(&mut self, forged: &Forged, what: &str) {
        if let Some(capture) = &mut self.capture {
            capture.add(&forged.bytes, forged.bytes.len(), Some(format!("{what} that nmz sent")));
        }
    }

    pub fn cut(&mut self, outage: Ticket, partition: Partition) {
        match self.partitions.iter_mut().find(|(known, _)| *known == partition) {
            Some((_, outages)) => outages.extend([outage]),
            None => self.partitions.push((partition, FxHashSet::from_iter([outage]))),
        }
    }

    /// Ends one partition, or all.
    pub fn heal(&mut self, outage: Option<Ticket>) {
        let is_over = |(_, outages): &mut (_, FxHashSet<Ticket>)| {
            outage.is_none_or(|outage| outages.remove(&outage) && outages.is_empty())
        };
        if self.partitions.extract_if(.., is_over).count() > 0 {
            self.try_again();
        }
    }

    pub fn set_power(&mut self, host: IpAddr, is_on: bool) {
        self.dark.retain(|other| *other != host);
        self.dark.extend((!is_on).then_some(host));
        self.try_again();
    }

    fn try_again(&mut self) {
        for parcel in std::mem::take(&mut self.kept_back) {
            // Only its sender could have got it across later.
            if self.is_dark(parcel.packet.direction.from.ip()) {
                self.silence(&parcel);
            } else {
                self.deliver(parcel, Outcome::Proceed);
            }
        }
        self.outlet.flush();
    }

    /// Ends the capture, and returns a warning if it is incomplete.
    pub fn finish_capture(&mut self) -> Option<String> {
        self.capture.take()?.finish().err().map(|error| format!("{error:#}"))
    }

    pub fn restore(&mut self) {
        self.dark.clear();
        self.partitions.clear();
        self.try_again();
    }
}
