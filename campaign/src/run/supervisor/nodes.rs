//! Starting nodes, again after a crash, and waiting until they are ready.

use std::net::{SocketAddr, TcpStream};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use sandbox::Launcher;

use super::{Message, Stop, Supervisor, describe};
use crate::node::{Instance, Ready};
use crate::signature::RESTART;

/// Nothing announces that a port has opened or that a command would now succeed.
pub const PORT_PROBE_INTERVAL: Duration = Duration::from_millis(5);
const COMMAND_PROBE_INTERVAL: Duration = Duration::from_millis(50);
pub const EXPECTED_FAULT: &str = "its expected fault";
const CONNECT_TIMEOUT: Duration = Duration::from_millis(100);

pub struct NodeState<'a> {
    pub instance: Instance<'a>,
    /// `None` while it is down.
    pub process: Option<Pid>,
    /// Why it last went down.
    pub downfall: Option<&'static str>,
    pub lost_power: bool,
    /// While it is down.
    pub band: Option<usize>,
    /// The process that nmz killed, until it is reaped.
    pub killed: Option<Pid>,
    /// Each start has a flag of its own, so a late answer from the last one cannot count.
    ready: Arc<AtomicBool>,
}

/// Asks one node at a time whether it is ready, and only while somebody waits for that.
#[derive(Default)]
pub struct Probe {
    is_wanted: bool,
    not_before: Option<Instant>,
    /// A `ready` command that is running, its place, and the flag that it would raise.
    command: Option<(Pid, usize, Arc<AtomicBool>)>,
}

impl Probe {
    /// For nodes that are paused, and their commands with them.
    pub fn abandon_on(&mut self, places: &[usize]) {
        self.command.take_if(|(_, place, _)| places.contains(place));
    }

    pub fn note_exit(&mut self, process: Pid, status: ExitStatus) {
        if let Some((.., ready)) = self.command.take_if(|(command, ..)| *command == process) {
            ready.store(status.success(), Ordering::Relaxed);
            self.not_before = (!status.success()).then(|| Instant::now() + COMMAND_PROBE_INTERVAL);
        }
    }
}

impl<'a> NodeState<'a> {
    pub fn new(instance: Instance<'a>) -> Self {
        Self {
            instance,
            process: None,
            downfall: None,
            lost_power: false,
            band: None,
            killed: None,
            ready: Arc::default(),
        }
    }

    fn aftermath(&self) -> String {
        self.downfall.map(|downfall| format!(" after {downfall}")).unwrap_or_default()
    }
}

impl Supervisor<'_> {
    pub(super) fn start_node(&mut self, place: usize) -> Result<()> {
        let band = self.nodes[place].band.take();
        self.close_band(band);
        let state = &mut self.nodes[place];
        let (name, node) = (state.instance.name.clone(), state.instance.node);
        state.ready = Arc::new(AtomicBool::new(node.ready.is_none()));
        let (ready, post, aftermath) = (Arc::clone(&state.ready), self.post.clone(), state.aftermath());

        let earlier = self.outputs.iter().position(|output| output.name == name);
        let earlier = earlier.map(|index| self.outputs.remove(index).finish().text);
        let earlier = earlier.map(|text| format!("{text}{RESTART}{aftermath}]\n")).unwrap_or_default();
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

    pub(super) fn is_down(&self, place: usize) -> bool {
        self.nodes.get(place).is_some_and(|node| node.process.is_none())
    }

    pub(super) fn restart_nodes(&mut self) -> Result<(), Stop> {
        for place in 0..self.nodes.len() {
            if self.is_down(place) && self.nodes[place].downfall.is_some() && !self.is_struck(place) {
                if std::mem::take(&mut self.nodes[place].lost_power) {
                    self.power_on(place)?;
                }
                self.note(format!("restart {}", self.nodes[place].instance.name));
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
            self.take_down(&[place], "it gave up on an I/O error");
            return Ok(());
        }
        if self.note_collapse(place, status) {
            self.nodes[place].process = None;
            self.take_down(&[place], EXPECTED_FAULT);
            return Ok(());
        }
        let hint = if status.success() { " (a node's command must stay in the foreground)" } else { "" };
        Err(Stop::failed(&name, format!("{name} {}{aftermath}{hint}", describe(status))))
    }

    /// It may have been dying of its own accord.
    pub(super) fn confirm_kill(&mut self, place: usize, status: ExitStatus) -> Result<(), Stop> {
        self.nodes[place].killed = None;
        if status.signal() == Some(Signal::SIGKILL as i32) || self.note_collapse(place, status) {
            return Ok(());
        }
        let name = &self.nodes[place].instance.name;
        Err(Stop::failed(name, format!("{name} {}", describe(status))))
    }

    /// Returns whether this may be the expected fault, which each node can have once.
    fn note_collapse(&mut self, place: usize, status: ExitStatus) -> bool {
        let name = &self.nodes[place].instance.name;
        let is_first = self.collapses.iter().all(|(log, _)| log != name);
        let is_expected = self.oracles.fault.is_some() && !status.success() && is_first;
        self.collapses.extend(is_expected.then(|| (name.clone(), status)));
        is_expected
    }

    pub(super) fn await_nodes(&mut self) -> Result<(), Stop> {
        self.restart_nodes()?;
        self.probe.is_wanted = true;
        while let Some(step) = self.awaited_node() {
            self.step = step;
            self.attend(None)?;
        }
        self.probe.is_wanted = false;
        Ok(())
    }

    /// A fault can make any node unready, but only a port or a command can be asked again.
    pub(super) fn doubt_readiness(&mut self) {
        let can_be_asked = |state: &&mut NodeState| {
            matches!(state.instance.node.ready, Some(Ready::Port(_) | Ready::Command(_)))
        };
        self.nodes.iter_mut().filter(can_be_asked).for_each(|state| state.ready = Arc::default());
    }

    /// Of those that will come back by themselves.
    pub(super) fn first_unready(&self) -> Option<usize> {
        let is_ready = |place: usize| !self.is_down(place) && self.nodes[place].ready.load(Ordering::Relaxed);
        (0..self.nodes.len()).find(|place| !is_ready(*place) && !self.is_struck_for_good(*place))
    }

    fn awaited_place(&self) -> Option<usize> {
        (self.probe.is_wanted || (!self.waiters.is_empty() && !self.has_timed_outage()))
            .then(|| self.first_unready())
            .flatten()
    }

    /// Its log, and what it means if the time runs out.
    pub(super) fn awaited_node(&self) -> Option<(String, String)> {
        let state = &self.nodes[self.awaited_place()?];
        Some((
            state.instance.name.clone(),
            format!("{} was not ready{}", state.instance.name, state.aftermath()),
        ))
    }

    fn place_to_probe(&self) -> Option<usize> {
        let can_answer = |place: &usize| !self.is_down(*place) && !self.is_struck(*place);
        let is_asked = |place: &usize| !matches!(self.nodes[*place].instance.node.ready, Some(Ready::Log(_)));
        self.awaited_place().filter(can_answer).filter(is_asked).filter(|_| self.probe.command.is_none())
    }

    pub(super) fn next_probe(&self) -> Option<Instant> {
        self.place_to_probe().map(|_| self.probe.not_before.unwrap_or(self.started))
    }

    pub(super) fn probe_nodes(&mut self) -> Result<()> {
        let is_due = self.next_probe().is_some_and(|time| time <= Instant::now());
        let Some(place) = self.place_to_probe().filter(|_| is_due) else { return Ok(()) };
        let NodeState { instance, ready, .. } = &self.nodes[place];
        let (log, node, ready) = (format!("{}.ready", instance.name), instance.node, Arc::clone(ready));
        match &node.ready {
            Some(Ready::Command(command)) => {
                self.probe.command = Some((self.spawn(place, &log, Launcher::shell(command))?, place, ready));
            }
            Some(Ready::Port(port)) if self.accepts(place, port.get())? => {
                ready.store(true, Ordering::Relaxed)
            }
            _ => self.probe.not_before = Some(Instant::now() + PORT_PROBE_INTERVAL),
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
