//! `nmz-proc`

use std::ffi::OsString;

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use inspector_proc::{Config, Scanner, Tracer};
use orchestrator_core::policy::Choice;
use orchestrator_core::{Layer, Op};
use sandbox::Network;

use crate::options::InspectorOptions;
use crate::session::{Scope, Session, inspect};

/// Holds and reschedules the threads of a process tree
#[derive(Parser)]
#[command(name = "nmz-proc", version)]
pub enum Arguments {
    /// Runs a command once
    #[command(after_help = "Example:\n  sudo nmz-proc run --policy extreme -- ./stress-test")]
    Run {
        /// A program and its arguments
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
        #[command(flatten)]
        options: InspectorOptions,
    },
    /// Disturbs a running process and its descendants until it is stopped, then puts all back
    #[command(after_help = "Example:\n  sudo nmz-proc attach $(pidof etcd)")]
    Attach {
        #[arg(value_parser = value_parser!(i32).range(1..))]
        pid: i32,
        #[command(flatten)]
        options: InspectorOptions,
    },
}

pub fn execute(arguments: Arguments) -> Result<u8> {
    match arguments {
        Arguments::Run { command, options } => {
            inspect(options, Layer::Proc, Scope::Private(Network::Host), |session| {
                let tracer = session.tracer.insert(Tracer::start(session.orchestrator.clone())?).clone();
                if let Err(error) =
                    sandbox::watch_calls(drop, move |thread, waits| tracer.let_go(thread, waits))
                {
                    log::warn!("debuggers and leak checkers will not work: {}", error.root_cause());
                }
                let child = session.spawn(&command)?;
                let scanner = scan(session, inspector_proc::own_children, || ())?;
                let code = session.await_exit(child);
                finish(session, scanner);
                code
            })
        }
        Arguments::Attach { pid, options } => {
            let process = inspector_proc::find(pid).with_context(|| format!("there is no process {pid}"))?;
            ensure!(process == pid, "{pid} is a thread; attach to its process, {process}");
            // A traced process can have no debugger or leak checker, so a stranger is traced only on request.
            let is_ranked =
                matches!(options.core.policy.choice(None)?, Choice::Threads(policy) if policy.ranks());
            inspect(options, Layer::Proc, Scope::Host, |session| {
                let rules = session.orchestrator.report().rules;
                let mut ops =
                    rules.iter().flat_map(|given| given.rule.triggers()).filter_map(|trigger| trigger.op);
                if is_ranked || ops.any(Op::stops_thread) {
                    session
                        .tracer
                        .insert(Tracer::start(session.orchestrator.clone())?)
                        .attach(&session.node, pid);
                } else {
                    inspector_proc::lacks().iter().for_each(|lack| log::warn!("{lack}"));
                }
                // Asked for once: when it has ended, its pid may become a stranger's.
                let mut root = vec![pid];
                let scanner = scan(session, move || std::mem::take(&mut root), session.stopper())?;
                log::info!("attached to {pid}");
                session.await_stop();
                finish(session, scanner);
                Ok(0)
            })
        }
    }
}

pub(crate) fn scan(
    session: &Session,
    roots: impl FnMut() -> Vec<i32> + Send + 'static,
    on_end: impl FnOnce() + Send + 'static,
) -> Result<Scanner> {
    let config = Config { node: session.node.clone(), roots: Box::new(roots), sharers: 1 };
    Scanner::start(config, session.orchestrator.clone(), on_end)
}

pub(crate) fn finish(session: &Session, scanner: Scanner) {
    let traced = session.tracer.iter().flat_map(|tracer| tracer.finish(false).warnings);
    scanner.finish().into_iter().chain(traced).for_each(|warning| log::warn!("{warning}"));
}
