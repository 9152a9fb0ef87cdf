//! `auto` in a campaign: each run follows one strategy, and many with a fault have holds as well.

use std::time::Duration;

use anyhow::{Result, ensure};
use orchestrator_core::duration::Written;
use orchestrator_core::policy::{
    Choice, FaultPlanner, Held, OutagePlanner, Plan, Planner, RacePlanner, Sequels, Strategy, Turns,
};
use orchestrator_core::{Dice, Fault, Layer, Leader, Names, Op, Rule, ThreadPolicy};

use super::Move;
use crate::Scenario;
use crate::memory::Memory;
use crate::run::Outcome;

/// How many of the runs with a fault have holds as well.
const MIXED_CHANCE: f64 = 0.7;
/// While an event is held before a crash, other threads can promise what the crash then loses.
const HOLD_CHANCE: f64 = 0.8;
const HOLD_BEFORE_CRASH: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(100)];

pub struct Auto {
    strategies: Vec<Strategy>,
    turns: Turns,
    /// The failures of earlier campaigns, which are tried first.
    reruns: Vec<Plan>,
    timing: Planner,
    races: RacePlanner,
    faults: FaultPlanner,
    outages: OutagePlanner,
    sequels: Sequels,
    leader: Option<Leader>,
    is_bare: bool,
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
        strategies: &[Strategy],
        seed: u64,
        first: &Outcome,
        outages: OutagePlanner,
        memory: &mut Memory,
    ) -> Result<Self> {
        let (classes, course, allowed) = (&first.report.classes, &first.report.course, scenario.allowed());
        let has = |op| classes.iter().any(|seen| seen.class.op == op);
        let mut faults =
            FaultPlanner::new(classes, &first.sites, &allowed, |node| scenario.can_crash(node), seed);
        faults.postpone(|fault| memory.has_tried(fault));
        memory.yields.observe(None, course, first.cpu);
        let [shortest, longest] = HOLD_BEFORE_CRASH;
        let auto = Self {
            strategies: strategies.to_owned(),
            turns: Turns::default(),
            reruns: memory.failures.iter().map(|(_, plan)| plan.clone()).collect(),
            timing: Planner::new(course, &first.hasty, first.length, allowed.clone(), &memory.held),
            races: RacePlanner::new(classes, &first.programs, first.length, None),
            faults,
            sequels: Sequels::new(course, allowed),
            leader: first.report.leader.clone(),
            is_bare: scenario.is_bare(),
            can_only_nice: has(Op::Threads) && !has(Op::Exec),
            hold_before_crash: (!scenario.is_bare() || has(Op::Start)).then(|| {
                Duration::from_millis((first.workload_length / 4).clamp(shortest, longest).as_millis() as u64)
            }),
            is_about_faults: scenario.is_bare()
                && scenario.check.is_some()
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

    pub fn is_exhausted(&self) -> bool {
        self.is_about_faults && self.faults.is_exhausted()
    }

    pub fn awaits_study(&self) -> bool {
        self.races.awaits_study()
    }

    pub fn held(&self) -> Held {
        self.timing.held()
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
        let shares = [
            (Strategy::Reply, 3.0, self.timing.can_crash_at_replies()),
            (Strategy::Disk, 3.0, self.faults.has_work()),
            (Strategy::Scatter, 3.0, self.timing.can_hold()),
            (Strategy::Outage, 1.0 + self.outages.kinds() as f64 / 2.0, self.outages.kinds() > 0),
            (Strategy::Packets, 1.0, self.timing.can_fault_packets()),
            (
                Strategy::Recovery,
                4.0 * self.sequels.promise_of_crash(),
                self.sequels.promise_of_crash() > 0.0,
            ),
            (Strategy::Sequel, 1.0, self.sequels.can_hold()),
            (Strategy::Hold, 1.0, self.timing.can_hold()),
            (Strategy::Slow, 0.3, self.timing.can_hold()),
            (Strategy::Threads, threads, !self.races.is_empty() || self.can_only_nice),
        ];
        let open = shares.into_iter().filter(|(strategy, _, is_open)| *is_open && self.uses(*strategy));
        open.map(|(strategy, share, _)| (strategy, share)).collect()
    }

    /// Returns the policy for the events that no rule decides.
    pub fn plan(&mut self, next: &mut Move, memory: &mut Memory) -> Choice {
        if let Some(rerun) = self.reruns.pop() {
            next.plan = rerun;
            return Choice::Dumb;
        }
        let (Move { strategy, plan, faults, .. }, mut policy) = (next, Choice::Dumb);
        let dice = &mut Dice::new(plan.seed);
        (*strategy, plan.leader) = (self.turns.next(&self.shares(), &memory.yields), self.leader.clone());
        match strategy {
            Some(Strategy::Scatter) => policy = Choice::Scatter(self.timing.scatter()),
            Some(Strategy::Hold) => plan.rules = self.timing.holds(dice),
            Some(Strategy::Slow) => plan.rules.extend(self.timing.latency(dice)),
            Some(Strategy::Threads) if self.can_only_nice => policy = Choice::Threads(ThreadPolicy::Mild),
            Some(Strategy::Threads) => *plan = self.races.propose(plan.seed),
            Some(Strategy::Disk) => faults.extend(self.disk_fault(dice, memory)),
            Some(Strategy::Reply) => faults.extend(self.timing.crash_at_reply(dice)),
            Some(Strategy::Packets) => *faults = self.timing.packet_faults(dice),
            Some(Strategy::Outage) => *faults = self.outages.propose(!plan.seed),
            Some(Strategy::Sequel) => {
                let hold = self.timing.hold_length(dice).max(self.timing.outlasting());
                *plan = self.sequels.holds(hold, dice).unwrap_or_else(|| plan.clone());
            }
            Some(Strategy::Recovery) => *plan = self.sequels.crash(dice).unwrap_or_else(|| plan.clone()),
            None => {}
        }
        // Without a crash, a bare command's check would have nothing to find.
        if self.is_about_faults && faults.is_empty() && *strategy != Some(Strategy::Sequel) {
            faults.extend(self.faults.any_crash(dice).filter(|_| self.uses(Strategy::Disk)));
        } else if !faults.is_empty()
            && !self.is_only_about_disks()
            && self.uses(Strategy::Scatter)
            && dice.chance(MIXED_CHANCE)
        {
            policy = Choice::Scatter(self.timing.scatter());
        }
        policy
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

    /// `story` has the rules that fired.
    pub fn observe(&mut self, made: &Move, story: Plan, outcome: &Outcome, memory: &mut Memory) {
        let course = &outcome.report.course;
        outcome.crashes.iter().for_each(|crash| self.faults.observe(crash.losses.fingerprint));
        if made.strategy == Some(Strategy::Threads) {
            // What threads touch is in no course, so they keep their share.
            return self.races.observe(&made.plan, outcome.length, outcome.lesson.as_ref());
        }
        if let (Some(Strategy::Scatter), Some(Choice::Scatter(scattering))) = (made.strategy, made.policy) {
            self.timing.observe(scattering, outcome.report.decisions.len(), outcome.length);
        }
        memory.yields.observe(made.strategy, course, outcome.cpu);
        if !outcome.failed() {
            self.sequels.observe(story, course);
        }
    }
}
