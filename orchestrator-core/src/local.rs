//! The scheduler with a real clock, in this process.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::orchestrator::Waiting;
use crate::{
    Answer, Decision, Event, Op, Orchestrator, Order, Outcome, Phase, Report, Scheduler, Slot, Ticket,
};

pub struct Local {
    shared: Arc<Shared>,
    give_order: Box<dyn Fn(Order) + Send + Sync>,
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
    /// Events wait while `give_order` runs, so it must be quick and must not submit one.
    pub fn start(scheduler: Scheduler, give_order: impl Fn(Order) + Send + Sync + 'static) -> Self {
        let state = Mutex::new(State { scheduler, waiting: Waiting::default(), dropped: false });
        let shared = Arc::new(Shared { state, changed: Condvar::new(), started: Instant::now() });
        let timer = Arc::clone(&shared);
        thread::spawn(move || timer.release_when_due());
        Self { shared, give_order: Box::new(give_order) }
    }

    /// What is held already stays held.
    pub fn enter(&self, phase: Phase) {
        self.shared.state.lock().scheduler.enter(phase);
    }

    /// Lets go of the event that waited for an [`Order`].
    pub fn release(&self, ticket: Ticket) {
        let mut state = self.shared.state.lock();
        state.scheduler.unhold(ticket, self.shared.started.elapsed());
        release(&mut state, ticket);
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

fn release(state: &mut MutexGuard<'_, State>, ticket: Ticket) {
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
        while let Some(order) = state.scheduler.pop_order() {
            (self.give_order)(order);
        }
        match decision {
            Decision::Now(outcome) => Answer::Now(outcome),
            Decision::Held(ticket) => {
                Answer::Later(Slot { waiting: MutexGuard::map(state, |state| &mut state.waiting), ticket })
            }
        }
    }

    fn watches(&self, node: &str, op: Op, target: &str) -> bool {
        self.shared.state.lock().scheduler.watches(node, op, target)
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
