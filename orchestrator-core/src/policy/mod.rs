//! Policies decide the events that no rule decides.

mod auto;
mod credit;
mod faults;
mod greedy;
mod nemesis;
mod outages;
mod planner;
mod queues;
mod races;
mod random;
mod scatter;
mod sequels;
mod shuffle;
mod shuffler;
mod strategy;
mod windows;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use auto::Auto;
pub use faults::{FaultPlanner, Site};
pub use greedy::{Greedy, Orders};
pub use nemesis::Nemesis;
pub use outages::{Cast, OutagePlanner};
pub use planner::{Held, Planner};
pub use races::RacePlanner;
pub use random::{Delay, Random, Replayable};
pub use scatter::{Scatter, Scatterer, Scattering, is_holdable};
pub use sequels::Sequels;
pub use shuffle::Shuffle;
pub use strategy::{Strategy, Turns, Yields, orders};
pub use windows::Lesson;

use crate::trace::Study;
use crate::words::named_enum;
use crate::{Action, Dice, Event, Fault, Glob, Key, Leader, Op, Rule, ThreadPolicy};

pub trait Policy: Send {
    /// Called for one event at a time, in the order of arrival. Every inspector waits meanwhile, so
    /// it must not block. The action must [apply to](Action::applies_to) the event, and be no strike.
    fn decide(&mut self, event: &Event<'_>, moment: Moment<'_>) -> Action;

    /// False if it accepts every such event.
    fn disturbs(&self, _op: Op) -> bool {
        true
    }

    /// With one, one of its holds ends early whenever the run has stood still. Only in a campaign.
    fn lull(&self) -> Option<Lull> {
        None
    }
}

#[derive(Clone, Copy)]
pub struct Lull {
    /// When the run last went on.
    pub since: Duration,
    pub patience: Duration,
    /// With it, this seed picks the hold to end. Otherwise it is the latest.
    pub lottery: Option<u64>,
}

pub trait Watcher: Send {
    /// Called like [`Policy::decide`], but for every event, as it comes. An error fails the run for that reason.
    fn see(&mut self, event: &Event<'_>, moment: Moment<'_>) -> Result<(), String>;
}

/// Where in the run an event stands.
#[derive(Clone, Copy)]
pub struct Moment<'a> {
    pub seed: u64,
    pub key: Key,
    /// Counts only the events with the same message.
    pub kind: Key,
    /// What a packet or a log line [says](crate::message).
    pub message: &'a str,
    /// The nodes are still starting.
    pub boot: bool,
    pub now: Duration,
    pub(crate) probe: &'a dyn Fn(&str, &Glob) -> bool,
}

impl Moment<'_> {
    /// Whether `node` has changes at such a path that are not yet durable.
    pub fn is_unsynced(&self, node: &str, path: &Glob) -> bool {
        (self.probe)(node, path)
    }

    /// The same for this event in every run with this seed.
    pub fn dice(&self) -> Dice {
        Dice::for_event(self.seed, self.kind)
    }
}

/// What one run is to do.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Plan {
    pub seed: u64,
    pub rules: Vec<Rule>,
    /// Who led in the run that the rules come from.
    pub leader: Option<Leader>,
    pub study: Option<Study>,
}

/// Reorders nothing.
pub struct Dumb;

impl Policy for Dumb {
    fn decide(&mut self, _: &Event<'_>, _: Moment<'_>) -> Action {
        Action::Accept
    }

    fn disturbs(&self, _: Op) -> bool {
        false
    }
}

/// How often PCT changes a priority at a thread's birth or first tick, in a program whose code it
/// has not studied.
const CHANGE_CHANCE: f64 = 0.2;

impl Policy for ThreadPolicy {
    fn decide(&mut self, event: &Event<'_>, moment: Moment<'_>) -> Action {
        match event.op {
            Op::Threads | Op::Exec if self.disturbs(event.op) => Action::Schedule(*self),
            Op::Spawn | Op::Tick
                if self.ranks() && moment.dice().chance(CHANGE_CHANCE / moment.key.nth as f64) =>
            {
                Action::Demote
            }
            _ => Action::Accept,
        }
    }

    fn disturbs(&self, op: Op) -> bool {
        if self.ranks() { op.stops_thread() } else { op == Op::Threads }
    }
}

named_enum! {
    Name {
        Auto = "auto",
        Dumb = "dumb",
        Random = "random",
        Shuffle = "shuffle",
        Greedy = "greedy",
        Replayable = "replayable",
        Custom = "custom",
        Mild = "mild",
        Extreme = "extreme",
        Dirichlet = "dirichlet",
        Pct = "pct",
        PctWide = "pct-wide",
    }
}

/// A built-in policy and its settings.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Choice {
    Auto,
    Dumb,
    Random {
        delay: Delay,
        fault_rate: f64,
    },
    Shuffle(Delay),
    Greedy,
    Replayable(Delay),
    /// The user's own.
    Custom,
    Threads(ThreadPolicy),
    /// One run of `auto` in a campaign.
    Scatter(Scattering),
}

/// The faults that a policy may inject.
#[derive(Clone, Debug, Default)]
pub struct Allowed {
    pub faults: Vec<Fault>,
    pub during_boot: bool,
    /// The nodes that can crash and come back.
    pub victims: Vec<String>,
}

impl Allowed {
    /// One of those that can strike a single event of this class.
    fn fault(&self, op: Op, target: &str, boot: bool, dice: &mut Dice) -> Option<Action> {
        let fitting: Vec<Action> = self.faults.iter().filter_map(|fault| fault.against(op, target)).collect();
        dice.pick(&fitting).filter(|_| self.during_boot || !boot).cloned()
    }
}

impl Choice {
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto | Self::Scatter(_) => Name::Auto.name(),
            Self::Shuffle(_) => Name::Shuffle.name(),
            Self::Greedy => Name::Greedy.name(),
            Self::Replayable(_) => Name::Replayable.name(),
            Self::Custom => Name::Custom.name(),
            Self::Dumb => Name::Dumb.name(),
            Self::Random { .. } => Name::Random.name(),
            Self::Threads(policy) => policy.name(),
        }
    }

    /// `greedy` works through rules, and the user's own policy is not the core's to build.
    pub fn build(self, allowed: Allowed) -> Box<dyn Policy> {
        match self {
            Self::Auto => Box::new(Auto::default()),
            Self::Dumb | Self::Greedy | Self::Custom => Box::new(Dumb),
            Self::Shuffle(gathering) => Box::new(Shuffle::new(gathering)),
            Self::Replayable(delay) => Box::new(Replayable(delay)),
            Self::Scatter(settings) => Box::new(Scatter::new(settings, allowed.victims)),
            Self::Random { delay, fault_rate } => Box::new(Random { delay, fault_rate, allowed }),
            Self::Threads(policy) => Box::new(policy),
        }
    }
}
