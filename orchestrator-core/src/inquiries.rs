//! The events that have been sent to an orchestrator in another process, and wait for its answers.

use parking_lot::{Mutex, MutexGuard};

use crate::orchestrator::Waiting;
use crate::words::count;
use crate::{Answer, Detail, Event, Op, Outcome, Report, Slot, Tally, Ticket};

#[derive(Default)]
pub struct Inquiries(Mutex<State>);

#[derive(Default)]
struct State {
    waiting: Waiting,
    last_ticket: Ticket,
    /// The [`Op::Idle`] that is on its way. Waiting for a slow link looks idle, so more would clog it for good.
    idle: Option<Ticket>,
    tally: Tally,
    calm: bool,
}

impl Inquiries {
    /// `send` is called in the order of the tickets, and not at all once calm.
    pub fn ask(&self, event: &Event<'_>, send: impl FnOnce(Ticket)) -> Answer<'_> {
        let mut state = self.0.lock();
        if state.calm || (event.op == Op::Idle && state.idle.is_some()) {
            return Answer::Now(Outcome::Proceed);
        }
        if !matches!(event.detail, Detail::Done { .. }) {
            state.tally.count_event(event.op.layer());
        }
        state.last_ticket += 1;
        let ticket = state.last_ticket;
        if event.op == Op::Idle {
            state.idle = Some(ticket);
        }
        send(ticket);
        Answer::Later(Slot::new(MutexGuard::map(state, |state| &mut state.waiting), ticket))
    }

    pub fn answer(&self, ticket: Ticket, outcome: Outcome, held: bool) {
        let mut state = self.0.lock();
        state.idle.take_if(|idle| *idle == ticket);
        if let Some(resume) = state.waiting.remove(&ticket) {
            state.tally.held += u64::from(held);
            state.tally.count_outcome(&outcome);
            drop(state);
            resume(outcome);
        }
    }

    pub fn calm(&self) {
        self.release_all(|_| ());
    }

    pub fn is_calm(&self) -> bool {
        self.0.lock().calm
    }

    /// Lets everything pass, and says why. `cause` continues "the orchestrator".
    pub fn give_up(&self, place: &str, cause: &str) {
        self.release_all(|released| {
            let released = count(released as u64, "held event");
            log::warn!("the orchestrator at {place} {cause}: released {released}; nothing more is disturbed");
        });
    }

    /// Only once. `announce` comes first, since a release may let this process end.
    fn release_all(&self, announce: impl FnOnce(usize)) {
        let mut state = self.0.lock();
        if std::mem::replace(&mut state.calm, true) {
            return;
        }
        let mut waiting: Vec<_> = state.waiting.drain().collect();
        announce(waiting.len());
        drop(state);
        waiting.sort_by_key(|(ticket, _)| *ticket);
        waiting.into_iter().for_each(|(_, resume)| resume(Outcome::Proceed));
    }

    pub fn report(&self) -> Report {
        Report { tally: self.0.lock().tally, ..Report::default() }
    }
}
