//! What disturbs each run of a campaign.

use orchestrator_core::policy::{Cast, Choice, FaultPlanner, OutagePlanner, Planner};
use orchestrator_core::{Dice, Fault, Layer, Op, Rule, Trigger};

use crate::Scenario;
use crate::run::{Job, Outcome};

/// Where timing can matter, one run in this many has holds as well as its fault.
const TIMING_EVERY: u64 = 3;
/// Each kind of outage gets this many runs for one that has none.
const RUNS_PER_OUTAGE: u64 = 2;

pub struct Agenda {
    /// `None` unless the policy is `auto`.
    timing: Option<Planner>,
    faults: FaultPlanner,
    outages: OutagePlanner,
    /// The campaign is about what a check finds after a fault, in a program without messages.
    is_about_faults: bool,
    /// How many runs were planned with an outage, and how many without.
    with_outage: u64,
    planned: u64,
}

impl Agenda {
    /// `first` is the undisturbed run.
    pub fn new(scenario: &Scenario, policy: Choice, seed: u64, first: &Outcome) -> Self {
        let (classes, allowed) = (&first.report.classes, scenario.allowed());
        let faults =
            FaultPlanner::new(classes, &first.sites, &allowed, |node| scenario.can_crash(node), seed);
        let nodes = scenario.node_names();
        let servers = if scenario.is_bare() { first.servers.clone() } else { nodes.clone() };
        let cast = Cast { nodes, servers, client: scenario.client().to_owned() };
        let outages = OutagePlanner::new(classes, first.workload_length, cast, &scenario.faults);
        let is_about_faults = scenario.is_bare()
            && scenario.check.is_some()
            && scenario.faults.iter().any(|fault| fault.is_crash() || *fault == Fault::IoError)
            && outages.kinds() == 0
            && first.report.tally.events(Layer::Net) == 0;
        let timing = (policy == Choice::Auto).then(|| Planner::new(classes, first.length, allowed));
        Self { timing, faults, outages, is_about_faults, with_outage: 0, planned: 0 }
    }

    /// Whether further runs could only repeat earlier ones.
    pub fn is_exhausted(&self) -> bool {
        self.is_about_faults && self.timing.is_some() && self.faults.is_exhausted()
    }

    pub fn observe(&mut self, outcome: &Outcome) {
        outcome.crashes.iter().for_each(|crash| self.faults.observe(crash.losses.fingerprint));
    }

    pub fn plan(&mut self, job: &mut Job) {
        if job.policy == Choice::Dumb {
            return;
        }
        let is_outage_due = self.with_outage < (self.planned + 1) * self.outages.kinds() * RUNS_PER_OUTAGE;
        let with_timing = if is_outage_due { self.plan_outage(job) } else { self.plan_fault(job) };
        if let Some(timing) = &mut self.timing {
            job.policy = Choice::Dumb;
            if with_timing {
                job.scenario.rules.extend(timing.propose(job.seed));
            }
        }
    }

    /// Returns whether the run should have holds as well.
    fn plan_outage(&mut self, job: &mut Job) -> bool {
        self.with_outage += 1;
        job.scenario.rules.extend(self.outages.propose(!job.seed));
        self.with_outage.is_multiple_of(TIMING_EVERY)
    }

    /// Like [`Self::plan_outage`], for one crash or failing operation.
    fn plan_fault(&mut self, job: &mut Job) -> bool {
        self.planned += 1;
        let timing_matters = !(self.is_about_faults && self.faults.is_repeatable());
        let on_agenda =
            self.timing.is_some() && !(timing_matters && self.planned.is_multiple_of(TIMING_EVERY));
        let next = on_agenda.then(|| self.faults.next_on_agenda()).flatten();
        let with_timing = next.is_none();
        let fault = next.or_else(|| self.faults.any_crash(&mut Dice::new(!job.seed)));

        if let Some(fault) = fault {
            // A bare command is cut off at the latest as it exits.
            let needs_backstop = job.scenario.is_bare() && fault.when.op != Some(Op::End);
            let at_end = Trigger { op: Some(Op::End), ..Trigger::default() };
            let backstop =
                fault.as_crash().filter(|_| needs_backstop).map(|crash| Rule::crash(at_end, crash));
            job.scenario.rules.push(fault);
            job.scenario.rules.extend(backstop);
        }
        with_timing
    }
}
