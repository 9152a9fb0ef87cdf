//! The few rtnetlink requests that build a network. Each costs far less than starting `ip`.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Context, Result, bail};
use netlink_packet_core::{
    Emitable, NLM_F_ACK, NLM_F_CREATE, NLM_F_REPLACE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteMetric, RouteProtocol, RouteScope,
    RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::Socket;

const LOOPBACK: u32 = 1;
const LOCAL_TABLE: u8 = libc::RT_TABLE_LOCAL;
/// The largest that IPv4 has, so that a datagram is one packet and one event.
const MTU: u32 = 65_535;
/// TCP normally sends ten segments and then waits for an answer. Delays would then add up.
const FIRST_WINDOW: u32 = 1000;

/// Acts on the network namespace in which it was opened, from any thread.
pub struct Netlink(Socket);

impl Netlink {
    pub fn open() -> Result<Self> {
        Ok(Self(Socket::new(libc::NETLINK_ROUTE).context("cannot open a netlink socket")?))
    }

    pub fn loopback_up(&self) -> Result<()> {
        self.up(LOOPBACK)
    }

    /// Gives the loopback's routes the settings of those between hosts.
    pub fn tune_loopback(&self) -> Result<()> {
        let local = |destination, prefix| {
            let mut route = route_to(destination, prefix);
            (route.header.table, route.header.kind, route.header.scope) =
                (LOCAL_TABLE, RouteType::Local, RouteScope::Host);
            route.attributes.push(RouteAttribute::Oif(LOOPBACK));
            route
        };
        for (address, prefix) in [(Ipv4Addr::LOCALHOST, 32), (Ipv4Addr::new(127, 0, 0, 0), 8)] {
            let mut route = local(RouteAddress::Inet(address), prefix);
            route.attributes.push(RouteAttribute::PrefSource(RouteAddress::Inet(Ipv4Addr::LOCALHOST)));
            self.request(RouteNetlinkMessage::NewRoute(route), NLM_F_REPLACE)
                .context("cannot change a route")?;
        }
        // IPv6 may be switched off. Its own route has a priority that no request can name, so it goes first.
        let route = local(RouteAddress::Inet6(Ipv6Addr::LOCALHOST), 128);
        let mut own = route.clone();
        own.header.protocol = RouteProtocol::Kernel;
        if self.request(RouteNetlinkMessage::DelRoute(own), 0).is_ok() {
            self.request(RouteNetlinkMessage::NewRoute(route), NLM_F_CREATE)
                .context("cannot change a route")?;
        }
        Ok(())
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
            end.attributes.extend([LinkAttribute::IfName(name.to_owned()), LinkAttribute::Mtu(MTU)]);
            end
        });
        theirs.attributes.push(LinkAttribute::NetNsFd(namespace.as_raw_fd()));
        let info = vec![
            LinkInfo::Kind(InfoKind::Veth),
            LinkInfo::Data(InfoData::Veth(vec![InfoVeth::Peer(theirs)])),
        ];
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
        let mut route = route_to(RouteAddress::Inet(network), prefix);
        route.attributes.push(RouteAttribute::Gateway(RouteAddress::Inet(gateway)));
        self.request(RouteNetlinkMessage::NewRoute(route), NLM_F_CREATE).context("cannot add a route")
    }

    fn request(&self, request: RouteNetlinkMessage, flags: u16) -> Result<()> {
        let mut message = NetlinkMessage::from(request);
        message.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
        let mut bytes = Vec::new();
        message.emit(&mut bytes)?;
        self.0.send(&bytes, 0)?;

        let (answer, _) = self.0.recv_from_full()?;
        match NetlinkMessage::<RouteNetlinkMessage>::deserialize(&answer)?.payload {
            NetlinkPayload::Error(acknowledgement) if acknowledgement.is_ack() => Ok(()),
            NetlinkPayload::Error(error) => Err(io::Error::from(error).into()),
            other => bail!("unexpected answer from netlink: {other:?}"),
        }
    }
}

fn route_to(destination: RouteAddress, prefix: u8) -> RouteMessage {
    let is_ipv6 = matches!(destination, RouteAddress::Inet6(_));
    let mut route = RouteMessage::default();
    let header = &mut route.header;
    header.address_family = if is_ipv6 { AddressFamily::Inet6 } else { AddressFamily::Inet };
    (header.destination_prefix_length, header.table) = (prefix, RouteHeader::RT_TABLE_MAIN);
    (header.protocol, header.kind) = (RouteProtocol::Static, RouteType::Unicast);
    // Every kernel has Reno. BBR and CUBIC take a delay for congestion, and slow down.
    let metrics = vec![RouteMetric::InitCwnd(FIRST_WINDOW), RouteMetric::CcAlgo("reno".to_owned())];
    route.attributes.extend([RouteAttribute::Destination(destination), RouteAttribute::Metrics(metrics)]);
    route
}
