//! Where the events of all three protocols meet the orchestrator.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use anyhow::Result;
use orchestrator_core::{Answer, Detail, Event, Orchestrator, Outcome};
use parking_lot::Mutex;
use serde_json::Value;

use crate::protobuf::Roll;
use crate::rest::Mailboxes;
use crate::{Signal, Token};

/// Is given an event, when it arrived, and its action. It must be quick.
pub type Witness = Box<dyn Fn(&Value, SystemTime, &Value) + Send + Sync>;

#[derive(Default)]
pub struct Options {
    /// If there is one, every REST request must bear it.
    pub token: Option<Token>,
    /// While it is set, events pass unseen. `/control` sets and clears it.
    pub disabled: Arc<AtomicBool>,
    /// Called whenever every entity that has spoken protobuf has reported its exit. It must be quick.
    pub on_all_exited: Option<Box<dyn Fn() + Send + Sync>>,
    /// Called as each action is decided, also for those that no client waits for.
    pub witness: Option<Witness>,
}

pub struct Hub {
    pub orchestrator: Arc<dyn Orchestrator>,
    pub options: Options,
    pub mailboxes: Mailboxes,
    pub roll: Roll,
    /// The entities whose threads are not on their own scheduling.
    rescheduled: Mutex<HashSet<String>>,
    debts: Debt,
}

/// One clone lives for each answer that a client has yet to take.
pub type Debt = Arc<()>;

impl Hub {
    pub fn new(orchestrator: Arc<dyn Orchestrator>, options: Options) -> Self {
        let (mailboxes, roll, rescheduled, debts) = Default::default();
        Self { orchestrator, options, mailboxes, roll, rescheduled, debts }
    }

    pub fn owes(&self) -> bool {
        Arc::strong_count(&self.debts) > 1
    }

    /// Calls `deliver` with the action, now or on another thread, if the signal is one that gets an answer.
    pub fn decide(
        self: &Arc<Self>,
        signal: Signal,
        node: Option<&str>,
        deliver: impl FnOnce(Value, Debt) + Send + 'static,
    ) -> Result<()> {
        let arrival = SystemTime::now();
        let is_disabled = self.options.disabled.load(Ordering::Relaxed);
        let submit = |event: Event<'_>| {
            (!is_disabled).then(|| self.submit(&Event { node: node.unwrap_or(event.node), ..event }, &signal))
        };
        let answer = signal.translate(submit)?.flatten().unwrap_or(Answer::Now(Outcome::Proceed));
        let (hub, debt, held) = (Arc::clone(self), self.debts.clone(), matches!(answer, Answer::Later(_)));
        answer.then(move |outcome| {
            let action = signal.action(&hub.restoring(&signal, outcome), held);
            hub.options.witness.iter().for_each(|witness| witness(signal.json(), arrival, &action));
            if signal.is_answered() {
                deliver(action, debt);
            }
        });
        Ok(())
    }

    fn submit(&self, event: &Event<'_>, signal: &Signal) -> Answer<'_> {
        match self.orchestrator.submit(event) {
            // Namazu's inspectors never report an operation done, so it counts as done at once.
            Answer::Now(Outcome::ReportDone(ticket)) if !signal.is_native() => {
                self.orchestrator.submit(&Event { detail: Detail::Done { ticket }, ..*event })
            }
            answer => answer,
        }
    }

    /// Namazu's inspector puts no thread back by itself. An empty schedule tells it to.
    fn restoring(&self, signal: &Signal, outcome: Outcome) -> Outcome {
        if signal.is_thread_set() && !signal.is_native() {
            let mut rescheduled = self.rescheduled.lock();
            if matches!(outcome, Outcome::Schedule(_)) {
                rescheduled.insert(signal.entity().to_owned());
            } else if rescheduled.remove(signal.entity()) {
                return Outcome::Schedule(Vec::new());
            }
        }
        outcome
    }
}
