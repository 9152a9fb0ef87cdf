//! What `nmz ctl` asks of a run.

use anyhow::{Result, bail};
use inspector_fs::Timing;
use orchestrator_core::{Blow, Crash, Fault, Group, Names, Span, Strike};

use super::{Answer, Supervisor};
use crate::control::{Account, Demand, Request, Verb};

impl Supervisor<'_> {
    pub(super) fn obey(&mut self, Request { demand, nodes }: Request, answer: Answer) {
        let on = (!nodes.is_empty()).then(|| nodes.into_iter().collect());
        let accounts = match demand {
            Demand::Wait => {
                // A node may well stay unready while a fault goes on.
                let mut faults = self.scenario.rules.iter().filter_map(|rule| rule.action.fault());
                if !self.has_open_outage() && !faults.any(Fault::is_per_event) {
                    self.doubt_readiness();
                }
                return self.waiters.push(answer);
            }
            Demand::Sync => self.apply(Verb::Sync, on),
            Demand::Status => self.apply(Verb::Status, on).map(|accounts| self.with_states(accounts)),
            Demand::Strike(blow, span) => self.obey_strike(Strike { blow, on, span }),
        };
        drop(answer.send(accounts));
    }

    fn obey_strike(&mut self, strike: Strike) -> Result<Vec<Account>> {
        // The script that asks is part of a bare command, so only its disk is cut.
        match strike.blow {
            _ if !self.scenario.is_bare() => {}
            Blow::Crash(Crash::PowerLoss(keep)) if strike.span == Span::Instant => {
                return self.apply(Verb::PowerLoss(keep), strike.on);
            }
            Blow::Crash(_) | Blow::Pause => bail!("a bare command has no node to kill or pause; use kill(1)"),
            Blow::Partition { .. } | Blow::Heal | Blow::Resume => {}
        }
        self.scenario.validate_strike(&strike)?;
        let strike = self.aim(strike, None)?;
        let outage = self.core.admit(&strike);
        self.strike(strike, outage, Timing::Later)
    }

    fn apply(&mut self, verb: Verb, on: Option<Names>) -> Result<Vec<Account>> {
        let on = on.unwrap_or_else(|| Names::one(Group::All));
        on.patterns().try_for_each(|name| self.scenario.validate_victim(name))?;
        self.account(&self.places_of(&on.among(&self.scenario.node_names(), None)), verb, Timing::Later)
    }

    fn with_states(&self, mut accounts: Vec<Account>) -> Vec<Account> {
        for Account { node, state, .. } in &mut accounts {
            let Some(place) = self.nodes.iter().position(|other| other.instance.name == *node) else {
                continue;
            };
            let life = match (self.is_down(place), self.paused().contains(&place)) {
                (true, _) => "down",
                (_, true) => "paused",
                _ => "running",
            };
            let hosts = self.stage.places.iter().map(|place| &place.name);
            let lost: Vec<_> = hosts.filter(|other| !self.can_reach(node, other)).collect();
            let cut = (!lost.is_empty()).then(|| format!(", cannot reach {}", Names::from_iter(lost)));
            *state = Some(format!("{life}{}", cut.unwrap_or_default()));
        }
        accounts
    }

    pub(super) fn answer_waiters(&mut self) {
        if !self.waiters.is_empty() && !self.has_timed_outage() && self.first_unready().is_none() {
            self.waiters.drain(..).for_each(|waiter| drop(waiter.send(Ok(Vec::new()))));
        }
    }
}
