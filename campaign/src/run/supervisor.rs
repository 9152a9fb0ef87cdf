//! The course of a run: init, start-up, setup, workload, check; and the verdict.

use std::collections::HashMap;
use std::io::Read;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use crossbeam_channel::{Receiver, Sender};
use history::Verdict;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{Signal, kill};
use nix::sys::time::TimeValLike;
use nix::unistd::Pid;
use orchestrator_core::duration::brief;
use orchestrator_core::{Detail, Event, Local, Op, Orchestrator, Pattern, Phase, Scheduler};
use sandbox::{Launcher, Signals};

use super::output::Output;
use super::stage::Stage;
use super::{Job, Outcome};
use crate::node::Ready;
use crate::{CommandLine, Scenario};

/// Nothing announces that a port has opened or that a command would now succeed.
const PORT_PROBE_INTERVAL: Duration = Duration::from_millis(5);
const COMMAND_PROBE_INTERVAL: Duration = Duration::from_millis(50);
const CONNECT_TIMEOUT: Duration = Duration::from_millis(100);

enum Message {
    ChildEnded,
    /// The node at this place printed its `ready` line.
    Ready(usize),
    Shell(String),
    Cancel,
}

/// Why a run ends before its last step.
enum Stop {
    Failed { reason: String, witness: String, timed_out: bool },
    Cancelled,
    Error(anyhow::Error),
}

impl Stop {
    fn failed(witness: &str, reason: String) -> Self {
        Self::Failed { reason, witness: witness.to_owned(), timed_out: false }
    }
}

impl<E: Into<anyhow::Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Error(error.into())
    }
}

struct Supervisor<'a> {
    scenario: &'a Scenario,
    stage: Stage<'a>,
    core: Arc<Local>,
    inbox: Receiver<Message>,
    post: Sender<Message>,
    outputs: Vec<Output>,
    /// The nodes' processes, in the order of their places.
    nodes: Vec<Pid>,
    logged_ready: Vec<usize>,
    /// The commands that are waited for, and how each ended.
    awaited: HashMap<Pid, Option<ExitStatus>>,
    started: Instant,
    /// The log of the step under way, and what it means if the time runs out during it.
    step: (String, String),
    warnings: Vec<String>,
}

pub fn supervise(job: &Job, scratch: &Path, signals: Signals, campaign: &UnixStream) -> Result<Outcome> {
    let scenario = &job.scenario;
    let (post, inbox) = crossbeam_channel::unbounded();

    let policy = job.policy.build(scenario.allowed());
    let mut scheduler = Scheduler::new(job.seed, policy, scenario.rules.clone()).recording();
    scheduler.enter(Phase::Quiet);
    let shell = post.clone();
    let core = Arc::new(Local::start(scheduler, move |command| drop(shell.send(Message::Shell(command)))));
    listen(signals, campaign.try_clone()?, &core, &post);

    let mut supervisor = Supervisor {
        scenario,
        stage: Stage::build(job, scratch, core.clone())?,
        core,
        inbox,
        post,
        outputs: Vec::new(),
        nodes: Vec::new(),
        logged_ready: Vec::new(),
        awaited: HashMap::new(),
        started: Instant::now(),
        step: Default::default(),
        warnings: Vec::new(),
    };
    let result = supervisor.perform();
    supervisor.conclude(result)
}

fn listen(signals: Signals, mut campaign: UnixStream, core: &Arc<Local>, post: &Sender<Message>) {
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
    thread::spawn(move || {
        let _ = campaign.read(&mut [0]);
        cancel();
    });
}

impl Supervisor<'_> {
    fn perform(&mut self) -> Result<(), Stop> {
        let (scenario, client) = (self.scenario, self.stage.client());
        self.boot()?;
        if let Some(setup) = &scenario.setup {
            self.run_step("setup", Launcher::shell(setup))?;
        }

        self.core.enter(Phase::Workload);
        let workload = self.start_step(client, "workload", command_of(&scenario.workload))?;
        self.stage.inspect_threads(client)?;
        self.finish_step("workload", workload)?;
        self.calm();

        if let Some(check) = &scenario.check {
            self.run_step("check", Launcher::shell(check))?;
        }
        self.reap()
    }

    fn boot(&mut self) -> Result<(), Stop> {
        let instances: Vec<_> = self.scenario.instances().collect();
        let mut inits = Vec::new();
        for (place, instance) in instances.iter().enumerate() {
            if let Some(init) = &instance.node.init {
                let name = format!("{}.init", instance.name);
                inits.push((self.start_step(place, &name, Launcher::shell(init))?, name));
            }
        }
        for (init, name) in inits {
            self.finish_step(&name, init)?;
        }

        self.core.enter(Phase::Boot);
        for (place, instance) in instances.iter().enumerate() {
            let ready =
                if let Some(Ready::Log(pattern)) = &instance.node.ready { Some(pattern) } else { None };
            let node = self.spawn(place, &instance.name, Launcher::shell(&instance.node.command), ready)?;
            self.nodes.push(node);
            self.stage.inspect_threads(place)?;
        }
        for (place, instance) in instances.iter().enumerate() {
            if let Some(ready) = &instance.node.ready {
                self.step = (instance.name.clone(), format!("{} was not ready", instance.name));
                self.await_ready(place, ready)?;
            }
        }
        // What start-up holds may outlast it, unless an undisturbed step comes next.
        if self.scenario.setup.is_some() {
            self.core.calm();
        }
        Ok(())
    }

    fn await_ready(&mut self, place: usize, ready: &Ready) -> Result<(), Stop> {
        loop {
            let (address, host) = (self.stage.places[place].address, self.stage.places[place].host.as_ref());
            match ready {
                Ready::Log(_) if self.logged_ready.contains(&place) => return Ok(()),
                Ready::Log(_) => self.attend(None)?,
                Ready::Port(port) => {
                    // From the node's own host, so that the probe is no event.
                    let connect = || {
                        TcpStream::connect_timeout(&SocketAddr::from((address, port.get())), CONNECT_TIMEOUT)
                    };
                    if host.ok_or_else(|| anyhow!("a node has no host"))?.visit(connect)?.is_ok() {
                        return Ok(());
                    }
                    self.pause(PORT_PROBE_INTERVAL)?;
                }
                Ready::Command(command) => {
                    let name = format!("{}.ready", self.stage.places[place].name);
                    let probe = self.start_step(place, &name, Launcher::shell(command))?;
                    if self.await_exit(probe)?.success() {
                        return Ok(());
                    }
                    self.pause(COMMAND_PROBE_INTERVAL)?;
                }
            }
        }
    }

    fn run_step(&mut self, name: &str, command: Command) -> Result<(), Stop> {
        let step = self.start_step(self.stage.client(), name, command)?;
        self.finish_step(name, step)
    }

    fn start_step(&mut self, place: usize, name: &str, command: Command) -> Result<Pid> {
        let step = self.spawn(place, name, command, None)?;
        self.awaited.insert(step, None);
        Ok(step)
    }

    fn finish_step(&mut self, name: &str, step: Pid) -> Result<(), Stop> {
        self.step = (name.to_owned(), format!("{name} did not finish"));
        match self.await_exit(step)? {
            status if status.success() => Ok(()),
            status => Err(Stop::failed(name, format!("{name} {}", describe(status)))),
        }
    }

    /// Commands with the same `log` share it.
    fn spawn(&mut self, place: usize, log: &str, command: Command, ready: Option<&Pattern>) -> Result<Pid> {
        let known = self.outputs.iter().position(|output| output.name == log);
        if known.is_none() {
            let (core, post) = (Arc::clone(&self.core), self.post.clone());
            let (node, mut ready) = (self.stage.places[place].name.clone(), ready.cloned());
            // The output of shell actions is no event, or a rule could set itself off for ever.
            let is_event = log != "rules";
            self.outputs.push(Output::new(log, move |line| {
                if is_event {
                    core.submit(&Event {
                        node: &node,
                        op: Op::Log,
                        target: "",
                        detail: Detail::Log { line },
                    })
                    .then(drop);
                }
                if ready.take_if(|pattern| pattern.is_match(line)).is_some() {
                    drop(post.send(Message::Ready(place)));
                }
            })?);
        }
        self.stage.spawn(place, command, &self.outputs[known.unwrap_or(self.outputs.len() - 1)])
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

    fn pause(&mut self, time: Duration) -> Result<(), Stop> {
        let end = Instant::now() + time;
        while Instant::now() < end {
            self.attend(Some(end))?;
        }
        Ok(())
    }

    /// Handles one message, or waits for one until `limit`.
    fn attend(&mut self, limit: Option<Instant>) -> Result<(), Stop> {
        let message = match self.deadline()?.into_iter().chain(limit).min() {
            Some(deadline) => self.inbox.recv_deadline(deadline).ok(),
            None => self.inbox.recv().ok(),
        };
        match message {
            Some(Message::ChildEnded) => self.reap()?,
            Some(Message::Ready(place)) => self.logged_ready.push(place),
            Some(Message::Shell(script)) => {
                self.spawn(self.stage.client(), "rules", Launcher::shell(script), None)?;
            }
            Some(Message::Cancel) => return Err(Stop::Cancelled),
            None => {}
        }
        Ok(())
    }

    /// The timeout, put off by the time that nmz itself was in the way.
    fn deadline(&mut self) -> Result<Option<Instant>, Stop> {
        let Some(timeout) = self.scenario.timeout() else { return Ok(None) };
        let disturbed = self.core.disturbed();
        let left = (timeout + disturbed).saturating_sub(self.started.elapsed());
        if left.is_zero() {
            self.reap()?;
            let (witness, hang) = self.step.clone();
            return Err(Stop::Failed {
                reason: format!("{hang} within {}", brief(timeout)),
                witness,
                timed_out: true,
            });
        }
        // A hung program that is disturbed without a break would never use up its time.
        if disturbed >= timeout {
            self.core.enter(Phase::Quiet);
        }
        Ok(Some(Instant::now() + left.max(PORT_PROBE_INTERVAL)))
    }

    fn reap(&mut self) -> Result<(), Stop> {
        for (process, status) in sandbox::reap() {
            if let Some(place) = self.nodes.iter().position(|node| *node == process) {
                let name = &self.stage.places[place].name;
                let hint =
                    if status.success() { " (a node's command must stay in the foreground)" } else { "" };
                return Err(Stop::failed(name, format!("{name} {}{hint}", describe(status))));
            }
            self.awaited.entry(process).and_modify(|ending| *ending = Some(status));
        }
        Ok(())
    }

    fn calm(&mut self) {
        self.core.calm();
        self.warnings.extend(self.stage.leave_threads());
    }

    fn conclude(mut self, result: Result<(), Stop>) -> Result<Outcome> {
        let length = self.started.elapsed();
        self.calm();
        let trouble = self.stage.trouble();
        end_all_processes();

        let (mut witness, mut timed_out) = (self.step.0, false);
        let verdict = match (result, trouble) {
            (Ok(()), trouble) => {
                self.warnings.extend(trouble);
                Some(Verdict::Passed)
            }
            (Err(Stop::Cancelled), _) => None,
            (Err(Stop::Error(error)), _) => Some(Verdict::Error(format!("{error:#}"))),
            (Err(Stop::Failed { reason, .. }), Some(trouble)) => {
                Some(Verdict::Error(format!("{trouble} (then {reason})")))
            }
            (Err(Stop::Failed { reason, witness: log, timed_out: hung }), None) => {
                (witness, timed_out) = (log, hung);
                Some(Verdict::Failed(reason))
            }
        };
        let logs = self.outputs.into_iter().map(Output::finish).filter(|log| !log.text.is_empty()).collect();
        let (report, warnings) = (self.core.report(), self.warnings);
        Ok(Outcome {
            verdict,
            timed_out,
            witness: Some(witness),
            logs,
            report,
            warnings,
            length,
            cpu: cpu_time()?,
        })
    }
}

fn command_of(line: &CommandLine) -> Command {
    match line {
        CommandLine::Shell(script) => Launcher::shell(script),
        CommandLine::Arguments(arguments) => {
            let mut command = Command::new(&arguments[0]);
            command.args(&arguments[1..]);
            command
        }
    }
}

fn describe(status: ExitStatus) -> String {
    match (status.code(), status.signal().map(Signal::try_from)) {
        (Some(code), _) => format!("exited {code}"),
        (None, Some(Ok(signal))) => format!("was killed by {signal}"),
        (None, _) => format!("ended with {status}"),
    }
}

/// For process 1 of a pid namespace, -1 means the others in that namespace.
fn end_all_processes() {
    assert_eq!(Pid::this().as_raw(), 1, "only the first process of a pid namespace may do this");
    while kill(Pid::from_raw(-1), Signal::SIGKILL).is_ok()
        && nix::sys::wait::wait() != Err(nix::Error::ECHILD)
    {
        sandbox::reap().for_each(drop);
    }
}

/// Of nmz and the program together.
fn cpu_time() -> Result<Duration> {
    let [own, children] = [getrusage(UsageWho::RUSAGE_SELF)?, getrusage(UsageWho::RUSAGE_CHILDREN)?];
    let total = own.user_time() + own.system_time() + children.user_time() + children.system_time();
    Ok(Duration::from_micros(total.num_microseconds() as u64))
}
