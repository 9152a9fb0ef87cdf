//! The course of a run: init, start-up, setup, workload, check.

use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use orchestrator_core::duration::brief;
use orchestrator_core::{Detail, Event, Op, Orchestrator, Phase};
use sandbox::Launcher;

use super::{Stop, Supervisor, require_success};
use crate::run::Failing;
use crate::run::output::Output;
use crate::{CommandLine, extension};

/// How long a node may take to exit after an I/O error, once a check has failed, or to have its expected fault.
const GIVING_UP: Duration = Duration::from_secs(2);
/// How long a timed outage may outlast the workload. What it sets off, such as a failover, takes time.
const AFTERMATH: Duration = Duration::from_secs(10);

impl Supervisor<'_> {
    pub(super) fn perform(&mut self) -> Result<(), Stop> {
        let (scenario, client) = (self.scenario, self.stage.client());
        self.boot()?;
        if let Some(setup) = &scenario.setup {
            self.run_step("setup", Launcher::shell(setup))?;
        }

        if !scenario.boot_faults {
            self.stage.sync_all();
        }
        self.workload_started = Some(Instant::now());
        self.core.enter(Phase::Workload);
        self.stage.tracer.iter().for_each(|tracer| tracer.begin_workload(self.job.study));
        let workload = match &scenario.vector {
            Some(vector) => self.start_vector(vector, command_of(&scenario.workload))?,
            None => self.start_step(client, "workload", command_of(&scenario.workload))?,
        };
        self.stage.scan_threads(client)?;
        self.step = ("workload".to_owned(), "workload did not finish".to_owned());
        let was_stopped = self.stop_when_over(workload)?;
        if !was_stopped {
            self.watch_for_deadlock(workload)?;
        }
        let status = self.await_exit(workload)?;
        if !self.is_left_to_check(status) {
            self.judge_exit(status, was_stopped)?;
        }
        self.workload_length = self.workload_started.map(|started| started.elapsed());
        self.wind_down()?;
        self.calm();
        self.await_collapse()?;

        if let Some(check) = &scenario.check {
            self.check(check)?;
        }
        self.judge_leftovers()?;
        self.reap()
    }

    /// A hold may have put off a node's expected fault.
    fn await_collapse(&mut self) -> Result<(), Stop> {
        let (limit, is_due) =
            (Instant::now() + GIVING_UP, self.oracles.fault.is_some() && !self.scenario.is_bare());
        while is_due && self.collapses.is_empty() && Instant::now() < limit {
            self.attend(Some(limit))?;
        }
        if is_due { self.await_nodes() } else { Ok(()) }
    }

    fn judge_exit(&mut self, status: ExitStatus, was_stopped: bool) -> Result<(), Stop> {
        self.ending = Some(status);
        if self.oracles.fault.is_some() {
            // A machine that has crashed may just fall silent.
            if !status.success() && (!was_stopped || self.collapses.is_empty()) {
                self.collapses.push(("workload".to_owned(), status));
            }
            return Ok(());
        }
        if was_stopped || self.scenario.vector.is_some() {
            Ok(())
        } else {
            require_success("workload", status)
        }
    }

    /// A node may still be giving up on an I/O error. The check is repeated once it is back.
    fn check(&mut self, script: &str) -> Result<(), Stop> {
        loop {
            let surrenders = self.surrenders;
            let result = self.run_step("check", Launcher::shell(script));
            let check_failed = matches!(&result, Err(Stop::Failed { witness, kind: Failing::Said, .. }) if witness == "check");
            if self.scenario.is_bare() || !check_failed {
                return result;
            }
            let limit = Instant::now() + GIVING_UP;
            while self.surrenders == surrenders && !self.excused.lock().is_empty() && Instant::now() < limit {
                self.attend(Some(limit))?;
            }
            if self.surrenders == surrenders {
                return result;
            }
            self.await_nodes()?;
        }
    }

    fn boot(&mut self) -> Result<(), Stop> {
        let instances: Vec<_> = self.scenario.instances().collect();
        let mut inits = Vec::new();
        for (place, instance) in instances.iter().enumerate() {
            if let Some(init) = &instance.node.init {
                let name = format!("{}.init", instance.name);
                inits.push((self.start_step(place, &name, Launcher::shell(init))?, name));
            }
        }
        for (init, name) in inits {
            self.finish_step(&name, init)?;
        }

        self.stage.sync_all();
        self.core.enter(Phase::Boot);
        let began = Instant::now();
        for place in 0..self.nodes.len() {
            self.start_node(place)?;
            self.stage.scan_threads(place)?;
        }
        self.await_nodes()?;
        self.boot_length = began.elapsed();
        // What start-up holds may outlast it, unless an undisturbed step comes next.
        if self.scenario.setup.is_some() {
            self.settle()?;
        }
        Ok(())
    }

    /// A bare command that was crashed, or that gave up on an I/O error, has done no wrong yet.
    fn is_left_to_check(&self, status: ExitStatus) -> bool {
        let (scenario, has_given_up) = (self.scenario, !status.success() && !self.excused.lock().is_empty());
        self.cut_off || (scenario.is_bare() && scenario.judges_leftovers() && has_given_up)
    }

    /// For a workload that does not end by itself. Returns whether it was stopped.
    fn stop_when_over(&mut self, workload: Pid) -> Result<bool, Stop> {
        let limit = self.scenario.idle.map(|idle| idle.0);
        let awaits_exits = self.scenario.endpoints.is_some_and(|ports| ports.until_exits);
        while (limit.is_some() || awaits_exits) && self.awaited.get(&workload) == Some(&None) {
            let left = limit.map(|limit| limit.saturating_sub(self.core.idle()));
            let cause = match limit.filter(|_| left == Some(Duration::ZERO)) {
                Some(limit) => format!("after no event for {}", brief(limit)),
                // The last entity may be the workload itself, whose status then counts.
                None if awaits_exits && self.have_all_exited && self.await_end(workload, GIVING_UP)? => break,
                None if awaits_exits && self.have_all_exited => "since every entity has exited".to_owned(),
                None => {
                    self.attend(left.map(|left| Instant::now() + left))?;
                    continue;
                }
            };
            self.note(format!("stop the workload, {cause}"));
            self.stage.halt(&[self.stage.client()], || ());
            return Ok(true);
        }
        Ok(false)
    }

    /// Lets outages run their course, and gives rules their chance to strike at the end.
    fn wind_down(&mut self) -> Result<(), Stop> {
        let limit = Instant::now() + AFTERMATH;
        while !self.scenario.is_bare() && self.has_timed_outage() && Instant::now() < limit {
            self.attend(Some(limit))?;
        }
        // A watcher must see the last lines and packets too.
        if extension::is_used(self.scenario) {
            self.outputs.iter().for_each(Output::catch_up);
            self.stage.catch_up_with_packets();
        }
        for (_, place) in self.stage.crashable() {
            self.core
                .submit(&Event { node: &place.name, op: Op::End, target: "", detail: Detail::End })
                .then(drop);
        }
        self.doubt_readiness();
        self.settle()
    }

    /// Ends all disturbance, so that an undisturbed step can follow.
    fn settle(&mut self) -> Result<(), Stop> {
        self.core.enter(Phase::Quiet);
        // No strike can come after these.
        for _ in 0..self.inbox.len() {
            self.attend(None)?;
        }
        self.core.calm();
        self.lift_where(|_| true);
        self.await_nodes()
    }
}

fn command_of(line: &CommandLine) -> Command {
    match line {
        CommandLine::Shell(script) => Launcher::shell(script),
        CommandLine::Arguments(arguments) => {
            let mut command = Command::new(&arguments[0]);
            command.args(&arguments[1..]);
            command
        }
    }
}
