//! The private network of a run: its names, its inspector, and hosts that lose power.

use std::fmt::Write;
use std::fs;
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use inspector_net::{Config, Inspector, Links, Traffic};
use nix::unistd::gethostname;
use orchestrator_core::{Event, Fault, Layer, Orchestrator, Rule};
use sandbox::{connections, mounts};

use super::Stage;
use super::front::Front;
use crate::extension;
use crate::node::MAIN;

impl Stage<'_> {
    pub(super) fn prepare_network(&mut self) -> Result<()> {
        self.name_hosts()?;
        if self.scenario.faults.contains(&Fault::PowerLoss) {
            self.crashable().try_for_each(|(place, _)| self.skip_time_wait(place))?;
        }
        if self.scenario.inspects(Layer::Net) {
            self.inspect_packets()?;
        }
        Ok(())
    }

    fn name_hosts(&self) -> Result<()> {
        let (system_file, own_file) = (Path::new("/etc/hosts"), self.scratch.join("hosts"));
        let mut text = String::from("127.0.0.1 localhost\n");
        for place in &self.places {
            writeln!(text, "{} {}", place.address, place.name)?;
        }
        // The machine's own name may stand for an address that the private network lacks.
        writeln!(text, "127.0.0.1 {}", gethostname()?.display())?;
        let system_text =
            String::from_utf8_lossy(&fs::read(system_file).context("cannot read /etc/hosts")?).into_owned();
        let is_ours = |name: &str| self.places.iter().any(|place| place.name == name);
        for line in system_text.lines().filter(|line| !line.split_whitespace().any(is_ours)) {
            writeln!(text, "{line}")?;
        }
        fs::write(&own_file, text)?;
        fs::set_permissions(&own_file, fs::metadata(system_file)?.permissions())?;
        mounts::cover(system_file, &own_file)
    }

    fn inspect_packets(&mut self) -> Result<()> {
        let scenario = self.scenario;
        let mut hosts: Vec<_> =
            self.places.iter().map(|place| (IpAddr::from(place.address), place.name.clone())).collect();
        hosts.extend(scenario.is_bare().then(|| (Ipv6Addr::LOCALHOST.into(), MAIN.to_owned())));
        let capture = self.captures.then(|| io::stdout().as_fd().try_clone_to_owned()).transpose()?;
        let config = Config {
            traffic: if scenario.is_bare() { Traffic::Loopback } else { Traffic::Routed },
            hosts,
            node: scenario.client().to_owned(),
            duplicates: scenario.faults.contains(&Fault::Duplicate),
            capture: capture.map(Into::into),
        };
        self.packets = Some(Inspector::start(config, self.packet_orchestrator())?);
        Ok(())
    }

    /// `None` unless packets are inspected.
    pub fn links(&self) -> Option<&Links> {
        self.packets.as_ref().map(Inspector::links)
    }

    fn skip_time_wait(&self, place: usize) -> Result<()> {
        self.places[place].visit(connections::skip_time_wait)?.context("cannot switch TIME_WAIT off")
    }

    /// Call it before a node's processes are killed, so that its peers hear nothing of that.
    pub fn power_off(&self, place: usize) -> Result<()> {
        if self.scenario.is_bare() {
            return Ok(());
        }
        self.set_power(place, false)?;
        self.skip_time_wait(place)
    }

    /// Goes between a power cut and what starts next on that host. Returns whether the host has
    /// forgotten all its connections.
    pub fn power_on(&self, place: usize) -> Result<bool> {
        let links = self.links().filter(|_| !self.scenario.is_bare());
        let hang_up = |local: SocketAddr, remote: SocketAddr| {
            let is_with_peer = local.ip() != remote.ip() && !remote.ip().is_loopback() && remote.port() != 0;
            if let (Some(links), true) = (links, is_with_peer) {
                links.hang_up(local, remote);
            }
        };
        let is_clean =
            self.scenario.host_network || self.places[place].visit(|| connections::await_none(hang_up))?;
        if links.is_some() {
            self.set_power(place, true)?;
        }
        Ok(is_clean)
    }

    /// What the file inspectors ask. Each inspector has a thread of its own, so a sync could otherwise
    /// overtake the packet that was sent before it.
    pub(super) fn file_orchestrator(&self) -> Arc<dyn Orchestrator> {
        let looks_at_unsynced = self.scenario.rules.iter().any(Rule::looks_at_unsynced)
            || self.scenario.faults.contains(&Fault::PowerLoss)
            || extension::is_used(self.scenario);
        let Some(packets) = self.packets.as_ref().filter(|_| looks_at_unsynced) else {
            return Arc::clone(&self.orchestrator);
        };
        let receiver = Arc::clone(packets.receiver());
        Front::before(&self.orchestrator, move |event: &Event<'_>| {
            if !event.op.is_minor() {
                receiver.catch_up();
            }
            None
        })
    }

    pub fn catch_up_with_packets(&self) {
        self.packets.iter().for_each(|packets| packets.receiver().catch_up());
    }

    fn set_power(&self, place: usize, is_on: bool) -> Result<()> {
        self.links().map_or(Ok(()), |links| links.set_power(self.places[place].address.into(), is_on))
    }
}
