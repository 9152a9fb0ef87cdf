//! `auto` in a campaign: each run follows one strategy, and many with a fault have holds as well.

use std::time::Duration;

use anyhow::{Result, ensure};
use orchestrator_core::duration::Written;
use orchestrator_core::policy::{
    Choice, FaultPlanner, OutagePlanner, Plan, Planner, RacePlanner, Scatterer, Sequels, Strategy, Turns,
};
use orchestrator_core::{Dice, Fault, Layer, Leader, Names, Op, Report, Rule, ThreadPolicy};

use super::{Move, Planning};
use crate::memory::{Memory, fingerprint};
use crate::run::Outcome;
use crate::{Options, Scenario};

/// How many of the runs with a fault have holds as well. An outage needs the workload to keep its pace.
const MIXED_CHANCE: f64 = 0.7;
const MIXED_OUTAGE_CHANCE: f64 = 0.2;
/// How many of the runs for functions have a few long holds, and not many short ones.
const AIMED_CHANCE: f64 = 0.25;
/// While an event is held before a crash, other threads can promise what the crash then loses.
const HOLD_CHANCE: f64 = 0.8;
/// Long enough for a reply to leave. The longer one can outlast a periodic flush, which hides the loss.
pub const HOLD_BEFORE_CRASH: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(100)];

pub struct Auto {
    strategies: Vec<Strategy>,
    turns: Turns,
    /// The failures of earlier campaigns, which are tried first.
    reruns: Vec<Plan>,
    timing: Planner,
    scatterer: Scatterer,
    /// The same two for functions and lines, which are so many that they would crowd out the rest.
    function_timing: Planner,
    function_scatterer: Scatterer,
    races: RacePlanner,
    faults: FaultPlanner,
    outages: OutagePlanner,
    sequels: Sequels,
    leader: Option<Leader>,
    is_bare: bool,
    /// Replicas hide what one of them loses, and go wrong when they are parted.
    has_replicas: bool,
    /// Nice values are what is left where threads cannot be traced.
    can_only_nice: bool,
    /// `None` for a program of one thread.
    hold_before_crash: Option<Duration>,
    /// The campaign is about what a check finds after a fault, in a program without messages.
    is_about_faults: bool,
}

impl Auto {
    pub fn new(
        scenario: &Scenario,
        options @ Options { strategies, seed, .. }: &Options,
        first: &Outcome,
        outages: OutagePlanner,
        memory: &mut Memory,
    ) -> Result<Self> {
        let (classes, course, allowed) = (&first.report.classes, &first.report.course, scenario.allowed());
        let has = |op| classes.iter().any(|seen| seen.class.op == op);
        let mut faults =
            FaultPlanner::new(classes, &first.sites, &allowed, |node| scenario.can_crash(node), *seed);
        faults.postpone(|fault| memory.has_tried(fault));
        options
            .shard()
            .into_iter()
            .for_each(|shard| faults.put_last(|fault| !shard.owns(fingerprint(fault))));
        memory.yields.observe(None, course, first.cpu);
        let [shortest, longest] = HOLD_BEFORE_CRASH;
        let [of_functions, of_others] = &course.split_off_functions();
        let auto = Self {
            strategies: strategies.to_owned(),
            turns: Turns::default(),
            reruns: memory.failures.iter().map(|(_, plan)| plan.clone()).collect(),
            timing: Planner::new(of_others, &first.hasty, first.length, allowed.clone(), &memory.held),
            scatterer: Scatterer::new(of_others, first.length, &allowed.victims),
            function_timing: Planner::new(of_functions, &[], first.length, allowed.clone(), &memory.held),
            function_scatterer: Scatterer::new(of_functions, first.length, &allowed.victims),
            races: RacePlanner::new(classes, &first.programs, first.length, None),
            faults,
            sequels: Sequels::new(course, allowed),
            leader: first.report.leader.clone(),
            is_bare: scenario.is_bare(),
            has_replicas: course.has_replicas() || first.servers.len() > 1,
            can_only_nice: has(Op::Threads) && !has(Op::Exec),
            hold_before_crash: (!scenario.is_bare() || has(Op::Start)).then(|| {
                Duration::from_millis((first.workload_length / 4).clamp(shortest, longest).as_millis() as u64)
            }),
            is_about_faults: scenario.is_bare()
                && scenario.judges_leftovers()
                && scenario.faults.iter().any(|fault| fault.is_crash() || *fault == Fault::IoError)
                && outages.kinds() == 0
                && first.report.tally.events(Layer::Net) == 0,
            outages,
        };
        ensure!(
            strategies == Strategy::ALL || !auto.shares().is_empty(),
            "--strategy {} finds nothing to act on in this program, with the faults that are allowed",
            Names::from_iter(strategies)
        );
        Ok(auto)
    }

    /// Timing cannot matter to a program that has left the foreseen disk after each crash.
    fn is_only_about_disks(&self) -> bool {
        self.is_about_faults
            && self.faults.is_repeatable()
            && self.faults.has_work()
            && self.uses(Strategy::Disk)
    }

    fn uses(&self, strategy: Strategy) -> bool {
        self.strategies.contains(&strategy)
    }

    /// What each strategy gets before anything is known of its yield.
    fn shares(&self) -> Vec<(Strategy, f64)> {
        if self.is_only_about_disks() {
            return vec![(Strategy::Disk, 1.0)];
        }
        let threads = if self.is_bare && self.races.can_aim() { 4.0 } else { 0.5 };
        let (disk, outage) =
            if self.has_replicas { (1.0, 5.0) } else { (3.0, 1.0 + self.outages.kinds() as f64 / 2.0) };
        let shares = [
            (Strategy::Reply, disk, self.timing.can_crash_at_replies()),
            (Strategy::Disk, disk, self.faults.has_work()),
            (Strategy::Functions, 6.0, self.function_timing.can_hold()),
            (Strategy::Scatter, 3.0, self.timing.can_hold()),
            (Strategy::Outage, outage, self.outages.kinds() > 0),
            (Strategy::Packets, 1.0, self.timing.can_fault_packets()),
            (
                Strategy::Recovery,
                4.0 * self.sequels.promise_of_crash(),
                self.sequels.promise_of_crash() > 0.0,
            ),
            (Strategy::Hold, 1.0, self.timing.can_hold()),
            (Strategy::Threads, threads, !self.races.is_empty() || self.can_only_nice),
        ];
        let open = shares.into_iter().filter(|(strategy, _, is_open)| *is_open && self.uses(*strategy));
        open.map(|(strategy, share, _)| (strategy, share)).collect()
    }

    fn disk_fault(&mut self, dice: &mut Dice, memory: &mut Memory) -> Option<Rule> {
        let next = self.faults.next_on_agenda().inspect(|fault| memory.note_fault(fault));
        let fault = next.or_else(|| self.faults.any_crash(dice))?;
        let can_wait = fault.as_crash().is_some() && fault.when.op != Some(Op::End);
        Some(Rule {
            hold: self.hold_before_crash.filter(|_| can_wait && dice.chance(HOLD_CHANCE)).map(Written),
            ..fault
        })
    }
}

impl Planning for Auto {
    fn plan(&mut self, Move { strategy, policy, plan, faults }: &mut Move, memory: &mut Memory) {
        *policy = Choice::Dumb;
        if let Some(rerun) = self.reruns.pop() {
            return *plan = rerun;
        }
        (*strategy, plan.leader) = (self.turns.next(&self.shares(), &memory.yields), self.leader.clone());
        let (Some(strategy), dice) = (*strategy, &mut Dice::new(plan.seed)) else { return };
        match strategy {
            Strategy::Scatter => *policy = Choice::Scatter(self.scatterer.propose()),
            Strategy::Hold => plan.rules = self.timing.holds(dice),
            Strategy::Functions if dice.chance(AIMED_CHANCE) => plan.rules = self.function_timing.holds(dice),
            Strategy::Functions => *policy = Choice::Scatter(self.function_scatterer.propose()),
            Strategy::Threads if self.can_only_nice => *policy = Choice::Threads(ThreadPolicy::Mild),
            Strategy::Threads => *plan = self.races.propose(plan.seed),
            Strategy::Disk => faults.extend(self.disk_fault(dice, memory)),
            Strategy::Reply => faults.extend(self.timing.crash_at_reply(dice)),
            Strategy::Packets => *faults = self.timing.packet_faults(dice),
            Strategy::Outage => *faults = self.outages.propose(!plan.seed),
            Strategy::Recovery => *plan = self.sequels.crash(dice).unwrap_or_default(),
        }
        let mixed_chance = if strategy == Strategy::Outage { MIXED_OUTAGE_CHANCE } else { MIXED_CHANCE };
        if faults.is_empty() {
            // Without a crash, a bare command's check would have nothing to find.
            let needs_crash = self.is_about_faults && self.uses(Strategy::Disk);
            faults.extend(self.faults.any_crash(dice).filter(|_| needs_crash));
        } else if !self.is_only_about_disks() && self.uses(Strategy::Scatter) && dice.chance(mixed_chance) {
            *policy = Choice::Scatter(self.scatterer.propose());
        }
    }

    fn observe(&mut self, made: Move, story: Plan, outcome: &Outcome, memory: &mut Memory) {
        let Report { course, rules, decisions, .. } = &outcome.report;
        outcome.crashes.iter().for_each(|crash| self.faults.observe(crash.losses.fingerprint));
        match (made.strategy, made.policy) {
            // What threads touch is in no course, so they keep their share.
            (Some(Strategy::Threads), _) => {
                return self.races.observe(&made.plan, outcome.length, outcome.lesson.as_ref());
            }
            (Some(Strategy::Scatter), Choice::Scatter(scattering)) => {
                self.scatterer.observe(scattering, decisions.len(), outcome.length)
            }
            (Some(Strategy::Functions), Choice::Scatter(scattering)) => {
                self.function_scatterer.observe(scattering, decisions.len(), outcome.length)
            }
            _ => {}
        }
        memory.yields.observe(made.strategy, course, outcome.cpu);
        if !outcome.failed() {
            let crashes = rules.iter().filter(|fired| fired.times > 0 && fired.rule.as_crash().is_some());
            self.sequels.observe(story, course, crashes.map(|fired| fired.at).max());
        }
    }

    fn awaits_study(&self) -> bool {
        self.races.awaits_study()
    }

    fn is_exhausted(&self) -> bool {
        self.is_about_faults && self.faults.is_exhausted()
    }

    fn bequeath(&self, memory: &mut Memory) {
        memory.held = self.timing.held();
        memory.held.extend(self.function_timing.held());
    }

    fn catch_up(&mut self, memory: &Memory) {
        self.faults.put_last(|fault| memory.has_tried(fault));
        self.timing.catch_up(&memory.held);
        self.function_timing.catch_up(&memory.held);
    }
}
