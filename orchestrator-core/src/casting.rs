//! Lets rules follow a leader that is another node in each run.
//!
//! A leader is known by a message that it sends to its siblings far more often than they do. The rules
//! exist once for each sibling, with that one as the leader. All copies count their events,
//! and when the first rule is due, the copy of the node that leads by then is chosen for good.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::course::receiver;
use crate::{Glob, Kind, Op, Rule};

/// How many times as often as another node a leader sends its message.
const CLEAR_LEAD: f64 = 1.5;
/// And by how many messages, unless it is the only one.
const LEAST_MARGIN: u64 = 4;
/// A message that some sibling never sends is a safer sign than being busy.
const EXCLUSIVE_WORTH: f64 = 10.0;
/// At this many disturbances a leader is looked for.
const MOST_LOOKS: u32 = 64;
/// Beyond this many copies of rules, they are matched by their own names only.
const MOST_COPIES: usize = 100_000;
const ANY_MESSAGE: &str = "*";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { node = \"db1\", sends = \"HEARTBEAT\" }")]
pub struct Leader {
    pub node: String,
    pub sends: Glob,
}

/// An index of the siblings, and a message.
type Mark = (usize, String);

#[derive(Default)]
pub(crate) struct Casting {
    /// The nodes of each entry that has several.
    siblings: Vec<Vec<String>>,
    /// The leader that the rules name, and whom each copy takes for it. The first copy is as written.
    given: Option<(Leader, Vec<String>)>,
    chosen: Option<usize>,
    /// Which sibling led with each message at the first disturbance after it was sent.
    first_sight: BTreeMap<Mark, Option<usize>>,
    looks: u32,
}

impl Casting {
    pub fn new(siblings: Vec<Vec<String>>, leader: Option<Leader>, rules: usize) -> Self {
        let given = leader.and_then(|leader| {
            let mut nodes = siblings.iter().find(|nodes| nodes.contains(&leader.node))?.clone();
            nodes.sort_by_key(|node| *node != leader.node);
            (nodes.len() * rules <= MOST_COPIES).then_some((leader, nodes))
        });
        Self { siblings, given, ..Self::default() }
    }

    pub fn copies(&self) -> usize {
        self.given.as_ref().map_or(1, |(_, nodes)| nodes.len())
    }

    /// One copy after another.
    pub fn multiply(&self, rules: Vec<Rule>) -> Vec<Rule> {
        let Some((_, nodes)) = &self.given else { return rules };
        let siblings = self.siblings.iter().find(|siblings| siblings.contains(&nodes[0])).unwrap_or(nodes);
        // Programs tend to go through their peers in order, so the followers keep theirs.
        let line_up = |leader| {
            [leader]
                .into_iter()
                .chain(siblings.iter().filter(move |node| *node != leader))
                .map(String::as_str)
        };
        let copy = |leader| {
            let names = line_up(&nodes[0]).zip(line_up(leader)).collect();
            rules.iter().map(move |rule| rule.renamed(&names))
        };
        nodes.iter().flat_map(copy).collect()
    }

    /// The copy that may fire now. `is_due` says whether a rule of a copy wants to.
    pub fn choose(&mut self, kinds: &[Kind], is_due: impl Fn(usize) -> bool) -> usize {
        if let Some((leader, nodes)) = self.given.as_ref().filter(|_| self.chosen.is_none()) {
            let counts = sends(kinds, nodes, &leader.sends);
            let Some(best) = (0..nodes.len()).rev().max_by_key(|copy| counts[*copy]) else { return 0 };
            self.chosen = (counts[best] > 0 && is_due(best)).then_some(best);
            return best;
        }
        self.chosen()
    }

    pub fn chosen(&self) -> usize {
        self.chosen.unwrap_or(0)
    }

    /// The node that took the part of the leader that the rules name.
    pub fn stand_in(&self) -> Option<String> {
        self.given
            .as_ref()
            .zip(self.chosen.filter(|copy| *copy > 0))
            .map(|((_, nodes), copy)| nodes[copy].clone())
    }

    /// Call it whenever the run is disturbed.
    pub fn look(&mut self, kinds: &[Kind]) {
        if self.looks < MOST_LOOKS {
            self.looks += 1;
            for (mark, counts) in self.tallies(kinds) {
                self.first_sight.entry(mark).or_insert_with(|| clear_leader(&counts));
            }
        }
    }

    /// A replay chooses at the first disturbance after a message has been sent, so the leader must be clear by
    /// then. And to have been first with a message that all send in the end is not to lead.
    pub fn leader(&self, kinds: &[Kind]) -> Option<Leader> {
        let candidate = |(mark, counts): (Mark, Vec<u64>)| {
            let node = self.first_sight.get(&mark).copied().unwrap_or_else(|| clear_leader(&counts))?;
            let (own, least) = (counts[node], *counts.iter().min()?);
            let leader = Leader { node: self.siblings[mark.0][node].clone(), sends: mark.1.into() };
            let rank = (own - least) as f64 * if least == 0 { EXCLUSIVE_WORTH } else { 1.0 };
            leads(own, least).then_some((rank, leader))
        };
        let candidates = self.tallies(kinds).into_iter().filter_map(candidate);
        candidates.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, leader)| leader)
    }

    /// How often each sibling has sent each message.
    fn tallies(&self, kinds: &[Kind]) -> BTreeMap<Mark, Vec<u64>> {
        let mut tallies = BTreeMap::new();
        for (group, nodes) in self.siblings.iter().enumerate() {
            for (sender, kind) in among(kinds, nodes) {
                for message in kind.message.as_deref().into_iter().chain([ANY_MESSAGE]) {
                    tallies.entry((group, message.to_owned())).or_insert_with(|| vec![0; nodes.len()])
                        [sender] += kind.count;
                }
            }
        }
        tallies
    }
}

fn clear_leader(counts: &[u64]) -> Option<usize> {
    let mut ranking = Vec::from_iter(counts.iter().copied().zip(0..));
    ranking.sort();
    let [.., (second, _), (first, node)] = ranking[..] else { return None };
    (leads(first, second) && (second == 0 || first - second >= LEAST_MARGIN)).then_some(node)
}

fn leads(count: u64, other: u64) -> bool {
    count > 0 && count as f64 >= other as f64 * CLEAR_LEAD
}

/// What `nodes` sent to each other, with the index of the sender.
fn among<'a>(kinds: &'a [Kind], nodes: &'a [String]) -> impl Iterator<Item = (usize, &'a Kind)> {
    let places: FxHashMap<&str, usize> = nodes.iter().map(String::as_str).zip(0..).collect();
    let index = move |name: &str| places.get(name).copied();
    let sent = kinds.iter().filter(|kind| kind.class.op == Op::Send);
    sent.filter_map(move |kind| {
        Some((index(receiver(&kind.class.target)).and(index(&kind.class.node))?, kind))
    })
}

fn sends(kinds: &[Kind], nodes: &[String], message: &Glob) -> Vec<u64> {
    let mut counts = vec![0; nodes.len()];
    for (sender, kind) in among(kinds, nodes) {
        counts[sender] += if message.matches(kind.message.as_deref().unwrap_or("")) { kind.count } else { 0 };
    }
    counts
}
