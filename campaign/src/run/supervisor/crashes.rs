//! Kills and power cuts, whether a rule or `nmz ctl` asks for them.

use anyhow::{Result, anyhow, ensure};
use inspector_fs::Timing;
use orchestrator_core::{Crash, Detail, Event, Op, Orchestrator, Order, Phase};
use sandbox::Launcher;

use super::{Stop, Supervisor};
use crate::control::{Account, Request, Verb};

impl Supervisor<'_> {
    pub(super) fn carry_out(&mut self, order: Order) -> Result<()> {
        let timing = if self.workload_ended { Timing::Later } else { Timing::Sudden };
        match order {
            Order::Shell(script) => {
                self.spawn(self.stage.client(), "rules", Launcher::shell(script))?;
            }
            Order::Crash { node, crash, ticket } => {
                match self.crashable(&node) {
                    Some(place) if !self.cut_off => drop(self.crash(&[place], crash, timing)?),
                    Some(_) => {}
                    None => self
                        .warnings
                        .push(format!("a rule tried to crash {node}, which only runs the workload")),
                }
                self.core.release(ticket);
            }
            Order::Survey { .. } | Order::Excuse { .. } => {}
        }
        Ok(())
    }

    fn crashable(&self, node: &str) -> Option<usize> {
        self.stage.crashable().find(|(_, place)| place.name == node).map(|(index, _)| index)
    }

    /// Gives rules their chance to strike once the workload is over.
    pub(super) fn announce_end(&mut self) -> Result<(), Stop> {
        self.workload_ended = true;
        for (_, place) in self.stage.crashable() {
            self.core
                .submit(&Event { node: &place.name, op: Op::End, target: "", detail: Detail::End })
                .then(drop);
        }
        self.settle()
    }

    /// Ends all disturbance, so that an undisturbed step can follow.
    pub(super) fn settle(&mut self) -> Result<(), Stop> {
        self.core.enter(Phase::Quiet);
        // No order can come after these.
        for _ in 0..self.inbox.len() {
            self.attend(None)?;
        }
        self.core.calm();
        self.await_nodes()
    }

    fn crash(&mut self, places: &[usize], crash: Crash, timing: Timing) -> Result<Vec<Account>> {
        for place in places {
            self.take_down(*place, if crash == Crash::Kill { "a kill" } else { "a power cut" });
        }
        if crash != Crash::Kill {
            places.iter().try_for_each(|place| self.stage.reset_network(*place))?;
        }
        self.account(places, crash.into(), timing)
    }

    /// Returns once the place's processes are dead. A node is restarted later.
    pub(super) fn take_down(&mut self, place: usize, downfall: &'static str) {
        match self.nodes.get_mut(place) {
            Some(node) => (node.process, node.downfall) = (None, Some(downfall)),
            None => {
                self.cut_off = true;
                self.core.enter(Phase::Quiet);
            }
        }
        self.stage.halt(place);
        self.excused.lock().remove(&self.stage.places[place].name);
    }

    fn account(&mut self, places: &[usize], verb: Verb, timing: Timing) -> Result<Vec<Account>> {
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
            });
        }
        if verb.crash().is_some() {
            self.crashes.extend(accounts.iter().cloned());
        }
        Ok(accounts)
    }

    pub(super) fn obey(&mut self, Request { verb, nodes }: Request) -> Result<Vec<Account>> {
        let all: Vec<&str> = self.stage.crashable().map(|(_, place)| &*place.name).collect();
        let named = if nodes.is_empty() { all.clone() } else { nodes.iter().map(String::as_str).collect() };
        let find = |node| {
            self.crashable(node).ok_or_else(|| anyhow!("no node `{node}`; there are: {}", all.join(", ")))
        };
        let places = named.into_iter().map(find).collect::<Result<Vec<_>>>()?;

        match verb.crash() {
            Some(crash) if !self.scenario.is_bare() => self.crash(&places, crash, Timing::Later),
            // The script that asks is part of the command, so only the disk is cut.
            _ => {
                ensure!(verb != Verb::Kill, "a bare command has no node to kill; use kill(1)");
                self.account(&places, verb, Timing::Later)
            }
        }
    }
}
