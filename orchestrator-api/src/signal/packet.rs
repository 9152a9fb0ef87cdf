//! Names a PacketEvent as the packet inspector would, from its frame or else from its two entities.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};
use orchestrator_core::message::OPENING;
use orchestrator_core::{Detail, Op, Protocol};
use serde_json::Value;

use super::{shown, text};

/// Linux's default. The sender's own setting is not known.
const FIRST_EPHEMERAL_PORT: u16 = 32768;

pub struct Packet {
    pub op: Op,
    protocol: Protocol,
    from: End,
    to: End,
    payload: Vec<u8>,
}

struct End {
    host: String,
    port: Option<u16>,
}

impl End {
    fn at(address: IpAddr, port: Option<u16>) -> Self {
        Self { host: if address.is_ipv6() { format!("[{address}]") } else { address.to_string() }, port }
    }

    /// `entity-10.0.0.1:2181`, or any name.
    fn named(entity: &str) -> Self {
        let name = entity.strip_prefix("entity-").unwrap_or(entity);
        let parts = name.rsplit_once(':').and_then(|(host, port)| Some((host, Some(port.parse().ok()?))));
        let (host, port) = parts.unwrap_or((name, None));
        Self { host: host.to_owned(), port }
    }

    fn fixed_port(&self) -> Option<u16> {
        self.port.filter(|port| *port < FIRST_EPHEMERAL_PORT)
    }
}

impl Packet {
    pub fn of(option: &Value) -> Self {
        let frame = BASE64_STANDARD.decode(text(&option["bytes"])).unwrap_or_default();
        Self::parse(&frame).unwrap_or_else(|| Self {
            op: Op::Send,
            protocol: Protocol::Tcp,
            from: End::named(text(&option["src_entity"])),
            to: End::named(text(&option["dst_entity"])),
            payload: option.get("message").map(shown).unwrap_or_default().into_bytes(),
        })
    }

    fn parse(frame: &[u8]) -> Option<Self> {
        // Namazu's made-up Ethernet header says IPv4 whatever follows, which the lax parser allows for.
        let sliced = LaxSlicedPacket::from_ethernet(frame).ok()?;
        let (from, to) = match sliced.net? {
            LaxNetSlice::Ipv4(ip) => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            LaxNetSlice::Ipv6(ip) => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            LaxNetSlice::Arp(_) => return None,
        };
        let (op, protocol, ports, payload) = match sliced.transport? {
            TransportSlice::Tcp(tcp) => {
                let op = match (tcp.rst(), tcp.syn(), tcp.fin() && tcp.payload().is_empty()) {
                    (true, ..) => Op::Reset,
                    (_, true, _) if tcp.ack() => Op::Accept,
                    (_, true, _) => Op::Connect,
                    (.., true) => Op::Close,
                    _ => Op::Send,
                };
                (op, Protocol::Tcp, Some((tcp.source_port(), tcp.destination_port())), tcp.payload())
            }
            TransportSlice::Udp(udp) => {
                (Op::Send, Protocol::Udp, Some((udp.source_port(), udp.destination_port())), udp.payload())
            }
            _ => (Op::Send, Protocol::Icmp, None, &[][..]),
        };
        let (from_port, to_port) = ports.unzip();
        let (from, to) = (End::at(from, from_port), End::at(to, to_port));
        Some(Self { op, protocol, from, to, payload: payload.to_vec() })
    }

    /// Of two fixed ports the lower is taken to listen.
    fn is_from_listener(&self) -> bool {
        self.from.fixed_port().is_some_and(|port| Some(port) < self.to.port)
    }

    pub fn target(&self) -> String {
        let (listener, way) = if self.is_from_listener() { (&self.from, " from ") } else { (&self.to, "") };
        let port = match listener.fixed_port() {
            Some(port) => format!("{way}:{port}"),
            None => listener.port.map(|_| ":#".to_owned()).unwrap_or_default(),
        };
        let by =
            if self.from.host == self.to.host { String::new() } else { format!(" by {}", self.from.host) };
        [&self.to.host, &port, &by, self.protocol.suffix()].concat()
    }

    pub fn detail(&self) -> Detail<'_> {
        Detail::Packet {
            to: &self.to.host,
            port: if self.is_from_listener() { self.from.port } else { self.to.port },
            length: self.payload.len() as u32,
            sender: &self.from.host,
            receiver: &self.to.host,
            opening: &self.payload[..self.payload.len().min(OPENING)],
        }
    }
}
