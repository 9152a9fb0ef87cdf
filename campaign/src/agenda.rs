//! What disturbs each run of a campaign.

use orchestrator_core::policy::{Choice, FaultPlanner, Planner};
use orchestrator_core::{Dice, Fault, Layer, Op, Rule, Trigger};

use crate::Scenario;
use crate::run::{Job, Outcome};

/// Where timing can matter, one run in this many has holds as well as its fault.
const TIMING_EVERY: u64 = 3;

pub struct Agenda {
    /// `None` unless the policy is `auto`.
    timing: Option<Planner>,
    faults: FaultPlanner,
    /// The campaign is about what a check finds after a fault, in a program without messages.
    is_about_faults: bool,
    planned: u64,
}

impl Agenda {
    /// `first` is the undisturbed run.
    pub fn new(scenario: &Scenario, policy: Choice, seed: u64, first: &Outcome) -> Self {
        let (classes, allowed) = (&first.report.classes, scenario.allowed());
        let faults =
            FaultPlanner::new(classes, &first.sites, &allowed, |node| scenario.can_crash(node), seed);
        let is_about_faults = scenario.is_bare()
            && scenario.check.is_some()
            && scenario.faults.iter().any(|fault| *fault != Fault::Drop)
            && first.report.tally.events(Layer::Net) == 0;
        let timing = (policy == Choice::Auto).then(|| Planner::new(classes, first.length, allowed));
        Self { timing, faults, is_about_faults, planned: 0 }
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
        if let Some(timing) = &mut self.timing {
            job.policy = Choice::Dumb;
            if with_timing {
                job.scenario.rules.extend(timing.propose(job.seed));
            }
        }
    }
}
