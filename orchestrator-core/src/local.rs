//! The scheduler with a real clock, in this process.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::orchestrator::Waiting;
use crate::{Answer, Decision, Event, Orchestrator, Outcome, Phase, Report, Scheduler, Slot};

pub struct Local {
    shared: Arc<Shared>,
    start_command: Box<dyn Fn(String) + Send + Sync>,
}

struct Shared {
    state: Mutex<State>,
    /// Wakes the timer thread when the next deadline has moved.
    changed: Condvar,
    started: Instant,
}

struct State {
    scheduler: Scheduler,
    waiting: Waiting,
    dropped: bool,
}

impl Local {
    /// `start_command` is given each shell action. Events wait while it runs, so it must only hand
    /// the command on.
    pub fn start(scheduler: Scheduler, start_command: impl Fn(String) + Send + Sync + 'static) -> Self {
        let state = Mutex::new(State { scheduler, waiting: Waiting::default(), dropped: false });
        let shared = Arc::new(Shared { state, changed: Condvar::new(), started: Instant::now() });
        let timer = Arc::clone(&shared);
        thread::spawn(move || timer.release_when_due());
        Self { shared, start_command: Box::new(start_command) }
    }

    /// What is held already stays held.
    pub fn enter(&self, phase: Phase) {
        self.shared.state.lock().scheduler.enter(phase);
    }

    /// See [`Scheduler::disturbed`].
    pub fn disturbed(&self) -> Duration {
        let mut state = self.shared.state.lock();
        state.scheduler.disturbed(self.shared.started.elapsed())
    }
}

impl Shared {
    fn release_when_due(&self) {
        // The default slack would make each release 50 µs later. Failing to set it costs only that.
        let _ = nix::sys::prctl::set_timerslack(1);
        let mut state = self.state.lock();
        while !state.dropped {
            if let Some(ticket) = state.scheduler.pop_due(self.started.elapsed()) {
                release(&mut state, ticket);
            } else if let Some(deadline) = state.scheduler.next_deadline() {
                self.changed.wait_until(&mut state, self.started + deadline);
            } else {
                self.changed.wait(&mut state);
            }
        }
    }
}

fn release(state: &mut MutexGuard<'_, State>, ticket: u64) {
    if let Some(resume) = state.waiting.remove(&ticket) {
        MutexGuard::unlocked(state, || resume(Outcome::Proceed));
    }
}

impl Orchestrator for Local {
    fn submit(&self, event: &Event<'_>) -> Answer<'_> {
        let mut state = self.shared.state.lock();
        let deadline = state.scheduler.next_deadline();
        let decision = state.scheduler.decide(event, self.shared.started.elapsed());
        if state.scheduler.next_deadline() != deadline {
            self.shared.changed.notify_one();
        }
        while let Some(command) = state.scheduler.pop_command() {
            (self.start_command)(command);
        }
        match decision {
            Decision::Now(outcome) => Answer::Now(outcome),
            Decision::Held(ticket) => {
                Answer::Later(Slot { waiting: MutexGuard::map(state, |state| &mut state.waiting), ticket })
            }
        }
    }

    fn calm(&self) {
        let mut state = self.shared.state.lock();
        state.scheduler.enter(Phase::Quiet);
        while let Some(ticket) = state.scheduler.pop_early(self.shared.started.elapsed()) {
            release(&mut state, ticket);
        }
    }

    fn seed(&self) -> u64 {
        self.shared.state.lock().scheduler.seed()
    }

    fn report(&self) -> Report {
        self.shared.state.lock().scheduler.report()
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        self.calm();
        self.shared.state.lock().dropped = true;
        self.shared.changed.notify_one();
    }
}
