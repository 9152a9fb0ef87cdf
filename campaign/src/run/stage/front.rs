//! An orchestrator that sees each event before another one does.

use std::sync::Arc;

use orchestrator_core::{Answer, Event, Op, Orchestrator, Outcome, Report};

pub(super) struct Front<F> {
    core: Arc<dyn Orchestrator>,
    intercept: F,
}

impl<F: Fn(&Event<'_>) -> Option<Outcome> + Send + Sync + 'static> Front<F> {
    /// An event for which `intercept` has an outcome goes no further.
    pub fn before(core: &Arc<dyn Orchestrator>, intercept: F) -> Arc<dyn Orchestrator> {
        Arc::new(Self { core: Arc::clone(core), intercept })
    }
}

impl<F: Fn(&Event<'_>) -> Option<Outcome> + Send + Sync> Orchestrator for Front<F> {
    fn submit(&self, event: &Event<'_>) -> Answer<'_> {
        (self.intercept)(event).map_or_else(|| self.core.submit(event), Answer::Now)
    }

    fn watches(&self, node: &str, op: Op, target: &str) -> bool {
        self.core.watches(node, op, target)
    }

    fn calm(&self) {
        self.core.calm();
    }

    fn seed(&self) -> u64 {
        self.core.seed()
    }

    fn report(&self) -> Report {
        self.core.report()
    }
}
