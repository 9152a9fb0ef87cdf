//! Starting nodes, again after a crash, and waiting until they are ready.

use std::net::{SocketAddr, TcpStream};
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use nix::unistd::Pid;
use sandbox::Launcher;

use super::{Message, Stop, Supervisor, describe};
use crate::node::{Instance, Ready};

/// Nothing announces that a port has opened or that a command would now succeed.
pub const PORT_PROBE_INTERVAL: Duration = Duration::from_millis(5);
const COMMAND_PROBE_INTERVAL: Duration = Duration::from_millis(50);
const CONNECT_TIMEOUT: Duration = Duration::from_millis(100);

pub struct NodeState<'a> {
    pub instance: Instance<'a>,
    /// `None` while it is down.
    pub process: Option<Pid>,
    /// Why it last went down.
    pub downfall: Option<&'static str>,
    /// Each start has a flag of its own, so a late answer from the last one cannot count.
    ready: Arc<AtomicBool>,
}

impl<'a> NodeState<'a> {
    pub fn new(instance: Instance<'a>) -> Self {
        Self { instance, process: None, downfall: None, ready: Arc::default() }
    }

    fn aftermath(&self) -> String {
        self.downfall.map(|downfall| format!(" after {downfall}")).unwrap_or_default()
    }
}

impl Supervisor<'_> {
    pub(super) fn start_node(&mut self, place: usize) -> Result<()> {
        let state = &mut self.nodes[place];
        let (name, node) = (state.instance.name.clone(), state.instance.node);
        state.ready = Arc::new(AtomicBool::new(node.ready.is_none()));
        let (ready, post, aftermath) = (Arc::clone(&state.ready), self.post.clone(), state.aftermath());

        let earlier = self.outputs.iter().position(|output| output.name == name);
        let earlier = earlier.map(|index| self.outputs.remove(index).finish().text);
        let earlier = earlier.map(|text| format!("{text}[nmz: restarted{aftermath}]\n")).unwrap_or_default();
        let mut pattern =
            if let Some(Ready::Log(pattern)) = &node.ready { Some(pattern.clone()) } else { None };
        self.open_log(place, &name, earlier, move |line| {
            if pattern.take_if(|pattern| pattern.is_match(line)).is_some() {
                ready.store(true, Ordering::Relaxed);
                drop(post.send(Message::Ready));
            }
        })?;
        self.nodes[place].process = Some(self.spawn(place, &name, Launcher::shell(&node.command))?);
        Ok(())
    }

    pub(super) fn restart_nodes(&mut self) -> Result<(), Stop> {
        for place in 0..self.nodes.len() {
            if self.nodes[place].process.is_none() && self.nodes[place].downfall.is_some() {
                // Its successor may ask whether the old process still exists.
                self.reap()?;
                self.start_node(place)?;
            }
        }
        Ok(())
    }

    pub(super) fn node_exited(&mut self, place: usize, status: ExitStatus) -> Result<(), Stop> {
        let (name, aftermath) = (self.nodes[place].instance.name.clone(), self.nodes[place].aftermath());
        // To stop is a sound answer to a failing disk, provided that the node comes back.
        if self.excused.lock().contains(&name) {
            self.surrenders += 1;
            self.take_down(place, "it gave up on an I/O error");
            return Ok(());
        }
        let hint = if status.success() { " (a node's command must stay in the foreground)" } else { "" };
        Err(Stop::failed(&name, format!("{name} {}{aftermath}{hint}", describe(status))))
    }

    pub(super) fn await_nodes(&mut self) -> Result<(), Stop> {
        self.restart_nodes()?;
        while let Some(place) = self.nodes.iter().position(|node| !node.ready.load(Ordering::Relaxed)) {
            let state = &self.nodes[place];
            let (name, ready) = (state.instance.name.clone(), Arc::clone(&state.ready));
            self.step = (name.clone(), format!("{name} was not ready{}", state.aftermath()));
            let interval = match &state.instance.node.ready {
                Some(Ready::Port(port)) => (!self.accepts(place, port.get())?).then_some(PORT_PROBE_INTERVAL),
                Some(Ready::Command(command)) => {
                    let probe = self.start_step(place, &format!("{name}.ready"), Launcher::shell(command))?;
                    (!self.await_exit(probe)?.success()).then_some(COMMAND_PROBE_INTERVAL)
                }
                Some(Ready::Log(_)) | None => {
                    self.attend(None)?;
                    continue;
                }
            };
            match interval {
                Some(interval) => self.pause(interval)?,
                None => ready.store(true, Ordering::Relaxed),
            }
        }
        Ok(())
    }

    /// Asks from the node's own host, so that the probe is no event.
    fn accepts(&self, place: usize, port: u16) -> Result<bool> {
        let place = &self.stage.places[place];
        let connect =
            || TcpStream::connect_timeout(&SocketAddr::from((place.address, port)), CONNECT_TIMEOUT);
        Ok(place.visit(connect)?.is_ok())
    }
}
