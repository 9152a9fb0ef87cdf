//! The end of a run: whose fault a failure is, and what is reported.

use std::fs::File;
use std::io::Read;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use consistency::Judgement;
use history::Verdict;
use inspector_net::Links;
use inspector_proc::{Findings, Tracer};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{Signal, kill};
use nix::sys::time::TimeValLike;
use nix::unistd::Pid;
use orchestrator_core::policy::Lesson;
use orchestrator_core::{Orchestrator, Seen, Trail};

use super::{Message, Stop, Supervisor};
use crate::control::Account;
use crate::run::output::Output;
use crate::run::survey::Survey;
use crate::run::{FAULTS_LOG, Failing, JUDGING_TIME, Keeping, Log, Outcome, VIOLATION_LOG};

/// Of a history the start is kept, since evidence counts its lines.
const KEPT_OF_PASSED: u64 = 16 << 20;
const KEPT_OF_FAILED: u64 = 256 << 20;
const BRIEF_TRAIL: usize = 500;

impl Supervisor<'_> {
    pub(super) fn conclude(mut self, result: Result<(), Stop>) -> Result<Outcome> {
        let length = self.started.elapsed();
        self.calm();
        let servers = self.stage.links().map(Links::servers).unwrap_or_default();
        let trouble = self.stage.trouble(&mut self.warnings).or(self.mishap.take());
        let may_fail = result.is_err() || self.scenario.is_judged_afterwards();
        let findings = end_all_processes(self.stage.tracer.as_ref(), may_fail);
        self.warnings.extend(findings.warnings);
        let logs = Vec::from_iter(self.outputs.drain(..).map(Output::finish));
        let agents = self.stage.dismiss_agents();
        let covered = agents.covered();
        self.warnings.extend(agents.warnings);
        let result = agents
            .error
            .map_or(result, |error| Err(anyhow!(error).into()))
            .and_then(|()| self.ending.map_or(Ok(()), |status| self.judge_output(status, &logs)))
            .and_then(|()| self.judge_history());
        if self.job.teaches
            && result.is_ok()
            && self.scenario.vector.is_none()
            && !self.scenario.traces_python_unasked()
        {
            self.warnings.extend(agents.unmatched.iter().map(|pattern| unmatched(pattern)));
        }
        let mut own_logs = std::mem::take(&mut self.own_logs);
        match self.history_log(result.is_ok()) {
            Ok(log) => own_logs.push(log),
            Err(error) => self.warnings.push(format!("cannot keep $NMZ_HISTORY as operations.log: {error}")),
        }

        let (mut witness, mut failing) = (self.step.0, Failing::Said);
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
            (Err(Stop::Failed { reason, witness: log, kind }), None) => {
                (witness, failing) = (log, kind);
                Some(Verdict::Failed(reason))
            }
        };
        let lost = self.crashes.iter().flat_map(Account::lines).map(|line| line + "\n");
        own_logs.extend([Log::new("losses", lost.collect()), Log::new(FAULTS_LOG, self.timeline)]);
        let logs = logs.into_iter().chain(own_logs).filter(|log| !log.text.is_empty()).collect();
        let (report, mut warnings) = (self.core.report(), self.warnings);
        let has_passed = verdict == Some(Verdict::Passed);
        if report.unrecorded > 0 && !has_passed {
            let (kept, more) = (report.decisions.len(), report.unrecorded);
            warnings.push(format!(
                "a failure file has the policy's first {kept} decisions, and lacks {more} more"
            ));
        }
        let mut trail = self.core.take_trail().map(|trail| Trail { bands: self.bands, covered, ..trail });
        if has_passed && self.job.keeping == Keeping::Brief {
            trail.iter_mut().for_each(|trail| trail.abridge(BRIEF_TRAIL));
        }
        let Survey { sites, hasty, .. } = std::mem::take(&mut *self.survey.lock());
        Ok(Outcome {
            verdict,
            failing,
            witness: Some(witness),
            logs,
            report,
            trail,
            sites,
            hasty: hasty.into_iter().map(|(class, count)| Seen { class, count }).collect(),
            crashes: self.crashes,
            warnings,
            servers,
            programs: findings.programs.into_iter().collect(),
            lesson: findings.trace.as_ref().map(Lesson::of),
            places: findings.places,
            length,
            boot_length: self.boot_length,
            workload_length: self.workload_length.unwrap_or_default(),
            cpu: cpu_time()?,
            capture: None,
        })
    }

    /// A violation adds a log with its evidence.
    fn judge_history(&mut self) -> Result<(), Stop> {
        let Some(check) = self.scenario.history else { return Ok(()) };
        let (file, post) = (self.stage.history_file(), self.post.clone());
        thread::spawn(move || {
            post.send(Message::Judged(consistency::judge(check, &file, JUDGING_TIME))).is_ok()
        });
        let judgement = loop {
            match self.inbox.recv()? {
                Message::Judged(judgement) => break judgement,
                Message::Cancel => return Err(Stop::Cancelled),
                _ => {}
            }
        };
        let nothing = format!("$NMZ_HISTORY holds no successful read for `{}` to judge", check.name());
        match judgement.context("cannot judge the history (see operations.log)")? {
            Judgement::Holds { .. } => {}
            Judgement::Vacuous if !self.job.is_proven => {
                return Err(anyhow!(nothing).into());
            }
            Judgement::Vacuous => self.warnings.push(format!("in a disturbed run, {nothing}")),
            Judgement::Violated { reason, evidence } => {
                self.own_logs.push(Log::new(VIOLATION_LOG, evidence.join("\n") + "\n"));
                return Err(Stop::objected(VIOLATION_LOG, reason));
            }
        }
        Ok(())
    }

    fn history_log(&self, passed: bool) -> Result<Log> {
        let mut bytes = Vec::new();
        let limit = if passed { KEPT_OF_PASSED } else { KEPT_OF_FAILED };
        File::open(self.stage.history_file())?.take(limit).read_to_end(&mut bytes)?;
        Ok(Log::new("operations", String::from_utf8_lossy(&bytes).into_owned()))
    }
}

fn unmatched(pattern: &str) -> String {
    format!("`{pattern}` matches no code that an agent saw in an undisturbed run")
}

/// For process 1 of a pid namespace, -1 means the others in that namespace.
fn end_all_processes(tracer: Option<&Tracer>, describes: bool) -> Findings {
    assert_eq!(Pid::this().as_raw(), 1, "only the first process of a pid namespace may do this");
    let kill_all = || kill(Pid::from_raw(-1), Signal::SIGKILL).is_ok();
    kill_all();
    let findings = tracer.map(|tracer| tracer.finish(describes)).unwrap_or_default();
    while kill_all() && nix::sys::wait::wait() != Err(nix::Error::ECHILD) {
        sandbox::reap().for_each(drop);
    }
    findings
}

/// Of nmz and the program together.
fn cpu_time() -> Result<Duration> {
    let [own, children] = [getrusage(UsageWho::RUSAGE_SELF)?, getrusage(UsageWho::RUSAGE_CHILDREN)?];
    let total = own.user_time() + own.system_time() + children.user_time() + children.system_time();
    Ok(Duration::from_micros(total.num_microseconds() as u64))
}
