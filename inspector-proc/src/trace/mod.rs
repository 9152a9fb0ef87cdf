//! Follows threads through ptrace, on a thread of its own, and reports what they do as events.
//!
//! A thread of this process that waited for children would take the tracer's reports, so the tracer does
//! all the waiting, and others ask it with [`Tracer::reap`].

mod alarm;
mod deadlock;
mod family;
mod holds;
mod looks;
mod points;
mod ptrace;
mod ranks;
mod retries;
mod stops;
mod study;
mod waits;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender};
use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::unistd::{Pid, getpid};
use orchestrator_core::Orchestrator;
use orchestrator_core::trace::{Study, Trace};
use parking_lot::Mutex;

use self::alarm::Alarm;
pub use self::deadlock::Deadlock;
use self::family::{Family, Life};
use self::looks::Looks;
use self::points::Points;
use self::ranks::Ranks;
use self::study::Course;
use crate::attributes::may_reschedule;
use crate::code::{IS_X86_64, Library};

/// How long a thread may take to stop so that it can be let go. One that waits for a disk takes longer.
const PATIENCE: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_micros(100);
/// How often it looks for orphans while it knows of no thread.
const ORPHAN_INTERVAL: Duration = Duration::from_millis(20);

type Errand = Box<dyn FnOnce(&mut Inspector) + Send>;

#[derive(Clone)]
pub struct Tracer {
    errands: Sender<Errand>,
    alarm: Arc<Alarm>,
    /// `Command::spawn` panics if another reaps a child that failed to start.
    spawning: Arc<Mutex<()>>,
}

#[derive(Default)]
pub struct Findings {
    pub trace: Option<Trace>,
    /// The programs whose code could be studied.
    pub programs: BTreeSet<String>,
    /// The targets at which threads arrived, in words where there are symbols.
    pub places: BTreeMap<String, String>,
    pub warnings: BTreeSet<String>,
}

/// What lives on the tracer's thread.
struct Inspector {
    tracer: Tracer,
    orchestrator: Arc<dyn Orchestrator>,
    family: Family,
    library: Library,
    points: Points,
    looks: Looks,
    ranks: Option<Ranks>,
    course: Course,
    ended: Vec<(Pid, ExitStatus)>,
    findings: Findings,
    /// The program has received a SIGTRAP of its own.
    uses_traps: bool,
    is_finished: bool,
}

/// What this machine or this process cannot do to threads.
pub fn lacks() -> Vec<&'static str> {
    let lacks = [
        (
            !may_reschedule(),
            "without CAP_SYS_NICE (sudo, or --cap-add SYS_NICE), threads get no priorities or nice values",
        ),
        (
            !IS_X86_64,
            "only on x86-64 are threads held at places in their code, and deadlocks told from hangs",
        ),
    ];
    lacks.into_iter().filter_map(|(is_lacking, text)| is_lacking.then_some(text)).collect()
}

impl Tracer {
    pub fn start(orchestrator: Arc<dyn Orchestrator>) -> Result<Self> {
        // Or each stop would also wake whoever listens for children's ends.
        let quiet = SigAction::new(SigHandler::SigDfl, SaFlags::SA_NOCLDSTOP, SigSet::empty());
        // SAFETY: no handler function is installed.
        unsafe { sigaction(Signal::SIGCHLD, &quiet) }?;
        let ((errands, inbox), (started, start)) =
            (crossbeam_channel::unbounded(), crossbeam_channel::bounded(1));
        thread::spawn(move || {
            let tracer =
                Alarm::new().map(|alarm| Self { errands, alarm: Arc::new(alarm), spawning: Arc::default() });
            let inspector = tracer.as_ref().ok().map(|tracer| Inspector::new(tracer.clone(), orchestrator));
            let _ = started.send(tracer);
            inspector.into_iter().for_each(|inspector| inspector.run(&inbox));
        });
        start.recv()?.context("cannot make a timer")
    }

    /// Every child of this process must be started through this. With a `node` it is traced.
    pub fn spawn(
        &self,
        node: Option<&str>,
        mut command: Command,
        spawn: impl FnOnce(Command) -> Result<Pid>,
    ) -> Result<Pid> {
        if let Some(node) = node.map(str::to_owned) {
            let (mut ours, mut theirs) = UnixStream::pair()?;
            let await_tracer = move || {
                theirs.write_all(&getpid().as_raw().to_ne_bytes())?;
                theirs.read_exact(&mut [0])
            };
            // SAFETY: it makes system calls only, and neither allocates nor locks.
            unsafe { command.pre_exec(await_tracer) };
            self.send(move |inspector| {
                let mut child = [0; 4];
                if ours.read_exact(&mut child).is_ok() {
                    inspector.adopt(i32::from_ne_bytes(child), node);
                    let _ = ours.write_all(&[0]);
                }
            });
        }
        let _spawning = self.spawning.lock();
        spawn(command)
    }

    /// Traces a running process and its descendants.
    pub fn attach(&self, node: &str, process: i32) {
        let node = node.to_owned();
        self.ask(move |inspector| inspector.attach(&node, process));
    }

    /// The children that have ended.
    pub fn reap(&self) -> Vec<(Pid, ExitStatus)> {
        self.ask(|inspector| {
            inspector.catch_up(None);
            std::mem::take(&mut inspector.ended)
        })
    }

    /// Call it when the orchestrator has entered that phase, in which other rules apply.
    pub fn begin_workload(&self, study: Option<Study>) {
        self.send(move |inspector| {
            inspector.rearm();
            inspector.course = study.map(Course::new).unwrap_or_default();
        });
    }

    /// Ends priorities and the study. Threads are still followed.
    pub fn calm(&self) {
        self.send(Inspector::calm);
    }

    /// Whether no process of this pid namespace can go on within `horizon`. Call it while nothing is held.
    pub fn deadlock(&self, horizon: Duration) -> Option<Deadlock> {
        self.ask(move |inspector| inspector.deadlock(horizon))
    }

    /// Makes way for a debugger, or for a sanitizer that stops threads. Returns whether `thread` was
    /// traced, and with `waits` not before it is free.
    pub fn let_go(&self, thread: i32, waits: bool) -> bool {
        let is_traced = self.ask(move |inspector| inspector.let_go(thread));
        self.wait_while(move |inspector| waits && inspector.family.threads.contains_key(&thread));
        is_traced
    }

    /// Lets every thread go as it was, and ends the tracer. Only with `describes` are places put in words.
    pub fn finish(&self, describes: bool) -> Findings {
        self.ask(Inspector::let_all_go);
        self.wait_while(|inspector| {
            inspector.family.threads.values().any(|thread| thread.life != Life::Ending)
        });
        self.ask(move |inspector| {
            inspector.is_finished = true;
            inspector.findings.warnings.extend(inspector.points.warnings());
            // A breakpoint that is hit while the signal is blocked takes the program's handler away.
            if inspector.uses_traps && !std::mem::take(&mut inspector.findings.programs).is_empty() {
                inspector.warn("the program handles SIGTRAP, so the search only stalls its threads");
            }
            inspector.findings.trace = std::mem::take(&mut inspector.course).into_trace();
            inspector.findings.places = if describes { inspector.points.describe() } else { BTreeMap::new() };
            std::mem::take(&mut inspector.findings)
        })
    }

    fn wait_while(&self, condition: impl Fn(&mut Inspector) -> bool + Clone + Send + 'static) {
        let deadline = Instant::now() + PATIENCE;
        while self.ask(condition.clone()) && Instant::now() < deadline {
            thread::sleep(POLL_INTERVAL);
        }
    }

    fn send(&self, errand: impl FnOnce(&mut Inspector) + Send + 'static) {
        let _ = self.errands.send(Box::new(errand));
        self.alarm.set(Some(Duration::ZERO));
    }

    /// A tracer that has finished gives the default.
    fn ask<T: Default + Send + 'static>(
        &self,
        question: impl FnOnce(&mut Inspector) -> T + Send + 'static,
    ) -> T {
        let (answer, answered) = crossbeam_channel::bounded(1);
        self.send(move |inspector| drop(answer.send(question(inspector))));
        answered.recv().unwrap_or_default()
    }
}

impl Inspector {
    fn new(tracer: Tracer, orchestrator: Arc<dyn Orchestrator>) -> Self {
        Self {
            tracer,
            points: Points::default(),
            orchestrator,
            family: Family::default(),
            library: Library::default(),
            looks: Looks::default(),
            ranks: None,
            course: Course::default(),
            ended: Vec::new(),
            findings: Findings {
                warnings: lacks().into_iter().map(Into::into).collect(),
                ..Findings::default()
            },
            uses_traps: false,
            is_finished: false,
        }
    }

    /// When the thread ends, the kernel lets go of all that it still traces.
    fn run(mut self, inbox: &Receiver<Errand>) {
        // Carrying on without the tracer would blame the program for hanging.
        let _guard = AbortOnPanic;
        // `None` if the alarm may have been set by another.
        let mut alarm = None;
        while !self.is_finished {
            let next = self.look();
            if alarm.replace(next) != Some(next) {
                self.tracer.alarm.set(next.map(|time| time.saturating_duration_since(Instant::now())));
            }
            let errand = match inbox.try_recv() {
                Ok(errand) => Some(errand),
                Err(_) if self.family.is_empty() && !self.family.may_have_orphans => inbox.recv().ok(),
                Err(_) if self.family.is_empty() => {
                    self.catch_up(None);
                    inbox.recv_timeout(ORPHAN_INTERVAL).ok()
                }
                Err(_) => match ptrace::peek(true) {
                    Ok(first) if self.catch_up(first) => continue,
                    Err(Errno::EINTR) => None,
                    _ => inbox.recv_timeout(POLL_INTERVAL).ok(),
                },
            };
            errand.into_iter().for_each(|errand| errand(&mut self));
            alarm = None;
        }
    }

    /// Handles the reports that are there now, and returns whether there were any. All are taken first, or
    /// the threads that the kernel lists first could keep the others waiting.
    fn catch_up(&mut self, first: Option<i32>) -> bool {
        let mut reports = Vec::new();
        let no_spawn = self.tracer.spawning.try_lock();
        for thread in first.into_iter().chain(std::iter::from_fn(|| ptrace::peek(false).ok()?)) {
            if no_spawn.is_none() && !self.family.threads.contains_key(&thread) {
                break;
            }
            reports.extend(ptrace::take(thread).map(|status| (thread, status)));
        }
        drop(no_spawn);
        reports.iter().for_each(|(thread, status)| self.handle(*thread, *status));
        !reports.is_empty()
    }

    fn warn(&mut self, warning: impl Into<String>) {
        self.findings.warnings.insert(warning.into());
    }
}

struct AbortOnPanic;

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            std::process::exit(2);
        }
    }
}
