//! The life of an inspector or server that runs by itself, outside a campaign.

use std::ffi::OsString;
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use campaign::toml_file::read_rules;
use crossbeam_channel::{Receiver, Sender};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use orchestrator_core::policy::Allowed;
use orchestrator_core::{Crash, Fault, Local, Orchestrator, Order, Remote, Scheduler};
use sandbox::privileges::{self, Ability};
use sandbox::{Launcher, Network, Received, Signals};

use crate::entry::exit_code;
use crate::options::{CoreOptions, InspectorOptions};

enum Message {
    Signal(Received),
    Order(Order),
    /// There is nothing left to inspect.
    Ended,
}

pub struct Session {
    pub orchestrator: Arc<dyn Orchestrator>,
    pub launcher: Launcher,
    pub node: String,
    /// Carries out the rules that kill the command or cut its power.
    pub on_crash: Box<dyn Fn(Crash)>,
    inbox: Receiver<Message>,
    post: Sender<Message>,
}

/// Where the inspector does its work.
pub enum Scope {
    /// In namespaces of its own, around a command.
    Private(Network),
    /// On something of the host that the user named.
    Host,
}

/// Does an inspector's `work` in a process that leaves nothing behind. `work` returns the exit code.
pub fn inspect(
    options: InspectorOptions,
    (ability, default_node): (Ability, &str),
    scope: Scope,
    work: impl FnOnce(&mut Session) -> Result<u8>,
) -> Result<u8> {
    let can_crash = matches!((ability, &scope), (Ability::Files, Scope::Private(_)));
    let worker = |signals: Result<Signals>| {
        let node = options.entity.unwrap_or_else(|| default_node.to_owned());
        let session = signals.and_then(|signals| match &options.orchestrator {
            Some(socket) => Session::start(signals, node, |_| connect(socket)),
            None => Session::local(signals, node, &options.core, can_crash),
        });
        exit_code(session.and_then(|session| session.conduct(work)))
    };
    let status = match scope {
        Scope::Private(network) => {
            privileges::require(&[Ability::Namespaces, ability])?;
            sandbox::isolated(network, worker)?
        }
        Scope::Host => {
            privileges::require(&[ability])?;
            sandbox::guarded(worker)?
        }
    };
    match status.code() {
        Some(code) => Ok(code as u8),
        None => bail!("the inspector's process ended early ({status})"),
    }
}

fn connect(socket: &std::path::Path) -> Result<Arc<dyn Orchestrator>> {
    ensure!(
        !socket.to_string_lossy().contains("://"),
        "--orchestrator takes the path of a socket, not a URL"
    );
    Ok(Arc::new(Remote::connect(socket)?))
}

impl Session {
    pub fn local(signals: Signals, node: String, options: &CoreOptions, can_crash: bool) -> Result<Self> {
        let rules = options.rules.as_deref().map(read_rules).transpose()?.unwrap_or_default();
        if let Some(rule) = rules.iter().find(|rule| !can_crash && rule.as_crash().is_some()) {
            bail!("only `nmz run` and `nmz-fs run` can crash a program, so this rule cannot apply: {rule}");
        }
        let policy =
            options.policy.choice()?.build(Allowed { faults: Fault::ALL.to_vec(), during_boot: true });
        let scheduler = Scheduler::new(options.policy.seed(None), policy, rules);
        Self::start(signals, node, |post| {
            Ok(Arc::new(Local::start(scheduler, move |order| drop(post.send(Message::Order(order))))))
        })
    }

    fn start(
        signals: Signals,
        node: String,
        orchestrator: impl FnOnce(Sender<Message>) -> Result<Arc<dyn Orchestrator>>,
    ) -> Result<Self> {
        let (post, inbox) = crossbeam_channel::unbounded();
        let signal_post = post.clone();
        signals.watch(move |received| drop(signal_post.send(Message::Signal(received))));
        Ok(Self {
            orchestrator: orchestrator(post.clone())?,
            launcher: Launcher::new()?,
            node,
            on_crash: Box::new(drop),
            inbox,
            post,
        })
    }

    /// Does `work`, and then says what was seen and done.
    pub fn conduct(mut self, work: impl FnOnce(&mut Self) -> Result<u8>) -> Result<u8> {
        let code = work(&mut self)?;
        let report = self.orchestrator.report();
        for idle in report.rules.iter().filter(|rule| rule.times == 0) {
            log::warn!("this rule never fired: {}", idle.rule);
        }
        log::info!("{}; seed {}", report.tally, self.orchestrator.seed());
        Ok(code)
    }

    /// Returns what ends [`Self::await_stop`].
    pub fn stopper(&self) -> impl FnOnce() + Send + use<> {
        let post = self.post.clone();
        move || drop(post.send(Message::Ended))
    }

    /// Waits for a signal to stop, and then releases everything.
    pub fn await_stop(&self) {
        while let Some(received) = self.next_signal().filter(|received| !received.asks_to_stop()) {
            if received.signal == Signal::SIGCHLD {
                sandbox::reap().for_each(drop);
            }
        }
        self.orchestrator.calm();
    }

    pub fn spawn(&self, arguments: &[OsString]) -> Result<Pid> {
        let mut command = Command::new(&arguments[0]);
        command.args(&arguments[1..]);
        self.start_here(command)
    }

    /// Passes signals on to `child` until it ends, releases everything, and returns its exit code.
    pub fn await_exit(&self, child: Pid) -> Result<u8> {
        while let Some(received) = self.next_signal() {
            if received.signal != Signal::SIGCHLD {
                if received.is_relayed() {
                    kill(child, received.signal)?;
                }
            } else if let Some((_, status)) = sandbox::reap().find(|(process, _)| *process == child) {
                self.orchestrator.calm();
                return Ok(sandbox::exit_code(status));
            }
        }
        bail!("the inspector stopped before the command did")
    }

    /// Starts shell actions meanwhile. `None` once a [stopper](Self::stopper) has been called.
    fn next_signal(&self) -> Option<Received> {
        loop {
            match self.inbox.recv().ok()? {
                Message::Signal(received) => return Some(received),
                Message::Ended => return None,
                Message::Order(Order::Crash { crash, .. }) => (self.on_crash)(crash),
                Message::Order(Order::Survey { .. } | Order::Excuse { .. }) => {}
                Message::Order(Order::Shell(script)) => {
                    let mut command = Launcher::shell(script);
                    command.stdin(Stdio::null());
                    if let Err(error) = self.start_here(command) {
                        log::warn!("a rule's shell command did not start: {error:#}");
                    }
                }
            }
        }
    }

    fn start_here(&self, command: Command) -> Result<Pid> {
        self.launcher.spawn(command, &std::env::current_dir().context("the working directory is gone")?, None)
    }
}
