//! The order in which [crashes and I/O errors](super::faults) are tried.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::num::NonZeroU64;

use super::Site;
use crate::event::role;
use crate::{Action, Class, Dice, Op, Rule, Shape, Trigger};

// The share of each variety.
/// Whatever was promised and never synced is at risk at the end.
const LOSS_AT_END: f64 = 100.0;
/// A node's promises are packets, and those with unsynced changes behind them have a strategy of their own.
const LOSS: f64 = 3.0;
const LOSS_IN_NODE: f64 = 1.0;
const TEAR: f64 = 2.0;
const KILL: f64 = 2.0;
const OTHER_STATE: f64 = 0.6;
const IO_ERROR: f64 = 3.0;
/// A program mostly treats one error as it does another.
const OTHER_ERROR: f64 = 0.4;

/// Within a variety, the share of a context where it seldom does harm.
const UNLIKELY: f64 = 0.3;
/// More than usual is at risk where the program has left out a sync.
const SWOLLEN: f64 = 3.0;

/// An operation, its target, and about how many digits its length has.
type Step<'a> = (Op, &'a str, u32);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Context<'a> {
    boot: bool,
    role: &'a str,
    own: Step<'a>,
    before: Option<Step<'a>>,
    after: Option<(Op, &'a str)>,
}

impl<'a> Context<'a> {
    fn plain(class: &'a Class) -> Self {
        Self {
            boot: class.boot,
            role: role(&class.node),
            own: (class.op, &class.target, 0),
            before: None,
            after: None,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Risk {
    /// How many are unsynced.
    changes: u64,
    /// At most points of its class there are fewer.
    is_swollen: bool,
}

struct Entry {
    /// How many of the same variety its point had before it.
    depth: usize,
    risk: Risk,
    rule: Rule,
}

pub struct Queues<'a> {
    /// Of each surveyed point.
    contexts: HashMap<(&'a Class, u64), (Context<'a>, Risk)>,
    /// By variety and context.
    queues: BTreeMap<String, BTreeMap<Context<'a>, Vec<Entry>>>,
    has_nodes: bool,
}

impl<'a> Queues<'a> {
    /// `sites` are in the order of their events.
    pub fn new(sites: &'a [Site], has_nodes: bool) -> Self {
        let step =
            |site: &'a Site| (site.class.op, &*site.class.target, site.length.checked_ilog(8).unwrap_or(0));
        let mut sites = Vec::from_iter(sites);
        let usual = usual_risks(&sites);
        sites.sort_by_key(|site| &site.class.node);
        let mut contexts = HashMap::new();
        for own in sites.chunk_by(|a, b| a.class.node == b.class.node) {
            for (index, site) in own.iter().enumerate() {
                let before = index.checked_sub(1).map(|before| step(own[before]));
                let after = own.get(index + 1).map(|after| (after.class.op, &*after.class.target));
                let context = Context { own: step(site), before, after, ..Context::plain(&site.class) };
                let risk = Risk { changes: site.at_risk, is_swollen: site.at_risk > usual[&site.class] };
                contexts.insert((&site.class, site.nth), (context, risk));
            }
        }
        Self { contexts, queues: BTreeMap::new(), has_nodes }
    }

    pub fn add(&mut self, class: &'a Class, nth: u64, rules: impl Iterator<Item = Rule>) {
        let (context, risk) =
            self.contexts.get(&(class, nth)).copied().unwrap_or((Context::plain(class), Risk::default()));
        let when = Trigger::nth_of(class, nth);
        for rule in rules {
            let variety = format!(
                "{:?} {:?} {}",
                rule.action,
                rule.keep.map(|keep| keep.shape),
                class.op == Op::End && risk.changes > 0
            );
            let queue = self.queues.entry(variety).or_default().entry(context).or_default();
            let depth = queue.last().filter(|last| last.rule.when == when).map_or(0, |last| last.depth + 1);
            queue.push(Entry { depth, risk, rule: Rule { when: when.clone(), ..rule } });
        }
    }

    pub fn interleaved(self, dice: &mut Dice) -> VecDeque<Rule> {
        let variety = |contexts: BTreeMap<Context<'_>, Vec<Entry>>| {
            let queues = contexts.into_values().map(|mut queue| {
                queue.sort_by_key(|entry| (entry.depth, Reverse(entry.risk.changes), entry.rule.when.nth));
                queue
            });
            interleave(queues, share_of_context, dice)
        };
        let varieties = Vec::from_iter(self.queues.into_values().map(variety));
        let entries =
            interleave(varieties.into_iter(), |entry| share_of_variety(entry, self.has_nodes), dice);
        entries.into_iter().map(|entry| entry.rule).collect()
    }
}

/// The median of each class.
fn usual_risks<'a>(sites: &[&'a Site]) -> HashMap<&'a Class, u64> {
    let mut risks: HashMap<_, Vec<u64>> = HashMap::new();
    sites.iter().for_each(|site| risks.entry(&site.class).or_default().push(site.at_risk));
    let median = |mut risks: Vec<u64>| {
        risks.sort_unstable();
        risks[risks.len() / 2]
    };
    risks.into_iter().map(|(class, risks)| (class, median(risks))).collect()
}

/// Each queue gets turns by the `share` of its first entry.
fn interleave(
    queues: impl Iterator<Item = Vec<Entry>>,
    share: impl Fn(&Entry) -> f64,
    dice: &mut Dice,
) -> Vec<Entry> {
    let mut timed = Vec::new();
    for queue in queues {
        let (share, start) = (share(&queue[0]), 0.75 + dice.unit() / 2.0);
        timed.extend((0..).zip(queue).map(|(turn, entry)| ((start + f64::from(turn)) / share, entry)));
    }
    timed.sort_by(|a, b| a.0.total_cmp(&b.0));
    timed.into_iter().map(|(_, entry)| entry).collect()
}

fn share_of_variety(Entry { risk, rule, .. }: &Entry, has_nodes: bool) -> f64 {
    match (&rule.action, rule.keep.map(|keep| keep.shape)) {
        (_, Some(Shape::None)) if rule.when.op == Some(Op::End) && risk.changes > 0 => LOSS_AT_END,
        (_, Some(Shape::None)) => {
            if has_nodes {
                LOSS_IN_NODE
            } else {
                LOSS
            }
        }
        (_, Some(Shape::Torn)) => TEAR,
        (_, Some(_)) => OTHER_STATE,
        (Action::Kill, _) => KILL,
        (Action::IoError, _) => IO_ERROR,
        _ => OTHER_ERROR,
    }
}

fn share_of_context(Entry { risk, rule, .. }: &Entry) -> f64 {
    let (op, nth) = (rule.when.op.unwrap_or(Op::End), rule.when.nth.map_or(1, NonZeroU64::get));
    let (is_likely, share) = match rule.action {
        // A sync offers nearly all the states of the changes before it. The point before a second write is the
        // one just after the first.
        Action::PowerLoss => {
            let share = 1.0 + (risk.changes as f64).ln_1p() / 2.0;
            let factor = if op.ends_risk() && risk.is_swollen { SWOLLEN } else { 1.0 };
            (op.ends_risk() || (op == Op::Write && nth <= 2), share * factor)
        }
        _ => (op == Op::Write, 1.0),
    };
    if is_likely { share } else { share * UNLIKELY }
}
