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
const REGISTER: u32 = libc::NFT_REG_1 as u32;
/// Bytes 12 and 13 of a TCP header: 32 bytes long, with no flag but ACK.
const ONLY_ACK_AND_TIMESTAMPS: [u8; 2] = [0x80, 0x10];
/// The length of a packet that holds such a header and nothing else.
const BARE_ACKS: [(i32, u32); 2] = [(libc::NFPROTO_IPV4, 52), (libc::NFPROTO_IPV6, 72)];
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
    traffic: Traffic,
    queue: u16,
    spares_acks: bool,
}

/// A kind of message, and its attributes.
type Change = (i32, Vec<Vec<u8>>);

impl Traffic {
    /// A packet held on its way out counts against its sender's buffer, so that is the last resort.
    fn hooks(self) -> &'static [i32] {
        match self {
            Self::Queue(_) => &[],
            Self::Loopback => &[libc::NF_INET_LOCAL_IN],
            Self::Routed => &[libc::NF_INET_FORWARD],
            Self::Borrowed => &[libc::NF_INET_PRE_ROUTING, libc::NF_INET_LOCAL_OUT],
        }
    }
}

impl Diversion {
    /// Bind the queue first. The commonest bare ACKs pass it by, until [`Self::include_acks`].
    pub fn new(traffic: Traffic, queue: u16) -> Result<Self> {
        let diversion = Self {
            socket: netlink::open(SockProtocol::NetlinkNetFilter)?,
            traffic,
            queue,
            spares_acks: true,
        };
        let flags = number(2, if traffic == Traffic::Borrowed { OWNED_BY_SOCKET } else { 0 });
        let mut changes = vec![(libc::NFT_MSG_NEWTABLE, vec![diversion.table(), flags])];
        for hook in traffic.hooks() {
            let place = nested(4, &[number(1, *hook as u32), number(2, PRIORITY as u32)]);
            changes.push((
                libc::NFT_MSG_NEWCHAIN,
                vec![diversion.table(), chain(3, *hook), place, text(7, "filter")],
            ));
            changes.push(diversion.queue_all(*hook));
            changes
                .extend(BARE_ACKS.map(|(family, length)| diversion.rule(*hook, &accept_ack(family, length))));
        }
        diversion.commit(&changes).context(
            "the kernel refused the NFQUEUE rule (it needs the modules nf_tables, nft_compat and xt_NFQUEUE)",
        )?;
        Ok(diversion)
    }

    pub fn include_acks(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.spares_acks) {
            return Ok(());
        }
        let changes = Vec::from_iter(self.traffic.hooks().iter().map(|hook| self.queue_all(*hook)));
        self.commit(&changes).context("cannot change the NFQUEUE rule")
    }

    /// Queues no more packets of a borrowed namespace. The table stays until this is dropped, for its
    /// removal drops all that are still queued.
    pub fn stop(&self) -> Result<()> {
        if self.traffic != Traffic::Borrowed {
            return Ok(());
        }
        self.commit(&[(libc::NFT_MSG_DELRULE, vec![self.table()])]).context("cannot remove the NFQUEUE rule")
    }

    fn table(&self) -> Vec<u8> {
        text(1, &format!("nmz-{}", self.queue))
    }

    /// A new rule goes before the others.
    fn rule(&self, hook: i32, steps: &[Vec<u8>]) -> Change {
        (libc::NFT_MSG_NEWRULE, vec![self.table(), chain(2, hook), nested(4, steps)])
    }

    fn queue_all(&self, hook: i32) -> Change {
        // A packet that is looped back is queued as it comes in again.
        let elsewhere = [meta(libc::NFT_META_OIF), compare(libc::NFT_CMP_NEQ, &LOOPBACK.to_ne_bytes())];
        let conditions: &[_] = if hook == libc::NF_INET_LOCAL_OUT { &elsewhere } else { &[] };
        // struct xt_NFQ_info_v3. A borrowed namespace's packets pass while nothing serves the queue.
        let info = [self.queue, 1, (self.traffic == Traffic::Borrowed).into(), 0].map(u16::to_ne_bytes);
        let target =
            expression("target", &[text(1, "NFQUEUE"), number(2, 3), attribute(3, info.as_flattened())]);
        self.rule(hook, &[conditions, &[target]].concat())
    }

    fn commit(&self, changes: &[Change]) -> Result<()> {
        if self.traffic.hooks().is_empty() {
            return Ok(());
        }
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

fn accept_ack(family: i32, length: u32) -> Vec<Vec<u8>> {
    let equals = |value: &[u8]| compare(libc::NFT_CMP_EQ, value);
    let flags = [
        number(1, REGISTER),
        number(2, libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32),
        number(3, 12),
        number(4, 2),
    ];
    let accept = nested(2, &[nested(2, &[number(1, libc::NF_ACCEPT as u32)])]);
    vec![
        meta(libc::NFT_META_LEN),
        equals(&length.to_ne_bytes()),
        meta(libc::NFT_META_NFPROTO),
        equals(&[family as u8]),
        meta(libc::NFT_META_L4PROTO),
        equals(&[libc::IPPROTO_TCP as u8]),
        expression("payload", &flags),
        equals(&ONLY_ACK_AND_TIMESTAMPS),
        expression("immediate", &[number(1, libc::NFT_REG_VERDICT as u32), accept]),
    ]
}

/// Loads a fact about the packet into the register.
fn meta(key: i32) -> Vec<u8> {
    expression("meta", &[number(1, REGISTER), number(2, key as u32)])
}

/// Ends the rule unless the register stands in this relation to `value`.
fn compare(relation: i32, value: &[u8]) -> Vec<u8> {
    expression("cmp", &[number(1, REGISTER), number(2, relation as u32), nested(3, &[attribute(1, value)])])
}

fn chain(kind: u16, hook: i32) -> Vec<u8> {
    text(kind, &format!("hook-{hook}"))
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
