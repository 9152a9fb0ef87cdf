//! What disturbs each run of a campaign.

use orchestrator_core::policy::{Cast, Choice, FaultPlanner, OutagePlanner, Plan, Planner, RacePlanner};
use orchestrator_core::{Dice, Fault, Layer, Op, Rule, Trigger};

use crate::Scenario;
use crate::run::{Job, Outcome};

/// Where timing can matter, one run in this many has holds as well as its fault.
const TIMING_EVERY: u64 = 3;
/// Each kind of outage gets this many runs for one that has none.
const RUNS_PER_OUTAGE: u64 = 2;
/// Where there are also files or packets to hold, threads get one run with holds in this many.
const THREADS_EVERY: u64 = 2;
/// The same in a cluster, or where the code cannot be studied.
const STALLS_EVERY: u64 = 5;

pub struct Agenda {
    /// `None` unless the policy is `auto`.
    timing: Option<Planner>,
    /// `None` unless the policy is `auto` or ranks threads, and there are threads.
    races: Option<RacePlanner>,
    faults: FaultPlanner,
    outages: OutagePlanner,
    /// The campaign is about what a check finds after a fault, in a program without messages.
    is_about_faults: bool,
    /// How many runs were planned with an outage, and how many without.
    with_outage: u64,
    planned: u64,
    /// How many runs were planned with holds.
    timed: u64,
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
        let pct = if let Choice::Threads(policy) = policy { policy.ranks().then_some(policy) } else { None };
        let races = Some(RacePlanner::new(classes, &first.programs, first.length, pct))
            .filter(|races| !races.is_empty() && (timing.is_some() || pct.is_some()));
        Self { timing, races, faults, outages, is_about_faults, with_outage: 0, planned: 0, timed: 0 }
    }

    /// Whether further runs could only repeat earlier ones.
    pub fn is_exhausted(&self) -> bool {
        self.is_about_faults && self.timing.is_some() && self.faults.is_exhausted()
    }

    /// Whether the next runs should wait for what the first study finds.
    pub fn awaits_study(&self) -> bool {
        self.races.as_ref().is_some_and(RacePlanner::awaits_study)
    }

    pub fn observe(&mut self, plan: Option<&Plan>, outcome: &Outcome) {
        if let Some((races, plan)) = self.races.as_mut().zip(plan) {
            races.observe(plan, outcome.length, outcome.lesson.as_ref());
        }
        outcome.crashes.iter().for_each(|crash| self.faults.observe(crash.losses.fingerprint));
    }

    /// Returns what it plans for threads, if anything.
    pub fn plan(&mut self, job: &mut Job) -> Option<Plan> {
        if job.policy == Choice::Dumb {
            return None;
        }
        let is_outage_due = self.with_outage < (self.planned + 1) * self.outages.kinds() * RUNS_PER_OUTAGE;
        let with_timing = if is_outage_due { self.plan_outage(job) } else { self.plan_fault(job) };
        self.timed += u64::from(with_timing);
        let is_threads_turn = with_timing && self.is_threads_turn(job.scenario.is_bare());
        if let Some(races) = self.races.as_mut().filter(|_| is_threads_turn) {
            let plan = races.propose(job.seed);
            (job.policy, job.seed, job.study) = (Choice::Dumb, plan.seed, plan.study);
            job.scenario.rules.extend(plan.rules.iter().cloned());
            return Some(plan);
        }
        if let Some(timing) = &mut self.timing {
            job.policy = Choice::Dumb;
            if with_timing {
                job.scenario.rules.extend(timing.propose(job.seed));
            }
        }
        None
    }

    fn is_threads_turn(&self, is_bare: bool) -> bool {
        let can_aim = is_bare && self.races.as_ref().is_some_and(RacePlanner::can_aim);
        self.timing.as_ref().is_none_or(Planner::is_empty)
            || self.timed.is_multiple_of(if can_aim { THREADS_EVERY } else { STALLS_EVERY })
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
