//! Shrinking as statistics.
//!
//! A plan fails with some probability, and so may the program by itself. To accept a smaller plan at its first
//! failure would soon throw the cause away. So each change faces a sequential test: does it fail about as often
//! as the plan so far, or clearly less? The rates that are reported come from runs that chose nothing.

use anyhow::Result;
use orchestrator_core::policy::Plan;
use orchestrator_core::words::count;
use orchestrator_core::{Course, Report, Rule};

use super::variants;
use crate::Rate;

/// An estimate ends at the first of these if no run has passed, and otherwise at the second.
const ESTIMATE: [Rate; 2] = [Rate { failed: 4, runs: 4 }, Rate { failed: 5, runs: 12 }];
/// A rate that is this far from the estimate calls for a new one.
const SURPRISE: f64 = 0.2;
/// A change is tested for keeping the second of these shares of the rate, against only the first.
const ROUGHLY: [f64; 2] = [0.33, 0.9];
const CLOSELY: [f64; 2] = [0.7, 0.97];
/// A plan that fails less often is strengthened, in up to so many steps.
const DEPENDABLE: f64 = 0.95;
const MOST_STRENGTHENINGS: usize = 4;
/// How much more often a plan must fail to be worth more rules, unless they make it dependable.
const PRICE_OF_RULES: f64 = 0.25;
/// Below this rate, to tell a slight loss from none would take too many runs.
const WORTH_SIMPLIFYING: f64 = 0.8;
/// If it fails this often by itself, the rules are needed only if they add that much.
const OFTEN: f64 = 0.25;
const CLEAR_GAIN: f64 = 0.3;
/// A test that is undecided after this many runs has failed.
const LONGEST_TEST: u64 = 120;
/// Of more rules, none is worth rewording.
const FEW_RULES: usize = 8;

/// Such runs go one at a time, as a replay's do. Load can make a race seem certain.
pub const CONFIRMING: &str = "confirming";

pub struct Trial {
    /// It failed, with the signature in question.
    pub recurred: bool,
    pub report: Report,
}

pub trait Trials {
    /// Makes one run, or several side by side unless it is to [confirm](CONFIRMING).
    fn run(&mut self, plan: &Plan, status: &str) -> Result<Vec<Trial>>;

    /// Whether it is time to confirm what has been reached.
    fn is_late(&self) -> bool;

    fn is_interrupted(&self) -> bool;
}

pub struct Reached {
    pub plan: Plan,
    pub with_rules: Rate,
    pub without: Rate,
    pub is_cut_short: bool,
}

/// A plan, its runs so far, and the report of the last that failed.
#[derive(Clone, Default)]
struct Tested {
    plan: Plan,
    rate: Rate,
    report: Report,
    /// Of the last that did not.
    passed: Course,
}

pub struct Shrinker<'a, T> {
    trials: &'a mut T,
    best: Tested,
    /// The plans that were best before.
    trail: Vec<Plan>,
    without: Rate,
}

impl<'a, T: Trials> Shrinker<'a, T> {
    /// The rates that it reports are of at least `runs` runs.
    pub fn run(trials: &'a mut T, plan: Plan, runs: u64) -> Result<Reached> {
        let best = Tested { plan: plan.clone(), ..Tested::default() };
        let mut shrinker = Self { trials, best, trail: Vec::new(), without: Rate::default() };
        shrinker.estimate()?;
        let bare = Plan { rules: Vec::new(), leader: None, ..plan };
        shrinker.without = shrinker.sample(bare.clone(), "without rules", |rate| rate.runs >= runs)?.rate;

        if shrinker.without.share() >= OFTEN
            && shrinker.confirm(2 * runs)?.share() < shrinker.without.share() + CLEAR_GAIN
        {
            let Self { without, trials, .. } = shrinker;
            let plan = if trials.is_interrupted() { shrinker.best.plan } else { bare };
            return Ok(Reached { plan, with_rules: without, without, is_cut_short: false });
        }
        shrinker.reduce()?;
        let with_rules = shrinker.polish(runs)?;
        let Self { trials, best: Tested { plan, rate, .. }, without, .. } = shrinker;
        let with_rules = if with_rules.runs == 0 { rate } else { with_rules };
        Ok(Reached { plan, with_rules, without, is_cut_short: trials.is_late() })
    }

    fn reduce(&mut self) -> Result<()> {
        loop {
            self.remove_rules()?;
            if self.best.plan.rules.len() < 2 || self.isolate_hold()? {
                return Ok(());
            }
            // Too high an estimate has made the tests too strict.
            let expected = self.best.rate.share();
            self.confirm(ESTIMATE[1].runs)?;
            if self.best.rate.share() > expected - SURPRISE / 2.0 {
                return Ok(());
            }
        }
    }

    /// Makes the plan dependable and then plain. Returns its confirmed rate.
    fn polish(&mut self, runs: u64) -> Result<Rate> {
        let mut rate = self.confirm(runs)?;
        for _ in 0..MOST_STRENGTHENINGS {
            let before = self.best.clone();
            if rate.share() >= DEPENDABLE || !self.strengthen()? {
                break;
            }
            let margin =
                if self.best.plan.rules.len() > before.plan.rules.len() { PRICE_OF_RULES } else { 0.0 };
            rate = self.keep_if_confirmed(before, rate, margin)?;
        }
        let before = self.best.clone();
        if rate.share() >= WORTH_SIMPLIFYING && self.simplify()? {
            rate = self.keep_if_confirmed(before, rate, 0.0)?;
        }
        Ok(rate)
    }

    /// Several rules may do no more than keep one event back for long.
    fn isolate_hold(&mut self) -> Result<bool> {
        for rule in Vec::from_iter(self.best.plan.rules.iter().take(FEW_RULES).filter_map(variants::longest))
        {
            if self.attempt(self.with(vec![rule]), self.rates(ROUGHLY))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Goes back to the plan `before` unless fresh runs beat its `rate` by `margin`. Returns the rate of the one kept.
    fn keep_if_confirmed(&mut self, before: Tested, rate: Rate, margin: f64) -> Result<Rate> {
        let confirmed = self.confirm(rate.runs)?;
        if confirmed.runs >= rate.runs
            && confirmed.share() >= (rate.share() + margin).min(DEPENDABLE.max(rate.share()))
        {
            return Ok(confirmed);
        }
        self.best = before;
        Ok(rate)
    }

    fn estimate(&mut self) -> Result<()> {
        let [flawless, other] = ESTIMATE;
        let is_enough = |Rate { failed, runs }| {
            let least = if failed == runs { flawless } else { other };
            runs >= LONGEST_TEST || (failed >= least.failed && runs >= least.runs)
        };
        let fresh = self.sample(self.best.plan.clone(), "measuring", is_enough)?;
        self.adopt(fresh);
        Ok(())
    }

    /// Takes fresh runs of the best plan for its rate.
    fn adopt(&mut self, fresh: Tested) {
        if fresh.rate.failed > 0 {
            self.best = fresh;
        } else {
            self.best.rate.runs += fresh.rate.runs;
        }
    }

    fn sample(&mut self, plan: Plan, status: &str, is_enough: impl Fn(Rate) -> bool) -> Result<Tested> {
        let mut tested = Tested { plan, ..Tested::default() };
        while !is_enough(tested.rate) && !self.trials.is_interrupted() {
            for Trial { recurred, report } in self.trials.run(&tested.plan, status)? {
                tested.rate.add(recurred);
                if recurred {
                    tested.report = report;
                } else {
                    tested.passed = report.course;
                }
            }
        }
        Ok(tested)
    }

    /// `None` unless it is shown to fail at the higher of two rates.
    fn test(&mut self, plan: Plan, rates: [f64; 2]) -> Result<Option<Tested>> {
        if self.trials.is_late() {
            return Ok(None);
        }
        let status = format!("{} left", count(self.best.plan.rules.len() as u64, "rule"));
        let tested =
            self.sample(plan, &status, |rate| rate.runs >= LONGEST_TEST || rate.is_high(rates).is_some())?;
        log::debug!("{:?} against {rates:.2?}: {}", tested.rate, Rule::list(&tested.plan.rules));
        Ok((tested.rate.is_high(rates) == Some(true)).then_some(tested))
    }

    /// These shares of the way from the rate without rules to that of the best plan.
    fn rates(&self, shares: [f64; 2]) -> [f64; 2] {
        let (floor, ceiling) = (self.without.share().min(0.9), self.best.rate.share());
        shares.map(|share| floor + share * (ceiling - floor).max(0.05))
    }

    fn attempt(&mut self, plan: Plan, rates: [f64; 2]) -> Result<bool> {
        let Some(tested) = self.test(plan, rates)? else { return Ok(false) };
        // The runs that got it accepted flatter it, and only say whether the old rate may still hold.
        let (rate, is_surprising) =
            (self.best.rate, (tested.rate.share() - self.best.rate.share()).abs() > SURPRISE);
        self.trail.push(std::mem::replace(&mut self.best, Tested { rate, ..tested }).plan);
        if is_surprising {
            self.estimate()?;
        }
        Ok(true)
    }

    fn with(&self, rules: Vec<Rule>) -> Plan {
        let Plan { seed, leader, .. } = &self.best.plan;
        Plan { seed: *seed, leader: leader.clone().filter(|_| !rules.is_empty()), rules, study: None }
    }

    fn keep_only(&mut self, keeps: impl Fn(usize, &Rule) -> bool) -> Result<bool> {
        let rules = self.best.plan.rules.iter().enumerate().filter(|(index, rule)| keeps(*index, rule));
        let rules = Vec::from_iter(rules.map(|(_, rule)| rule.clone()));
        // The runs without rules have been made.
        let is_known =
            rules.len() == self.best.plan.rules.len() || (rules.is_empty() && self.without.failed == 0);
        Ok(!is_known && self.attempt(self.with(rules), self.rates(ROUGHLY))?)
    }

    /// Removes halves, quarters and so on, and then single rules until none can go.
    fn remove_rules(&mut self) -> Result<()> {
        let fired = self.best.report.rules.clone();
        self.keep_only(|index, _| fired.get(index).is_none_or(|fired| fired.times > 0))?;
        self.keep_only(|_, _| false)?;
        self.keep_only(|_, rule| rule.action.fault().is_some())?;
        let (mut size, mut in_vain) = (self.best.plan.rules.len(), 0);
        while size > 0 && !self.trials.is_late() {
            size = size.min(self.best.plan.rules.len()).div_ceil(2).max(1);
            let (before, mut end) = (self.best.plan.rules.len(), self.best.plan.rules.len());
            // From the end, since a later rule often depends on what an earlier one did.
            while end > 0 {
                let start = end.saturating_sub(size);
                self.keep_only(|index, _| !(start..end).contains(&index))?;
                end = start;
            }
            in_vain = if size == 1 && self.best.plan.rules.len() == before { in_vain + 1 } else { 0 };
            // Where runs pass by chance, a rule that could go gets a second chance to.
            if in_vain > u32::from(self.best.rate.share() < DEPENDABLE) {
                break;
            }
        }
        Ok(())
    }

    fn replacing(&self, index: usize, rule: Rule) -> Plan {
        let mut plan = self.best.plan.clone();
        plan.rules[index] = rule;
        plan
    }

    /// Drops the details of faults that do not matter, and says of holds what they wait for.
    fn simplify(&mut self) -> Result<bool> {
        let changes = self.trail.len();
        for index in 0..Some(self.best.plan.rules.len()).filter(|rules| *rules <= FEW_RULES).unwrap_or(0) {
            for simplify in variants::SIMPLIFICATIONS {
                if let Some(simpler) =
                    simplify(&self.best.plan.rules[index]).filter(|rule| *rule != self.best.plan.rules[index])
                {
                    self.attempt(self.replacing(index, simpler), self.rates(CLOSELY))?;
                }
            }
            self.find_overtaker(index)?;
        }
        Ok(self.trail.len() > changes)
    }

    /// Finds by bisection the first event that has to happen while this rule holds its own.
    fn find_overtaker(&mut self, index: usize) -> Result<()> {
        let plans = variants::with_overtakers(&self.best.plan, &self.best.report, index);
        let (mut low, mut high) = (0, plans.len());
        while low < high {
            let middle = (low + high) / 2;
            match self.test(plans[middle].clone(), self.rates(ROUGHLY))? {
                Some(_) => high = middle,
                None => low = middle + 1,
            }
        }
        // The first may be a close race, and the next a safe one.
        for plan in plans.into_iter().skip(low).take(2) {
            if self.attempt(plan, self.rates(CLOSELY))? {
                break;
            }
        }
        Ok(())
    }

    fn confirm(&mut self, runs: u64) -> Result<Rate> {
        let fresh = self.sample(self.best.plan.clone(), CONFIRMING, |rate| rate.runs >= runs)?;
        let rate = fresh.rate;
        self.adopt(fresh);
        Ok(rate)
    }

    /// Takes the first variant that clearly fails more often, or an earlier plan that does.
    fn strengthen(&mut self) -> Result<bool> {
        let share = self.best.rate.share().clamp(0.05, 0.85);
        let rates = [share, (share * 3.0).min((3.0 + share) / 4.0)];
        let mut plans = variants::steadier(&self.best.plan, &self.best.report);
        plans.extend(variants::stretched(&self.best.plan));
        for (index, rule) in self.best.plan.rules.iter().enumerate().take(FEW_RULES) {
            let fired = self.best.report.rules.get(index).map_or(rule, |fired| &fired.rule);
            let position = self.best.report.course.find(&fired.when).map(|beat| beat.position);
            plans.extend(
                variants::stronger(rule, position).into_iter().map(|rule| self.replacing(index, rule)),
            );
        }
        plans.extend(self.best.plan.leader.as_ref().map(|_| Plan { leader: None, ..self.best.plan.clone() }));
        plans.extend(variants::with_race_settled(&self.best.plan, &self.best.report, &self.best.passed));
        plans.extend(self.trail.iter().rev().take(3).cloned());
        for plan in plans {
            if self.attempt(plan, rates)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use orchestrator_core::{Action, Dice, Trigger};

    use super::*;

    /// Fails at `rate` with all rules of its cause, and at 2% in the same way without.
    struct Model {
        dice: Dice,
        cause: Vec<Rule>,
        rate: f64,
    }

    impl Trials for Model {
        fn run(&mut self, plan: &Plan, _: &str) -> Result<Vec<Trial>> {
            let is_caused =
                self.cause.iter().all(|rule| plan.rules.contains(rule)) && self.dice.chance(self.rate);
            Ok(vec![Trial { recurred: is_caused || self.dice.chance(0.02), report: Report::default() }])
        }

        fn is_late(&self) -> bool {
            false
        }

        fn is_interrupted(&self) -> bool {
            false
        }
    }

    #[test]
    fn rules_that_add_nothing_to_a_flaky_test_are_not_needed() {
        let needs_none = |seed: &u64| {
            let plan = Plan { rules: vec![Rule::new(Trigger::default(), Action::Drop)], ..Plan::default() };
            let mut model = Model { dice: Dice::new(*seed), cause: Vec::new(), rate: 0.5 };
            Shrinker::run(&mut model, plan, 20).unwrap().plan.rules.is_empty()
        };
        assert!((0..200).filter(needs_none).count() >= 190);
    }

    #[test]
    fn the_cause_survives_flakiness_that_looks_the_same() {
        let rules = Vec::from_iter((1..=24).map(|nth| Rule::new(Trigger::default().only(nth), Action::Drop)));
        for (rate, least) in [(1.0, [200, 200]), (0.6, [198, 190]), (0.25, [198, 180])] {
            let shrink = |seed: usize| {
                let cause = vec![rules[seed % 12].clone(), rules[12 + seed % 11].clone()];
                let mut model = Model { dice: Dice::new(seed as u64), cause, rate };
                let plan = Plan { rules: rules.clone(), ..Plan::default() };
                let kept = Shrinker::run(&mut model, plan, 20).unwrap().plan.rules;
                (model.cause.iter().all(|rule| kept.contains(rule)), kept.len())
            };
            let results = Vec::from_iter((0..200).map(shrink));
            let has_cause = results.iter().filter(|(has_cause, _)| *has_cause).count();
            let is_exact = results.iter().filter(|result| **result == (true, 2)).count();
            println!("at {rate}, {has_cause} of 200 keep the cause, and {is_exact} nothing else");
            assert!(has_cause >= least[0] && is_exact >= least[1]);
        }
    }
}
