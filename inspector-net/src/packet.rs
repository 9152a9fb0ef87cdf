//! What matters of a packet's headers.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};
use orchestrator_core::Protocol;

/// Multicast listener and neighbour discovery are the kernel's own traffic, like ARP.
const ICMPV6_HOUSEKEEPING: [RangeInclusive<u8>; 2] = [130..=137, 143..=143];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Direction {
    pub from: SocketAddr,
    pub to: SocketAddr,
}

impl Direction {
    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Packet {
    /// Both ports are 0 where the protocol has none.
    pub direction: Direction,
    pub kind: Kind,
    /// Of the payload.
    pub length: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Tcp(Segment),
    Udp,
    Icmp,
    /// Another protocol, or a fragment.
    Other,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Segment {
    pub sequence: u32,
    pub acknowledges: Option<u32>,
    pub syn: bool,
    pub fin: bool,
    pub rst: bool,
}

impl Segment {
    /// The sequence number after it, given the length of its payload.
    pub fn end(self, length: u32) -> u32 {
        self.sequence.wrapping_add(length + u32::from(self.syn) + u32::from(self.fin))
    }
}

impl Packet {
    pub fn segment(&self) -> Option<Segment> {
        if let Kind::Tcp(segment) = self.kind { Some(segment) } else { None }
    }

    pub fn protocol(&self) -> Protocol {
        match self.kind {
            Kind::Tcp(_) => Protocol::Tcp,
            Kind::Udp => Protocol::Udp,
            Kind::Icmp | Kind::Other => Protocol::Icmp,
        }
    }

    /// Whether it can be an event. A bare ACK tells the program nothing.
    pub fn is_message(&self) -> bool {
        match self.kind {
            Kind::Tcp(segment) => self.length > 0 || segment.syn || segment.fin || segment.rst,
            kind => kind != Kind::Other,
        }
    }

    /// The part of its payload that is in `start`, which it was parsed from.
    pub fn payload<'a>(&self, start: &'a [u8], full_length: usize) -> &'a [u8] {
        start.get(full_length.saturating_sub(self.length as usize)..).unwrap_or_default()
    }

    pub fn reversed(&self) -> Self {
        Self { direction: self.direction.reversed(), ..*self }
    }

    /// `start` is the first bytes of an IP packet of `full_length`. Returns `None` for housekeeping.
    pub fn parse(start: &[u8], full_length: usize) -> Option<Self> {
        let sliced = LaxSlicedPacket::from_ip(start).ok()?;
        let (from, to): (IpAddr, IpAddr) = match sliced.net? {
            LaxNetSlice::Ipv4(ip) => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            LaxNetSlice::Ipv6(ip) => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            LaxNetSlice::Arp(_) => return None,
        };
        let (kind, ports, copied_payload) = match sliced.transport {
            Some(TransportSlice::Tcp(tcp)) => {
                let (sequence, acknowledges) =
                    (tcp.sequence_number(), tcp.ack().then(|| tcp.acknowledgment_number()));
                let segment =
                    Segment { sequence, acknowledges, syn: tcp.syn(), fin: tcp.fin(), rst: tcp.rst() };
                (Kind::Tcp(segment), (tcp.source_port(), tcp.destination_port()), tcp.payload().len())
            }
            Some(TransportSlice::Udp(udp)) => {
                (Kind::Udp, (udp.source_port(), udp.destination_port()), udp.payload().len())
            }
            Some(TransportSlice::Icmpv4(icmp)) => (Kind::Icmp, (0, 0), icmp.payload().len()),
            Some(TransportSlice::Icmpv6(icmp)) => {
                if ICMPV6_HOUSEKEEPING.iter().any(|types| types.contains(&icmp.type_u8())) {
                    return None;
                }
                (Kind::Icmp, (0, 0), icmp.payload().len())
            }
            _ => (Kind::Other, (0, 0), 0),
        };
        let direction = Direction { from: (from, ports.0).into(), to: (to, ports.1).into() };
        Some(Self {
            direction,
            kind,
            length: (copied_payload + full_length.saturating_sub(start.len())) as u32,
        })
    }
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;
    use orchestrator_core::message::OPENING;

    use super::*;

    #[test]
    fn the_length_counts_what_was_not_copied() {
        for length in [0, 1, 131, 132, 133, 1400, 60_000] {
            let payload = vec![7; length];
            let (mut tcp, mut udp) = (Vec::new(), Vec::new());
            PacketBuilder::ipv6([1; 16], [2; 16], 9).tcp(5, 6, 77, 1).write(&mut tcp, &payload).unwrap();
            PacketBuilder::ipv4([1; 4], [2; 4], 9).udp(5, 6).write(&mut udp, &payload).unwrap();
            for bytes in [tcp, udp] {
                let packet = Packet::parse(&bytes[..bytes.len().min(192)], bytes.len()).unwrap();
                assert_eq!((packet.length as usize, packet.direction.to.port()), (length, 6));
                let copied = packet.payload(&bytes[..bytes.len().min(192)], bytes.len());
                assert!(payload.starts_with(copied) && copied.len() >= length.min(OPENING));
            }
        }
    }

    #[test]
    fn a_cut_header_is_no_event() {
        let mut bytes = Vec::new();
        PacketBuilder::ipv4([1; 4], [2; 4], 9).tcp(5, 6, 77, 1).write(&mut bytes, &[]).unwrap();
        assert!(
            (0..bytes.len()).all(
                |cut| Packet::parse(&bytes[..cut], bytes.len()).is_none_or(|packet| !packet.is_message())
            )
        );
    }
}
