//! The rule: a trigger and an action. Users write rules, the search proposes them, and failure
//! files record them.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::duration::Written;
use crate::pattern::Renaming;
use crate::{Action, Blow, Crash, Keep, Names, Op, Span, Strike, Trigger, Way};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields, expecting = "a rule: a table with `when` and `do`")]
pub struct Rule {
    pub when: Trigger,
    #[serde(rename = "do")]
    pub action: Action,
    /// Holds the event this long before the strike.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hold: Option<Written>,
    /// The nodes to strike. Without it, the event's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on: Option<Names>,
    /// A partition's other side.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<Names>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub one_way: Option<Way>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reject: bool,
    /// How long a partition, a pause or a crash lasts.
    #[serde(rename = "for", skip_serializing_if = "Option::is_none")]
    pub time: Option<Written>,
    /// Ends a hold or an outage early, once such an event has happened.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Trigger>,
    /// What a power cut leaves of the unsynced changes. Without it, nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep: Option<Keep>,
}

impl Serialize for Rule {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
}

impl<'de> Deserialize<'de> for Rule {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let rule = Self::deserialize(deserializer)?;
        rule.flaw().map_or(Ok(rule), |flaw| Err(de::Error::custom(flaw)))
    }
}

impl Rule {
    /// In the order in which they read best.
    pub const KEYS: [&str; 10] =
        ["when", "hold", "do", "on", "from", "one_way", "reject", "keep", "for", "until"];

    pub fn new(when: Trigger, action: Action) -> Self {
        Self {
            when,
            action,
            hold: None,
            on: None,
            from: None,
            one_way: None,
            reject: false,
            time: None,
            until: None,
            keep: None,
        }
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

    /// What it does to nodes or links, if it does not act on its event.
    pub fn as_strike(&self) -> Option<Strike> {
        let blow = match self.action {
            Action::Pause => Blow::Pause,
            Action::Partition => {
                Blow::Partition { from: self.from.clone(), way: self.one_way, reject: self.reject }
            }
            Action::Heal => Blow::Heal,
            Action::Resume => Blow::Resume,
            _ => Blow::Crash(self.as_crash()?),
        };
        let span = Span::of(&blow, self.time.map(|time| time.0), self.until.is_some());
        Some(Strike { blow, on: self.on.clone(), span })
    }

    pub fn triggers(&self) -> impl Iterator<Item = &Trigger> {
        [&self.when].into_iter().chain(&self.until).chain(self.when.while_held.as_deref())
    }

    /// Lets `describe` put each place that it names in other words.
    pub fn reword_places(&mut self, describe: impl Fn(&str) -> Option<String>) {
        for trigger in [&mut self.when].into_iter().chain(&mut self.until) {
            trigger.target = trigger.place().and_then(&describe).or(trigger.target.take());
        }
    }

    pub(crate) fn renamed(&self, names: &Renaming<'_>) -> Self {
        let mut rule = self.clone();
        [&mut rule.when].into_iter().chain(&mut rule.until).for_each(|trigger| trigger.rename(names));
        rule.on.iter_mut().chain(&mut rule.from).for_each(|side| side.rename(names));
        rule
    }

    pub fn looks_at_unsynced(&self) -> bool {
        self.triggers().any(|trigger| trigger.while_unsynced.is_some())
    }

    /// Why it could never work as it is written.
    fn flaw(&self) -> Option<&'static str> {
        let Self { when, action, until, .. } = self;
        let (holds, strikes) = (matches!(action, Action::Hold(_)), action.strikes());
        let is_outage = strikes && action.fault().is_some();
        let awaited = || self.triggers().skip(1);
        let flaws = [
            (
                self.triggers().any(|trigger| trigger.ops().next().is_none()),
                "no event can match: `path` and `done` go with file operations, `to`, `port` and `protocol` \
                 with packets, `caller` with those, threads and functions, `log` with log lines, and `message` with those and sends",
            ),
            (
                !when.ops().any(|op| action.applies_to(op)),
                "`do` does not fit `when`: `hold` takes file operations, packets, threads and functions, \
                 `io-error` file operations, `fail` those that can return its error, `short-write` writes, `drop`, \
                 `duplicate` and `reset` packets, `raise` calls and returns, `demote` threads, and `schedule` \
                 op = \"threads\", or for pct op = \"exec\" or \"tick\"",
            ),
            (
                when.alarm().is_some() && action.decides() && !strikes,
                "`after` by itself is a moment and no event, so this `do` has nothing to act on; add `op` or `node`",
            ),
            (
                when.alarm().is_some() && is_outage && self.on.is_none(),
                "a moment belongs to no node, so say whom to strike: on = \"db1\", \"majority\" or \"all\"",
            ),
            (
                until.is_some() && !holds && !is_outage,
                "`until` needs a partition, a pause, a crash, or do = { hold = \"...\" }, which gives the longest wait",
            ),
            (self.time.is_some() && !is_outage, "`for` needs a partition, a pause, a kill or a power loss"),
            (
                self.on.is_some() && !is_outage && *action != Action::Resume,
                "`on` needs a partition, a pause, a kill, a power loss or do = \"resume\"",
            ),
            (
                (self.from.is_some() || self.one_way.is_some() || self.reject)
                    && *action != Action::Partition,
                "`from`, `one_way` and `reject` need do = \"partition\"",
            ),
            (
                (when.done && !holds && !strikes) || awaited().any(|trigger| trigger.done),
                "`done` belongs in the `when` of a hold, a partition, a pause, a kill or a power loss",
            ),
            (
                awaited().any(|trigger| trigger.while_held.is_some()),
                "`while_held` belongs directly in `when`",
            ),
            (
                when.while_held.as_ref().is_some_and(|held| held.alarm().is_some()),
                "`while_held` needs an event, and `after` by itself is a moment",
            ),
            (
                self.triggers().any(|trigger| trigger.op == Some(Op::Reach) && trigger.target.is_none()),
                "op = \"reach\" needs a place, such as target = \"queue.c:42\" or target = \"push\"",
            ),
            (
                self.hold.is_some() && (!is_outage || when.alarm().is_some()),
                "the key `hold` needs an event, and a partition, a pause, a kill or a power loss; to hold and no \
                 more, write do = { hold = \"...\" }",
            ),
            (self.keep.is_some() && *action != Action::PowerLoss, "`keep` needs do = \"power-loss\""),
        ];
        flaws.into_iter().find_map(|(found, flaw)| found.then_some(flaw))
    }
}
