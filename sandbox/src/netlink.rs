//! The few rtnetlink requests that build a network. Each costs far less than starting `ip`.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Context, Result, bail};
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

const LOOPBACK: u32 = 1;

/// Acts on the network namespace in which it was opened, from any thread.
pub struct Netlink(Socket);

impl Netlink {
    pub fn open() -> Result<Self> {
        Ok(Self(Socket::new(NETLINK_ROUTE).context("cannot open a netlink socket")?))
    }

    pub fn loopback_up(&self) -> Result<()> {
        self.up(LOOPBACK)
    }

    pub fn up(&self, index: u32) -> Result<()> {
        let mut link = LinkMessage::default();
        link.header.index = index;
        (link.header.flags, link.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        self.request(RouteNetlinkMessage::SetLink(link), 0).context("cannot bring a link up")
    }

    /// Makes a veth pair, with the end `theirs` in `namespace`. Each end is an index and a name.
    pub fn add_cable(&self, ours: (u32, &str), theirs: (u32, &str), namespace: BorrowedFd<'_>) -> Result<()> {
        let [mut ours, mut theirs] = [ours, theirs].map(|(index, name)| {
            let mut end = LinkMessage::default();
            end.header.index = index;
            end.attributes.push(LinkAttribute::IfName(name.to_owned()));
            end
        });
        theirs.attributes.push(LinkAttribute::NetNsFd(namespace.as_raw_fd()));
        let info =
            vec![LinkInfo::Kind(InfoKind::Veth), LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(theirs)))];
        ours.attributes.push(LinkAttribute::LinkInfo(info));
        self.request(RouteNetlinkMessage::NewLink(ours), NLM_F_CREATE)
            .context("cannot link two hosts (the kernel needs the module veth)")
    }

    pub fn add_address(&self, index: u32, address: Ipv4Addr, prefix: u8) -> Result<()> {
        let mut message = AddressMessage::default();
        (message.header.family, message.header.prefix_len, message.header.index) =
            (AddressFamily::Inet, prefix, index);
        message.attributes.push(AddressAttribute::Local(address.into()));
        self.request(RouteNetlinkMessage::NewAddress(message), NLM_F_CREATE).context("cannot add an address")
    }

    pub fn add_route(&self, network: Ipv4Addr, prefix: u8, gateway: Ipv4Addr) -> Result<()> {
        let mut route = RouteMessage::default();
        route.header = RouteHeader {
            address_family: AddressFamily::Inet,
            destination_prefix_length: prefix,
            table: RouteHeader::RT_TABLE_MAIN,
            protocol: RouteProtocol::Static,
            kind: RouteType::Unicast,
            ..RouteHeader::default()
        };
        route.attributes.push(RouteAttribute::Destination(RouteAddress::Inet(network)));
        route.attributes.push(RouteAttribute::Gateway(RouteAddress::Inet(gateway)));
        self.request(RouteNetlinkMessage::NewRoute(route), NLM_F_CREATE).context("cannot add a route")
    }

    fn request(&self, request: RouteNetlinkMessage, flags: u16) -> Result<()> {
        let mut message = NetlinkMessage::from(request);
        message.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        self.0.send(&bytes, 0)?;

        let (answer, _) = self.0.recv_from_full()?;
        match NetlinkMessage::<RouteNetlinkMessage>::deserialize(&answer)?.payload {
            NetlinkPayload::Error(acknowledgement) if acknowledgement.code.is_none() => Ok(()),
            NetlinkPayload::Error(error) => Err(io::Error::from(error).into()),
            other => bail!("unexpected answer from netlink: {other:?}"),
        }
    }
}
