//! Delays every file operation and packet, each independently, so that delays overlap and do not add up.

use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::scatter::is_holdable;
use super::{Allowed, Moment, Policy};
use crate::{Action, Dice, Event, Layer, Op, ThreadPolicy, duration};

/// Written `5ms` or `1ms..20ms`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Delay {
    shortest: Duration,
    longest: Duration,
}

impl Delay {
    pub const NONE: Self = Self { shortest: Duration::ZERO, longest: Duration::ZERO };
    pub const DEFAULT: Self = Self { shortest: Duration::ZERO, longest: Duration::from_millis(5) };

    pub(super) fn draw(self, dice: &mut Dice) -> Duration {
        dice.between(self.shortest, self.longest)
    }
}

impl FromStr for Delay {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (shortest, longest) = text.split_once("..").unwrap_or((text, text));
        let delay = Self { shortest: duration::parse(shortest)?, longest: duration::parse(longest)? };
        if delay.shortest > delay.longest {
            return Err(format!("the shorter delay goes first: {longest}..{shortest}"));
        }
        Ok(delay)
    }
}

pub struct Random {
    pub delay: Delay,
    pub fault_rate: f64,
    pub allowed: Allowed,
}

impl Policy for Random {
    fn decide(&mut self, event: &Event<'_>, moment: Moment<'_>) -> Action {
        match event.op.layer() {
            Layer::Proc if event.op == Op::Threads => return Action::Schedule(ThreadPolicy::Mild),
            Layer::Proc | Layer::Log => return Action::Accept,
            Layer::Fs | Layer::Net | Layer::App => {}
        }
        let mut dice = moment.dice();
        let delay = self.delay.draw(&mut dice);
        if dice.chance(self.fault_rate)
            && let Some(fault) = self.allowed.fault(event.op, event.target, moment.boot, &mut dice)
        {
            return fault;
        }
        if delay.is_zero() { Action::Accept } else { Action::Hold(delay) }
    }

    fn disturbs(&self, op: Op) -> bool {
        !op.stops_thread()
    }
}

/// The delays of [`Random`], with nothing that the seed does not decide.
pub struct Replayable(pub Delay);

impl Policy for Replayable {
    fn decide(&mut self, event: &Event<'_>, moment: Moment<'_>) -> Action {
        let delay = self.0.draw(&mut moment.dice());
        if delay.is_zero() || !is_holdable(event.op) { Action::Accept } else { Action::Hold(delay) }
    }

    fn disturbs(&self, op: Op) -> bool {
        is_holdable(op)
    }
}
