//! What a search, a replay and a shrinking have in common.

use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use history::Verdict;
use orchestrator_core::Layer;
use sandbox::privileges::{self, Ability};

use crate::run::{Job, Outcome};
use crate::trials::Runner;
use crate::{CommandLine, Interrupt, Scenario};

/// Without a timeout, a run whose length is unknown gets this long.
const FIRST_TIMEOUT: Duration = Duration::from_secs(600);
/// Runs that mostly wait still need memory, and a core at short notice.
const MOST_JOBS_PER_CORE: usize = 2;

/// Checks the scenario and the machine, and returns the scenario with a timeout.
pub(crate) fn admit(scenario: &Scenario) -> Result<Scenario> {
    scenario.validate()?;
    let needed = [
        (Ability::Namespaces, true),
        (Ability::Files, scenario.inspects(Layer::Fs)),
        (Ability::Network, !scenario.host_network),
    ];
    privileges::require(&Vec::from_iter(
        needed.into_iter().filter_map(|(ability, needed)| needed.then_some(ability)),
    ))?;
    let mut scenario = scenario.clone();
    scenario.set_timeout(scenario.timeout().unwrap_or(FIRST_TIMEOUT));
    Ok(scenario)
}

pub(crate) fn build(scenario: &Scenario, interrupt: &Interrupt) -> Result<()> {
    let Some(script) = scenario.build.clone().filter(|_| !scenario.is_built) else { return Ok(()) };
    let (verdict, output) = run_build(CommandLine::Shell(script), &scenario.folder, None, interrupt);
    if let Some(reason) = verdict.as_ref().and_then(Verdict::reason) {
        bail!("{reason}\n{}", output.trim_end());
    }
    Ok(())
}

/// A build is a run too, so that it ends with nmz, but on the host's network and unwatched. Returns its output, and a
/// verdict unless it was interrupted.
pub fn run_build(
    command: CommandLine,
    folder: &Path,
    timeout: Option<Duration>,
    interrupt: &Interrupt,
) -> (Option<Verdict>, String) {
    let mut scenario = Scenario::bare(command, folder.to_owned());
    (scenario.host_network, scenario.only) = (true, Some(Vec::new()));
    timeout.into_iter().for_each(|timeout| scenario.set_timeout(timeout));
    let mut outcome = Runner::new(interrupt).perform(&Job::new(scenario, 0));
    if let Some(Verdict::Failed(reason)) = &mut outcome.verdict {
        *reason = reason.replacen("workload", "build", 1);
    }
    let output = outcome.witness().map(|log| log.text).unwrap_or_default();
    (outcome.verdict, output)
}

/// How many runs like this one the cores can take side by side.
pub(crate) fn jobs_that_fit(sample: &Outcome) -> usize {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let fitting = cores as f64 * sample.length.div_duration_f64(sample.cpu);
    // Setting up is not in the length, so a very short run would seem to need many cores.
    let floor = if sample.cpu < Duration::from_millis(100) { cores } else { 1 };
    (fitting.round() as usize).clamp(floor, cores * MOST_JOBS_PER_CORE)
}
