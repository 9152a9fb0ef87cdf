//! Policies decide the events that no rule decides.

mod auto;
mod credit;
mod faults;
mod outages;
mod planner;
mod races;
mod random;
mod shuffler;
mod windows;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use auto::Auto;
pub use faults::{FaultPlanner, Site};
pub use outages::{Cast, OutagePlanner};
pub use planner::Planner;
pub use races::{Plan, RacePlanner};
pub use random::{Delay, Random};
pub use windows::Lesson;

use crate::words::named_enum;
use crate::{Action, Dice, Event, Fault, Key, Op, ThreadPolicy};

pub trait Policy: Send {
    /// Called for one event at a time, in the order of arrival. Every inspector waits meanwhile, so
    /// it must not block. The action must [apply to](Action::applies_to) the event, and be no strike.
    fn decide(&mut self, event: &Event<'_>, moment: Moment) -> Action;

    /// False if it accepts every such event.
    fn disturbs(&self, _op: Op) -> bool {
        true
    }
}

/// Where in the run an event stands.
#[derive(Clone, Copy)]
pub struct Moment {
    pub seed: u64,
    pub key: Key,
    /// The nodes are still starting.
    pub boot: bool,
    pub now: Duration,
}

impl Moment {
    /// The same for this event in every run with this seed.
    pub fn dice(&self) -> Dice {
        Dice::for_event(self.seed, self.key)
    }
}

/// Reorders nothing.
pub struct Dumb;

impl Policy for Dumb {
    fn decide(&mut self, _: &Event<'_>, _: Moment) -> Action {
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
    fn decide(&mut self, event: &Event<'_>, moment: Moment) -> Action {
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
    Random { delay: Delay, fault_rate: f64 },
    Threads(ThreadPolicy),
}

/// The faults that a policy may inject.
#[derive(Clone, Debug, Default)]
pub struct Allowed {
    pub faults: Vec<Fault>,
    pub during_boot: bool,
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
            Self::Auto => Name::Auto.name(),
            Self::Dumb => Name::Dumb.name(),
            Self::Random { .. } => Name::Random.name(),
            Self::Threads(policy) => policy.name(),
        }
    }

    pub fn build(self, allowed: Allowed) -> Box<dyn Policy> {
        match self {
            Self::Auto => Box::new(Auto::default()),
            Self::Dumb => Box::new(Dumb),
            Self::Random { delay, fault_rate } => Box::new(Random { delay, fault_rate, allowed }),
            Self::Threads(policy) => Box::new(policy),
        }
    }
}
