//! Where a run takes place: its hosts and folders, with the inspectors in position.

use std::collections::HashSet;
use std::fmt::Write;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use inspector_fs::{Disk, Losses, Mount, Ownership, Timing};
use inspector_net::Traffic;
use nix::sys::statvfs::statvfs;
use nix::unistd::{Pid, gethostname};
use orchestrator_core::{Fault, Layer, Orchestrator};
use sandbox::{Host, Launcher, Router, connections, mounts};

use super::Job;
use super::output::Output;
use crate::Scenario;
use crate::control::{self, Account, Request, Verb};
use crate::node::MAIN;

const CONTROL_SOCKET: &str = "control";
const QUEUE: u16 = 0;
/// With less room than this left, a program may well have failed for want of it.
const NEARLY_FULL: u64 = 1 << 20;

/// A node, or the client.
pub struct Place {
    pub name: String,
    /// `None` is the run's own network namespace.
    pub host: Option<Host>,
    pub address: Ipv4Addr,
    /// The index, from 1, and the data folder. The client of a cluster has neither.
    data: Option<(u8, PathBuf)>,
}

impl Place {
    pub fn visit<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T> {
        match &self.host {
            Some(host) => host.visit(work),
            None => Ok(work()),
        }
    }
}

pub struct Stage<'a> {
    job: &'a Job,
    scratch: &'a Path,
    orchestrator: Arc<dyn Orchestrator>,
    launcher: Launcher,
    /// The scenario's nodes in their order, and then the client.
    pub places: Vec<Place>,
    /// Each with its place.
    mounts: Vec<(usize, Mount)>,
    packets: Option<inspector_net::Inspector>,
    threads: Vec<inspector_proc::Inspector>,
}

impl<'a> Stage<'a> {
    pub fn build(job: &'a Job, scratch: &'a Path, orchestrator: Arc<dyn Orchestrator>) -> Result<Self> {
        let (launcher, places) = (Launcher::new()?, places(&job.scenario, scratch)?);
        let mut stage = Self {
            job,
            scratch,
            orchestrator,
            launcher,
            places,
            mounts: Vec::new(),
            packets: None,
            threads: Vec::new(),
        };
        if !job.scenario.host_network {
            stage.name_hosts()?;
        }
        if stage.reboots() {
            for (_, place) in stage.crashable() {
                place.visit(connections::skip_time_wait)?.context("cannot switch TIME_WAIT off")?;
            }
        }
        if job.scenario.inspects(Layer::Net) {
            stage.inspect_packets()?;
        }
        // Last, because a folder that is covered could hold what the steps above execute.
        stage.make_folders()?;
        if job.scenario.inspects(Layer::Fs)
            && let Err(cause) = stage.watch_syncs()
        {
            stage.mounts.iter().for_each(|(_, mount)| mount.disk().hinder(&cause));
        }
        Ok(stage)
    }

    pub fn client(&self) -> usize {
        self.places.len() - 1
    }

    /// The places that can crash, each with its index.
    pub fn crashable(&self) -> impl Iterator<Item = (usize, &Place)> {
        self.places.iter().enumerate().filter(|(_, place)| self.job.scenario.can_crash(&place.name))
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
        let scenario = &self.job.scenario;
        let mut hosts: Vec<_> =
            self.places.iter().map(|place| (IpAddr::from(place.address), place.name.clone())).collect();
        hosts.extend(scenario.is_bare().then(|| (Ipv6Addr::LOCALHOST.into(), MAIN.to_owned())));
        let config = inspector_net::Config { queue: QUEUE, hosts, node: scenario.client().to_owned() };
        self.packets = Some(inspector_net::Inspector::start(config, Arc::clone(&self.orchestrator))?);
        inspector_net::divert(if scenario.is_bare() { Traffic::Local } else { Traffic::Routed }, QUEUE)
    }

    fn make_folders(&mut self) -> Result<()> {
        let scenario = &self.job.scenario;
        self.launcher.make_folder(&self.scratch.join("work"))?;
        // Each entry is the backing folder, its mount point, its owner's place and its paths' prefix.
        let mut folders = Vec::new();
        for (index, place) in self.places.iter().enumerate() {
            if let Some((_, data)) = &place.data {
                self.launcher.make_folder(data)?;
                folders.push((data.clone(), data.clone(), index, String::new()));
            }
        }
        let originals = scenario.dirs.iter().map(|dir| Ok((scenario.folder.join(dir).canonicalize()?, dir)));
        let mut originals = originals.collect::<Result<Vec<_>>>()?;
        // The copy of a folder holds those inside it.
        originals.sort();
        originals.dedup_by(|(inner, _), (outer, _)| inner.starts_with(outer));
        let owner = if scenario.instances().count() == 1 { 0 } else { self.client() };
        for (number, (original, dir)) in originals.into_iter().enumerate() {
            let copy = self.scratch.join(format!("copy.{number}"));
            copy_folder(&original, &copy)?;
            let prefix = dir.to_string_lossy().trim_start_matches("./").trim_end_matches('/').to_owned();
            folders.push((copy, original, owner, prefix));
        }

        for (backing, mountpoint, place, prefix) in folders {
            if !scenario.inspects(Layer::Fs) {
                mounts::cover(&mountpoint, &backing)?;
                continue;
            }
            let config = inspector_fs::Config {
                backing,
                mountpoint,
                node: self.places[place].name.clone(),
                prefix,
                ownership: Ownership::Scratch,
                model: scenario.disk_model.unwrap_or_default(),
                spill: self.scratch.to_owned(),
            };
            let mount = Mount::new(config, Arc::clone(&self.orchestrator), |ended| {
                // Ending the run's process makes the run an error, where carrying on would blame the program.
                ended.expect("the file inspector stopped");
            })?;
            self.launcher.withhold(mount.device());
            self.mounts.push((place, mount));
        }
        Ok(())
    }

    /// A node's call covers its own folders, and the client's all.
    fn watch_syncs(&self) -> Result<()> {
        let describe = |(index, place): (usize, &Place)| {
            let disks: Vec<_> = self.disks_of(index).cloned().collect();
            (place.host.clone(), self.mounts_of(index).next().map(Mount::sync_gate), disks)
        };
        let places: Vec<_> = self.places.iter().enumerate().map(describe).collect();
        sandbox::watch_sync_calls(move |caller| {
            let runs = |host: &Option<Host>| {
                caller.is_some_and(|caller| host.as_ref().is_none_or(|host| host.runs(caller)))
            };
            let own = places.iter().position(|(host, ..)| runs(host));
            if let (Some((_, Some(gate), _)), Some(caller)) = (own.map(|own| &places[own]), caller) {
                gate(caller);
            }
            let covered =
                own.filter(|own| own + 1 < places.len()).map_or(&places[..], |own| &places[own..=own]);
            covered.iter().flat_map(|(.., disks)| disks).for_each(|disk| disk.sync());
        })
    }

    pub fn serve_control(
        &mut self,
        handle: impl Fn(Request) -> Result<Vec<Account>> + Send + 'static,
    ) -> Result<()> {
        let socket = self.scratch.join(CONTROL_SOCKET);
        let address = socket.to_str().context("TMPDIR is not valid UTF-8")?;
        control::serve(address, self.launcher.trust(), handle)?;
        self.launcher.set_variable(control::VARIABLE, address.to_owned());
        self.launcher.hand_over(&socket)
    }

    fn mounts_of(&self, place: usize) -> impl Iterator<Item = &Mount> {
        self.mounts.iter().filter(move |(owner, _)| *owner == place).map(|(_, mount)| mount)
    }

    pub fn disks_of(&self, place: usize) -> impl Iterator<Item = &Arc<Disk>> {
        self.mounts_of(place).map(Mount::disk)
    }

    pub fn sync_all(&self) {
        self.mounts.iter().for_each(|(_, mount)| mount.disk().sync());
    }

    /// Kills the processes of a place, and waits until they are dead.
    pub fn halt(&self, place: usize) {
        let host = self.places[place].host.as_ref();
        let dying = sandbox::halt(|thread| host.is_none_or(|host| host.runs(thread)));
        self.mounts_of(place).for_each(Mount::abandon_holds);
        dying.wait();
    }

    fn reboots(&self) -> bool {
        self.job.scenario.faults.contains(&Fault::PowerLoss) && !self.job.scenario.host_network
    }

    /// Goes between a power cut and what starts next on that host.
    pub fn reset_network(&self, place: usize) -> Result<()> {
        if self.reboots() { self.places[place].visit(connections::await_none) } else { Ok(()) }
    }

    pub fn apply(&self, place: usize, verb: Verb, timing: Timing) -> Result<Losses> {
        ensure!(verb == Verb::Kill || !self.mounts.is_empty(), "files are not inspected; add fs to `only`");
        let add = |losses: Losses, disk: &Arc<Disk>| verb.apply(disk, timing).map(|more| losses.and(more));
        let losses = self.disks_of(place).try_fold(Losses::default(), add)?;
        ensure!(losses.failures.is_empty(), "the power cut could not undo {}", losses.failures.join("; "));
        Ok(losses)
    }

    pub fn spawn(&self, place: usize, mut command: Command, output: &Output) -> Result<Pid> {
        let (scenario, place) = (&self.job.scenario, &self.places[place]);
        let nodes: Vec<&str> =
            self.places.iter().filter(|place| place.data.is_some()).map(|place| &*place.name).collect();
        command.env("NMZ_WORKING_DIR", self.scratch.join("work")).env("NMZ_MATERIALS_DIR", &scenario.folder);
        command.env("NMZ_NODES", nodes.join(" ")).env("NMZ_SEED", self.job.seed.to_string());
        if let Some((index, data)) = &place.data {
            command.env("NMZ_NODE", &place.name).env("NMZ_INDEX", index.to_string());
            command.env("NMZ_ADDR", place.address.to_string()).env("NMZ_DATA", data);
            if scenario.is_bare() {
                command.env("TMPDIR", data);
            }
        }
        command.stdin(Stdio::null()).stdout(output.writer()?).stderr(output.writer()?);
        self.launcher.spawn(command, &scenario.folder, place.host.as_ref())
    }

    /// Starts on the threads of a place, which must have a process by now.
    pub fn inspect_threads(&mut self, place: usize) -> Result<()> {
        if !self.job.scenario.inspects(Layer::Proc) {
            return Ok(());
        }
        let host = self.places[place].host.clone();
        // Each process is looked at once, or the scans of many nodes would swamp the machine.
        let mut seen = HashSet::new();
        let roots = move || {
            let present = inspector_proc::own_children();
            let seen_before = std::mem::replace(&mut seen, present.iter().copied().collect());
            let is_new_here = |process: &i32| {
                !seen_before.contains(process) && host.as_ref().is_none_or(|host| host.runs(*process))
            };
            present.into_iter().filter(is_new_here).collect()
        };
        let (node, sharers) = (self.places[place].name.clone(), self.places.len() as u32);
        let config = inspector_proc::Config { node, roots: Box::new(roots), sharers };
        self.threads.push(inspector_proc::Inspector::start(config, Arc::clone(&self.orchestrator), || ())?);
        Ok(())
    }

    /// Puts all threads back, and returns what the kernel refused.
    pub fn leave_threads(&mut self) -> Vec<String> {
        self.threads.drain(..).flat_map(inspector_proc::Inspector::finish).collect()
    }

    /// What nmz or the machine did wrong, that could have made the program fail.
    pub fn trouble(&mut self) -> Option<String> {
        let packets =
            self.packets.take().and_then(|packets| packets.finish().err()).map(|error| format!("{error:#}"));
        let full = statvfs(self.scratch)
            .is_ok_and(|disk| disk.blocks_available() * disk.fragment_size() < NEARLY_FULL);
        let disk = full.then(|| {
            format!("the disk under {} is full; set TMPDIR to a larger one", self.scratch.display())
        });
        packets.or_else(|| self.mounts.iter().find_map(|(_, mount)| mount.trouble())).or(disk)
    }
}

fn places(scenario: &Scenario, scratch: &Path) -> Result<Vec<Place>> {
    let data = |index, name: &str| Some((index, scratch.join(format!("{name}.data"))));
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

fn copy_folder(original: &Path, copy: &Path) -> Result<()> {
    let output = Command::new("cp").arg("-a").args([original, copy]).output().context("cannot run cp")?;
    ensure!(
        output.status.success(),
        "cannot copy {}: {}",
        original.display(),
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}
