//! The packets that nmz sends itself: resets, refusals and duplicates.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};

use etherparse::{Icmpv4Type, Icmpv6Type, IpHeaders, PacketBuilder, PacketBuilderStep, icmpv4, icmpv6};
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, SockaddrStorage, sendto, setsockopt, socket,
    sockopt,
};

use crate::packet::{Direction, Kind, Packet};

/// Tells these packets from the program's when they come through the queue.
pub const MARK: u32 = 0x6e6d_7a00;
const TIME_TO_LIVE: u8 = 64;

pub struct Forged {
    to: IpAddr,
    pub bytes: Vec<u8>,
}

impl Forged {
    pub fn datagram(direction: Direction, payload: &[u8]) -> Option<Self> {
        Self::new(direction, |ip, bytes| {
            ip.udp(direction.from.port(), direction.to.port()).write_to_vec(bytes, payload)
        })
    }

    /// A reset that the receiver of `direction` heeds if it expects `sequence` next.
    pub fn reset(direction: Direction, sequence: u32, acknowledges: Option<u32>) -> Option<Self> {
        Self::new(direction, |ip, bytes| {
            let reset = ip.tcp(direction.from.port(), direction.to.port(), sequence, 0).rst();
            acknowledges.into_iter().fold(reset, |reset, number| reset.ack(number)).write_to_vec(bytes, &[])
        })
    }

    pub fn syn(direction: Direction) -> Option<Self> {
        Self::new(direction, |ip, bytes| {
            ip.tcp(direction.from.port(), direction.to.port(), 0, 0).syn().write_to_vec(bytes, &[])
        })
    }

    /// What a closed port would answer.
    pub fn refusal(packet: &Packet) -> Option<Self> {
        let back = packet.direction.reversed();
        match packet.kind {
            Kind::Tcp(segment) if !segment.rst => match segment.acknowledges {
                Some(expected) => Self::reset(back, expected, None),
                None => Self::reset(back, 0, Some(segment.end(packet.length))),
            },
            Kind::Udp => {
                let quoted = Self::datagram(packet.direction, &[])?.bytes;
                let unreachable = (
                    Icmpv4Type::DestinationUnreachable(icmpv4::DestUnreachableHeader::Port),
                    Icmpv6Type::DestinationUnreachable(icmpv6::DestUnreachableCode::Port),
                );
                Self::new(back, |ip, bytes| match back.to {
                    SocketAddr::V4(_) => ip.icmpv4(unreachable.0).write_to_vec(bytes, &quoted),
                    SocketAddr::V6(_) => ip.icmpv6(unreachable.1).write_to_vec(bytes, &quoted),
                })
            }
            _ => None,
        }
    }

    fn new<E>(
        Direction { from, to }: Direction,
        write: impl FnOnce(PacketBuilderStep<IpHeaders>, &mut Vec<u8>) -> Result<(), E>,
    ) -> Option<Self> {
        let ip = match (from.ip(), to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                PacketBuilder::ipv4(from.octets(), to.octets(), TIME_TO_LIVE)
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                PacketBuilder::ipv6(from.octets(), to.octets(), TIME_TO_LIVE)
            }
            _ => return None,
        };
        let mut bytes = Vec::new();
        write(ip, &mut bytes).ok().map(|()| Self { to: to.ip(), bytes })
    }
}

/// Raw sockets for IPv4 and IPv6. That one cannot be had matters only once it is needed.
pub struct Sender([nix::Result<OwnedFd>; 2]);

impl Sender {
    pub fn open() -> Self {
        Self([AddressFamily::Inet, AddressFamily::Inet6].map(|family| {
            let socket = socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::Raw)?;
            setsockopt(&socket, sockopt::Mark, &MARK).map(|()| socket)
        }))
    }

    pub fn send(&self, forged: &Forged) -> io::Result<()> {
        let socket = self.0[usize::from(forged.to.is_ipv6())].as_ref().map_err(|errno| *errno)?;
        let to = SockaddrStorage::from(SocketAddr::new(forged.to, 0));
        Ok(sendto(socket.as_raw_fd(), &forged.bytes, &to, MsgFlags::MSG_DONTWAIT).map(drop)?)
    }
}
