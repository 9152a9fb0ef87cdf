//! What a configuration sets going: its policy, its ports and its shell action.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::{RecvTimeoutError, Sender};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use orchestrator_api::{Access, Address, Endpoints, Options, Socket, Token, Witness, shell_action};
use orchestrator_core::Orchestrator;
use sandbox::Signals;

use super::config::Config;
use super::explorer::Explorer;
use super::workspace::Step;

const DEFAULT_PORT: u16 = 10080;
const OPEN_FILES: u64 = 999_999;
/// The shell tells of a failure itself, since another thread may reap it.
const SHELL_ACTION: &str = r#"sh -c "$1" || echo "nmz: warning: the shell action exited $?" >&2"#;

/// Stops when it is dropped.
pub struct Running {
    pub explorer: Arc<Explorer>,
    _shell: Option<Sender<()>>,
    _endpoints: Endpoints,
}

/// What a run of a workspace adds.
pub struct Experiment {
    pub variables: Vec<(&'static str, OsString)>,
    pub trace: Sender<Step>,
}

impl Running {
    pub fn start(config: &Config, experiment: Option<Experiment>) -> Result<Self> {
        let (token, opt_out) = (Token::from_environment()?, "`insecure = true`");
        let access = Access { token, is_insecure: config.is_insecure, opt_out };
        let at = |port| Address((config.address, port).into());
        let bound = [
            config.rest_port.map(|port| access.rest(at(port))),
            config.protobuf_port.map(|port| access.protobuf(at(port))),
        ];
        let bound: Vec<_> = bound.into_iter().flatten().collect::<Result<_>>()?;
        for transport in &bound {
            log::info!("listening for {}", transport.describe()?);
        }

        let witness = experiment.as_ref().map(|experiment| -> Witness {
            let trace = experiment.trace.clone();
            Box::new(move |event, arrival, action| {
                drop(trace.send(Step::new(action.clone(), Some((event.clone(), arrival)))))
            })
        });
        let explorer = Arc::new(Explorer::new(config));
        let options = Options {
            token: access.token,
            disabled: Arc::clone(&explorer.disabled),
            witness,
            on_all_exited: None,
        };
        Ok(Self {
            _endpoints: Endpoints::start(explorer.clone(), bound.into_iter().map(Socket::from), options)?,
            _shell: config.shell.clone().map(|(script, interval)| repeat(script, interval, experiment)),
            explorer,
        })
    }

    /// Says what was seen and done.
    pub fn finish(self) {
        log::info!("{}", self.explorer.report().tally);
    }
}

/// Goes on until the channel that it returns is closed. A command that is under way then is left to end.
fn repeat(script: String, interval: Duration, experiment: Option<Experiment>) -> Sender<()> {
    let (stop, stopped) = crossbeam_channel::bounded(0);
    thread::spawn(move || {
        while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
            let mut shell = super::command("sh");
            if let Some(Experiment { variables, trace }) = &experiment {
                shell.envs(variables.iter().cloned());
                let _ = trace.send(Step::new(shell_action(&script), None));
            }
            match shell.args(["-c", SHELL_ACTION, "sh", &script]).spawn() {
                Ok(mut child) => drop(child.wait()),
                Err(error) => log::warn!("the shell action did not start: {error}"),
            }
        }
    });
    stop
}

pub fn allow_many_files() -> Result<()> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, OPEN_FILES.clamp(soft, hard), hard)?)
}

/// `nmz orchestrator`
pub fn serve(path: Option<&Path>) -> Result<u8> {
    let mut config = Config::load_or_default(path)?;
    if path.is_none() {
        config.rest_port = Some(DEFAULT_PORT);
    } else if config.rest_port.or(config.protobuf_port).is_none() {
        log::warn!("no inspector can connect, since neither restPort nor pbPort is set");
    }
    allow_many_files()?;
    let signals = Signals::take_over()?;
    let running = Running::start(&config, None)?;
    while !signals.next().asks_to_stop() {}
    running.finish();
    Ok(0)
}
