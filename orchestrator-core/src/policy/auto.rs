//! `auto` for a program that has not been seen before. (A campaign has seen it, and uses the
//! [`Planner`](super::Planner).)
//!
//! Delaying everything only makes a slower machine. A race needs one event to be late while the
//! rest carry on, and races gather at the first occurrences of a class: the first write of a file,
//! the first message to a peer. So the chance of a hold falls with each occurrence, and a budget
//! bounds what the holds can cost.

use std::time::Duration;

use super::{Moment, Policy};
use crate::{Action, Event, Op, ThreadPolicy};

const FIRST_OCCURRENCE_CHANCE: f64 = 0.5;
const SHORTEST_HOLD: Duration = Duration::from_millis(1);
const LONGEST_HOLD: Duration = Duration::from_millis(100);
/// Holds may add up to this, plus a tenth of the time gone by.
const OPENING_BUDGET: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Auto {
    spent: Duration,
}

impl Policy for Auto {
    fn decide(&mut self, event: &Event<'_>, moment: Moment<'_>) -> Action {
        match event.op {
            Op::Threads => return Action::Schedule(ThreadPolicy::Mild),
            op if !Action::Hold(LONGEST_HOLD).applies_to(op) => return Action::Accept,
            _ => {}
        }
        let mut dice = moment.dice();
        // Falling as the square root keeps holds coming to a server that runs for hours.
        if !dice.chance(FIRST_OCCURRENCE_CHANCE / (moment.key.nth as f64).sqrt()) {
            return Action::Accept;
        }
        // Only a budget that covers the longest hold is used, or short holds would crowd out long ones.
        if self.spent + LONGEST_HOLD > OPENING_BUDGET + moment.now / 10 {
            return Action::Accept;
        }
        let hold = dice.log_between(SHORTEST_HOLD, LONGEST_HOLD);
        self.spent += hold;
        Action::Hold(hold)
    }
}
