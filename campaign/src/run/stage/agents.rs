//! The function inspector of a run.

use std::sync::Arc;

use anyhow::Result;
use inspector_app::{Config, Findings, Inspector};

use super::Stage;

impl Stage<'_> {
    pub(super) fn prepare_agents(&mut self) -> Result<()> {
        let (java, python) = (self.scenario.java.as_ref(), self.scenario.python.as_ref());
        let config = Config { java, python, base: &self.scenario.folder, folder: self.scratch.join("agent") };
        let agents = Inspector::start(config, Arc::clone(&self.orchestrator))?;
        self.places.iter().try_for_each(|place| self.launcher.hand_over(&agents.serve(&place.name)?))?;
        self.agents = Some(agents);
        Ok(())
    }

    pub fn dismiss_agents(&mut self) -> Findings {
        self.agents.take().map(Inspector::finish).unwrap_or_default()
    }
}
