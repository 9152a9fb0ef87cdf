//! The firewall rules that feed the queue: iptables' NFQUEUE target, in an nftables table of its own.
//!
//! The iptables program would take longer than the rest of a run's set-up, share its chains with a
//! container's own rules, and leave its table behind. The numbers of attributes are those of
//! linux/netfilter/nf_tables.h.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use nix::sys::socket::SockProtocol;

use crate::netlink::{self, attribute, nested};

const LOOPBACK: u32 = 1;
/// After fragments are joined, and before connections are tracked: of two held packets that each
/// begin the same connection, tracking would drop one.
const PRIORITY: i32 = -350;
/// The kernel removes the table when the socket that made it closes. Since Linux 5.12.
const OWNED_BY_SOCKET: u32 = 2;

/// Which packets of the calling thread's network namespace are inspected.
#[derive(Clone, Copy, PartialEq)]
pub enum Traffic {
    /// Those that the user's own rule sends to this queue.
    Queue(u16),
    /// Those of a private loopback. The processes of this pid namespace are told apart.
    Loopback,
    /// Those that a private namespace routes between others.
    Routed,
    /// All that enter or leave somebody else's namespace, which is restored afterwards.
    Borrowed,
}

pub struct Diversion {
    socket: OwnedFd,
    table: Vec<u8>,
}

impl Diversion {
    /// Bind the queue first.
    pub fn new(traffic: Traffic, queue: u16) -> Result<Option<Self>> {
        // A packet held on its way out counts against its sender's buffer, so that is the last resort.
        let hooks: &[i32] = match traffic {
            Traffic::Queue(_) => return Ok(None),
            Traffic::Loopback => &[libc::NF_INET_LOCAL_IN],
            Traffic::Routed => &[libc::NF_INET_FORWARD],
            Traffic::Borrowed => &[libc::NF_INET_PRE_ROUTING, libc::NF_INET_LOCAL_OUT],
        };
        let is_borrowed = traffic == Traffic::Borrowed;
        let table = text(1, &format!("nmz-{queue}"));
        let flags = number(2, if is_borrowed { OWNED_BY_SOCKET } else { 0 });
        let mut changes = vec![(libc::NFT_MSG_NEWTABLE, vec![table.clone(), flags])];
        for hook in hooks {
            let chain = format!("hook-{hook}");
            let place = nested(4, &[number(1, *hook as u32), number(2, PRIORITY as u32)]);
            changes.push((
                libc::NFT_MSG_NEWCHAIN,
                vec![table.clone(), text(3, &chain), place, text(7, "filter")],
            ));
            let mut steps = if *hook == libc::NF_INET_LOCAL_OUT { unless_looped_back() } else { Vec::new() };
            steps.push(to_queue(queue, is_borrowed));
            changes.push((libc::NFT_MSG_NEWRULE, vec![table.clone(), text(2, &chain), nested(4, &steps)]));
        }
        let diversion = Self { socket: netlink::open(SockProtocol::NetlinkNetFilter)?, table };
        diversion.commit(&changes).context(
            "the kernel refused the NFQUEUE rule (it needs the modules nf_tables, nft_compat and xt_NFQUEUE)",
        )?;
        Ok(is_borrowed.then_some(diversion))
    }

    /// Queues no more packets. The table stays until this is dropped, for its removal drops all that
    /// are still queued.
    pub fn stop(&self) -> Result<()> {
        self.commit(&[(libc::NFT_MSG_DELRULE, vec![self.table.clone()])])
            .context("cannot remove the NFQUEUE rule")
    }

    /// Each change is a kind of message and its attributes.
    fn commit(&self, changes: &[(i32, Vec<Vec<u8>>)]) -> Result<()> {
        let (mut batch, subsystem) = (Vec::new(), libc::NFNL_SUBSYS_NFTABLES);
        let (bracket, family) = ([0, 0, 0, subsystem as u8], [libc::NFPROTO_INET as u8, 0, 0, 0]);
        netlink::append(&mut batch, libc::NFNL_MSG_BATCH_BEGIN, 0, &[&bracket]);
        for (number, (kind, attributes)) in (1..).zip(changes) {
            // Errors are always answered, so one acknowledgement at the end tells all.
            let flags = libc::NLM_F_CREATE | if number == changes.len() { libc::NLM_F_ACK } else { 0 };
            netlink::append(&mut batch, subsystem << 8 | kind, flags, &[&family, &attributes.concat()]);
        }
        netlink::append(&mut batch, libc::NFNL_MSG_BATCH_END, 0, &[&bracket]);
        Ok(netlink::ask(&self.socket, &batch).map(drop)?)
    }
}

/// With `bypass`, packets pass while nothing serves the queue.
fn to_queue(queue: u16, bypass: bool) -> Vec<u8> {
    // struct xt_NFQ_info_v3, padded to eight bytes.
    let info = [queue, 1, bypass.into(), 0].map(u16::to_ne_bytes).concat();
    expression("target", &[text(1, "NFQUEUE"), number(2, 3), attribute(3, &info)])
}

/// Such a packet is queued as it comes in again.
fn unless_looped_back() -> Vec<Vec<u8>> {
    let register = number(1, libc::NFT_REG_1 as u32);
    let loopback = nested(3, &[attribute(1, &LOOPBACK.to_ne_bytes())]);
    vec![
        expression("meta", &[register.clone(), number(2, libc::NFT_META_OIF as u32)]),
        expression("cmp", &[register, number(2, libc::NFT_CMP_NEQ as u32), loopback]),
    ]
}

fn expression(name: &str, data: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[text(1, name), nested(2, data)])
}

fn text(kind: u16, text: &str) -> Vec<u8> {
    attribute(kind, &[text.as_bytes(), &[0]].concat())
}

fn number(kind: u16, number: u32) -> Vec<u8> {
    attribute(kind, &number.to_be_bytes())
}
