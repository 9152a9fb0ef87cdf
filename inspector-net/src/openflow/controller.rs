//! Sets the inspection of bridges up, and ends it.

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use orchestrator_core::Orchestrator;

use super::Address;
use super::bridges::Bridges;
use super::door::Door;
use super::server::Server;
use crate::capture::Capture;
use crate::links::{Links, Shared};
use crate::naming::Naming;
use crate::pipeline::Pipeline;
use crate::wire::Wire;

pub struct Controller {
    address: Address,
    links: Links<Bridges>,
    thread: JoinHandle<io::Result<()>>,
}

impl Controller {
    /// All packets belong to `node`, and are saved in `capture`.
    pub fn start(
        address: &Address,
        node: String,
        capture: Option<File>,
        orchestrator: Arc<dyn Orchestrator>,
    ) -> Result<Self> {
        let (door, address) = Door::open(address)?;
        let (ringing, listening) = UnixStream::pair()?;
        ringing.set_nonblocking(true)?;
        let wire = Wire::new(Bridges::new(ringing), capture.map(Capture::new).transpose()?);
        let links = Links::new(Naming::new(Vec::new(), node, None)?, wire);
        let pipeline = Pipeline { links: links.clone(), orchestrator, keeps_bytes: true };
        let server = Server::new(pipeline, door, listening);
        Ok(Self { address, links, thread: thread::spawn(|| server.run()) })
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn links(&self) -> &Links<Bridges> {
        &self.links
    }

    /// Removes nmz's flows. Fails if it dropped frames that no rule or policy chose, and otherwise
    /// returns warnings. Calm the orchestrator first: what is still held is lost.
    pub fn finish(self) -> Result<Vec<String>> {
        self.links.0.lock().wire.restore();
        self.links.0.lock().wire.outlet.bell.shutdown(Shutdown::Write)?;
        self.thread.join().expect("the OpenFlow thread panicked").context("cannot wait for bridges")?;
        let Shared { wire, naming, .. } = &mut *self.links.0.lock();
        let mut warnings = naming.strangers();
        warnings.extend(wire.finish_capture());
        warnings.extend(wire.outlet.trouble.sum_up()?);
        Ok(warnings)
    }
}
