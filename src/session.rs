//! The life of an inspector or server that runs by itself, outside a campaign.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use campaign::toml_file::read_rules;
use crossbeam_channel::{Receiver, Sender};
use inspector_proc::Tracer;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use orchestrator_api::{Client, Token};
use orchestrator_core::policy::{Allowed, Choice};
use orchestrator_core::{
    Action, Blow, Fault, Layer, Local, Orchestrator, Order, Remote, Scheduler, Span, Strike,
};
use sandbox::privileges::{self, Ability};
use sandbox::{Home, Launcher, Network, Received, Signals};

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
    /// Carries out strikes, and lifts outages.
    pub on_order: Box<dyn Fn(Order) -> Result<()>>,
    /// Whether a datagram may have to be duplicated.
    pub duplicates: bool,
    /// If there is one, it traces the command.
    pub tracer: Option<Tracer>,
    /// The orchestrator, if it is in this process.
    local: Option<Arc<Local>>,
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
    layer: Layer,
    scope: Scope,
    work: impl FnOnce(&mut Session) -> Result<u8>,
) -> Result<u8> {
    let can_strike = |strike: &Strike| match &strike.blow {
        Blow::Crash(_) => {
            matches!((layer, &scope, strike.span), (Layer::Fs, Scope::Private(_), Span::Instant))
        }
        Blow::Partition { .. } => layer == Layer::Net && strike.needs_no_nodes(),
        Blow::Heal => layer == Layer::Net,
        Blow::Pause | Blow::Resume => false,
    };
    let home = matches!(scope, Scope::Private(Network::Private)).then(Home::here).transpose()?;
    let worker = |signals: Result<Signals>| {
        let node = options.entity.unwrap_or_else(|| layer.to_string());
        let session = signals.and_then(|signals| {
            let orchestrator = match (options.supply, &options.orchestrator) {
                (Some(supply), _) => supply(&node),
                (_, Some(place)) => connect(place, &node, home),
                _ => return Session::local(signals, node, &options.core, can_strike),
            };
            Session::start(signals, node, orchestrator?, crossbeam_channel::unbounded())
        });
        exit_code(session.and_then(|session| session.conduct(work)))
    };
    let mut abilities = match layer {
        Layer::Fs => vec![Ability::Files],
        Layer::Net => vec![Ability::Network],
        _ => Vec::new(),
    };
    if matches!(scope, Scope::Private(_)) {
        abilities.insert(0, Ability::Namespaces);
    }
    privileges::require(&abilities)?;
    let status = match scope {
        Scope::Private(network) => sandbox::isolated(network, worker)?,
        Scope::Host => sandbox::guarded(worker)?,
    };
    match status.code() {
        Some(code) => Ok(code as u8),
        None => bail!("the inspector's process ended early ({status})"),
    }
}

/// `home` is the network that nmz was started in, if this process has left it.
pub fn connect(place: &Path, entity: &str, home: Option<Home>) -> Result<Arc<dyn Orchestrator>> {
    let Some(url) = place.to_str().filter(|place| place.contains("://")) else {
        return Ok(Arc::new(Remote::connect(place)?));
    };
    let connect = || Client::connect(url, entity, Token::from_environment()?);
    Ok(Arc::new(match home {
        Some(home) => home.visit(connect)?,
        None => connect(),
    }?))
}

impl Session {
    pub fn local(
        signals: Signals,
        node: String,
        options: &CoreOptions,
        can_strike: impl Fn(&Strike) -> bool,
    ) -> Result<Self> {
        let rules = options.rules.as_deref().map(read_rules).transpose()?.unwrap_or_default();
        for rule in &rules {
            ensure!(
                rule.as_strike().is_none_or(|strike| can_strike(&strike)) && !rule.looks_at_unsynced(),
                "this rule needs `nmz run`: {rule}\n\
                 Without it, `nmz-fs run` can crash its command for good, and a partition in nmz-net needs \
                 `on` with the names of processes or addresses"
            );
        }
        let duplicates = rules.iter().any(|rule| rule.action == Action::Duplicate);
        let allowed =
            Allowed { faults: vec![Fault::Drop, Fault::IoError], during_boot: true, victims: Vec::new() };
        let policy = options.policy.choice(None)?;
        ensure!(
            !matches!(policy, Choice::Greedy | Choice::Custom),
            "the {} policy needs `nmz run`",
            policy.name()
        );
        let scheduler = Scheduler::new(options.policy.seed(None), policy.build(allowed), rules);
        let (post, inbox) = crossbeam_channel::unbounded();
        let orders = post.clone();
        let local = Arc::new(Local::start(scheduler, move |order| drop(orders.send(Message::Order(order)))));
        let session = Self::start(signals, node, local.clone(), (post, inbox))?;
        Ok(Self { duplicates, local: Some(local), ..session })
    }

    fn start(
        signals: Signals,
        node: String,
        orchestrator: Arc<dyn Orchestrator>,
        (post, inbox): (Sender<Message>, Receiver<Message>),
    ) -> Result<Self> {
        let signal_post = post.clone();
        signals.watch(move |received| drop(signal_post.send(Message::Signal(received))));
        let (launcher, on_order) = (Launcher::new()?, Box::new(|_| Ok(())));
        Ok(Self {
            orchestrator,
            launcher,
            node,
            on_order,
            duplicates: true,
            tracer: None,
            local: None,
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
                self.reap();
            }
        }
        self.orchestrator.calm();
    }

    pub fn spawn(&self, arguments: &[OsString]) -> Result<Pid> {
        let mut command = Command::new(&arguments[0]);
        command.args(&arguments[1..]);
        self.start_here(command, Some(&self.node))
    }

    /// Passes signals on to `child` until it ends, releases everything, and returns its exit code.
    pub fn await_exit(&self, child: Pid) -> Result<u8> {
        while let Some(received) = self.next_signal() {
            if received.signal != Signal::SIGCHLD {
                // On the host, this is also how the worker hears that the front was killed.
                let is_told_to_stop = received.asks_to_stop() && Pid::this().as_raw() != 1;
                if is_told_to_stop {
                    self.orchestrator.calm();
                }
                if received.is_relayed() || is_told_to_stop {
                    kill(child, received.signal)?;
                }
            } else if let Some((_, status)) = self.reap().into_iter().find(|(process, _)| *process == child) {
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
                Message::Order(Order::Release(ticket)) => {
                    self.local.iter().for_each(|local| local.release(ticket))
                }
                Message::Order(Order::Shell { script, origin }) => {
                    let mut command = Launcher::shell_action(&script, origin);
                    command.stdin(Stdio::null());
                    if let Err(error) = self.start_here(command, None) {
                        log::warn!("a rule's shell command did not start: {error:#}");
                    }
                }
                Message::Order(order) => {
                    if let Err(error) = (self.on_order)(order) {
                        log::error!("{error:#}");
                    }
                }
            }
        }
    }

    /// Only a command with a `node` is disturbed by the tracer.
    fn start_here(&self, command: Command, node: Option<&str>) -> Result<Pid> {
        let folder = std::env::current_dir().context("the working directory is gone")?;
        let spawn = |command| self.launcher.spawn(command, &folder, None);
        match &self.tracer {
            Some(tracer) => tracer.spawn(node, command, spawn),
            None => spawn(command),
        }
    }

    fn reap(&self) -> Vec<(Pid, ExitStatus)> {
        self.tracer.as_ref().map_or_else(|| sandbox::reap().collect(), Tracer::reap)
    }
}
