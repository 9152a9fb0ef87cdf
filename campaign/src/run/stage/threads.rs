//! The thread inspectors of a run.

use std::collections::HashSet;
use std::process::ExitStatus;
use std::sync::Arc;

use anyhow::Result;
use inspector_proc::{Config, Scanner, Tracer};
use nix::unistd::Pid;
use orchestrator_core::{Op, Rule};

use super::Stage;

impl Stage<'_> {
    /// Starts to scan the threads of a place, which must have a process by now.
    pub fn scan_threads(&mut self, place: usize) -> Result<()> {
        let here = self.places[place].clone();
        if self.tracer.is_none() || !self.orchestrator.watches(&here.name, Op::Threads, "") {
            return Ok(());
        }
        let (node, sharers) = (here.name.clone(), self.places.len() as u32);
        // Each process is looked at once, or the scans of many nodes would swamp the machine.
        let mut seen = HashSet::new();
        let roots = move || {
            let present = inspector_proc::own_children();
            let seen_before = std::mem::replace(&mut seen, present.iter().copied().collect());
            let is_new_here = |process: &i32| !seen_before.contains(process) && here.runs(*process);
            present.into_iter().filter(is_new_here).collect()
        };
        let config = Config { node, roots: Box::new(roots), sharers };
        self.scanners.push(Scanner::start(config, Arc::clone(&self.orchestrator), || ())?);
        Ok(())
    }

    /// Gives all threads their own scheduling back, and returns what the kernel refused.
    pub fn leave_threads(&mut self) -> Vec<String> {
        self.tracer.iter().for_each(Tracer::calm);
        self.scanners.drain(..).flat_map(Scanner::finish).collect()
    }

    /// The processes that have ended.
    pub fn reap(&self) -> Vec<(Pid, ExitStatus)> {
        self.tracer.as_ref().map_or_else(|| sandbox::reap().collect(), Tracer::reap)
    }
}

/// A held goroutine keeps its processor from the others, so Go gets spare ones, unless the user decides.
pub(super) fn go_processors(rules: &[Rule]) -> Option<(&'static str, String)> {
    const NAME: &str = "GOMAXPROCS";
    // The rules for goroutines name no thread.
    let holds = rules.iter().filter(|rule| rule.when.op == Some(Op::Reach) && rule.when.caller.is_none());
    let spare = Some(holds.count()).filter(|holds| *holds > 1 && std::env::var_os(NAME).is_none())?;
    Some((NAME, (std::thread::available_parallelism().ok()?.get() + spare).to_string()))
}
