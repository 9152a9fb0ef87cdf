//! The scheduler with a real clock, in this process.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::orchestrator::Waiting;
use crate::{
    Answer, Decision, Event, Op, Orchestrator, Order, Outcome, Phase, Report, Scheduler, Slot, Strike,
    Ticket, Trail,
};

/// A sleeping thread wakes up to about this late, so the end of a wait, at most a tenth, is spent awake.
const WAKE_UP: Duration = Duration::from_micros(250);

pub struct Local {
    shared: Arc<Shared>,
}

struct Shared {
    state: Mutex<State>,
    /// Wakes the timer thread when the next deadline has moved.
    changed: Condvar,
    started: Instant,
    give_order: Box<dyn Fn(Order) + Send + Sync>,
}

struct State {
    scheduler: Scheduler,
    waiting: Waiting,
    dropped: bool,
}

impl Local {
    /// Events wait while `give_order` runs, so it must be quick and must not submit one.
    pub fn start(scheduler: Scheduler, give_order: impl Fn(Order) + Send + Sync + 'static) -> Self {
        let shared = Arc::new(Shared {
            state: Mutex::new(State { scheduler, waiting: Waiting::default(), dropped: false }),
            changed: Condvar::new(),
            started: Instant::now(),
            give_order: Box::new(give_order),
        });
        let timer = Arc::clone(&shared);
        thread::spawn(move || timer.release_when_due());
        Self { shared }
    }

    /// For an orchestrator that has decided nothing yet.
    pub fn replace(&self, scheduler: Scheduler) {
        self.ask(|old, _| *old = scheduler);
    }

    /// What is held already stays held.
    pub fn enter(&self, phase: Phase) {
        self.ask(|scheduler, now| scheduler.enter(phase, now));
    }

    /// Lets go of a held event, or ends an outage.
    pub fn release(&self, ticket: Ticket) {
        let mut state = self.shared.state.lock();
        self.shared.drive(&mut state, |scheduler, now| scheduler.unhold(ticket, now));
        release(&mut state, ticket);
    }

    /// See [`Scheduler::admit`].
    pub fn admit(&self, strike: &Strike) -> Option<Ticket> {
        self.ask(|scheduler, now| scheduler.admit(strike, now))
    }

    /// See [`Scheduler::thaw`].
    pub fn thaw(&self) {
        self.ask(Scheduler::thaw);
    }

    /// See [`Scheduler::disturbed`].
    pub fn disturbed(&self) -> Duration {
        self.ask(Scheduler::disturbed)
    }

    /// See [`Scheduler::idle`].
    pub fn idle(&self) -> Duration {
        self.ask(Scheduler::idle)
    }

    /// In microseconds, on the clock of the trail.
    pub fn now(&self) -> u64 {
        self.shared.started.elapsed().as_micros() as u64
    }

    /// See [`Scheduler::take_trail`].
    pub fn take_trail(&self) -> Option<Trail> {
        self.ask(|scheduler, _| scheduler.take_trail())
    }

    fn ask<T>(&self, question: impl FnOnce(&mut Scheduler, Duration) -> T) -> T {
        self.shared.drive(&mut self.shared.state.lock(), question)
    }
}

impl Shared {
    /// Gives the scheduler the time, and passes on what comes of that.
    fn drive<T>(&self, state: &mut State, step: impl FnOnce(&mut Scheduler, Duration) -> T) -> T {
        let deadline = state.scheduler.next_deadline();
        let result = step(&mut state.scheduler, self.started.elapsed());
        // A timer that wakes too early only looks again.
        if state.scheduler.next_deadline().is_some_and(|next| deadline.is_none_or(|old| next < old)) {
            self.changed.notify_one();
        }
        while let Some(order) = state.scheduler.pop_order() {
            (self.give_order)(order);
        }
        result
    }

    fn release_when_due(&self) {
        // The default slack would make each release 50 µs later. Failing to set it costs only that.
        let _ = nix::sys::prctl::set_timerslack(1);
        let mut state = self.state.lock();
        while !state.dropped {
            if let Some(ticket) = self.drive(&mut state, Scheduler::pop_due) {
                release(&mut state, ticket);
            } else if let Some(deadline) = state.scheduler.next_deadline() {
                let awake = (deadline.saturating_sub(self.started.elapsed()) / 10).min(WAKE_UP);
                if self.changed.wait_until(&mut state, self.started + deadline - awake).timed_out() {
                    MutexGuard::unlocked(&mut state, || while self.started.elapsed() < deadline {});
                }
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
        match self.shared.drive(&mut state, |scheduler, now| scheduler.decide(event, now)) {
            Decision::Now(outcome) => Answer::Now(outcome),
            Decision::Held(ticket) => {
                Answer::Later(Slot::new(MutexGuard::map(state, |state| &mut state.waiting), ticket))
            }
        }
    }

    fn watches(&self, node: &str, op: Op, target: &str) -> bool {
        self.shared.state.lock().scheduler.watches(node, op, target)
    }

    fn places(&self) -> BTreeSet<String> {
        self.shared.state.lock().scheduler.places()
    }

    fn awaits(&self, event: &Event<'_>) -> bool {
        self.shared.state.lock().scheduler.awaits(event)
    }

    fn calm(&self) {
        self.enter(Phase::Quiet);
        let mut state = self.shared.state.lock();
        while let Some(ticket) = self.shared.drive(&mut state, Scheduler::pop_early) {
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
