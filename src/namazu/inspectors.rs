//! `nmz inspectors`: nmz's inspectors, with only the events that Namazu's had.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgGroup, Args, Parser, Subcommand, value_parser};
use nix::unistd::Pid;
use orchestrator_core::{Answer, Event, Layer, Op, Orchestrator, Outcome, Report};
use parking_lot::Mutex;

use super::config::{Config, duration};
use super::orchestrator::Running;
use crate::commands::{fs, net, proc};
use crate::options::InspectorOptions;
use crate::session::{Scope, connect, inspect};

const EMBEDDED: &str = "local://";

#[derive(Subcommand)]
pub enum Inspector {
    /// Holds and fails read, opendir, mkdir, rmdir and fsync, until it is stopped or unmounted
    Fs {
        #[arg(long)]
        original_dir: PathBuf,
        #[arg(long)]
        mount_point: PathBuf,
        #[command(flatten)]
        common: Common,
    },
    /// Holds and drops the packets of your own NFQUEUE rule, until it is stopped
    Ethernet {
        #[arg(long, default_value_t = -1, allow_negative_numbers = true, value_parser = value_parser!(i32).range(-1..=65535))]
        nfq_number: i32,
        #[arg(long, hide = true)]
        hookswitch: Option<String>,
        #[command(flatten)]
        common: Common,
    },
    /// Reschedules the threads of a process tree, until it ends
    #[command(group = ArgGroup::new("root").required(true))]
    Proc {
        #[arg(long, group = "root", value_parser = value_parser!(i32).range(1..))]
        pid: Option<i32>,
        /// Split at spaces, with no quoting
        #[arg(long, group = "root")]
        cmd: Option<String>,
        #[arg(long, default_value = "1s", value_parser = duration)]
        watch_interval: Duration,
        /// A file for the command's output, and for its errors unless -stderr names another
        #[arg(long)]
        stdout: Option<PathBuf>,
        #[arg(long)]
        stderr: Option<PathBuf>,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(Args)]
pub struct Common {
    /// Such as http://localhost:10080/api/v3
    #[arg(long, default_value = EMBEDDED)]
    orchestrator_url: String,
    /// The configuration of the embedded orchestrator
    #[arg(long, value_name = "CONFIG")]
    autopilot: Option<PathBuf>,
    #[arg(long)]
    entity_id: Option<String>,
}

pub fn execute(inspector: Inspector) -> Result<u8> {
    match inspector {
        Inspector::Fs { original_dir: backing, mount_point: mountpoint, common } => {
            let options = common.options("fs", Duration::ZERO)?;
            fs::execute(fs::Arguments::Mount {
                backing,
                mountpoint,
                fifo: None,
                disk: Default::default(),
                options,
            })
        }
        Inspector::Ethernet { nfq_number: ..0, .. } => bail!(
            "hookswitch is gone. `nmz-net --openflow ADDR` is a switch's controller by itself, and -nfq-number N \
             serves an iptables rule. See docs/namazu.md"
        ),
        Inspector::Ethernet { nfq_number, common, .. } => {
            let mut arguments = net::Arguments::parse_from(["nmz-net", "--queue", &nfq_number.to_string()]);
            arguments.options.inspector = common.options("ethernet", Duration::ZERO)?;
            net::execute(arguments)
        }
        Inspector::Proc { pid, cmd, watch_interval, stdout, stderr, common } => {
            let options = common.options("proc", watch_interval)?;
            match pid {
                Some(pid) => proc::execute(proc::Arguments::Attach { pid, options }),
                None => run(&cmd.unwrap_or_default(), stdout.as_deref(), stderr.as_deref(), options),
            }
        }
    }
}

/// Unlike `nmz-proc run`, it makes no namespaces and does not trace.
fn run(line: &str, stdout: Option<&Path>, stderr: Option<&Path>, options: InspectorOptions) -> Result<u8> {
    let mut words = line.split(' ');
    let mut command = super::command(words.next().unwrap_or_default());
    command.args(words);
    for (path, is_output) in [(stdout, true), (stderr.or(stdout), false)] {
        let Some(path) = path else { continue };
        let file = File::options().create(true).append(true).open(path);
        let file = file.with_context(|| format!("cannot open {}", path.display()))?;
        let _ = if is_output { command.stdout(file) } else { command.stderr(file) };
    }
    inspect(options, Layer::Proc, Scope::Host, |session| {
        let child = command.spawn().with_context(|| format!("cannot run `{line}`"))?.id() as i32;
        let mut root = vec![child];
        let scanner = proc::scan(session, move || std::mem::take(&mut root), || ())?;
        let ended = session.await_exit(Pid::from_raw(child));
        proc::finish(session, scanner);
        ended.map(|_| 0)
    })
}

impl Common {
    fn options(self, kind: &str, interval: Duration) -> Result<InspectorOptions> {
        let Self { orchestrator_url: url, autopilot, entity_id } = self;
        ensure!(url == EMBEDDED || autopilot.is_none(), "-autopilot cannot go with an -orchestrator-url");
        let entity = entity_id.unwrap_or_else(|| format!("_namazu_{kind}_inspector"));
        let supply = move |entity: &str| -> Result<Arc<dyn Orchestrator>> {
            let embedded = (url == EMBEDDED)
                .then(|| Running::start(&Config::load_or_default(autopilot.as_deref())?, None));
            let embedded = embedded.transpose()?;
            let inner = match &embedded {
                Some(running) => running.explorer.clone(),
                None => connect(url.as_ref(), entity, None)?,
            };
            let scan = Arc::new(Mutex::new((Instant::now(), Outcome::Proceed)));
            Ok(Arc::new(Narrowed { inner, interval, scan, _embedded: embedded }))
        };
        Ok(InspectorOptions { entity: Some(entity), supply: Some(Box::new(supply)), ..Default::default() })
    }
}

/// A configuration's waits and faults were chosen for Namazu's few events, so all others pass.
struct Narrowed {
    inner: Arc<dyn Orchestrator>,
    /// Between two thread sets.
    interval: Duration,
    /// When the last was answered, and how. The scans in between get the same answer.
    scan: Arc<Mutex<(Instant, Outcome)>>,
    _embedded: Option<Running>,
}

impl Orchestrator for Narrowed {
    fn submit(&self, event: &Event<'_>) -> Answer<'_> {
        if event.op == Op::Threads {
            let (answered, outcome) = self.scan.lock().clone();
            if answered.elapsed() < self.interval {
                return Answer::Now(outcome);
            }
            let scan = Arc::clone(&self.scan);
            self.inner.submit(event).map(move |outcome| {
                *scan.lock() = (Instant::now(), outcome.clone());
                outcome
            })
        } else if self.watches(event.node, event.op, event.target) {
            self.inner.submit(event)
        } else {
            Answer::Now(Outcome::Proceed)
        }
    }

    fn watches(&self, _: &str, op: Op, _: &str) -> bool {
        matches!(op, Op::Read | Op::Opendir | Op::Mkdir | Op::Rmdir | Op::Fsync | Op::Threads)
            || op.layer() == Layer::Net
    }

    fn calm(&self) {
        self.inner.calm();
    }

    fn seed(&self) -> u64 {
        self.inner.seed()
    }

    fn report(&self) -> Report {
        self.inner.report()
    }
}
