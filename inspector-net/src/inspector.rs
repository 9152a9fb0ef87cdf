//! Sets the inspection of a network namespace up, and ends it.

use std::fs::File;
use std::io::{self, PipeWriter};
use std::net::IpAddr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use orchestrator_core::Orchestrator;
use orchestrator_core::words::count;
use parking_lot::Mutex;

use crate::capture::Capture;
use crate::firewall::{Diversion, Traffic};
use crate::forgery::Sender;
use crate::kernel::Kernel;
use crate::links::{Links, Shared};
use crate::naming::Naming;
use crate::owners::Owners;
use crate::pipeline::Pipeline;
use crate::queue::{self, Counters};
use crate::receiver::Receiver;
use crate::wire::Wire;

pub struct Config {
    pub traffic: Traffic,
    /// Names for addresses. A packet belongs to the node that has its sender's name.
    pub hosts: Vec<(IpAddr, String)>,
    /// The node of all other packets.
    pub node: String,
    /// Whether a datagram may have to be duplicated. Payloads are then copied from the kernel.
    pub duplicates: bool,
    /// Where to save the packets.
    pub capture: Option<File>,
}

pub struct Inspector {
    receiver: Arc<Receiver>,
    traffic: Traffic,
    counters: Counters,
    /// Closing it ends the thread.
    stop: PipeWriter,
    thread: JoinHandle<io::Result<()>>,
}

impl Inspector {
    /// Inspects the calling thread's network namespace.
    pub fn start(config: Config, orchestrator: Arc<dyn Orchestrator>) -> Result<Self> {
        let keeps_bytes = config.duplicates || config.capture.is_some();
        let number = match config.traffic {
            Traffic::Queue(number) => number,
            Traffic::Borrowed => queue::free_number(),
            Traffic::Loopback | Traffic::Routed => queue::FIRST_OWN_NUMBER,
        };
        let queue::Opened { queue, socket, verdicts, counters } = queue::open(number, keeps_bytes)?;
        let owners = (config.traffic == Traffic::Loopback).then(Owners::new).transpose();
        let owners = owners.context("cannot ask about sockets (the kernel needs the module sock_diag)")?;
        let mut diversion = Diversion::new(config.traffic, number)?;
        if config.capture.is_some() {
            diversion.include_acks()?;
        }
        let kernel = Kernel { verdicts, sender: Sender::open(), send_error: None, diversion };
        let wire = Wire::new(kernel, config.capture.map(Capture::new).transpose()?);
        let links = Links::new(Naming::new(config.hosts, config.node, owners)?, wire);
        let pipeline = Pipeline { links, orchestrator, keeps_bytes };
        let receiver = Arc::new(Receiver { queue: Mutex::new(queue), pipeline });
        let ((stopped, stop), running) = (io::pipe()?, Arc::clone(&receiver));
        let thread = thread::spawn(move || running.run(&socket, &stopped));
        Ok(Self { receiver, traffic: config.traffic, counters, stop, thread })
    }

    pub fn links(&self) -> &Links {
        &self.receiver.pipeline.links
    }

    pub fn receiver(&self) -> &Arc<Receiver> {
        &self.receiver
    }

    /// Fails if packets were lost that no rule or policy dropped, and otherwise returns warnings.
    /// Calm the orchestrator first: the kernel drops what is still held when the
    /// queue closes.
    pub fn finish(self) -> Result<Vec<String>> {
        let shared = &self.receiver.pipeline.links.0;
        shared.lock().wire.restore();
        shared.lock().wire.outlet.diversion.stop()?;
        drop(self.stop);
        self.thread.join().expect("the packet thread panicked").context("cannot receive packets")?;
        let Shared { wire, naming, .. } = &mut *shared.lock();
        // The hosts behind a router have been checked by name, and need not send anything.
        let mut warnings = if self.traffic == Traffic::Routed { Vec::new() } else { naming.strangers() };
        warnings.extend(wire.finish_capture());
        if let Some(error) = wire.outlet.verdicts.first_error.take() {
            return Err(error).context("the kernel refused a verdict on a packet");
        }
        match wire.outlet.send_error.take() {
            Some(error) if error.raw_os_error() == Some(libc::EMSGSIZE) => {
                warnings.push("a datagram was not duplicated, since it is larger than the MTU".to_owned());
            }
            Some(error) => {
                return Err(error).context("cannot send a reset or a duplicate through a raw socket");
            }
            None => {}
        }
        let lost = self.counters.read()?.lost;
        anyhow::ensure!(
            lost == 0,
            "the packet queue overflowed, and the kernel dropped {}",
            count(lost, "packet")
        );
        Ok(warnings)
    }
}
