//! `nmz-net`

use std::ffi::OsString;

use anyhow::Result;
use clap::{Parser, Subcommand};
use inspector_net::{Config, Inspector, Traffic};
use sandbox::Network;
use sandbox::privileges::Ability;

use crate::options::InspectorOptions;
use crate::session::{Scope, Session, inspect};

const LAYER: (Ability, &str) = (Ability::Network, "net");
const PRIVATE_QUEUE: u16 = 0;

/// Holds and drops packets
#[derive(Parser)]
#[command(
    name = "nmz-net",
    version,
    subcommand_negates_reqs = true,
    args_conflicts_with_subcommands = true,
    after_help = "Example:
  sudo iptables -A INPUT -p tcp --dport 2379 -j NFQUEUE --queue-num 42 --queue-bypass
  sudo nmz-net --queue 42 --delay 1ms..20ms"
)]
pub struct Arguments {
    #[command(subcommand)]
    run: Option<Run>,
    /// Serves the queue of your own `iptables ... -j NFQUEUE --queue-num N` until it is stopped
    #[arg(long, value_name = "N", required = true)]
    queue: Option<u16>,
    #[command(flatten)]
    options: InspectorOptions,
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
        options: InspectorOptions,
    },
}

pub fn execute(arguments: Arguments) -> Result<u8> {
    match arguments.run {
        Some(Run::Run { command, options }) => {
            inspect(options, LAYER, Scope::Private(Network::Private), |session| {
                let inspector = start(session, PRIVATE_QUEUE)?;
                inspector_net::divert(Traffic::Local, PRIVATE_QUEUE)?;
                let code = session.await_exit(session.spawn(&command)?)?;
                inspector.finish().map(|()| code)
            })
        }
        None => inspect(arguments.options, LAYER, Scope::Host, |session| {
            let queue = arguments.queue.expect("clap requires --queue where there is no subcommand");
            let inspector = start(session, queue)?;
            log::info!("serving queue {queue}");
            session.await_stop();
            inspector.finish()?;
            log::info!("your iptables rule remains, and without --queue-bypass it now drops its packets");
            Ok(0)
        }),
    }
}

fn start(session: &Session, queue: u16) -> Result<Inspector> {
    Inspector::start(
        Config { queue, hosts: Vec::new(), node: session.node.clone() },
        session.orchestrator.clone(),
    )
}
