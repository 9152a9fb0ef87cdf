//! Finds the rules that an event sets off, without trying every rule on every event.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::event::class_hash;
use crate::{Class, Event, Fired, Key, Rule};

/// One trigger that a class of events may set off.
#[derive(Clone, Copy)]
pub(crate) enum Watch {
    When(usize),
    Until(usize),
}

#[derive(Default)]
struct Counts {
    when: u64,
    until: u64,
    fired: u64,
}

pub(crate) struct Rulebook {
    rules: Vec<Rule>,
    counts: Vec<Counts>,
    /// Rules that name one event. A failure file of the `random` policy has many thousands.
    by_key: FxHashMap<Key, Vec<usize>>,
    keyed_classes: FxHashSet<u64>,
    /// All other triggers.
    watches: Vec<Watch>,
}

/// The rules that one event set off, as indices in the order they were written.
#[derive(Default)]
pub(crate) struct Hits {
    pub due: Vec<usize>,
    pub awaited_by: Vec<usize>,
}

impl Rulebook {
    pub fn new(rules: Vec<Rule>) -> Self {
        let mut by_key = FxHashMap::<Key, Vec<usize>>::default();
        let mut watches = Vec::new();
        for (index, rule) in rules.iter().enumerate() {
            match rule.when.key() {
                Some(key) => by_key.entry(key).or_default().push(index),
                None => watches.push(Watch::When(index)),
            }
            if rule.until.is_some() {
                watches.push(Watch::Until(index));
            }
        }
        let keyed_classes = by_key.keys().map(|key| key.class).collect();
        Self {
            counts: rules.iter().map(|_| Counts::default()).collect(),
            rules,
            by_key,
            keyed_classes,
            watches,
        }
    }

    pub fn concerns(&self, class: &Class) -> bool {
        self.keyed_classes.contains(&class_hash(class.boot, &class.node, class.op, &class.target))
            || !self.watches_for(class).is_empty()
    }

    /// The triggers worth trying on events of `class`. The caller keeps the answer.
    pub fn watches_for(&self, class: &Class) -> Vec<Watch> {
        let fits = |watch: &Watch| match *watch {
            Watch::When(index) => {
                let rule = &self.rules[index];
                rule.when.matches_class(class) && rule.action.applies_to(class.op)
            }
            Watch::Until(index) => {
                self.rules[index].until.as_ref().is_some_and(|until| until.matches_class(class))
            }
        };
        self.watches.iter().copied().filter(fits).collect()
    }

    pub fn consult(&mut self, event: &Event<'_>, key: Key, watches: &[Watch]) -> Hits {
        let mut hits = Hits::default();
        for watch in watches {
            let (index, trigger, count, list) = match *watch {
                Watch::When(i) => (i, Some(&self.rules[i].when), &mut self.counts[i].when, &mut hits.due),
                Watch::Until(i) => {
                    (i, self.rules[i].until.as_ref(), &mut self.counts[i].until, &mut hits.awaited_by)
                }
            };
            if let Some(trigger) = trigger.filter(|trigger| trigger.matches_detail(event)) {
                *count += 1;
                if trigger.occurrences().contains(count) {
                    list.push(index);
                }
            }
        }
        if let Some(exact) = self.by_key.get(&key) {
            hits.due.extend(exact);
            hits.due.sort_unstable();
        }
        hits
    }

    pub fn rule(&self, index: usize) -> &Rule {
        &self.rules[index]
    }

    /// Whether the event that the rule waits for has already happened and cannot come again.
    pub fn waits_in_vain(&self, index: usize) -> bool {
        self.rules[index]
            .until
            .as_ref()
            .is_some_and(|until| self.counts[index].until >= *until.occurrences().end())
    }

    pub fn fire(&mut self, index: usize) -> &Rule {
        self.counts[index].fired += 1;
        &self.rules[index]
    }

    pub fn fired(&self) -> impl Iterator<Item = Fired> {
        self.rules
            .iter()
            .zip(&self.counts)
            .map(|(rule, counts)| Fired { rule: rule.clone(), times: counts.fired })
    }
}
