//! Reports the threads of a process tree as one event, again and again, and schedules them as the
//! orchestrator answers. Each answer lasts only until the next scan, and all is put back at the end.

mod threads;
pub mod tree;

use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use orchestrator_core::{Detail, Event, Op, Orchestrator, Outcome};

use self::threads::Threads;

/// Scans start this close together, for the sake of short programs, and then spread out.
const FIRST_INTERVAL: Duration = Duration::from_millis(1);
const BUSY_INTERVAL: Duration = Duration::from_millis(50);
/// Scans that change nothing spread further. At the busy rate they took a fifth of a cluster's CPU time.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// The pause after a scan is at least this many times the scan's cost, however many threads there are.
const REST_FACTOR: u32 = 10;
/// Restoring is repeated for threads born meanwhile, which inherited a change.
const MOST_RESTORE_ROUNDS: usize = 8;

pub struct Config {
    pub node: String,
    /// Asked at each scan for processes to add to the tree. Those seen once stay in it.
    pub roots: Box<dyn FnMut() -> Vec<i32> + Send>,
    /// How many inspectors share the CPU time that may be reserved, which is half the machine.
    pub sharers: u32,
}

pub struct Scanner {
    /// Closing it ends the thread.
    stop: Sender<()>,
    thread: JoinHandle<Vec<String>>,
}

impl Scanner {
    /// Calls `on_end` when no thread is left to inspect.
    pub fn start(
        config: Config,
        orchestrator: Arc<dyn Orchestrator>,
        on_end: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        ensure!(
            Path::new("/proc/thread-self/children").exists(),
            "this kernel does not list children in /proc (CONFIG_PROC_CHILDREN), so threads cannot be found"
        );
        let (stop, stopped) = crossbeam_channel::bounded(0);
        Ok(Self { stop, thread: thread::spawn(move || inspect(config, &*orchestrator, &stopped, on_end)) })
    }

    /// Puts every thread back, and returns a line for each kind of change that was refused.
    pub fn finish(self) -> Vec<String> {
        drop(self.stop);
        self.thread.join().expect("the thread inspector panicked")
    }
}

fn inspect(
    mut config: Config,
    orchestrator: &dyn Orchestrator,
    stopped: &Receiver<()>,
    on_end: impl FnOnce(),
) -> Vec<String> {
    let cores = thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
    let millicores = cores * 500 / config.sharers;
    let mut threads = Threads::default();
    let mut interval = FIRST_INTERVAL;
    loop {
        let started = Instant::now();
        let found = threads.scan((config.roots)());
        if found == 0 {
            on_end();
            break;
        }
        let rest = (started.elapsed() * REST_FACTOR).min(IDLE_INTERVAL);
        let detail = Detail::ThreadSet { threads: u16::try_from(found).unwrap_or(u16::MAX), millicores };
        let (answer, answered) = crossbeam_channel::bounded(1);
        let event = Event { node: &config.node, op: Op::Threads, target: "", detail };
        orchestrator.submit(&event).then(move |outcome| drop(answer.send(outcome)));
        match answered.recv() {
            Ok(Outcome::Schedule(assigned)) => threads.apply(&assigned),
            _ => threads.apply(&[]),
        }
        interval = interval.min(if threads.is_meddling() { BUSY_INTERVAL } else { IDLE_INTERVAL });
        if stopped.recv_timeout(interval.max(rest)) != Err(RecvTimeoutError::Timeout) {
            break;
        }
        interval *= 2;
    }
    for _ in 0..MOST_RESTORE_ROUNDS {
        if !threads.is_meddling() {
            break;
        }
        threads.scan((config.roots)());
        threads.apply(&[]);
    }
    threads.refusals()
}
