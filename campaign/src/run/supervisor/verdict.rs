//! The end of a run: whose fault a failure is, and what is reported.

use std::time::Duration;

use anyhow::Result;
use history::Verdict;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{Signal, kill};
use nix::sys::time::TimeValLike;
use nix::unistd::Pid;
use orchestrator_core::Orchestrator;

use super::{Stop, Supervisor};
use crate::control::Account;
use crate::run::output::Output;
use crate::run::{Log, Outcome};

impl Supervisor<'_> {
    pub(super) fn conclude(mut self, result: Result<(), Stop>) -> Result<Outcome> {
        let length = self.started.elapsed();
        self.calm();
        let trouble = self.stage.trouble().or(self.mishap.take());
        end_all_processes();

        let (mut witness, mut timed_out) = (self.step.0, false);
        let verdict = match (result, trouble) {
            (Ok(()), trouble) => {
                self.warnings.extend(trouble);
                Some(Verdict::Passed)
            }
            (Err(Stop::Cancelled), _) => None,
            (Err(Stop::Error(error)), _) => Some(Verdict::Error(format!("{error:#}"))),
            (Err(Stop::Failed { reason, .. }), Some(trouble)) => {
                Some(Verdict::Error(format!("{trouble} (then {reason})")))
            }
            (Err(Stop::Failed { reason, witness: log, timed_out: hung }), None) => {
                (witness, timed_out) = (log, hung);
                Some(Verdict::Failed(reason))
            }
        };
        let lost = self.crashes.iter().flat_map(Account::lines).map(|line| line + "\n");
        let losses = Log { name: "losses".to_owned(), text: lost.collect() };
        let logs = self.outputs.into_iter().map(Output::finish).chain([losses]);
        let logs = logs.filter(|log| !log.text.is_empty()).collect();
        let (report, warnings) = (self.core.report(), self.warnings);
        Ok(Outcome {
            verdict,
            timed_out,
            witness: Some(witness),
            logs,
            report,
            sites: std::mem::take(&mut self.survey.lock().sites),
            crashes: self.crashes,
            warnings,
            length,
            cpu: cpu_time()?,
        })
    }
}

/// For process 1 of a pid namespace, -1 means the others in that namespace.
fn end_all_processes() {
    assert_eq!(Pid::this().as_raw(), 1, "only the first process of a pid namespace may do this");
    while kill(Pid::from_raw(-1), Signal::SIGKILL).is_ok()
        && nix::sys::wait::wait() != Err(nix::Error::ECHILD)
    {
        sandbox::reap().for_each(drop);
    }
}

/// Of nmz and the program together.
fn cpu_time() -> Result<Duration> {
    let [own, children] = [getrusage(UsageWho::RUSAGE_SELF)?, getrusage(UsageWho::RUSAGE_CHILDREN)?];
    let total = own.user_time() + own.system_time() + children.user_time() + children.system_time();
    Ok(Duration::from_micros(total.num_microseconds() as u64))
}
