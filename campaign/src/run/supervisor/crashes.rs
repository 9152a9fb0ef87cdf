//! Kills and power cuts, and the account of what they lose.

use anyhow::Result;
use inspector_fs::Timing;
use orchestrator_core::{Crash, Phase};

use super::Supervisor;
use crate::control::{Account, Verb};

impl Supervisor<'_> {
    pub(super) fn crash(&mut self, places: &[usize], crash: Crash, timing: Timing) -> Result<Vec<Account>> {
        // No node may outlive another, or see its own network go.
        self.stage.pause(places);
        let cuts_power = crash != Crash::Kill;
        if cuts_power {
            places.iter().try_for_each(|place| self.stage.power_off(*place))?;
        }
        for place in places {
            self.take_down(*place, if cuts_power { "a power cut" } else { "a kill" });
            match self.nodes.get_mut(*place) {
                Some(node) => node.lost_power |= cuts_power,
                None if cuts_power => _ = self.stage.power_on(*place)?,
                None => {}
            }
        }
        self.account(places, crash.into(), timing)
    }

    /// Returns once the place's processes are dead. A node is restarted later.
    pub(super) fn take_down(&mut self, place: usize, downfall: &'static str) {
        let was_excused = self.excused.lock().contains(&self.stage.places[place].name);
        match self.nodes.get_mut(place) {
            Some(node) => {
                node.killed = node.process.take().filter(|_| !was_excused).or(node.killed);
                node.downfall = Some(downfall);
            }
            None => {
                self.cut_off = true;
                self.core.enter(Phase::Quiet);
            }
        }
        self.stage.halt(place);
        self.forget_pause(place);
        self.excused.lock().remove(&self.stage.places[place].name);
    }

    pub(super) fn account(&mut self, places: &[usize], verb: Verb, timing: Timing) -> Result<Vec<Account>> {
        let mut accounts = Vec::new();
        for place in places {
            let losses = self.stage.apply(*place, verb, timing);
            // Or a script that asked for this would be blamed for failing.
            let losses = losses.inspect_err(|error| self.mishap = Some(format!("{error:#}")))?;
            accounts.push(Account {
                node: self.stage.places[*place].name.clone(),
                verb,
                losses,
                caveat: None,
                state: None,
            });
        }
        if matches!(verb, Verb::Kill | Verb::PowerLoss(_)) {
            self.crashes.extend(accounts.iter().cloned());
        }
        Ok(accounts)
    }
}
