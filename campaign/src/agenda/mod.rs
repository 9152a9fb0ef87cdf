//! What disturbs each run of a campaign.

mod auto;

use anyhow::Result;
use orchestrator_core::policy::{Cast, Choice, Greedy, Nemesis, OutagePlanner, Plan, RacePlanner, Strategy};
use orchestrator_core::{Dice, Op, Rule, Trigger};

use self::auto::Auto;
use crate::Scenario;
use crate::memory::Memory;
use crate::run::{Job, Outcome};

pub struct Agenda {
    planner: Planner,
    /// How many rules the scenario has of its own.
    given: usize,
    memory: Memory,
}

enum Planner {
    Auto(Box<Auto>),
    /// The policy decides within the run, and faults come at random times.
    Other {
        outages: OutagePlanner,
        nemesis: Nemesis,
        guide: Option<Box<Guide>>,
    },
    Dumb,
}

/// For the policies that need rules as well.
enum Guide {
    Ranks(RacePlanner),
    Orders(Greedy),
}

/// What was planned for a run.
#[derive(Default)]
pub struct Move {
    strategy: Option<Strategy>,
    policy: Option<Choice>,
    /// Faults that were added to it are not in it.
    plan: Plan,
    faults: Vec<Rule>,
}

impl Agenda {
    /// `first` is the undisturbed run. `auto` keeps to `strategies`.
    pub fn new(
        scenario: &Scenario,
        (policy, strategies): (Choice, &[Strategy]),
        seed: u64,
        first: &Outcome,
        mut memory: Memory,
    ) -> Result<Self> {
        let nodes = scenario.node_names();
        let servers = if scenario.is_bare() { first.servers.clone() } else { nodes.clone() };
        let cast = Cast { nodes: nodes.clone(), servers, client: scenario.client().to_owned() };
        let outages =
            OutagePlanner::new(&first.report.classes, first.workload_length, cast, &scenario.faults);
        let planner = match policy {
            Choice::Dumb => Planner::Dumb,
            Choice::Auto => {
                Planner::Auto(Auto::new(scenario, strategies, seed, first, outages, &mut memory)?.into())
            }
            _ => {
                let (boot, workload) = (first.boot_length, first.workload_length);
                let nemesis = Nemesis { allowed: scenario.allowed(), nodes, boot, workload };
                Planner::Other { outages, nemesis, guide: Guide::of(policy, first, &memory).map(Box::new) }
            }
        };
        Ok(Self { planner, given: scenario.rules.len(), memory })
    }

    /// Whether further runs could only repeat earlier ones.
    pub fn is_exhausted(&self) -> bool {
        matches!(&self.planner, Planner::Auto(auto) if auto.is_exhausted())
    }

    /// Whether the next runs should wait for what the first study finds.
    pub fn awaits_study(&self) -> bool {
        match &self.planner {
            Planner::Auto(auto) => auto.awaits_study(),
            Planner::Other { guide, .. } => {
                matches!(guide.as_deref(), Some(Guide::Ranks(races)) if races.awaits_study())
            }
            Planner::Dumb => false,
        }
    }

    pub fn plan(&mut self, job: &mut Job) -> Move {
        let mut next = Move { plan: Plan { seed: job.seed, ..Plan::default() }, ..Move::default() };
        match &mut self.planner {
            Planner::Auto(auto) => job.policy = auto.plan(&mut next, &mut self.memory),
            Planner::Other { outages, nemesis, guide } => {
                next.faults = nemesis.propose(outages, &mut Dice::new(!job.seed));
                match guide.as_deref_mut() {
                    Some(Guide::Ranks(races)) => {
                        (job.policy, next.plan) = (Choice::Dumb, races.propose(job.seed))
                    }
                    Some(Guide::Orders(greedy)) => next.plan.rules = greedy.propose(),
                    None => {}
                }
            }
            Planner::Dumb => {}
        }
        next.policy = Some(job.policy);
        let Job { scenario, .. } = job;
        let rules = || next.faults.iter().chain(&next.plan.rules);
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
        (job.seed, job.study) = (next.plan.seed, next.plan.study);
        next
    }

    pub fn observe(&mut self, made: Move, outcome: &Outcome) {
        let story = outcome.plan(made.plan.seed, self.given);
        log::debug!("{:?} took {:?}: {}", made.strategy, outcome.length, Rule::list(&story.rules));
        outcome
            .signature()
            .into_iter()
            .for_each(|signature| self.memory.note_failure(signature, story.clone()));
        match &mut self.planner {
            Planner::Auto(auto) => auto.observe(&made, story, outcome, &mut self.memory),
            Planner::Other { guide, .. } => match guide.as_deref_mut() {
                Some(Guide::Ranks(races)) => {
                    races.observe(&made.plan, outcome.length, outcome.lesson.as_ref())
                }
                Some(Guide::Orders(greedy)) => greedy.observe(made.plan.rules, &outcome.report.course),
                None => {}
            },
            Planner::Dumb => {}
        }
    }

    /// `None` if nothing can have been learnt.
    pub fn into_memory(mut self) -> Option<Memory> {
        match self.planner {
            Planner::Auto(auto) => self.memory.held = auto.held(),
            Planner::Other { guide, .. } => {
                if let Some(Guide::Orders(greedy)) = guide.map(|guide| *guide) {
                    self.memory.orders = greedy.orders;
                }
            }
            Planner::Dumb => return None,
        }
        Some(self.memory)
    }
}

impl Guide {
    fn of(policy: Choice, first: &Outcome, memory: &Memory) -> Option<Self> {
        match policy {
            Choice::Threads(policy) if policy.ranks() => {
                let races =
                    RacePlanner::new(&first.report.classes, &first.programs, first.length, Some(policy));
                (!races.is_empty()).then_some(Self::Ranks(races))
            }
            Choice::Greedy => {
                Some(Self::Orders(Greedy::new(memory.orders.clone(), &first.report.course, first.length)))
            }
            _ => None,
        }
    }
}
