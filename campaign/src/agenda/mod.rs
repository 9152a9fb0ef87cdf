//! What disturbs each run of a campaign.

mod auto;
mod unaimed;

use anyhow::Result;
use orchestrator_core::policy::{Cast, Choice, OutagePlanner, Plan, Strategy};
use orchestrator_core::{Op, Rule, Trigger};

use self::auto::Auto;
pub use self::auto::HOLD_BEFORE_CRASH;
use self::unaimed::Unaimed;
use crate::memory::Memory;
use crate::run::{Job, Outcome};
use crate::{Options, Scenario};

pub struct Agenda {
    /// `None` for the policies `dumb` and `custom`.
    planner: Option<Box<dyn Planning>>,
    /// How many rules the scenario has of its own.
    given: usize,
    memory: Memory,
}

trait Planning: Send {
    /// `next` comes with the run's seed and the campaign's policy.
    fn plan(&mut self, next: &mut Move, memory: &mut Memory);

    /// `story` has the planned rules and the decisions that fired.
    fn observe(&mut self, made: Move, story: Plan, outcome: &Outcome, memory: &mut Memory);

    /// Whether the next runs should wait for what the first study finds.
    fn awaits_study(&self) -> bool;

    /// Whether further runs could only repeat earlier ones.
    fn is_exhausted(&self) -> bool {
        false
    }

    /// Adds what it keeps to itself during a campaign.
    fn bequeath(&self, memory: &mut Memory);

    /// Takes in what other shards have added.
    fn catch_up(&mut self, memory: &Memory);
}

/// What was planned for a run.
pub struct Move {
    strategy: Option<Strategy>,
    /// For the events that no rule decides.
    policy: Choice,
    plan: Plan,
    faults: Vec<Rule>,
}

impl Agenda {
    /// `first` is the undisturbed run.
    pub fn new(scenario: &Scenario, options: &Options, first: &Outcome, mut memory: Memory) -> Result<Self> {
        let nodes = scenario.node_names();
        let servers = if scenario.is_bare() { first.servers.clone() } else { nodes.clone() };
        let cast = Cast { nodes, servers, client: scenario.client().to_owned() };
        let outages =
            OutagePlanner::new(&first.report.classes, first.workload_length, cast, &scenario.faults);
        let planner: Option<Box<dyn Planning>> = match options.policy {
            Choice::Dumb | Choice::Custom => None,
            Choice::Auto => Some(Box::new(Auto::new(scenario, options, first, outages, &mut memory)?)),
            policy => Some(Box::new(Unaimed::new(scenario, policy, first, outages, &memory))),
        };
        Ok(Self { planner, given: scenario.rules.len(), memory })
    }

    pub fn is_exhausted(&self) -> bool {
        self.planner.as_ref().is_some_and(|planner| planner.is_exhausted())
    }

    pub fn awaits_study(&self) -> bool {
        self.planner.as_ref().is_some_and(|planner| planner.awaits_study())
    }

    pub fn plan(&mut self, job: &mut Job) -> Move {
        let (plan, campaign_policy) = (Plan { seed: job.seed, ..Plan::default() }, job.policy);
        let mut next = Move { strategy: None, policy: job.policy, plan, faults: Vec::new() };
        self.planner.iter_mut().for_each(|planner| planner.plan(&mut next, &mut self.memory));
        (job.policy, job.seed, job.study) = (next.policy, next.plan.seed, next.plan.study);
        job.origin = next.strategy.map_or(campaign_policy.name(), Strategy::name).to_owned();
        if matches!(next.policy, Choice::Scatter(_))
            && !next.faults.is_empty()
            && next.strategy != Some(Strategy::Scatter)
        {
            job.origin += "+scatter";
        }

        let (scenario, rules) = (&mut job.scenario, || next.faults.iter().chain(&next.plan.rules));
        scenario.rules.extend(rules().cloned());
        // A bare command is cut off at the latest as it exits.
        if scenario.is_bare() && rules().all(|rule| rule.when.op != Some(Op::End)) {
            let at_end = Trigger { op: Some(Op::End), ..Trigger::default() };
            scenario.rules.extend(rules().find_map(Rule::as_crash).map(|crash| Rule::crash(at_end, crash)));
        }
        // The user's own rules mean the nodes that they name.
        if self.given == 0 {
            scenario.leader = next.plan.leader.clone();
        }
        next
    }

    pub fn observe(&mut self, made: Move, outcome: &Outcome) {
        let story = outcome.plan(made.plan.seed, self.given);
        let name = made.strategy.map_or(made.policy.name(), Strategy::name);
        log::debug!("{name} took {:?}: {}", outcome.length, Rule::list(&story.rules));
        if let Some(signature) = outcome.signature() {
            self.memory.note_failure(signature, story.clone());
        }
        if let Some(planner) = &mut self.planner {
            planner.observe(made, story, outcome, &mut self.memory);
        }
    }

    /// `None` if nothing can have been learnt.
    pub fn memory(&mut self) -> Option<Memory> {
        self.planner.as_ref()?.bequeath(&mut self.memory);
        Some(self.memory.clone())
    }

    /// `shared` is what the other shards know.
    pub fn absorb(&mut self, shared: Memory) {
        self.memory.absorb(shared);
        self.planner.iter_mut().for_each(|planner| planner.catch_up(&self.memory));
    }
}
