//! Starting runs, and cancelling them.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use parking_lot::Mutex;

use crate::run::{self, Job, Layout, Outcome};
use crate::wire;

/// While a run is under way, this many more keepers clear their last away and prepare their next.
const SPARE_KEEPERS: usize = 2;

/// Cancels the runs under way and all later ones, from any thread.
#[derive(Clone, Default)]
pub struct Interrupt(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    raised: bool,
    /// The socket of each run, by its keeper's process id.
    running: HashMap<u32, UnixStream>,
    children: Vec<Weak<Mutex<State>>>,
}

impl Interrupt {
    pub fn raise(&self) {
        let mut state = self.0.lock();
        state.raised = true;
        for socket in state.running.values() {
            let _ = socket.shutdown(Shutdown::Write);
        }
        state.children.iter().filter_map(Weak::upgrade).for_each(|child| Self(child).raise());
    }

    /// One that is raised with this one, but does not raise it.
    pub fn child(&self) -> Self {
        let mut state = self.0.lock();
        let child = Self(Arc::new(Mutex::new(State { raised: state.raised, ..State::default() })));
        state.children.retain(|child| child.strong_count() > 0);
        state.children.push(Arc::downgrade(&child.0));
        child
    }

    pub fn is_raised(&self) -> bool {
        self.0.lock().raised
    }
}

/// Once it is dropped, nothing is left of its runs.
pub(crate) struct Runner<'a> {
    interrupt: &'a Interrupt,
    /// The one that has had the most time to prepare comes first.
    spares: Mutex<VecDeque<Berth>>,
}

/// A run's process that waits for its job.
struct Berth {
    layout: Layout,
    /// Whether it has been sent the layout.
    is_building: bool,
    socket: UnixStream,
    capture: Option<File>,
    /// Is dropped after the socket, without whose closing it would never end.
    keeper: Keeper,
}

struct Keeper {
    process: Child,
    orders: UnixStream,
}

impl<'a> Runner<'a> {
    pub fn new(interrupt: &'a Interrupt) -> Self {
        Self { interrupt, spares: Mutex::default() }
    }

    pub fn is_interrupted(&self) -> bool {
        self.interrupt.is_raised()
    }

    /// Returns once the run's commands are dead. Its namespaces and its folder go soon after.
    pub fn perform(&self, job: &Job) -> Outcome {
        self.try_perform(job).unwrap_or_else(|error| Outcome::error(&error))
    }

    fn try_perform(&self, job: &Job) -> Result<Outcome> {
        let layout = job.layout();
        let mut berth = self.take_berth(&layout).context("cannot start a run")?;
        berth.build();
        let outcome = self.converse(&berth, job).context("nmz's process for the run ended early")?;
        // If this fails, so will the start of another keeper, and that is reported.
        if let Ok(mut spare) = berth.keeper.prepare(layout) {
            // Copies of the user's folders may be large, and are made only for a run that takes place.
            if job.scenario.dirs.is_empty() {
                spare.build();
            }
            self.spares.lock().push_back(spare);
        }
        Ok(Outcome { capture: berth.capture, ..outcome })
    }

    fn take_berth(&self, layout: &Layout) -> Result<Berth> {
        let mut spares = self.spares.lock();
        spares.retain(|spare| spare.layout == *layout);
        while spares.len() <= SPARE_KEEPERS {
            spares.push_back(Keeper::start()?.prepare(layout.clone())?);
        }
        Ok(spares.pop_front().expect("there are spares"))
    }

    fn converse(&self, Berth { socket, keeper, .. }: &Berth, job: &Job) -> Result<Outcome> {
        let (interrupt, id) = (self.interrupt, keeper.process.id());
        // If the process could not be made, the answer says why.
        let _ = wire::send(socket, job);
        interrupt.0.lock().running.insert(id, socket.try_clone()?);
        if interrupt.is_raised() {
            interrupt.raise();
        }
        let outcome = wire::receive(socket);
        interrupt.0.lock().running.remove(&id);
        outcome
    }
}

impl Berth {
    fn build(&mut self) {
        if !std::mem::replace(&mut self.is_building, true) {
            let _ = wire::send(&self.socket, &self.layout);
        }
    }
}

impl Keeper {
    fn start() -> Result<Self> {
        let (orders, theirs) = UnixStream::pair()?;
        // Unlike its path, this link still leads to the running binary after a rebuild.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("nmz").arg(run::SUBCOMMAND).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        command.env_remove(history::Location::VARIABLE);
        Ok(Self { process: command.spawn()?, orders })
    }

    fn prepare(self, layout: Layout) -> Result<Berth> {
        let (socket, theirs) = UnixStream::pair()?;
        let capture =
            layout.captures.then(tempfile::tempfile).transpose().context("cannot make a temporary file")?;
        let files = [theirs.as_fd()].into_iter().chain(capture.as_ref().map(File::as_fd));
        wire::send_files(&self.orders, layout.scenario.host_network, files)?;
        Ok(Berth { layout, is_building: false, socket, capture, keeper: self })
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = self.orders.shutdown(Shutdown::Write);
        let _ = self.process.wait();
    }
}
