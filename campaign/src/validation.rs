//! What can be wrong with a scenario whose keys are each well-formed.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use inspector_app::Python;
use orchestrator_core::{Blow, Fault, Glob, Layer, Names, Rule, Strike};
use sandbox::MOST_HOSTS;

use crate::node::{CLIENT, Instance};
use crate::oracle::{Oracles, Vector};
use crate::script::Script;
use crate::{CommandLine, Scenario};

impl Scenario {
    /// Finds what is wrong between keys, once options have been applied.
    pub fn validate(&self) -> Result<()> {
        ensure!(
            self.workload != CommandLine::Arguments(Vec::new()),
            "`workload` is an empty list; name a program"
        );
        ensure!(self.timeout() != Some(Duration::ZERO), "the timeout must be more than zero");
        ensure!(self.idle.is_none_or(|idle| !idle.0.is_zero()), "`idle` must be more than zero");
        if let Some(layer) = self.only.iter().flatten().find(|layer| !Self::LAYERS.contains(layer)) {
            bail!(
                "`only` names `{layer}`, which is not a layer to inspect; choose from fs, net, proc and app"
            );
        }
        ensure!(
            self.is_bare() || !self.host_network,
            "nodes need hosts of their own, so they cannot use the host network"
        );

        if let Some(ports) = self.endpoints {
            ensure!(
                !self.host_network,
                "`endpoints` need the run's own network; on the machine's, use `nmz serve`"
            );
            ensure!(
                !ports.until_exits || ports.protobuf.is_some(),
                "`until_exits` needs a port for `protobuf`"
            );
        }

        if let Some(fault) = self.faults.iter().find(|fault| fault.is_crash()) {
            ensure!(
                !self.is_bare() || self.judges_leftovers(),
                "the fault `{fault}` cuts the command off, so something must judge what is left: add --check CMD"
            );
        }
        ensure!(
            self.inspects(Layer::Fs) || !self.faults.contains(&Fault::PowerLoss),
            "the fault `power-loss` needs files to be inspected; add fs to `only`"
        );
        ensure!(
            self.inspects(Layer::Net) || !self.faults.contains(&Fault::Partition),
            "the fault `partition` needs packets to be inspected; add net to `only`, and leave out --host-network"
        );
        ensure!(
            self.dirs.is_empty() || self.instances().count() <= 1 || !self.faults.contains(&Fault::PowerLoss),
            "several nodes share the folders in `dirs`, so no power cut can reach them; keep each node's data in $NMZ_DATA"
        );

        let mut names = HashSet::new();
        for Instance { name, .. } in self.instances() {
            ensure!(names.insert(name.clone()), "two nodes are called `{name}`; rename one");
            ensure!(names.len() < MOST_HOSTS, "a scenario can have at most {} nodes", MOST_HOSTS - 1);
        }
        for dir in &self.dirs {
            let real = self
                .folder
                .join(dir)
                .canonicalize()
                .with_context(|| format!("cannot use the folder {}", dir.display()))?;
            ensure!(real.is_dir(), "{} is not a folder", dir.display());
            ensure!(
                !std::env::temp_dir().canonicalize().is_ok_and(|temporary| temporary.starts_with(&real)),
                "{} cannot be copied for each run, because the copies are made inside it; name a folder below it",
                dir.display()
            );
        }
        if let Some(leader) = &self.leader {
            ensure!(
                self.siblings().iter().any(|nodes| nodes.contains(&leader.node)),
                "`leader` names `{}`, which is not one of several nodes made by `count`",
                leader.node
            );
        }
        if self.inspects(Layer::App) {
            self.java.iter().try_for_each(|java| java.validate(&self.folder)).context("`java`")?;
            self.python.iter().try_for_each(Python::validate).context("`python`")?;
        }
        Script::load(self)?;
        Oracles::load(self)?;
        self.vector.iter().try_for_each(Vector::validate)?;
        for (number, rule) in (1..).zip(&self.rules) {
            self.validate_rule(rule).with_context(|| format!("rule {number} ({rule})"))?;
        }
        Ok(())
    }

    fn validate_rule(&self, rule: &Rule) -> Result<()> {
        if let Some(fault) = rule.action.fault() {
            ensure!(self.faults.contains(&fault), "this fault is not allowed; add \"{fault}\" to `faults`");
            ensure!(
                self.boot_faults || !rule.when.boot,
                "a fault during start-up needs `boot_faults = true`"
            );
        }
        ensure!(
            self.inspects(Layer::Fs) || !rule.looks_at_unsynced(),
            "`while_unsynced` needs files to be inspected; add fs to `only`"
        );
        rule.triggers().flat_map(|trigger| &trigger.node).try_for_each(|node| self.validate_name(node))?;
        let mut receivers = rule.triggers().flat_map(|trigger| &trigger.to).filter(|_| !self.is_bare());
        receivers.try_for_each(|to| self.validate_name(to))?;
        let Some(strike) = rule.as_strike() else { return Ok(()) };
        if let (Blow::Crash(_) | Blow::Pause, None, Some(node)) = (&strike.blow, &strike.on, &rule.when.node)
        {
            self.validate_victim(node)?;
        }
        self.validate_strike(&strike)
    }

    pub(crate) fn validate_strike(&self, strike: &Strike) -> Result<()> {
        let Strike { blow, on, .. } = strike;
        let Blow::Partition { from, .. } = blow else {
            return on.iter().flat_map(Names::patterns).try_for_each(|name| self.validate_victim(name));
        };
        ensure!(self.inspects(Layer::Net), "a partition needs packets to be inspected");
        if self.is_bare() {
            ensure!(
                strike.needs_no_nodes(),
                "a bare command has no nodes to part, so name its processes, as in on = \"redis-server#2\""
            );
            return Ok(());
        }
        on.iter().chain(from).flat_map(Names::patterns).try_for_each(|name| self.validate_name(name))
    }

    pub(crate) fn validate_victim(&self, pattern: &Glob) -> Result<()> {
        self.validate_name(pattern)?;
        ensure!(
            self.node_names().iter().any(|name| pattern.matches(name)),
            "`{CLIENT}` only runs the workload: it has no disk or state, and cannot crash or pause"
        );
        Ok(())
    }

    fn validate_name(&self, pattern: &Glob) -> Result<()> {
        let senders = self.senders();
        ensure!(
            senders.iter().any(|name| pattern.matches(name)),
            "no node `{pattern}`; there are: {}",
            senders.join(", ")
        );
        Ok(())
    }
}
