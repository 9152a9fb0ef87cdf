//! Crashes a node at what only a disturbance brings about: an election, a recovery.
//!
//! A run with kinds of event that the undisturbed run lacks is made again, with a crash at one of those. Kinds that
//! have been tried least go first, and a sequel that shows new kinds gets sequels of its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::faults::any_crash;
use super::{Allowed, Plan};
use crate::event::role;
use crate::{Beat, Course, Dice, Kind, Op, Trigger};

const MOST_LEADS: usize = 2000;
/// A run with more rules is too unlikely to take the same course again.
const MOST_RULES: usize = 64;
/// Of a new kind, this many events are leads.
const EARLY_OCCURRENCES: u64 = 2;
/// A node's new words, such as those of an election, mark a moment to crash it less often than its new writes.
const WORDS_WEIGHT: f64 = 0.2;
const RECOVERED_WEIGHT: f64 = 0.5;

struct Lead {
    when: Trigger,
    /// The run that led there.
    story: Arc<Plan>,
    weight: f64,
    tries: u32,
}

/// By role, operation, target, message and which of those in its run. Siblings share their leads.
type Id = (String, Op, String, Option<String>, u64);

#[derive(Default)]
struct Leads(BTreeMap<Id, Lead>);

impl Leads {
    /// The story with the fewest rules is the likeliest to lead there again.
    fn offer(&mut self, id: Id, when: Trigger, story: &Arc<Plan>, weight: f64) {
        let known = self.0.get(&id);
        let is_better =
            known.map_or(self.0.len() < MOST_LEADS, |lead| story.rules.len() < lead.story.rules.len());
        if is_better && story.rules.iter().all(|rule| rule.when != when) {
            let tries = known.map_or(0, |lead| lead.tries);
            self.0.insert(id, Lead { when, story: Arc::clone(story), weight, tries });
        }
    }

    fn take_turn(&mut self, dice: &mut Dice) -> Option<(Trigger, Arc<Plan>)> {
        let promising = self
            .0
            .values_mut()
            .map(|lead| (lead.weight * (0.5 + dice.unit()) / f64::from(1 + lead.tries), lead));
        let (_, lead) = promising.max_by(|a, b| a.0.total_cmp(&b.0))?;
        lead.tries += 1;
        Some((lead.when.clone(), Arc::clone(&lead.story)))
    }
}

pub struct Sequels {
    usual: FxHashSet<Id>,
    allowed: Allowed,
    to_crash: Leads,
}

impl Sequels {
    pub fn new(undisturbed: &Course, allowed: Allowed) -> Self {
        let usual =
            undisturbed.kinds.iter().filter(|kind| !kind.class.boot).map(|kind| id(kind, 0)).collect();
        Self { usual, allowed, to_crash: Leads::default() }
    }

    /// How much the best crash that has not been tried promises, up to 1.
    pub fn promise_of_crash(&self) -> f64 {
        self.to_crash.0.values().map(|lead| lead.weight / f64::from(1 + lead.tries)).fold(0.0, f64::max)
    }

    /// `story` has the rules that fired in the run, and `crashed_at` is when its last crash did.
    pub fn observe(&mut self, story: Plan, course: &Course, crashed_at: Option<u64>) {
        let faults = Vec::from_iter(story.rules.iter().filter(|rule| rule.action.fault().is_some()).cloned());
        // A recovery follows from its crash alone.
        let recovery = crashed_at.map(|_| Arc::new(Plan { rules: faults, ..story.clone() }));
        let story = (1..=MOST_RULES).contains(&story.rules.len()).then(|| Arc::new(story));

        if let Some((story, crashed_at)) = recovery.as_ref().zip(crashed_at) {
            self.offer_after_recovery(story, course, crashed_at);
        }

        let (telling, mut last_news) = (course.telling(), BTreeMap::<&str, &Beat>::new());
        for beat in course.beats.iter().filter(|beat| !course.kind(beat).class.boot) {
            let (kind, when) = (course.kind(beat), || course.trigger(beat));
            let (node, op) = (&kind.class.node, kind.class.op);
            let is_new =
                beat.nth <= EARLY_OCCURRENCES && telling[beat.kind] && !self.usual.contains(&id(kind, 0));
            let can_crash = self.allowed.victims.contains(node)
                && self.allowed.faults.iter().any(|fault| fault.is_crash());
            let Some(story) = recovery.as_ref().or(story.as_ref()).filter(|_| can_crash) else { continue };
            // A crash comes before its event, so it is at the next change that a new one has taken effect.
            if op.is_crash_point()
                && let Some(news) = last_news.remove(&**node)
            {
                self.to_crash.offer(id(course.kind(news), news.nth), when(), story, 1.0 / news.nth as f64);
            }
            if is_new && op.is_crash_point() {
                last_news.insert(node, beat);
            } else if is_new && matches!(op, Op::Send | Op::Log) && beat.nth == 1 {
                self.to_crash.offer(id(kind, beat.nth), when(), story, WORDS_WEIGHT);
            }
        }
    }

    /// A node that answers again has recovered, and what it did to that end must be durable by then.
    fn offer_after_recovery(&mut self, story: &Arc<Plan>, course: &Course, crashed_at: u64) {
        let mut recovering = FxHashSet::default();
        for beat in course.beats.iter().filter(|beat| beat.came > crashed_at) {
            let kind = course.kind(beat);
            if matches!(kind.class.op, Op::Open | Op::Opendir)
                && self.allowed.victims.contains(&kind.class.node)
            {
                recovering.insert(&kind.class.node);
            } else if kind.class.op == Op::Send && recovering.contains(&kind.class.node) {
                // What there was to recover depends on how and where it crashed.
                let cause = story.rules.iter().rfind(|rule| rule.as_crash().is_some());
                let cause =
                    cause.map(|rule| format!("{:?} {:?} {:?}", rule.action, rule.when.op, rule.when.target));
                let id = (
                    role(&kind.class.node).to_owned(),
                    Op::Send,
                    String::new(),
                    cause,
                    story.rules.len() as u64,
                );
                return self.to_crash.offer(
                    id,
                    course.trigger(beat),
                    story,
                    RECOVERED_WEIGHT / story.rules.len() as f64,
                );
            }
        }
    }

    pub fn crash(&mut self, dice: &mut Dice) -> Option<Plan> {
        let (when, story) = self.to_crash.take_turn(dice)?;
        let mut plan = Plan::clone(&story);
        plan.rules.extend(any_crash(when, &self.allowed.faults, dice));
        Some(plan)
    }
}

fn id(Kind { class, message, .. }: &Kind, nth: u64) -> Id {
    let without_numbers = |name: &str| name.replace(|c: char| c.is_ascii_digit(), "");
    (role(&class.node).to_owned(), class.op, without_numbers(&class.target), message.clone(), nth)
}
