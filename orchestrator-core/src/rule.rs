//! The rule: a trigger and an action. Users write rules, the search proposes them, and failure
//! files record them.

use std::num::NonZeroU64;
use std::ops::RangeInclusive;

use regex::Regex;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::event::class_hash;
use crate::{Action, Class, Crash, Detail, Event, Fault, Keep, Key, Layer, Op};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "UncheckedRule")]
pub struct Rule {
    pub when: Trigger,
    #[serde(rename = "do")]
    pub action: Action,
    /// Ends a hold early, once such an event has happened.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Trigger>,
    /// What a power cut leaves of the unsynced changes. Without it, nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep: Option<Keep>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a rule: a table with `when` and `do`")]
struct UncheckedRule {
    when: Trigger,
    #[serde(rename = "do")]
    action: Action,
    until: Option<Trigger>,
    keep: Option<Keep>,
}

impl TryFrom<UncheckedRule> for Rule {
    type Error = &'static str;

    fn try_from(UncheckedRule { when, action, until, keep }: UncheckedRule) -> Result<Self, Self::Error> {
        let holds = matches!(action, Action::Hold(_));
        if [&when].into_iter().chain(&until).any(|trigger| trigger.ops().next().is_none()) {
            return Err(
                "no event can match: `path`, `caller` and `done` go with file operations, `to` and `port` \
                 with packets, and `log` with log lines",
            );
        }
        if !when.ops().any(|op| action.applies_to(op)) {
            return Err(
                "`do` does not fit `when`: `hold` takes file operations and packets, `io-error` file \
                 operations, `fail` those that can return its error, `short-write` writes, `drop` packets, \
                 and `schedule` op = \"threads\"",
            );
        }
        if until.is_some() && !holds {
            return Err("`until` needs do = { hold = \"...\" }, which gives the longest wait");
        }
        if (when.done && !holds && !action.fault().is_some_and(Fault::is_crash))
            || until.as_ref().is_some_and(|until| until.done)
        {
            return Err("`done` belongs in the `when` of a hold, a kill or a power loss");
        }
        if keep.is_some() && action != Action::PowerLoss {
            return Err("`keep` needs do = \"power-loss\"");
        }
        Ok(Self { when, action, until, keep })
    }
}

impl Rule {
    pub fn new(when: Trigger, action: Action) -> Self {
        Self { when, action, until: None, keep: None }
    }

    pub fn crash(when: Trigger, crash: Crash) -> Self {
        match crash {
            Crash::Kill => Self::new(when, Action::Kill),
            Crash::PowerLoss(keep) => Self { keep: Some(keep), ..Self::new(when, Action::PowerLoss) },
        }
    }

    pub fn as_crash(&self) -> Option<Crash> {
        match self.action {
            Action::Kill => Some(Crash::Kill),
            Action::PowerLoss => Some(Crash::PowerLoss(self.keep.unwrap_or(Keep::NONE))),
            _ => None,
        }
    }
}

/// Selects the events that meet every condition given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a trigger such as { node = \"db1\", op = \"fsync\" }")]
pub struct Trigger {
    /// Looks at the nodes' start-up instead of the workload.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub boot: bool,
    pub node: Option<Glob>,
    pub op: Option<Op>,
    /// The class's target, to the letter.
    pub target: Option<String>,
    pub path: Option<Glob>,
    pub caller: Option<Glob>,
    pub to: Option<Glob>,
    pub port: Option<u16>,
    pub log: Option<Pattern>,
    pub nth: Option<NonZeroU64>,
    /// How many matching events are selected, from the `nth` on.
    pub times: Option<NonZeroU64>,
    /// Acts once the file operation has happened, before its reply.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub done: bool,
}

impl Trigger {
    /// Every event of `class`.
    pub fn every(class: &Class) -> Self {
        Self {
            boot: class.boot,
            node: Some(class.node.clone().into()),
            op: Some(class.op),
            target: Some(class.target.clone()),
            ..Self::default()
        }
    }

    pub fn nth_of(class: &Class, nth: u64) -> Self {
        Self { nth: NonZeroU64::new(nth), ..Self::every(class) }
    }

    /// The one event that this trigger names in full, if it does.
    pub(crate) fn key(&self) -> Option<Key> {
        let Self { path: None, caller: None, to: None, port: None, log: None, times: None, .. } = self else {
            return None;
        };
        let node = self.node.as_ref()?.literal()?;
        Some(Key {
            class: class_hash(self.boot, &node, self.op?, self.target.as_ref()?),
            nth: self.nth?.get(),
        })
    }

    /// Which of the matching events are selected, counted from 1.
    pub(crate) fn occurrences(&self) -> RangeInclusive<u64> {
        let first = self.nth.map_or(1, NonZeroU64::get);
        match (self.nth, self.times) {
            (_, Some(times)) => first..=first.saturating_add(times.get() - 1),
            (Some(_), None) => first..=first,
            (None, None) => first..=u64::MAX,
        }
    }

    pub(crate) fn matches_class(&self, class: &Class) -> bool {
        self.boot == class.boot
            && self.matches_op(class.op)
            && self.target.as_ref().is_none_or(|target| *target == class.target)
            && self.node.as_ref().is_none_or(|node| node.matches(&class.node))
    }

    /// The conditions that [`Self::matches_class`] cannot judge.
    pub(crate) fn matches_detail(&self, event: &Event<'_>) -> bool {
        match event.detail {
            Detail::File { path, caller, .. } => {
                self.path.as_ref().is_none_or(|glob| glob.matches_path(path))
                    && self.caller.as_ref().is_none_or(|glob| glob.matches(caller))
            }
            Detail::Packet { to, port, .. } => {
                self.to.as_ref().is_none_or(|glob| glob.matches(to))
                    && (self.port.is_none() || self.port == port)
            }
            Detail::Log { line } => self.log.as_ref().is_none_or(|pattern| pattern.is_match(line)),
            Detail::ThreadSet { .. } | Detail::Function | Detail::Done { .. } => true,
            Detail::End => self.log.is_none(),
        }
    }

    fn matches_op(&self, op: Op) -> bool {
        let demands = [
            (self.path.is_some() || self.caller.is_some() || self.done).then_some(Layer::Fs),
            (self.to.is_some() || self.port.is_some()).then_some(Layer::Net),
            self.log.is_some().then_some(Layer::Log),
        ];
        self.op.map_or(!op.is_minor(), |named| named == op)
            && !(self.done && op == Op::Sync)
            && demands.into_iter().flatten().all(|demand| demand == op.layer())
    }

    fn ops(&self) -> impl Iterator<Item = Op> {
        Op::ALL.iter().copied().filter(|op| self.matches_op(*op))
    }
}

/// Text in which `*` stands for any characters and `?` for one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Glob(pub(crate) WildMatch);

impl Glob {
    pub fn matches(&self, text: &str) -> bool {
        self.0.matches(text)
    }

    /// Like a line of .gitignore, a glob may start at any folder of the path.
    fn matches_path(&self, path: &str) -> bool {
        self.matches(path) || path.match_indices('/').any(|(slash, _)| self.matches(&path[slash + 1..]))
    }

    fn literal(&self) -> Option<String> {
        Some(self.0.to_string()).filter(|text| !text.contains(['*', '?']))
    }
}

impl From<String> for Glob {
    fn from(text: String) -> Self {
        Self(WildMatch::new(&text))
    }
}

impl From<Glob> for String {
    fn from(glob: Glob) -> Self {
        glob.0.to_string()
    }
}

/// A regular expression, checked as it is read.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern(Regex);

impl Pattern {
    pub fn is_match(&self, line: &str) -> bool {
        self.0.is_match(line)
    }

    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl TryFrom<String> for Pattern {
    type Error = regex::Error;

    fn try_from(text: String) -> Result<Self, regex::Error> {
        Regex::new(&text).map(Self)
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.as_str().to_owned()
    }
}
