//! The user's own policy and watchers: compiled into a program of theirs, or in the scenario's script.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use orchestrator_core::policy::{Allowed, Choice};
use orchestrator_core::{Action, Event, Glob, Moment, Op, Policy, Rule, Trigger, Watcher};
use parking_lot::Mutex;

use crate::Scenario;
use crate::run::Job;
use crate::script::Script;

/// Each run is a process of its own, and calls these anew.
#[derive(Clone, Copy, Default)]
pub struct Extension {
    pub policy: Option<fn() -> Box<dyn Policy>>,
    pub watcher: Option<fn() -> Box<dyn Watcher>>,
}

static INSTALLED: OnceLock<Extension> = OnceLock::new();

impl Extension {
    /// Call it first in `main`, since the runs' processes are started from the same program.
    pub fn install(self) {
        assert!(INSTALLED.set(self).is_ok(), "a program has one extension");
    }

    fn installed() -> Self {
        INSTALLED.get().copied().unwrap_or_default()
    }
}

type Probe = dyn Fn(&str, &Glob) -> bool + Send + Sync;

/// What a run offers to the user's code.
#[derive(Clone)]
pub(crate) struct Hooks {
    pub is_unsynced: Arc<Probe>,
    /// The time spent in a script, which is not the program's.
    pub busy: Arc<Mutex<Duration>>,
    /// Ends the run as an error.
    pub complain: Arc<dyn Fn(anyhow::Error) + Send + Sync>,
}

impl Scenario {
    pub fn has_custom_policy(&self) -> Result<bool> {
        Ok(Extension::installed().policy.is_some()
            || Script::load(self)?.is_some_and(|script| script.decides()))
    }
}

pub(crate) fn is_used(scenario: &Scenario) -> bool {
    scenario.script.is_some() || INSTALLED.get().is_some()
}

type Watchers = Vec<Box<dyn Watcher>>;

pub(crate) fn build(job: &Job, hooks: &Hooks) -> Result<(Box<dyn Policy>, Watchers)> {
    let (Extension { policy, watcher }, allowed) = (Extension::installed(), job.scenario.allowed());
    let (scripted_policy, scripted_watcher) =
        Script::load(&job.scenario)?.map(|script| script.start(hooks)).transpose()?.unwrap_or_default();
    let watchers = watcher.map(|make| make()).into_iter().chain(scripted_watcher).collect();
    if job.policy != Choice::Custom {
        return Ok((job.policy.build(allowed), watchers));
    }
    let policy =
        scripted_policy.or_else(|| policy.map(|make| make())).context("there is no custom policy")?;
    Ok((Box::new(Checked { policy, allowed, hooks: hooks.clone() }), watchers))
}

/// Keeps the user's policy to what a machine could do, and to the faults that are allowed.
struct Checked {
    policy: Box<dyn Policy>,
    allowed: Allowed,
    hooks: Hooks,
}

impl Policy for Checked {
    fn decide(&mut self, event: &Event<'_>, moment: Moment<'_>) -> Action {
        let action = self.policy.decide(event, moment);
        let flaw = match action.fault() {
            _ if action.strikes() => "a policy cannot strike nodes or links; write a rule".to_owned(),
            _ if !action.applies_to(event.op) => "that does not fit the event".to_owned(),
            Some(fault) if !self.allowed.faults.contains(&fault) => format!("add \"{fault}\" to `faults`"),
            Some(_) if moment.boot && !self.allowed.during_boot => return Action::Accept,
            _ => return action,
        };
        let when =
            Trigger { node: Some(event.node.to_owned().into()), op: Some(event.op), ..Trigger::default() };
        let rule =
            Rule::new(Trigger { target: Some(event.target.to_owned()), ..when.only(moment.key.nth) }, action);
        (self.hooks.complain)(anyhow!("the policy wants to {rule}: {flaw}"));
        Action::Accept
    }

    fn disturbs(&self, op: Op) -> bool {
        self.policy.disturbs(op)
    }
}
