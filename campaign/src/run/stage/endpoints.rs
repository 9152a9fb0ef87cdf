//! The endpoints of a run. An event belongs to the node on whose loopback it came.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::num::NonZeroU16;
use std::sync::Arc;

use anyhow::{Context, Result};
use orchestrator_api::{Endpoints, Options, Socket, Transport};
use orchestrator_core::{Detail, Event, Orchestrator, Outcome};

use super::Stage;
use super::front::Front;
use crate::scenario::Ports;

impl Stage<'_> {
    pub fn serve_endpoints(&mut self, on_all_exited: impl Fn() + Send + Sync + 'static) -> Result<()> {
        let Some(ports) = self.scenario.endpoints else { return Ok(()) };
        let mut sockets = Vec::new();
        for place in &self.places {
            let transports =
                place.visit(|| bind(ports))?.context("cannot listen on the ports of `endpoints`")?;
            let node = Some(place.name.clone());
            sockets.extend(transports.into_iter().map(|transport| Socket { transport, node: node.clone() }));
        }
        let options = Options { on_all_exited: Some(Box::new(on_all_exited)), ..Options::default() };
        self.endpoints = Some(Endpoints::start(Arc::clone(&self.orchestrator), sockets, options)?);
        Ok(())
    }

    /// What the packet inspector asks. A bare command's loopback also carries what it says to the endpoints.
    pub(super) fn packet_orchestrator(&self) -> Arc<dyn Orchestrator> {
        let Some(ports) = self.scenario.endpoints.filter(|_| self.scenario.is_bare()) else {
            return Arc::clone(&self.orchestrator);
        };
        let own = [ports.rest, ports.protobuf, ports.syslog].map(|port| port.map(NonZeroU16::get));
        Front::before(&self.orchestrator, move |event: &Event<'_>| match event.detail {
            Detail::Packet { port: port @ Some(_), .. } if own.contains(&port) => Some(Outcome::Proceed),
            _ => None,
        })
    }
}

fn bind(Ports { rest, protobuf, syslog, .. }: Ports) -> std::io::Result<Vec<Transport>> {
    let address = |port: NonZeroU16| (Ipv4Addr::LOCALHOST, port.get());
    let transports = [
        rest.map(|port| TcpListener::bind(address(port)).map(Transport::Rest)),
        protobuf.map(|port| TcpListener::bind(address(port)).map(Transport::Protobuf)),
        syslog.map(|port| UdpSocket::bind(address(port)).map(Transport::Syslog)),
    ];
    transports.into_iter().flatten().collect()
}
