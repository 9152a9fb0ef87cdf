//! Which process owns the socket at one end of a packet, and a name for it that every run repeats.
//!
//! A process goes by its command's name. Those that share one are numbered by age, `server`,
//! `server#2`, and a successor takes the lowest number that is free.

use std::collections::BTreeMap;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use nix::sys::socket::SockProtocol;
use rustc_hash::FxHashMap;

use crate::netlink;
use crate::packet::Direction;

const SOCK_DIAG_BY_FAMILY: i32 = 20;
/// In struct inet_diag_msg.
const INODE_OFFSET: usize = 68;
const MOST_SOCKETS: usize = 200_000;

pub struct Owners {
    diag: OwnedFd,
    /// By inode.
    sockets: FxHashMap<u32, i32>,
    /// The process and the descriptor of the last socket found. The next is often beside it.
    last_found: (i32, u32),
    /// The command and the name of each process that was alive at the last look.
    names: BTreeMap<i32, (String, Arc<str>)>,
}

impl Owners {
    pub fn new() -> std::io::Result<Self> {
        let diag = netlink::open(SockProtocol::NetlinkSockDiag)?;
        Ok(Self { diag, sockets: FxHashMap::default(), last_found: (0, 0), names: BTreeMap::new() })
    }

    /// The process that would get such a packet. `None` if there is no such socket.
    pub fn receiver(&mut self, is_tcp: bool, direction: Direction, listens: bool) -> Option<Arc<str>> {
        let inode = self.inode(is_tcp, direction)?;
        // A daemon's socket outlives the process that made it.
        let known = self.sockets.get(&inode).copied().and_then(|process| self.name(process));
        known.or_else(|| self.find(inode, listens).and_then(|process| self.name(process)))
    }

    fn inode(&self, is_tcp: bool, Direction { from, to }: Direction) -> Option<u32> {
        // The kernel wants the local end first for TCP, and last for UDP.
        let (protocol, ends) =
            if is_tcp { (libc::IPPROTO_TCP, [to, from]) } else { (libc::IPPROTO_UDP, [from, to]) };
        let family = if to.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        // struct inet_diag_req_v2, for any state, interface and cookie.
        let (head, tail) =
            ([family as u8, protocol as u8, 0, 0, 255, 255, 255, 255], [[0; 4], [255; 4], [255; 4]]);
        let (ports, addresses) = (ends.map(|end| end.port().to_be_bytes()), ends.map(padded));
        let mut request = Vec::new();
        let parts = [&head, ports.as_flattened(), addresses.as_flattened(), tail.as_flattened()];
        netlink::append(&mut request, SOCK_DIAG_BY_FAMILY, 0, &parts);
        let answer = netlink::ask(&self.diag, &request).ok()?;
        Some(u32::from_ne_bytes(*answer.get(INODE_OFFSET..)?.first_chunk()?)).filter(|inode| *inode != 0)
    }

    /// Workers inherit a listening socket, so it belongs to its oldest holder. Any other was most
    /// likely made by a young process.
    fn find(&mut self, wanted: u32, listens: bool) -> Option<i32> {
        if self.sockets.len() >= MOST_SOCKETS {
            self.sockets.clear();
        }
        let (process, last) = self.last_found;
        if !listens && (last..last + 4).any(|descriptor| self.holds(process, descriptor, wanted)) {
            return Some(process);
        }
        let mut processes = processes();
        if !listens {
            processes.reverse();
        }
        processes.into_iter().find(|process| {
            numbers_in(&format!("/proc/{process}/fd"))
                .rev()
                .any(|descriptor| self.holds(*process, descriptor, wanted))
        })
    }

    fn holds(&mut self, process: i32, descriptor: u32, wanted: u32) -> bool {
        let link = fs::read_link(format!("/proc/{process}/fd/{descriptor}"));
        let found = link.is_ok_and(|link| link.as_os_str() == &*format!("socket:[{wanted}]"));
        if found {
            self.sockets.insert(wanted, process);
            self.last_found = (process, descriptor);
        }
        found
    }

    fn name(&mut self, process: i32) -> Option<Arc<str>> {
        let command = command_of(process)?;
        if self.names.get(&process).is_none_or(|(known, _)| *known != command) {
            self.name_all();
        }
        self.names.get(&process).map(|(_, name)| Arc::clone(name))
    }

    fn name_all(&mut self) {
        let alive: BTreeMap<i32, String> =
            processes().into_iter().filter_map(|process| Some((process, command_of(process)?))).collect();
        self.names.retain(|process, (command, _)| alive.get(process) == Some(command));
        for (process, command) in alive {
            if !self.names.contains_key(&process) {
                let mut candidates =
                    [command.clone()].into_iter().chain((2..).map(|n| format!("{command}#{n}")));
                let free = candidates.find(|name| self.names.values().all(|(_, taken)| **taken != **name));
                self.names.extend(free.map(|name| (process, (command, name.into()))));
            }
        }
    }
}

fn padded(end: SocketAddr) -> [u8; 16] {
    match end.ip() {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// The oldest first, without nmz itself.
fn processes() -> Vec<i32> {
    numbers_in("/proc")
        .filter(|process| *process != std::process::id())
        .map(|process| process as i32)
        .collect()
}

fn numbers_in(folder: &str) -> std::vec::IntoIter<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    Vec::from_iter(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())).into_iter()
}

fn command_of(process: i32) -> Option<String> {
    let command = fs::read(format!("/proc/{process}/comm")).ok()?;
    Some(String::from_utf8_lossy(command.trim_ascii_end()).replace(char::is_control, "_"))
}
