//! Kills and power cuts, and the account of what they lose.

use anyhow::Result;
use inspector_fs::Timing;
use orchestrator_core::{Crash, Orchestrator, Phase};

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
        self.take_down(places, if cuts_power { "a power cut" } else { "a kill" });
        let accounts = self.account(places, crash.into(), timing)?;
        for place in places.iter().filter(|_| cuts_power) {
            match self.nodes.get_mut(*place) {
                Some(node) => node.lost_power = true,
                None => {
                    // A connection cannot close behind a held segment.
                    self.core.calm();
                    self.power_on(*place)?;
                }
            }
        }
        Ok(accounts)
    }

    /// Returns once their processes are dead. A node is restarted later.
    pub(super) fn take_down(&mut self, places: &[usize], downfall: &'static str) {
        for place in places {
            let was_excused = self.excused.lock().contains(&self.stage.places[*place].name);
            let is_known = self.nodes.get(*place).is_some_and(|node| node.band.is_some());
            let band =
                if is_known { None } else { self.open_band(&[*place], format!("down after {downfall}")) };
            if let Some(node) = self.nodes.get_mut(*place) {
                node.band = node.band.or(band);
                node.killed = node.process.take().filter(|_| !was_excused).or(node.killed);
                node.downfall = Some(downfall);
            } else {
                self.cut_off = true;
                self.core.enter(Phase::Quiet);
            }
        }
        // A survivor that waits for this strike may hold a lock that the dying or the disk need.
        self.stage.halt(places, || self.core.thaw());
        for place in places {
            self.forget_pause(*place);
            self.excused.lock().remove(&self.stage.places[*place].name);
        }
    }

    pub(super) fn power_on(&mut self, place: usize) -> Result<()> {
        if !self.stage.power_on(place)? {
            let name = &self.stage.places[place].name;
            self.mishap = Some(format!("some of {name}'s connections outlived its power cut"));
        }
        Ok(())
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
