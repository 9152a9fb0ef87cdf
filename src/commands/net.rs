//! `nmz-net`

use std::ffi::OsString;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args, Parser, Subcommand};
use inspector_net::openflow::{Address, Controller};
use inspector_net::{Config, Inspector, Links, Outlet, Traffic};
use orchestrator_core::{Blow, Layer, Names, Order, Partition, Strike};
use sandbox::privileges::{self, Ability};
use sandbox::{Invoker, Network};

use crate::options::InspectorOptions;
use crate::session::{Scope, Session, inspect};

/// Holds, drops and partitions packets
#[derive(Parser)]
#[command(
    name = "nmz-net",
    version,
    subcommand_negates_reqs = true,
    args_conflicts_with_subcommands = true,
    group = ArgGroup::new("source").required(true),
    after_help = "Examples:
  sudo nmz-net --pid \"$(docker inspect -f '{{.State.Pid}}' db1)\" --delay 1ms..20ms

  sudo iptables -A INPUT -p tcp --dport 2379 -j NFQUEUE --queue-num 42 --queue-bypass
  sudo nmz-net --queue 42 --delay 1ms..20ms

  sudo nmz-net --openflow /run/openvswitch/br0.mgmt --delay 1ms..20ms"
)]
pub struct Arguments {
    #[command(subcommand)]
    run: Option<Run>,
    /// Serves the queue of your own `iptables ... -j NFQUEUE --queue-num N` until it is stopped
    #[arg(long, value_name = "N", group = "source")]
    queue: Option<u16>,
    /// Inspects the network namespace of this process, such as a container's, until it is stopped
    #[arg(long, group = "source", value_parser = clap::value_parser!(i32).range(1..))]
    pid: Option<i32>,
    /// Is the OpenFlow 1.3 controller of Open vSwitch bridges until it is stopped. It listens on a port of
    /// the loopback, an IP:PORT or a socket's path, or connects to a bridge's own BRIDGE.mgmt socket
    #[arg(long, value_name = "ADDR", group = "source")]
    openflow: Option<Address>,
    /// Lets --openflow listen beyond the loopback, where anybody can pose as a bridge
    #[arg(long, conflicts_with_all = ["queue", "pid"])]
    insecure: bool,
    #[command(flatten)]
    pub(crate) options: Options,
}

#[derive(Args)]
pub(crate) struct Options {
    /// Saves the packets as pcapng, with holds and drops as comments
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    #[command(flatten)]
    pub inspector: InspectorOptions,
}

#[derive(Subcommand)]
enum Run {
    /// Runs a command once, in a private network whose loopback is inspected
    #[command(after_help = "Example:\n  sudo nmz-net run --delay 5ms -- ping -U -c 3 localhost")]
    Run {
        /// A program and its arguments
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
        #[command(flatten)]
        options: Options,
    },
}

pub fn execute(Arguments { run, queue, pid, openflow, insecure, options }: Arguments) -> Result<u8> {
    if let Some(address) = openflow {
        ensure!(
            insecure || !address.is_exposed(),
            "OpenFlow has no password, so anybody who reaches {address} could pose as a bridge. \
             Use the loopback or a unix socket, or add --insecure"
        );
        return control(options, &address);
    }
    match (run, queue, pid) {
        (Some(Run::Run { command, options }), ..) => {
            serve(options, Scope::Private(Network::Private), None, Traffic::Loopback, |session| {
                session.await_exit(session.spawn(&command)?)
            })
        }
        (_, Some(queue), _) => serve(options, Scope::Host, None, Traffic::Queue(queue), |session| {
            log::info!("serving queue {queue}");
            session.await_stop();
            log::info!("your iptables rule remains, and without --queue-bypass it now drops its packets");
            Ok(0)
        }),
        (.., pid) => {
            let pid = pid.expect("clap requires a source of packets where there is no subcommand");
            privileges::require(&[Ability::Namespaces])?;
            serve(options, Scope::Host, Some(pid), Traffic::Borrowed, |session| {
                sandbox::when_ended(pid, session.stopper())?;
                log::info!("inspecting the network of process {pid}");
                session.await_stop();
                Ok(0)
            })
        }
    }
}

/// Inspects during `work`, in the network of `process` if there is one.
fn serve(
    Options { pcap, inspector }: Options,
    scope: Scope,
    process: Option<i32>,
    traffic: Traffic,
    work: impl FnOnce(&Session) -> Result<u8>,
) -> Result<u8> {
    inspect(inspector, Layer::Net, scope, |session| {
        let capture = pcap.map(create).transpose()?;
        let (node, duplicates) = (session.node.clone(), session.duplicates);
        let start = || {
            Inspector::start(
                Config { traffic, hosts: Vec::new(), node, duplicates, capture },
                session.orchestrator.clone(),
            )
        };
        let inspector = match process {
            Some(process) => sandbox::in_network_of(process, start)?,
            None => start(),
        }?;

        let links = inspector.links().clone();
        session.on_order = Box::new(move |order| obey(&links, order));
        let code = work(session)?;
        inspector.finish()?.iter().for_each(|warning| log::warn!("{warning}"));
        Ok(code)
    })
}

fn control(Options { pcap, inspector }: Options, address: &Address) -> Result<u8> {
    inspect(inspector, Layer::Net, Scope::Host, |session| {
        let capture = pcap.map(create).transpose()?;
        let controller =
            Controller::start(address, session.node.clone(), capture, session.orchestrator.clone())?;
        if !matches!(address, Address::Management(_)) {
            log::info!("listening for bridges on {}", controller.address());
        }
        let links = controller.links().clone();
        session.on_order = Box::new(move |order| obey(&links, order));
        session.await_stop();
        controller.finish()?.iter().for_each(|warning| log::warn!("{warning}"));
        Ok(0)
    })
}

fn create(path: PathBuf) -> Result<File> {
    Invoker::create(&path).with_context(|| format!("cannot make {}", path.display()))
}

/// The session has refused rules that strike in any other way.
fn obey(links: &Links<impl Outlet>, order: Order) -> Result<()> {
    match order {
        Order::Strike {
            strike: Strike { blow: Blow::Partition { from, way, reject }, on: Some(on), .. },
            outage: Some(outage),
            ..
        } => links.cut(outage, Partition { on, from: from.unwrap_or_else(Names::everyone), way, reject })?,
        Order::Strike { .. } => links.heal(None),
        Order::Lift(outage) => links.heal(Some(outage)),
        _ => {}
    }
    Ok(())
}
