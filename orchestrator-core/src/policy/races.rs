//! `auto` for threads: studies some runs, and in the others holds threads in the windows found.
//!
//! A study runs the threads one at a time by random priorities. A run with the same seed then takes the
//! same course up to the hold, so the rival is where the study saw it. Some runs with holds are studied
//! too, since a hold leads into code that no plain run takes. A window found there is tried on top of
//! those holds, which is how races of three threads are reached.

use std::num::NonZeroU64;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Plan;
use super::credit::Credit;
use super::shuffler::{MOST_STEPS, Shuffler};
use super::windows::{Lesson, Point, Window};
use crate::trace::Study;
use crate::{Action, Class, Dice, Op, Ranking, Rule, Seen, ThreadPolicy, Trigger};

const LONGEST_STUDY: Duration = Duration::from_secs(2);

const SHORTEST_HOLD: Duration = Duration::from_micros(200);
/// A hold that is meant to outlast all else lasts between these. It ends once nothing else can run.
const OUTLASTING: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(1)];
/// A timeout that never expired does not show in the run's length.
const UNSCALED: (f64, Duration) = (0.1, Duration::from_millis(250));

/// One run in this many is studied, while studies are cheap.
const STUDY_EVERY: u64 = 3;
/// These runs are studied with nothing held, to see the threads in a new order.
const SURVEY_AT: [u64; 2] = [1, 5];
const SURVEY_EVERY: u64 = 12;
const STALL_CHANCE: f64 = 0.08;
const SHUFFLE_CHANCE: f64 = 0.5;
const RUNS_TO_FULL_SHUFFLING: f64 = 50.0;
const SERIAL_CHANCE: f64 = 0.75;
/// A thread has four hardware breakpoints.
const MOST_PLACES: usize = 4;
const LATEST_ARRIVAL: f64 = 300.0;
const MOST_LEADS: usize = 20_000;

/// A window, and the run in which it was seen.
struct Lead {
    window: Window,
    seed: u64,
    holds: Vec<Rule>,
    tries: u32,
}

pub struct RacePlanner {
    /// The births, ends and ticks of threads.
    stalls: Vec<Seen>,
    /// The programs whose code can be studied.
    programs: Vec<Class>,
    leads: Vec<Lead>,
    /// By their point and their rival's place.
    known: FxHashMap<(Point, String), usize>,
    tries_by_site: FxHashMap<u64, u32>,
    shuffler: Shuffler,
    /// With it every run has this policy, and threads are demoted instead of held.
    pct: Option<ThreadPolicy>,
    length: Duration,
    credit: Credit,
    planned: u64,
    studies: u64,
    /// What the last study cost, and whether that cut it short.
    last_study: Option<(Duration, bool)>,
}

impl RacePlanner {
    /// `classes` and `length` are those of an undisturbed run, and `programs` what it could have studied.
    pub fn new(classes: &[Seen], programs: &[String], length: Duration, pct: Option<ThreadPolicy>) -> Self {
        let of = |keep: &dyn Fn(&Class) -> bool| {
            classes.iter().filter(|seen| keep(&seen.class)).cloned().collect::<Vec<_>>()
        };
        let has_company = of(&|class| matches!(class.op, Op::Start | Op::Exec)).len() > 1;
        let execs = of(&|class| has_company && class.op == Op::Exec && programs.contains(&class.target));
        Self {
            stalls: of(&|class| has_company && class.op.stops_thread() && class.op != Op::Exec),
            programs: execs.into_iter().map(|seen| seen.class).collect(),
            leads: Vec::new(),
            known: FxHashMap::default(),
            tries_by_site: FxHashMap::default(),
            shuffler: Shuffler::default(),
            pct,
            length,
            credit: Credit::default(),
            planned: 0,
            studies: 0,
            last_study: None,
        }
    }

    /// Whether there was only ever one thread.
    pub fn is_empty(&self) -> bool {
        self.stalls.is_empty()
    }

    /// Whether it can aim at places in the code, or has yet to find out.
    pub fn can_aim(&self) -> bool {
        !self.leads.is_empty() || (!self.programs.is_empty() && self.last_study.is_none())
    }

    /// Whether what it would propose now is a guess that the first study will soon improve on.
    pub fn awaits_study(&self) -> bool {
        self.studies > 0 && self.last_study.is_none()
    }

    pub fn propose(&mut self, seed: u64) -> Plan {
        let dice = &mut Dice::new(seed).fork(1);
        self.planned += 1;
        let is_survey_due = SURVEY_AT.contains(&self.planned) || self.planned.is_multiple_of(SURVEY_EVERY);
        let study = self.study(is_survey_due || self.planned.is_multiple_of(STUDY_EVERY), dice);
        let mut plan = Plan { seed, study, ..Plan::default() };
        if study.is_none() || !(is_survey_due || self.leads.is_empty()) {
            let aimed = (study.is_some() || !dice.chance(STALL_CHANCE))
                .then(|| self.follow_lead(seed, dice))
                .flatten();
            (plan.seed, plan.rules) = aimed.unwrap_or_else(|| (seed, self.stall(dice)));
        }
        let can_spare_cores =
            self.credit.left() > self.length.min(Ranking::LONGEST) && !self.leads.is_empty();
        if study.is_some() || self.pct.is_some() || (can_spare_cores && dice.chance(SERIAL_CHANCE)) {
            let policy = Action::Schedule(self.pct.unwrap_or(ThreadPolicy::Pct));
            let workload = self.programs.iter().filter(|class| !class.boot);
            plan.rules.extend(workload.map(|class| Rule::new(Trigger::every(class), policy.clone())));
        }
        plan
    }

    pub fn observe(&mut self, plan: &Plan, length: Duration, lesson: Option<&Lesson>) {
        // Runs vary in length by themselves, so a run costs at least what was planned for it.
        let holds = plan
            .rules
            .iter()
            .filter_map(|rule| if let Action::Hold(time) = rule.action { Some(time) } else { None });
        let studying =
            plan.study.filter(|_| lesson.is_some_and(|lesson| lesson.is_partial)).map(|study| study.budget);
        let cost =
            length.saturating_sub(self.length).max(holds.chain(studying).sum::<Duration>().min(length));
        self.credit.settle(length, cost);
        let Some(Lesson { windows, is_partial }) = lesson else { return };
        self.last_study = Some((cost, *is_partial));
        let holds: Vec<Rule> =
            plan.rules.iter().filter(|rule| rule.when.op != Some(Op::Exec)).cloned().collect();
        self.shuffler.learn(windows);
        for window in windows {
            let lead = |tries| Lead { window: window.clone(), seed: plan.seed, holds: holds.clone(), tries };
            match self.known.get(&(window.at.clone(), window.rival.place.clone())) {
                // What one order makes look suspect, another may clear.
                Some(&known) if holds.is_empty() => {
                    let Lead { tries, window: Window { weight, .. }, .. } = self.leads[known];
                    if window.weight >= weight || !self.leads[known].holds.is_empty() {
                        self.leads[known] = lead(tries);
                    }
                    self.leads[known].window.weight = (weight * window.weight).sqrt();
                }
                None if self.leads.len() < MOST_LEADS => {
                    self.known.insert((window.at.clone(), window.rival.place.clone()), self.leads.len());
                    self.leads.push(lead(0));
                }
                _ => {}
            }
        }
    }

    fn study(&mut self, is_due: bool, dice: &mut Dice) -> Option<Study> {
        let is_wanted = self.last_study.is_none_or(|(cost, _)| is_due && self.credit.left() > cost * 2);
        if !is_wanted || self.programs.is_empty() || self.awaits_study() {
            return None;
        }
        self.studies += 1;
        let was_cut_short = self.last_study.is_some_and(|(_, cut_short)| cut_short);
        let after = if was_cut_short { dice.between(Duration::ZERO, self.length) } else { Duration::ZERO };
        Some(Study { after, budget: LONGEST_STUDY.min(self.credit.left() / 2) })
    }

    fn follow_lead(&mut self, seed: u64, dice: &mut Dice) -> Option<(u64, Vec<Rule>)> {
        // Single windows come first, since most races need no more.
        let shuffle_chance = SHUFFLE_CHANCE * (self.planned as f64 / RUNS_TO_FULL_SHUFFLING).min(1.0);
        if dice.chance(shuffle_chance) && !self.shuffler.is_empty() {
            let holds = self.shuffler.propose(self.outlasting(MOST_STEPS as u32, dice), dice);
            let mut rules = Vec::from_iter(holds.into_iter().map(|(at, hold)| self.hold(at, hold, None)));
            while !fit_breakpoints(&rules) {
                rules.remove(dice.below(rules.len() as u64) as usize);
            }
            return Some((seed, rules));
        }
        let (index, is_first_try) = self.take_turn(dice)?;
        let longest = self.outlasting(3, dice);
        let Lead { seed, holds, window, .. } = &self.leads[index];
        let (seed, mut rules) =
            (*seed, if is_first_try || dice.chance(0.5) { holds.clone() } else { Vec::new() });
        rules.extend(self.pry_open(window, longest, is_first_try, dice));
        if !is_first_try && dice.chance(0.3) {
            let (other, _) = self.take_turn(dice)?;
            let hold = longest.mul_f64(if dice.chance(0.5) { 0.25 } else { 1.5 });
            rules.insert(0, self.hold(&self.leads[other].window.at, hold, None));
        }
        while !fit_breakpoints(&rules) {
            rules.remove(0);
        }
        Some((seed, rules))
    }

    /// The lead that promises most. Each try makes it, and the others at its site, promise less.
    fn take_turn(&mut self, dice: &mut Dice) -> Option<(usize, bool)> {
        let promise = |lead: &Lead| {
            let at_site = self.tries_by_site.get(&lead.window.site).copied().unwrap_or(0);
            lead.window.weight * (1.0 + dice.unit() / 2.0) / f64::from((1 + 2 * at_site) * (1 + lead.tries))
        };
        let (index, _) = self.leads.iter().map(promise).enumerate().max_by(|a, b| a.1.total_cmp(&b.1))?;
        let lead = &mut self.leads[index];
        let at_site = self.tries_by_site.entry(lead.window.site).or_default();
        (lead.tries, *at_site) = (lead.tries + 1, *at_site + 1);
        Some((index, *at_site == 1))
    }

    /// The holds that put the rival inside a window. When all wait, the shortest hold ends first.
    fn pry_open(&self, window: &Window, longest: Duration, is_first_try: bool, dice: &mut Dice) -> Vec<Rule> {
        let Window { at, repeats, before, before_rival, rival, after_rival, is_rival_first, .. } = window;
        let mut at = at.clone();
        if *repeats && !is_first_try && dice.chance(0.5) {
            at.nth = LATEST_ARRIVAL.powf(dice.unit()) as u64;
        }
        let before = before.as_ref().filter(|_| is_first_try || dice.chance(0.5));
        let before_rival = (*is_rival_first || before.is_some()).then_some(before_rival);
        let preludes = [
            before.map(|at| self.hold(at, longest / 4, None)),
            before_rival.map(|at| self.hold(at, longest / 2, None)),
        ];
        let mut rules = Vec::from_iter(preludes.into_iter().flatten());
        match (if is_first_try { 0 } else { dice.below(5) }, after_rival) {
            (1 | 2, Some(after)) => {
                rules.extend([self.hold(&at, longest, None), self.hold(after, longest * 3 / 2, None)])
            }
            (3, _) => rules.push(self.hold(&at, longest, Some(rival))),
            (4, _) => rules.push(self.hold(&at, dice.log_between(SHORTEST_HOLD, longest), None)),
            _ => rules.push(self.hold(&at, longest, None)),
        }
        rules
    }

    fn hold(&self, at: &Point, longest: Duration, until: Option<&Point>) -> Rule {
        self.stop(arrival(at), longest, until.map(arrival))
    }

    fn stop(&self, when: Trigger, longest: Duration, until: Option<Trigger>) -> Rule {
        if self.pct.is_some() {
            return Rule::new(when, Action::Demote);
        }
        let until = until.unwrap_or(Trigger { op: Some(Op::Idle), boot: when.boot, ..Trigger::default() });
        let longest = Duration::from_micros(longest.as_micros() as u64);
        Rule { until: Some(until), ..Rule::new(when, Action::Hold(longest)) }
    }

    /// Stops threads or processes at their birth, their end or a tick, which takes no knowledge of the code.
    fn stall(&self, dice: &mut Dice) -> Vec<Rule> {
        let mut stall = |_| {
            let seen = dice.pick_by(&self.stalls, |seen| seen.count as f64)?;
            let outlasting = self.outlasting(2, dice);
            let time =
                if dice.chance(0.5) { outlasting } else { dice.log_between(SHORTEST_HOLD, outlasting) };
            Some(self.stop(Trigger::nth_of(&seen.class, dice.below(seen.count) + 1), time, None))
        };
        (0..=self.planned % 2).filter_map(&mut stall).collect()
    }

    fn outlasting(&self, holds: u32, dice: &mut Dice) -> Duration {
        let [least, most] = OUTLASTING;
        let scaled = (self.length * 3 / 2).clamp(least, most);
        let wanted = if dice.chance(UNSCALED.0) { scaled.max(UNSCALED.1) } else { scaled };
        wanted.min(self.credit.left() / holds).max(least)
    }
}

fn arrival(point: &Point) -> Trigger {
    Trigger {
        node: Some(point.node.clone().into()),
        op: Some(Op::Reach),
        target: Some(point.place.clone()),
        caller: point.thread.clone().map(Into::into),
        nth: NonZeroU64::new(point.nth),
        ..Trigger::default()
    }
}

fn fit_breakpoints(rules: &[Rule]) -> bool {
    let triggers = || rules.iter().flat_map(Rule::triggers);
    triggers().all(|one| {
        let in_thread = triggers().filter(|other| other.caller.is_none() || other.caller == one.caller);
        FxHashSet::from_iter(in_thread.filter_map(Trigger::place)).len() <= MOST_PLACES
    })
}
