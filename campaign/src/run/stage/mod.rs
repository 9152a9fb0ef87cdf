//! Where a run takes place: its hosts and folders, with the inspectors in position.

mod agents;
mod endpoints;
mod folders;
mod front;
mod network;
mod threads;

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result};
use inspector_fs::Mount;
use inspector_proc::{Scanner, Tracer};
use nix::sys::statvfs::statvfs;
use nix::unistd::Pid;
use orchestrator_core::{Layer, Orchestrator};
use sandbox::{Host, Launcher, Router};

use super::{Job, Layout};
use crate::Scenario;
use crate::control::{self, Account, Request};

const CONTROL_SOCKET: &str = "control";
/// With less room than this left, a program may well have failed for want of it.
const NEARLY_FULL: u64 = 1 << 20;

/// A node, or the client.
#[derive(Clone)]
pub struct Place {
    pub name: String,
    /// `None` is the run's own network namespace.
    pub host: Option<Host>,
    pub address: Ipv4Addr,
    /// The index, from 1, and the data folder. The client of a cluster has neither.
    data: Option<(u8, PathBuf)>,
}

impl Place {
    fn runs(&self, thread: i32) -> bool {
        self.host.as_ref().is_none_or(|host| host.runs(thread))
    }

    pub fn visit<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T> {
        match &self.host {
            Some(host) => host.visit(work),
            None => Ok(work()),
        }
    }
}

pub struct Stage<'a> {
    scenario: &'a Scenario,
    captures: bool,
    /// What the commands of this very run are told.
    variables: Vec<(&'static str, String)>,
    scratch: &'a Path,
    orchestrator: Arc<dyn Orchestrator>,
    launcher: Launcher,
    /// The scenario's nodes in their order, and then the client.
    pub places: Vec<Place>,
    /// Each with its place.
    mounts: Vec<(usize, Mount)>,
    packets: Option<inspector_net::Inspector>,
    pub tracer: Option<Tracer>,
    scanners: Vec<Scanner>,
    agents: Option<inspector_app::Inspector>,
    endpoints: Option<orchestrator_api::Endpoints>,
}

impl<'a> Stage<'a> {
    pub fn build(layout: &'a Layout, scratch: &'a Path, orchestrator: Arc<dyn Orchestrator>) -> Result<Self> {
        let Layout { scenario, captures } = layout;
        let (launcher, places) = (Launcher::new()?, places(scenario, scratch)?);
        let tracer =
            scenario.inspects(Layer::Proc).then(|| Tracer::start(Arc::clone(&orchestrator))).transpose()?;
        let mut stage = Self {
            scenario,
            captures: *captures,
            variables: Vec::new(),
            scratch,
            orchestrator,
            launcher,
            places,
            mounts: Vec::new(),
            packets: None,
            tracer,
            scanners: Vec::new(),
            agents: None,
            endpoints: None,
        };
        if !scenario.host_network {
            stage.prepare_network()?;
        }
        if scenario.inspects(Layer::App) {
            stage.prepare_agents()?;
        }
        stage.lend(&stage.history_file(), "")?;
        // Last, because a folder that is covered could hold what the steps above need.
        stage.prepare_folders()?;
        Ok(stage)
    }

    pub fn assign(&mut self, job: &Job) {
        self.variables.push(("NMZ_SEED", job.seed.to_string()));
        self.variables.extend(threads::go_processors(&job.scenario.rules));
    }

    pub fn client(&self) -> usize {
        self.places.len() - 1
    }

    /// The places that can crash, each with its index.
    pub fn crashable(&self) -> impl Iterator<Item = (usize, &Place)> {
        self.places.iter().enumerate().filter(|(_, place)| self.scenario.can_crash(&place.name))
    }

    pub fn serve_control(
        &mut self,
        handle: impl Fn(Request) -> Result<Vec<Account>> + Send + Sync + 'static,
    ) -> Result<()> {
        let socket = self.scratch.join(CONTROL_SOCKET);
        let address = socket.to_str().context("TMPDIR is not valid UTF-8")?;
        control::serve(address, self.launcher.trust(), handle)?;
        control::offer(&mut self.launcher, address)?;
        self.launcher.hand_over(&socket)
    }

    /// Kills the processes of these places, and waits until they are dead. `on_doomed` is called once
    /// they can do nothing more.
    pub fn halt(&self, places: &[usize], on_doomed: impl FnOnce()) {
        let dying = sandbox::halt(self.runs_on(places));
        let mounts = places.iter().flat_map(|place| self.mounts_of(*place));
        let _abandoned = Vec::from_iter(mounts.map(Mount::abandon_holds));
        on_doomed();
        dying.wait();
    }

    fn runs_on(&self, places: &[usize]) -> impl Fn(i32) -> bool {
        move |thread| places.iter().any(|place| self.places[*place].runs(thread))
    }

    pub fn pause(&self, places: &[usize]) {
        sandbox::pause(self.runs_on(places));
    }

    pub fn resume(&self, places: &[usize]) {
        sandbox::resume(self.runs_on(places));
    }

    pub fn data_of(&self, node: &str) -> PathBuf {
        data_folder(self.scratch, node)
    }

    pub fn history_file(&self) -> PathBuf {
        self.scratch.join("history")
    }

    pub fn call_file(&self) -> PathBuf {
        self.scratch.join("call")
    }

    /// Makes a file that commands can write to, but not replace.
    pub fn lend(&self, file: &Path, text: &str) -> Result<()> {
        std::fs::write(file, text)?;
        self.launcher.hand_over(file)
    }

    pub fn spawn(
        &self,
        place: usize,
        mut command: Command,
        [stdin, stdout, stderr]: [Stdio; 3],
        is_traced: bool,
    ) -> Result<Pid> {
        let (scenario, place) = (self.scenario, &self.places[place]);
        let nodes: Vec<&str> =
            self.places.iter().filter(|place| place.data.is_some()).map(|place| &*place.name).collect();
        command.env("NMZ_WORKING_DIR", self.scratch.join("work")).env("NMZ_MATERIALS_DIR", &scenario.folder);
        command.env("NMZ_NODES", nodes.join(" ")).envs(self.variables.iter().cloned());
        command.env("NMZ_HISTORY", self.history_file());
        if let Some((index, data)) = &place.data {
            command.env("NMZ_NODE", &place.name).env("NMZ_INDEX", index.to_string());
            command.env("NMZ_ADDR", place.address.to_string()).env("NMZ_DATA", data);
            if scenario.is_bare() {
                command.env("TMPDIR", data);
            }
        }
        command.envs(
            self.agents.iter().filter(|_| is_traced).flat_map(|agents| agents.environment(&place.name)),
        );
        command.stdin(stdin).stdout(stdout).stderr(stderr);
        let spawn = |command| self.launcher.spawn(command, &scenario.folder, place.host.as_ref());
        match &self.tracer {
            Some(tracer) => tracer.spawn(is_traced.then_some(&place.name), command, spawn),
            None => spawn(command),
        }
    }

    /// What nmz or the machine did wrong, that could have made the program fail.
    pub fn trouble(&mut self, warnings: &mut Vec<String>) -> Option<String> {
        let finished = self.packets.take().map_or(Ok(Vec::new()), inspector_net::Inspector::finish);
        let packets = finished.map(|more| warnings.extend(more)).err().map(|error| format!("{error:#}"));
        let full = statvfs(self.scratch)
            .is_ok_and(|disk| disk.blocks_available() * disk.fragment_size() < NEARLY_FULL);
        let disk = full.then(|| {
            format!("the disk under {} is full; set TMPDIR to a larger one", self.scratch.display())
        });
        packets.or_else(|| self.mounts.iter().find_map(|(_, mount)| mount.trouble())).or(disk)
    }
}

fn data_folder(scratch: &Path, node: &str) -> PathBuf {
    scratch.join(format!("{node}.data"))
}

fn places(scenario: &Scenario, scratch: &Path) -> Result<Vec<Place>> {
    let data = |index, name: &str| Some((index, data_folder(scratch, name)));
    let name = scenario.client().to_owned();
    if scenario.is_bare() {
        return Ok(vec![Place { data: data(1, &name), name, host: None, address: Ipv4Addr::LOCALHOST }]);
    }
    let mut router = Router::new()?;
    let nodes = scenario.instances().map(|node| (data(node.index, &node.name), node.name));
    let place = |(data, name): (_, String)| {
        let host = router.add_host(&name)?;
        Ok(Place { name, address: host.address, host: Some(host), data })
    };
    nodes.chain([(None, name)]).map(place).collect()
}
