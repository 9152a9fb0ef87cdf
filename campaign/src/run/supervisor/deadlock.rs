//! Ends a run whose workload can never finish, without waiting for the timeout.

use std::time::{Duration, Instant};

use nix::unistd::Pid;
use orchestrator_core::{Action, Rule};

use super::{Stop, Supervisor};
use crate::run::Failing;
use crate::run::Log;

const LOG: &str = "deadlock";
/// The pause between two looks is a quarter of the time gone by, within these bounds.
const PAUSE: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(500)];
/// How long a program gets to print its goroutines.
const DUMP_TIME: Duration = Duration::from_secs(2);

impl Supervisor<'_> {
    /// Returns once the workload has ended.
    pub(super) fn watch_for_deadlock(&mut self, workload: Pid) -> Result<(), Stop> {
        // Strikes and shell commands come from outside, and could free the program.
        let is_passive = |rule: &Rule| rule.as_strike().is_none() && !matches!(rule.action, Action::Shell(_));
        let is_left_alone = self.scenario.rules.iter().all(is_passive);
        let (Some(tracer), Some(timeout), true) =
            (self.stage.tracer.clone(), self.scenario.timeout(), is_left_alone)
        else {
            return Ok(());
        };
        let started = Instant::now();
        while !self.await_end(workload, (started.elapsed() / 4).clamp(PAUSE[0], PAUSE[1]))? {
            let horizon = timeout + self.core.disturbed();
            let is_calm = self.outages.is_empty() && !self.core.idle().is_zero();
            let Some(deadlock) = is_calm.then(|| tracer.deadlock(horizon)).flatten() else {
                continue;
            };
            if deadlock.is_dumping {
                self.await_end(workload, DUMP_TIME)?;
            }
            self.own_logs.push(Log::new(LOG, deadlock.lines.join("\n") + "\n"));
            return Err(Stop::Failed {
                reason: "workload deadlocked".to_owned(),
                witness: LOG.to_owned(),
                kind: Failing::Said,
            });
        }
        Ok(())
    }

    /// Returns whether it has ended.
    pub(super) fn await_end(&mut self, process: Pid, patience: Duration) -> Result<bool, Stop> {
        let limit = Instant::now() + patience;
        while self.awaited.get(&process) == Some(&None) {
            if Instant::now() >= limit {
                return Ok(false);
            }
            self.attend(Some(limit))?;
        }
        Ok(true)
    }
}
