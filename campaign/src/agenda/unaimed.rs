//! The policies other than `auto`, whose faults come at random times.

use orchestrator_core::Dice;
use orchestrator_core::policy::{Choice, Greedy, Nemesis, OutagePlanner, Plan, RacePlanner};

use super::{Move, Planning};
use crate::Scenario;
use crate::memory::Memory;
use crate::run::Outcome;

pub struct Unaimed {
    outages: OutagePlanner,
    nemesis: Nemesis,
    /// For a policy that ranks threads, if there are any.
    races: Option<RacePlanner>,
    greedy: Option<Greedy>,
}

impl Unaimed {
    pub fn new(
        scenario: &Scenario,
        policy: Choice,
        first: &Outcome,
        outages: OutagePlanner,
        memory: &Memory,
    ) -> Self {
        let (nodes, boot, workload) = (scenario.node_names(), first.boot_length, first.workload_length);
        let pct = if let Choice::Threads(policy) = policy { policy.ranks().then_some(policy) } else { None };
        let races = pct.map(|_| RacePlanner::new(&first.report.classes, &first.programs, first.length, pct));
        Self {
            outages,
            nemesis: Nemesis { allowed: scenario.allowed(), nodes, boot, workload },
            races: races.filter(|races| !races.is_empty()),
            greedy: (policy == Choice::Greedy)
                .then(|| Greedy::new(memory.orders.clone(), &first.report.course, first.length)),
        }
    }
}

impl Planning for Unaimed {
    fn plan(&mut self, next: &mut Move, _: &mut Memory) {
        next.faults = self.nemesis.propose(&self.outages, &mut Dice::new(!next.plan.seed));
        if let Some(races) = &mut self.races {
            (next.policy, next.plan) = (Choice::Dumb, races.propose(next.plan.seed));
        }
        next.plan.rules.extend(self.greedy.iter_mut().flat_map(Greedy::propose));
    }

    fn observe(&mut self, made: Move, _: Plan, outcome: &Outcome, _: &mut Memory) {
        if let Some(races) = &mut self.races {
            races.observe(&made.plan, outcome.length, outcome.lesson.as_ref());
        }
        if let Some(greedy) = &mut self.greedy {
            greedy.observe(made.plan.rules, &outcome.report.course);
        }
    }

    fn awaits_study(&self) -> bool {
        self.races.as_ref().is_some_and(RacePlanner::awaits_study)
    }

    fn catch_up(&mut self, memory: &Memory) {
        self.greedy.iter_mut().for_each(|greedy| greedy.catch_up(&memory.orders));
    }

    fn bequeath(&self, memory: &mut Memory) {
        if let Some(greedy) = &self.greedy {
            memory.orders = greedy.orders.clone();
        }
    }
}
