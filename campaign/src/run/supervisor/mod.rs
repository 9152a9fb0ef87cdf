//! Starts a run's commands, and attends to all that happens until the run is over.

mod chronicle;
mod crashes;
mod deadlock;
mod nodes;
mod oracles;
mod outages;
mod requests;
mod steps;
mod verdict;

use std::collections::{HashMap, HashSet};
use std::io::{BufReader, PipeWriter, Read};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use consistency::Judgement;
use crossbeam_channel::{Receiver, Sender};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use orchestrator_core::duration::brief;
use orchestrator_core::policy::Dumb;
use orchestrator_core::{Band, Detail, Event, Fault, Glob, Local, Op, Orchestrator, Order, Phase, Scheduler};
use parking_lot::Mutex;
use sandbox::Signals;

use self::nodes::{NodeState, PORT_PROBE_INTERVAL, Probe};
use self::outages::Outage;
use super::output::Output;
use super::stage::Stage;
use super::survey::Survey;
use super::{Failing, Job, Keeping, Layout, Log, Outcome};
use crate::Scenario;
use crate::control::{Account, Request};
use crate::extension::{self, Hooks};
use crate::node::CLIENT;
use crate::oracle::Oracles;
use crate::wire::receive_next;

const WATCHER_LOG: &str = "watcher";

type Answer = Sender<Result<Vec<Account>>>;

enum Message {
    ChildEnded,
    /// A node printed its `ready` line.
    Ready,
    /// Every entity of the endpoints has reported its exit.
    Exits,
    Order(Order),
    Control(Request, Answer),
    Judged(Result<Judgement>),
    /// The user's script or policy has gone wrong.
    Broken(anyhow::Error),
    Cancel,
}

/// Why a run ends before its last step.
enum Stop {
    Failed { reason: String, witness: String, kind: Failing },
    Cancelled,
    Error(anyhow::Error),
}

impl Stop {
    fn failed(witness: &str, reason: String) -> Self {
        Self::Failed { reason, witness: witness.to_owned(), kind: Failing::Said }
    }

    fn objected(witness: &str, reason: String) -> Self {
        Self::Failed { reason, witness: witness.to_owned(), kind: Failing::Judged }
    }
}

impl<E: Into<anyhow::Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Error(error.into())
    }
}

struct Supervisor<'a> {
    scenario: &'a Scenario,
    job: &'a Job,
    stage: Stage<'a>,
    core: Arc<Local>,
    inbox: Receiver<Message>,
    post: Sender<Message>,
    outputs: Vec<Output>,
    /// In the order of their places.
    nodes: Vec<NodeState<'a>>,
    probe: Probe,
    outages: Vec<Outage>,
    /// The calls of `nmz ctl wait`.
    waiters: Vec<Answer>,
    /// What has happened to nodes and links, a line each.
    timeline: String,
    /// The same for the trail.
    bands: Vec<Band>,
    /// The logs that nmz writes itself.
    own_logs: Vec<Log>,
    /// The nodes that were given an I/O error since they last started.
    excused: Arc<Mutex<HashSet<String>>>,
    /// A bare command was crashed, so how it ended says nothing.
    cut_off: bool,
    have_all_exited: bool,
    oracles: Oracles,
    /// How the workload ended, if oracles are to judge it.
    ending: Option<ExitStatus>,
    /// The logs of those that ended badly, where a fault is expected.
    collapses: Vec<(String, ExitStatus)>,
    boot_length: Duration,
    workload_started: Option<Instant>,
    /// Known once it has ended.
    workload_length: Option<Duration>,
    /// How often a node has given up on an I/O error.
    surrenders: u64,
    /// What nmz failed to do.
    mishap: Option<String>,
    survey: Arc<Mutex<Survey>>,
    crashes: Vec<Account>,
    /// The commands that are waited for, and how each ended.
    awaited: HashMap<Pid, Option<ExitStatus>>,
    started: Instant,
    in_script: Arc<Mutex<Duration>>,
    /// The log of the step under way, and what it means if the time runs out during it.
    step: (String, String),
    warnings: Vec<String>,
}

/// Builds the stage while the campaign is still busy with another run, and then does the job.
pub fn supervise(scratch: &Path, signals: Signals, campaign: &UnixStream) -> Result<Outcome> {
    let mut messages = BufReader::new(campaign.try_clone()?);
    let layout: Layout = receive_next(&mut messages)?;
    let scenario = &layout.scenario;
    // Before a mount of this process can cover them.
    let oracles = Oracles::load(scenario)?;
    let (post, inbox) = crossbeam_channel::unbounded();

    let excused = Arc::new(Mutex::new(HashSet::new()));
    let survey = Arc::new(Mutex::new(Survey { allowed: scenario.allowed(), ..Survey::default() }));
    let (orders, excuses, surveyor) = (post.clone(), Arc::clone(&excused), Arc::clone(&survey));
    let nodes: Vec<String> = scenario.instances().map(|instance| instance.name).collect();
    let mut idle = Scheduler::new(0, Box::new(Dumb), Vec::new());
    idle.enter(Phase::Quiet, Duration::ZERO);
    let core = Arc::new(Local::start(idle, move |order| match order {
        Order::Survey { class, nth, length } => surveyor.lock().take(class, nth, length),
        // Not through the inbox, where the node's exit could overtake it. All nodes use the client's folders.
        Order::Excuse { node } if node == CLIENT => excuses.lock().extend(nodes.iter().cloned()),
        Order::Excuse { node } => drop(excuses.lock().insert(node)),
        order => drop(orders.send(Message::Order(order))),
    }));
    let jobs = listen(signals, messages, &core, &post);

    let (mut stage, requests) = (Stage::build(&layout, scratch, core.clone())?, post.clone());
    stage.serve_control(move |request| {
        let (answer, answered) = crossbeam_channel::bounded(1);
        drop(requests.send(Message::Control(request, answer)));
        answered.recv().context("the run is over")?
    })?;
    let exits = post.clone();
    stage.serve_endpoints(move || drop(exits.send(Message::Exits)))?;
    for (index, place) in stage.crashable() {
        survey.lock().disks.insert(place.name.clone(), stage.disks_of(index).cloned().collect());
    }

    let job = &jobs.recv()??;
    let scenario = &job.scenario;
    let in_script = Arc::default();
    core.replace(scheduler(job, Arc::clone(&survey), post.clone(), Arc::clone(&in_script))?);
    stage.assign(job);
    let mut supervisor = Supervisor {
        scenario,
        job,
        stage,
        core,
        inbox,
        post,
        outputs: Vec::new(),
        nodes: scenario.instances().map(NodeState::new).collect(),
        probe: Probe::default(),
        outages: Vec::new(),
        waiters: Vec::new(),
        timeline: String::new(),
        bands: Vec::new(),
        own_logs: Vec::new(),
        excused,
        cut_off: false,
        have_all_exited: false,
        oracles,
        ending: None,
        collapses: Vec::new(),
        boot_length: Duration::ZERO,
        workload_started: None,
        workload_length: None,
        surrenders: 0,
        mishap: None,
        survey,
        crashes: Vec::new(),
        awaited: HashMap::new(),
        started: Instant::now(),
        in_script,
        step: Default::default(),
        warnings: Vec::new(),
    };
    let result = supervisor.perform();
    supervisor.conclude(result)
}

fn scheduler(
    job: &Job,
    survey: Arc<Mutex<Survey>>,
    post: Sender<Message>,
    busy: Arc<Mutex<Duration>>,
) -> Result<Scheduler> {
    let Job { scenario, .. } = job;
    let is_unsynced = move |node: &str, path: &Glob| {
        survey.lock().disks.get(node).into_iter().flatten().any(|disk| disk.has_unsynced(path))
    };
    let complain = Arc::new(move |error| drop(post.send(Message::Broken(error))));
    let (policy, watchers) =
        extension::build(job, &Hooks { is_unsynced: Arc::new(is_unsynced.clone()), busy, complain })?;
    let (rules, leader) = (scenario.rules.clone(), scenario.leader.clone());
    let mut scheduler = Scheduler::cast(job.seed, policy, rules, scenario.siblings(), leader).recording();
    if job.teaches {
        scheduler = scheduler
            .learning(scenario.faults.iter().any(|fault| fault.is_crash() || *fault == Fault::IoError));
    }
    if job.keeping != Keeping::Nothing {
        scheduler = scheduler.trailing();
    }
    scheduler.enter(Phase::Quiet, Duration::ZERO);
    Ok(scheduler.probing(is_unsynced).watched_by(watchers))
}

/// Returns where the job will come.
fn listen(
    signals: Signals,
    mut campaign: BufReader<UnixStream>,
    core: &Arc<Local>,
    post: &Sender<Message>,
) -> Receiver<Result<Job>> {
    let (core, cancel_post, post) = (Arc::clone(core), post.clone(), post.clone());
    let cancel = move || {
        drop(cancel_post.send(Message::Cancel));
        // The supervisor may be starting a program whose own file is held.
        core.calm();
    };
    let on_signal = cancel.clone();
    signals.watch(move |received| match received.signal {
        Signal::SIGCHLD => drop(post.send(Message::ChildEnded)),
        _ if received.asks_to_stop() && received.is_relayed() => on_signal(),
        _ => {}
    });
    let (assign, jobs) = crossbeam_channel::bounded(1);
    thread::spawn(move || {
        drop(assign.send(receive_next(&mut campaign)));
        let _ = campaign.read(&mut [0]);
        cancel();
    });
    jobs
}

impl Supervisor<'_> {
    fn run_step(&mut self, name: &str, command: Command) -> Result<(), Stop> {
        let step = self.start_step(self.stage.client(), name, command)?;
        self.finish_step(name, step)
    }

    fn start_step(&mut self, place: usize, name: &str, command: Command) -> Result<Pid> {
        let step = self.spawn(place, name, command)?;
        self.awaited.insert(step, None);
        Ok(step)
    }

    fn finish_step(&mut self, name: &str, step: Pid) -> Result<(), Stop> {
        self.step = (name.to_owned(), format!("{name} did not finish"));
        require_success(name, self.await_exit(step)?)
    }

    fn spawn(&mut self, place: usize, log: &str, command: Command) -> Result<Pid> {
        let streams =
            [Stdio::null(), self.log_writer(place, log)?.into(), self.log_writer(place, log)?.into()];
        let is_disturbed = log == "workload" || log == self.stage.places[place].name;
        self.stage.spawn(place, command, streams, is_disturbed)
    }

    /// Commands with the same `log` share it.
    fn log_writer(&mut self, place: usize, log: &str) -> Result<PipeWriter> {
        let known = self.outputs.iter().position(|output| output.name == log);
        if known.is_none() {
            self.open_log(place, log, String::new(), |_| ())?;
        }
        Ok(self.outputs[known.unwrap_or(self.outputs.len() - 1)].writer()?)
    }

    fn open_log(
        &mut self,
        place: usize,
        log: &str,
        earlier: String,
        mut on_line: impl FnMut(&str) + Send + 'static,
    ) -> Result<()> {
        let (core, node) = (Arc::clone(&self.core), self.stage.places[place].name.clone());
        // The output of shell actions is no event, or a rule could set itself off for ever.
        let is_event = log != "rules";
        self.outputs.push(Output::new(log, earlier, move |line| {
            if is_event {
                core.submit(&Event { node: &node, op: Op::Log, target: "", detail: Detail::Log { line } })
                    .then(drop);
            }
            on_line(line);
        })?);
        Ok(())
    }

    fn await_exit(&mut self, process: Pid) -> Result<ExitStatus, Stop> {
        loop {
            if let Some(Some(status)) = self.awaited.get(&process).copied() {
                self.awaited.remove(&process);
                return Ok(status);
            }
            self.attend(None)?;
        }
    }

    /// Handles one message, or waits for one until `limit`.
    fn attend(&mut self, limit: Option<Instant>) -> Result<(), Stop> {
        let message = match self.deadline()?.into_iter().chain(limit).chain(self.next_probe()).min() {
            Some(deadline) => self.inbox.recv_deadline(deadline).ok(),
            None => self.inbox.recv().ok(),
        };
        match message {
            Some(Message::ChildEnded) => self.reap()?,
            Some(Message::Order(Order::Object { reason, event })) => {
                self.own_logs.push(Log::new(WATCHER_LOG, format!("at {event}:\n{reason}\n")));
                return Err(Stop::failed(WATCHER_LOG, format!("the watcher objected: {reason}")));
            }
            Some(Message::Broken(error)) => return Err(Stop::Error(error)),
            Some(Message::Order(order)) => self.carry_out(order)?,
            Some(Message::Control(request, answer)) => self.obey(request, answer),
            Some(Message::Exits) => self.have_all_exited = self.workload_started.is_some(),
            Some(Message::Cancel) => return Err(Stop::Cancelled),
            Some(Message::Ready | Message::Judged(_)) | None => {}
        }
        // Nodes that one event crashes together are all down before any comes back.
        if self.inbox.is_empty() {
            self.restart_nodes()?;
        }
        self.probe_nodes()?;
        self.answer_waiters();
        Ok(())
    }

    /// The timeout, put off by the time that nmz itself was in the way.
    fn deadline(&mut self) -> Result<Option<Instant>, Stop> {
        let Some(timeout) = self.scenario.timeout() else { return Ok(None) };
        let disturbed = self.core.disturbed();
        let left = (timeout + disturbed + *self.in_script.lock()).saturating_sub(self.started.elapsed());
        if left.is_zero() {
            self.reap()?;
            let (witness, hang) = self.awaited_node().unwrap_or_else(|| self.step.clone());
            return Err(Stop::Failed {
                reason: format!("{hang} within {}", brief(timeout)),
                witness,
                kind: Failing::Hung,
            });
        }
        // A hung program that is disturbed without a break would never use up its time.
        if disturbed >= timeout {
            self.core.enter(Phase::Quiet);
            self.lift_open_outages(timeout);
        }
        Ok(Some(Instant::now() + left.max(PORT_PROBE_INTERVAL)))
    }

    fn reap(&mut self) -> Result<(), Stop> {
        for (process, status) in self.stage.reap() {
            if let Some(place) = self.nodes.iter().position(|node| node.process == Some(process)) {
                self.node_exited(place, status)?;
            }
            if let Some(place) = self.nodes.iter().position(|node| node.killed == Some(process)) {
                self.confirm_kill(place, status)?;
            }
            self.probe.note_exit(process, status);
            self.awaited.entry(process).and_modify(|ending| *ending = Some(status));
        }
        Ok(())
    }

    fn calm(&mut self) {
        self.core.calm();
        self.warnings.extend(self.stage.leave_threads());
    }
}

fn require_success(step: &str, status: ExitStatus) -> Result<(), Stop> {
    if status.success() { Ok(()) } else { Err(Stop::failed(step, format!("{step} {}", describe(status)))) }
}

fn describe(status: ExitStatus) -> String {
    match (status.code(), status.signal().map(Signal::try_from)) {
        (Some(code), _) => format!("exited {code}"),
        (None, Some(Ok(signal))) => format!("was killed by {signal}"),
        (None, _) => format!("ended with {status}"),
    }
}
