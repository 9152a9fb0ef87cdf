//! Partitions, pauses and nodes that stay down, whether a rule or `nmz ctl` asks for them.
//!
//! Outages may overlap. A link is cut, or a node paused or down, as long as any of them says so.

use std::time::Duration;

use anyhow::{Result, ensure};
use inspector_fs::Timing;
use orchestrator_core::duration::brief;
use orchestrator_core::{Blow, Group, Names, Order, Partition, Span, Strike, Ticket};
use sandbox::Launcher;

use super::Supervisor;
use crate::control::Account;
use crate::node::CLIENT;

pub struct Outage {
    ticket: Ticket,
    is_timed: bool,
    effect: Effect,
    band: Option<usize>,
}

/// Nodes are given by their places.
enum Effect {
    Cut(Partition),
    Paused(Vec<usize>),
    Down(Vec<usize>),
}

impl Supervisor<'_> {
    pub(super) fn carry_out(&mut self, order: Order) -> Result<()> {
        match order {
            Order::Shell { script, origin } => {
                self.spawn(self.stage.client(), "rules", Launcher::shell_action(&script, origin))?;
            }
            Order::Strike { .. } if self.cut_off => {}
            Order::Strike { strike, origin, outage } => {
                let timing = if self.workload_length.is_some() { Timing::Later } else { Timing::Sudden };
                match self.aim(strike, origin.as_deref()) {
                    Ok(strike) => drop(self.strike(strike, outage, timing)?),
                    Err(error) => {
                        self.warn(format!("a rule did nothing: {error}"));
                        outage.into_iter().for_each(|outage| self.core.release(outage));
                    }
                }
            }
            Order::Lift(ticket) => self.lift_where(|outage| outage.ticket == ticket),
            Order::Release(ticket) => self.core.release(ticket),
            Order::Survey { .. } | Order::Excuse { .. } | Order::Object { .. } => {}
        }
        Ok(())
    }

    /// Spells out whom it strikes, and fails if that is nobody. Without `origin` or names of its own,
    /// it is meant for all nodes.
    pub(super) fn aim(&self, Strike { mut blow, on, span }: Strike, origin: Option<&str>) -> Result<Strike> {
        let mut nodes = self.scenario.node_names();
        let default =
            origin.filter(|_| !matches!(blow, Blow::Resume | Blow::Heal)).unwrap_or(Group::All.name());
        let on = on.unwrap_or_else(|| Names::one(default)).among(&nodes, origin);
        let Blow::Partition { from, .. } = &mut blow else {
            ensure!(!self.places_of(&on).is_empty(), "{on} cannot be crashed or paused");
            return Ok(Strike { blow, on: Some(on), span });
        };
        // The other side's groups are drawn from the nodes that are left.
        nodes.sort_by_key(|node| on.matches(node));
        let other_side = match (&from, Vec::from_iter(nodes.iter().take_while(|node| !on.matches(node)))) {
            (Some(from), _) => from.among(&nodes, None),
            (None, _) if self.scenario.is_bare() => Names::everyone(),
            (None, others) if others.is_empty() => Names::one(CLIENT),
            (None, others) => others.into_iter().collect(),
        };
        let hosts = || self.stage.places.iter().map(|place| &place.name);
        ensure!(
            self.scenario.is_bare() || hosts().any(|host| other_side.matches(host) && !on.matches(host)),
            "no link lies between {on} on one side and {other_side} on the other"
        );
        *from = Some(other_side);
        Ok(Strike { blow, on: Some(on), span })
    }

    /// It must have been [aimed](Self::aim).
    pub(super) fn strike(
        &mut self,
        strike: Strike,
        outage: Option<Ticket>,
        timing: Timing,
    ) -> Result<Vec<Account>> {
        let words = strike.to_string();
        self.note(&words);
        let Strike { blow, on, span } = strike;
        let on = on.unwrap_or_else(Names::everyone);
        let places = self.places_of(&on);
        let struck = Vec::from_iter(
            (0..self.stage.places.len()).filter(|place| on.matches(&self.stage.places[*place].name)),
        );
        let mut accounts = Vec::new();
        let effect = match blow {
            Blow::Crash(crash) => {
                accounts = self.crash(&places, crash, timing)?;
                Some(Effect::Down(places))
            }
            Blow::Pause => {
                self.stage.pause(&places);
                self.probe.abandon_on(&places);
                Some(Effect::Paused(places.into_iter().filter(|place| !self.is_down(*place)).collect()))
            }
            Blow::Partition { from, way, reject } => {
                from.map(|from| Effect::Cut(Partition { on, from, way, reject }))
            }
            Blow::Heal => {
                self.lift_where(|outage| matches!(outage.effect, Effect::Cut(_)));
                None
            }
            Blow::Resume => {
                self.resume(&places);
                None
            }
        };
        if let Some((ticket, effect)) = outage.zip(effect) {
            if let (Effect::Cut(partition), Some(links)) = (&effect, self.stage.links()) {
                links.cut(ticket, partition.clone())?;
            }
            let band = if matches!(effect, Effect::Down(_)) { None } else { self.open_band(&struck, words) };
            self.outages.push(Outage { ticket, is_timed: span != Span::Open, effect, band });
        }
        self.lift_where(|outage| outage.places().is_some_and(<[_]>::is_empty));
        Ok(accounts)
    }

    pub(super) fn places_of(&self, names: &Names) -> Vec<usize> {
        self.stage
            .crashable()
            .filter(|(_, place)| names.matches(&place.name))
            .map(|(index, _)| index)
            .collect()
    }

    fn resume(&mut self, places: &[usize]) {
        let paused = self.paused();
        for outage in &mut self.outages {
            if let Effect::Paused(struck) | Effect::Down(struck) = &mut outage.effect {
                struck.retain(|place| !places.contains(place));
            }
        }
        self.wake(paused);
    }

    /// A node that comes back after a crash is not paused.
    pub(super) fn forget_pause(&mut self, crashed: usize) {
        for outage in &mut self.outages {
            if let Effect::Paused(places) = &mut outage.effect {
                places.retain(|place| *place != crashed);
            }
        }
    }

    pub(super) fn lift_where(&mut self, is_over: impl Fn(&Outage) -> bool) {
        let paused = self.paused();
        for Outage { ticket, effect, band, .. } in
            Vec::from_iter(self.outages.extract_if(.., |outage| is_over(outage)))
        {
            self.core.release(ticket);
            self.close_band(band);
            if let Effect::Cut(Partition { on, from, .. }) = effect {
                self.stage.links().inspect(|links| links.heal(Some(ticket)));
                self.note(format!("heal the cut of {on} from {from}"));
            }
        }
        self.wake(paused);
    }

    /// Nothing else might ever end them, and the time does not run meanwhile.
    pub(super) fn lift_open_outages(&mut self, timeout: Duration) {
        if self.has_open_outage() {
            let limit = brief(timeout);
            self.warnings
                .push(format!("nmz ended a partition or woke a node, after disturbing a run for {limit}"));
            self.lift_where(|outage| !outage.is_timed);
        }
    }

    /// Those of `places` that no outage keeps paused any more.
    fn wake(&mut self, mut places: Vec<usize>) {
        let paused = self.paused();
        places.retain(|place| !paused.contains(place));
        if !places.is_empty() {
            self.stage.resume(&places);
            self.note(format!(
                "wake {}",
                Names::from_iter(places.iter().map(|place| &self.stage.places[*place].name))
            ));
        }
    }

    pub(super) fn paused(&self) -> Vec<usize> {
        let pauses = || self.outages.iter().filter(|outage| matches!(outage.effect, Effect::Paused(_)));
        (0..self.stage.places.len()).filter(|place| pauses().any(|pause| pause.strikes(*place))).collect()
    }

    /// Whether it is paused or kept down.
    pub(super) fn is_struck(&self, place: usize) -> bool {
        self.outages.iter().any(|outage| outage.strikes(place))
    }

    pub(super) fn is_struck_for_good(&self, place: usize) -> bool {
        self.outages.iter().any(|outage| outage.strikes(place) && !outage.is_timed)
    }

    pub(super) fn has_open_outage(&self) -> bool {
        self.outages.iter().any(|outage| !outage.is_timed)
    }

    pub(super) fn has_timed_outage(&self) -> bool {
        self.outages.iter().any(|outage| outage.is_timed)
    }

    pub(super) fn can_reach(&self, sender: &str, receiver: &str) -> bool {
        let cuts = |outage: &Outage| matches!(&outage.effect, Effect::Cut(cut) if cut.cuts([sender; 2], [receiver; 2]));
        !self.outages.iter().any(cuts)
    }

    /// A rule can fire at every event.
    fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }
}

impl Outage {
    fn places(&self) -> Option<&[usize]> {
        match &self.effect {
            Effect::Paused(places) | Effect::Down(places) => Some(places),
            Effect::Cut(_) => None,
        }
    }

    fn strikes(&self, place: usize) -> bool {
        self.places().is_some_and(|places| places.contains(&place))
    }
}
