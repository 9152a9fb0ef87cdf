//! Gathers file operations and packets for a while, and then lets them go in a random order.

use std::time::Duration;

use super::scatter::is_holdable;
use super::{Delay, Moment, Policy};
use crate::{Action, Event, Op};

/// The releases of a batch are spread over this long, so that each can take effect before the next.
const SPREAD: Duration = Duration::from_millis(1);

pub struct Shuffle {
    /// How long a batch stays open after its first event.
    gathering: Delay,
    closes: Option<Duration>,
}

impl Shuffle {
    pub fn new(gathering: Delay) -> Self {
        Self { gathering, closes: None }
    }
}

impl Policy for Shuffle {
    fn decide(&mut self, event: &Event<'_>, moment: Moment<'_>) -> Action {
        if !is_holdable(event.op) {
            return Action::Accept;
        }
        let mut dice = moment.dice();
        let turn = dice.between(Duration::ZERO, SPREAD);
        self.closes.take_if(|closes| *closes < moment.now);
        let closes = *self.closes.get_or_insert_with(|| moment.now + self.gathering.draw(&mut dice));
        Action::Hold(Duration::from_micros((closes - moment.now + turn).as_micros() as u64))
    }

    fn disturbs(&self, op: Op) -> bool {
        is_holdable(op)
    }
}
