//! Which orders of two events, and which lines of code, go with a failure.
//!
//! Each pair gets Fisher's probability of its counts in failing and passing runs. One held event is overtaken by
//! many, so equal scores are the rule. They go to the pair that looks most like a conflict.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use anyhow::Result;
use orchestrator_core::{Layer, Step, Trail};
use serde::Serialize;

use crate::{Entry, Filter, Store};

const MOST_FAILED: u32 = 30;
const MOST_PASSED: u32 = 200;
/// Of either, no more are read once they come to this.
const MOST_STEPS: usize = 1_000_000;
const MOST_EVENTS: usize = 400;
const MOST_CLUES: usize = 5;
const MOST_SUSPECTS: usize = 10;
/// By how much an order or a line must be more common in failures.
const LEAST_LEAD: f64 = 0.6;

#[derive(Serialize)]
pub struct Clue {
    pub first: String,
    pub second: String,
    /// The runs with this order, and all that could tell.
    pub failed: [usize; 2],
    pub passed: [usize; 2],
    /// Indices of the failure's steps.
    #[serde(skip)]
    pub steps: [usize; 2],
}

/// A line or a function, with the runs that covered it and all runs.
#[derive(Serialize)]
pub struct Suspect {
    pub code: String,
    pub failed: [usize; 2],
    pub passed: [usize; 2],
}

/// The best of each comes first.
#[derive(Default)]
pub struct Comparison {
    pub orders: Vec<Clue>,
    pub suspects: Vec<Suspect>,
}

/// When each event went, if it came.
type Times = Vec<Option<u64>>;

/// What another run has of the failure's events and of its covered code.
struct Sample {
    times: Times,
    covers: Vec<bool>,
}

impl Store {
    /// Compares a failure and its like with the passing runs of its scenario.
    pub fn compare(&self, failure: &Entry, trail: &Trail) -> Result<Comparison> {
        let Some(signature) = failure.signature.as_deref() else { return Ok(Comparison::default()) };
        let (events, subject) = (candidates(trail), Some(&*failure.subject));
        let sample = |other: &Trail| {
            let covered = HashSet::<&String>::from_iter(&other.covered);
            let covers = trail.covered.iter().map(|code| covered.contains(code)).collect();
            Sample { times: times_in(other, trail, &events), covers }
        };
        let samples = |filter: Filter<'_>| -> Result<Vec<Sample>> {
            let (mut samples, mut steps) = (Vec::new(), 0);
            for other in self.runs(&Filter { subject, ..filter })? {
                if other.run != failure.run && steps < MOST_STEPS {
                    let other = self.trail(other.run)?;
                    steps += other.steps.len();
                    samples.push(sample(&other));
                }
            }
            Ok(samples)
        };
        let mut failed =
            samples(Filter { signature: Some(signature), limit: Some(MOST_FAILED), ..Filter::default() })?;
        failed.push(sample(trail));
        let passed =
            samples(Filter { verdict: Some("passed"), limit: Some(MOST_PASSED), ..Filter::default() })?;
        let orders = orders(trail, &events, &failed, &passed);
        Ok(Comparison { orders, suspects: suspects(trail, &failed, &passed) })
    }
}

/// Of equal ones the first to run comes first, since the others follow from it.
fn suspects(trail: &Trail, failed: &[Sample], passed: &[Sample]) -> Vec<Suspect> {
    let scored = trail.covered.iter().enumerate().filter_map(|(index, code)| {
        let [failed, passed] =
            [failed, passed].map(|runs| [runs.iter().filter(|run| run.covers[index]).count(), runs.len()]);
        Some((surprise(failed, passed)?, Suspect { code: code.clone(), failed, passed }))
    });
    let mut scored = Vec::from_iter(scored);
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    scored.into_iter().take(MOST_SUSPECTS).map(|(_, suspect)| suspect).collect()
}

/// Indices of steps, in the order in which they went. Log lines, and the births and ends of threads, are mostly effects.
fn candidates(trail: &Trail) -> Vec<usize> {
    let step = |index: &usize| &trail.steps[*index];
    let is_fit = |index: &usize| match trail.kind(step(index)).class.op.layer() {
        Layer::Log => false,
        Layer::Proc => step(index).fate.is_some(),
        _ => step(index).is_notable(),
    };
    let mut events = Vec::from_iter((0..trail.steps.len()).filter(is_fit));
    events.sort_by_key(|index| (step(index).fate.is_none(), step(index).nth, Reverse(*index)));
    events.truncate(MOST_EVENTS);
    events.sort_by_key(|index| step(index).went());
    events
}

fn times_in(other: &Trail, failure: &Trail, events: &[usize]) -> Times {
    let ids = Vec::from_iter(other.kinds.iter().map(|kind| kind.id()));
    let went: HashMap<_, _> =
        other.steps.iter().map(|step| ((ids[step.kind as usize], step.nth), step.went())).collect();
    let steps = events.iter().map(|index| &failure.steps[*index]);
    steps.map(|step| went.get(&(failure.kind(step).id(), step.nth)).copied()).collect()
}

fn orders(trail: &Trail, events: &[usize], failed: &[Sample], passed: &[Sample]) -> Vec<Clue> {
    let mut scored = Vec::new();
    for (first, second) in (0..events.len()).flat_map(|second| (0..second).map(move |first| (first, second)))
    {
        let tally = |runs: &[Sample]| {
            let orders = runs.iter().filter_map(|Sample { times, .. }| Some(times[first]? < times[second]?));
            orders.fold([0, 0], |[with, all], has| [with + usize::from(has), all + 1])
        };
        // A failure without the two events had some other cause. A pass may only have been abridged.
        let (failed, passed) = ([tally(failed)[0], failed.len()], tally(passed));
        if let Some(surprise) = surprise(failed, passed) {
            let steps = [events[first], events[second]];
            scored.push((
                surprise,
                likeness(trail, steps.map(|index| &trail.steps[index])),
                steps,
                failed,
                passed,
            ));
        }
    }
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.cmp(&a.1)));
    // What waited behind a held event would only repeat its clue.
    let (mut firsts, mut seconds) = (HashSet::new(), HashSet::new());
    let fresh = scored.into_iter().filter(|(_, _, [first, second], ..)| {
        !firsts.contains(first) && seconds.insert(*second) && firsts.insert(*first)
    });
    let clue = |(_, _, steps, failed, passed): (_, _, [usize; 2], _, _)| {
        let [first, second] = steps.map(|index| trail.words(&trail.steps[index]));
        Clue { first, second, failed, passed, steps }
    };
    fresh.take(MOST_CLUES).map(clue).collect()
}

/// Minus the logarithm of the chance that the runs with the order fall so among failures and passes, if
/// failures have it far more often.
fn surprise([a, failed]: [usize; 2], [b, passed]: [usize; 2]) -> Option<f64> {
    let ln_choices = |all: usize, some: usize| {
        (0..some.min(all - some)).map(|k| ((all - k) as f64 / (k + 1) as f64).ln()).sum::<f64>()
    };
    let lead = a as f64 / failed as f64 - b as f64 / passed as f64;
    (lead >= LEAST_LEAD)
        .then(|| ln_choices(failed + passed, a + b) - ln_choices(failed, a) - ln_choices(passed, b))
}

/// How much `first` looks like the event that `second` should have come before. More is likelier.
fn likeness(trail: &Trail, [first, second]: [&Step; 2]) -> impl Ord + use<> {
    let kinds = [first, second].map(|step| trail.kind(step));
    let has_overtaken = second.fate.is_some() && second.at < first.went();
    (
        has_overtaken,
        kinds[0].scene() == kinds[1].scene(),
        kinds[0].class.target == kinds[1].class.target,
        Reverse(first.went()),
    )
}
