//! Stable names for packets: hosts and processes by name, and of the two ports only the listening one.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Context, Result};
use orchestrator_core::{Detail, Event, Glob, Names, Op, Partition, Protocol};
use rustc_hash::FxHashMap;

use crate::owners::Owners;
use crate::packet::Packet;

const PORT_RANGE: &str = "/proc/sys/net/ipv4/ip_local_port_range";
const MOST_NAMES: usize = 10_000;
const SHOWN_NAMES: usize = 20;

/// What the packets of one direction of a connection have in common.
pub struct Label {
    node: Arc<str>,
    target: String,
    pub sender: End,
    pub receiver: End,
    port: Option<u16>,
    from_listener: bool,
}

#[derive(Clone)]
pub struct End {
    host: Arc<str>,
    process: Option<Arc<str>>,
}

impl End {
    fn name(&self) -> &str {
        self.process.as_ref().unwrap_or(&self.host)
    }

    pub fn names(&self) -> [&str; 2] {
        [&self.host, self.name()]
    }
}

impl Label {
    pub fn event<'a>(&'a self, op: Op, length: u32, opening: &'a [u8]) -> Event<'a> {
        let (sender, receiver) = (self.sender.name(), self.receiver.name());
        let detail =
            Detail::Packet { to: &self.receiver.host, port: self.port, length, sender, receiver, opening };
        Event { node: &self.node, op, target: &self.target, detail }
    }
}

pub struct Naming {
    hosts: FxHashMap<IpAddr, Arc<str>>,
    /// The sender of packets from addresses that are not in `hosts`.
    default_node: Arc<str>,
    owners: Option<Owners>,
    ephemeral: RangeInclusive<u16>,
    /// Listening ports that the kernel chose, numbered on each host by first appearance.
    chosen_ports: FxHashMap<IpAddr, FxHashMap<u16, usize>>,
    /// The processes that another has sent to at a listening port.
    pub servers: BTreeSet<String>,
    /// The first hosts and processes that packets had, and the patterns that partitions have named.
    seen: BTreeSet<Arc<str>>,
    expected: BTreeSet<String>,
}

impl Naming {
    pub fn new(hosts: Vec<(IpAddr, String)>, default_node: String, owners: Option<Owners>) -> Result<Self> {
        let range = std::fs::read_to_string(PORT_RANGE).context(PORT_RANGE)?;
        let (low, high) = range.trim().split_once('\t').context(PORT_RANGE)?;
        Ok(Self {
            hosts: hosts.into_iter().map(|(address, name)| (address, name.into())).collect(),
            default_node: default_node.into(),
            owners,
            ephemeral: low.parse()?..=high.parse()?,
            chosen_ports: FxHashMap::default(),
            servers: BTreeSet::new(),
            seen: BTreeSet::new(),
            expected: BTreeSet::new(),
        })
    }

    /// The target reads `db2:2380` towards a listener and `db1 from :2380` back from it. Then come
    /// ` by` and the sender if the node does not tell, and `/udp` or `/icmp`. `opposite` is the label
    /// of the packets that this one answers.
    pub fn label(&mut self, packet: &Packet, opposite: Option<&Label>) -> Label {
        let (from, to, protocol) = (packet.direction.from, packet.direction.to, packet.protocol());
        let from_listener = match (opposite, packet.segment()) {
            // Peers that both have fixed ports may speak first in any order.
            (_, None) if ![from, to].iter().any(|end| self.ephemeral.contains(&end.port())) => {
                from.port() < to.port()
            }
            (Some(opposite), _) => !opposite.from_listener,
            (None, Some(segment)) if segment.syn => segment.acknowledges.is_some(),
            _ => self.rank(from) < self.rank(to),
        };
        let (sender, receiver) = match opposite {
            Some(opposite) => (opposite.receiver.clone(), opposite.sender.clone()),
            None => (self.receiver(&packet.reversed(), from_listener), self.receiver(packet, !from_listener)),
        };
        if self.seen.len() < MOST_NAMES {
            self.seen.extend(
                [&sender, &receiver]
                    .into_iter()
                    .flat_map(|end| end.process.iter().chain([&end.host]))
                    .cloned(),
            );
        }
        if !from_listener && sender.process != receiver.process {
            self.servers.extend(receiver.process.as_deref().map(str::to_owned));
        }

        let listener = (protocol != Protocol::Icmp).then_some(if from_listener { from } else { to });
        let port_name = listener
            .map(|end| format!("{}:{}", if from_listener { " from " } else { "" }, self.port_name(end)));
        let node = self.hosts.get(&from.ip());
        let is_telling = (node.is_none() || sender.process.is_some()) && sender.name() != receiver.name();
        let by = if is_telling { format!(" by {}", sender.name()) } else { String::new() };
        let target = [receiver.name(), &port_name.unwrap_or_default(), &by, protocol.suffix()].concat();
        Label {
            node: Arc::clone(node.unwrap_or(&self.default_node)),
            target,
            sender,
            receiver,
            port: listener.map(|end| end.port()),
            from_listener,
        }
    }

    pub fn expect(&mut self, partition: &Partition) {
        self.expected.extend(partition.on.patterns().chain(partition.from.patterns()).map(Glob::to_string));
    }

    /// A warning for each name in a partition that no packet had.
    pub fn strangers(&self) -> Vec<String> {
        let is_strange = |pattern: &&String| {
            let pattern = Glob::from((*pattern).clone());
            self.seen.len() < MOST_NAMES && !self.seen.iter().any(|name| pattern.matches(name))
        };
        let known = Names::from_iter(self.seen.iter().take(SHOWN_NAMES));
        let warning =
            |pattern| format!("a partition names `{pattern}`, but packets went only between {known}");
        self.expected.iter().filter(is_strange).map(warning).collect()
    }

    fn receiver(&mut self, packet: &Packet, listens: bool) -> End {
        let host = match packet.direction.to.ip() {
            known if self.hosts.contains_key(&known) => Arc::clone(&self.hosts[&known]),
            IpAddr::V4(address) => address.to_string().into(),
            IpAddr::V6(address) => format!("[{address}]").into(),
        };
        let owners = self.owners.as_mut().filter(|_| packet.protocol() != Protocol::Icmp);
        let is_tcp = packet.protocol() == Protocol::Tcp;
        End { host, process: owners.and_then(|owners| owners.receiver(is_tcp, packet.direction, listens)) }
    }

    fn port_name(&mut self, end: SocketAddr) -> String {
        let port = end.port();
        if !self.ephemeral.contains(&port) {
            return port.to_string();
        }
        let chosen = self.chosen_ports.entry(end.ip()).or_default();
        let next = chosen.len() + 1;
        format!("#{}", chosen.entry(port).or_insert(next))
    }

    /// Without a handshake to go by, the port that ranks lower is taken for the listener's. Between
    /// two new ephemeral ports that is the receiver's.
    fn rank(&self, end: SocketAddr) -> usize {
        let port = end.port();
        if !self.ephemeral.contains(&port) {
            return port.into();
        }
        let number = self.chosen_ports.get(&end.ip()).and_then(|chosen| chosen.get(&port));
        number.map_or(usize::MAX, |number| usize::from(u16::MAX) + number)
    }
}
