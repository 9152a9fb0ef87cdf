//! `nmz-proc`

use std::ffi::OsString;

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use inspector_proc::{Config, Inspector};
use sandbox::Network;
use sandbox::privileges::Ability;

use crate::options::InspectorOptions;
use crate::session::{Scope, Session, inspect};

const LAYER: (Ability, &str) = (Ability::Threads, "proc");

/// Changes how the threads of a process tree are scheduled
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
            inspect(options, LAYER, Scope::Private(Network::Host), |session| {
                let child = session.spawn(&command)?;
                let inspector = start(session, inspector_proc::own_children, || ())?;
                let code = session.await_exit(child);
                finish(inspector);
                code
            })
        }
        Arguments::Attach { pid, options } => {
            let process = inspector_proc::find(pid).with_context(|| format!("there is no process {pid}"))?;
            ensure!(process == pid, "{pid} is a thread; attach to its process, {process}");
            inspect(options, LAYER, Scope::Host, |session| {
                // Asked for once: when it has ended, its pid may become a stranger's.
                let mut root = vec![pid];
                let inspector = start(session, move || std::mem::take(&mut root), session.stopper())?;
                log::info!("attached to {pid}");
                session.await_stop();
                finish(inspector);
                Ok(0)
            })
        }
    }
}

fn start(
    session: &Session,
    roots: impl FnMut() -> Vec<i32> + Send + 'static,
    on_end: impl FnOnce() + Send + 'static,
) -> Result<Inspector> {
    let config = Config { node: session.node.clone(), roots: Box::new(roots), sharers: 1 };
    Inspector::start(config, session.orchestrator.clone(), on_end)
}

fn finish(inspector: Inspector) {
    inspector.finish().iter().for_each(|refusal| log::warn!("{refusal}"));
}
