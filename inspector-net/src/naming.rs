//! Stable names for packets: hosts by name, and of the two ports only the listening one.

use std::fmt::Write;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use orchestrator_core::{Detail, Event, Op};
use rustc_hash::FxHashMap;

use crate::packet::{Packet, Protocol};

const PORT_RANGE: &str = "/proc/sys/net/ipv4/ip_local_port_range";

pub struct Naming {
    hosts: FxHashMap<IpAddr, String>,
    /// The sender of packets from addresses that are not in `hosts`.
    default_node: String,
    ephemeral: RangeInclusive<u16>,
    /// Listening ports that the kernel chose, numbered by first appearance.
    chosen_ports: FxHashMap<u16, usize>,
    to: String,
    target: String,
}

impl Naming {
    pub fn new(hosts: Vec<(IpAddr, String)>, default_node: String) -> Result<Self> {
        let range = std::fs::read_to_string(PORT_RANGE).context(PORT_RANGE)?;
        let (low, high) = range.trim().split_once('\t').context(PORT_RANGE)?;
        Ok(Self {
            hosts: hosts.into_iter().collect(),
            default_node,
            ephemeral: low.parse()?..=high.parse()?,
            chosen_ports: FxHashMap::default(),
            to: String::new(),
            target: String::new(),
        })
    }

    /// The target reads `db2:2380` towards a listener and `db1 from :2380` back from it, with `/udp`
    /// added for datagrams, or `db2/icmp`.
    pub fn event(&mut self, packet: &Packet, op: Op, from_listener: Option<bool>) -> Event<'_> {
        let (from, to) = (packet.direction.from, packet.direction.to);
        self.to.clear();
        match self.hosts.get(&to.ip()) {
            Some(name) => self.to.push_str(name),
            None if to.is_ipv6() => push(&mut self.to, format_args!("[{}]", to.ip())),
            None => push(&mut self.to, format_args!("{}", to.ip())),
        }
        self.target.clone_from(&self.to);

        let from_listener = from_listener.unwrap_or_else(|| self.rank(from.port()) < self.rank(to.port()));
        let port =
            (packet.protocol != Protocol::Icmp).then(|| if from_listener { from.port() } else { to.port() });
        if let Some(port) = port {
            self.target.push_str(if from_listener { " from :" } else { ":" });
            if self.ephemeral.contains(&port) {
                let next = self.chosen_ports.len() + 1;
                push(&mut self.target, format_args!("#{}", self.chosen_ports.entry(port).or_insert(next)));
            } else {
                push(&mut self.target, format_args!("{port}"));
            }
        }
        self.target.push_str(match packet.protocol {
            Protocol::Tcp(_) => "",
            Protocol::Udp => "/udp",
            Protocol::Icmp => "/icmp",
        });

        let node = self.hosts.get(&from.ip());
        if node.is_none() && from.ip() != to.ip() {
            push(&mut self.target, format_args!(" by {}", from.ip()));
        }
        let detail = Detail::Packet { to: &self.to, port, length: packet.length };
        Event { node: node.unwrap_or(&self.default_node), op, target: &self.target, detail }
    }

    /// Without a handshake to go by, the port that ranks lower is taken for the listener's. Between
    /// two new ephemeral ports that is the receiver's.
    fn rank(&self, port: u16) -> usize {
        if !self.ephemeral.contains(&port) {
            return port.into();
        }
        self.chosen_ports.get(&port).map_or(usize::MAX, |number| usize::from(u16::MAX) + number)
    }
}

fn push(text: &mut String, part: std::fmt::Arguments<'_>) {
    text.write_fmt(part).expect("writing to a String cannot fail");
}
