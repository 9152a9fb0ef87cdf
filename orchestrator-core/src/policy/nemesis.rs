//! Faults at random times, for the policies that do not aim them.

use std::time::Duration;

use super::faults::any_crash;
use super::{Allowed, OutagePlanner};
use crate::duration::Written;
use crate::{Action, Dice, Fault, Glob, Names, Rule, Trigger};

const MOST_FAULTS: u64 = 3;

pub struct Nemesis {
    pub allowed: Allowed,
    /// Those that can crash, which a bare command can too.
    pub nodes: Vec<String>,
    /// How long an undisturbed run took to start, and then for its workload.
    pub boot: Duration,
    pub workload: Duration,
}

impl Nemesis {
    /// One to three, if any are allowed.
    pub fn propose(&self, outages: &OutagePlanner, dice: &mut Dice) -> Vec<Rule> {
        (0..=dice.below(MOST_FAULTS)).filter_map(|_| self.fault(outages, dice)).collect()
    }

    fn fault(&self, outages: &OutagePlanner, dice: &mut Dice) -> Option<Rule> {
        let fault = *dice.pick(&self.allowed.faults)?;
        let boot = if self.allowed.during_boot { self.boot } else { Duration::ZERO };
        let time = dice.between(Duration::ZERO, boot + self.workload);
        let after = Some(Written(time.checked_sub(boot).unwrap_or(time)));
        let when = Trigger { boot: time < boot, after, ..Trigger::default() };
        let any = || Some(Glob::from("*".to_owned()));
        let (when, action) = match fault {
            Fault::IoError => (Trigger { path: any(), ..when }, Action::IoError),
            Fault::Drop => (Trigger { to: any(), ..when }, Action::Drop),
            Fault::Duplicate => (Trigger { to: any(), ..when }, Action::Duplicate),
            Fault::Reset => (Trigger { to: any(), ..when }, Action::Reset),
            _ if fault.is_crash() && self.nodes.len() == 1 => {
                return Some(Rule {
                    on: Some(Names::from_iter(&self.nodes)),
                    ..any_crash(when, &[fault], dice)?
                });
            }
            _ => return outages.any(fault, when, dice),
        };
        Some(Rule::new(when.only(1), action))
    }
}
