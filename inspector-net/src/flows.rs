//! Each direction of a connection: its label, which segments are news, and the line in which they wait.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use orchestrator_core::{Op, Outcome, Protocol};
use rustc_hash::FxHashMap;

use crate::naming::Label;
use crate::packet::{Direction, Packet, Segment};

/// Past this many directions the idle ones are forgotten. At worst a resent segment then counts as new.
const MOST_FLOWS: usize = 200_000;
/// No handshake tells when a UDP port passes to another process, so its label is made anew this often.
const LABEL_LIFE: Duration = Duration::from_millis(100);

pub struct Flows<M> {
    flows: FxHashMap<(Protocol, Direction), Flow>,
    /// For each direction of TCP with a held segment, those from it on. The first is undecided.
    lines: FxHashMap<Direction, VecDeque<Waiting<M>>>,
    last_place: u64,
}

struct Flow {
    label: Arc<Label>,
    since: Instant,
    progress: Progress,
}

#[derive(Default)]
struct Progress {
    /// The SYN's sequence number, which tells a resent SYN from a new connection on the same ports.
    opening: Option<u32>,
    /// The sequence number after the last one seen.
    next: Option<u32>,
}

impl Progress {
    /// The event that a segment is, or `None` if it only repeats an earlier one.
    fn advance(&mut self, segment: Segment, length: u32) -> Option<Op> {
        if segment.rst {
            return Some(Op::Reset);
        }
        let end = segment.end(length);
        if self.next.is_some_and(|next| end.wrapping_sub(next) as i32 <= 0) {
            return None;
        }
        (self.opening, self.next) = (self.opening.or(segment.syn.then_some(segment.sequence)), Some(end));
        Some(match segment {
            Segment { syn: true, acknowledges: None, .. } => Op::Connect,
            Segment { syn: true, .. } => Op::Accept,
            _ if length > 0 => Op::Send,
            _ => Op::Close,
        })
    }
}

impl Flow {
    fn carries(&self, packet: &Packet) -> bool {
        match packet.segment() {
            Some(segment) => !segment.syn || self.progress.opening == Some(segment.sequence),
            None => self.since.elapsed() < LABEL_LIFE,
        }
    }
}

struct Waiting<M> {
    place: u64,
    message: M,
    outcome: Option<Outcome>,
}

impl<M> Default for Flows<M> {
    fn default() -> Self {
        Self { flows: FxHashMap::default(), lines: FxHashMap::default(), last_place: 0 }
    }
}

impl<M> Flows<M> {
    /// The packet's label, and the event that it is, if any. `name` makes a new label, given that of
    /// the packets which this one answers.
    pub fn observe(
        &mut self,
        packet: &Packet,
        name: impl FnOnce(Option<&Label>) -> Label,
    ) -> (Arc<Label>, Option<Op>) {
        let key = (packet.protocol(), packet.direction);
        if !self.flows.get(&key).is_some_and(|flow| flow.carries(packet)) {
            if self.flows.len() >= MOST_FLOWS {
                self.flows.retain(|(_, direction), _| self.lines.contains_key(direction));
            }
            let opposite =
                self.flows.get(&(key.0, key.1.reversed())).filter(|opposite| match packet.segment() {
                    Some(segment) => segment.acknowledges.is_some() || !segment.syn,
                    None => opposite.carries(packet),
                });
            // A label that is borrowed is no fresher than its source.
            let since = opposite.map_or_else(Instant::now, |opposite| opposite.since);
            let label = Arc::new(name(opposite.map(|opposite| &*opposite.label)));
            self.flows.insert(key, Flow { label, since, progress: Progress::default() });
        }
        let flow = self.flows.get_mut(&key).expect("it was there or has been added");
        let op = match packet.segment() {
            _ if !packet.is_message() => None,
            Some(segment) => flow.progress.advance(segment, packet.length),
            None => Some(Op::Send),
        };
        (Arc::clone(&flow.label), op)
    }

    pub fn is_blocked(&self, direction: Direction) -> bool {
        self.lines.contains_key(&direction)
    }

    /// Puts a segment at the end of the line, and returns its place. A decided one may only join a
    /// line that [is blocked](Self::is_blocked).
    pub fn join(&mut self, direction: Direction, message: M, outcome: Option<Outcome>) -> u64 {
        self.last_place += 1;
        self.lines.entry(direction).or_default().push_back(Waiting {
            place: self.last_place,
            message,
            outcome,
        });
        self.last_place
    }

    /// Decides the segment at `place`, and hands `deliver` all that no longer wait for an earlier one.
    pub fn decide(
        &mut self,
        direction: Direction,
        place: u64,
        outcome: Outcome,
        mut deliver: impl FnMut(M, Outcome),
    ) {
        let Some(line) = self.lines.get_mut(&direction) else { return };
        if let Ok(index) = line.binary_search_by_key(&place, |waiting| waiting.place) {
            line[index].outcome = Some(outcome);
        }
        while let Some(outcome) = line.front_mut().and_then(|first| first.outcome.take())
            && let Some(first) = line.pop_front()
        {
            deliver(first.message, outcome);
        }
        if line.is_empty() {
            self.lines.remove(&direction);
        }
    }
}

#[cfg(test)]
mod tests {
    use orchestrator_core::Dice;

    use super::*;
    use crate::naming::Naming;
    use crate::packet::Kind;

    fn direction() -> Direction {
        Direction { from: "10.0.0.1:40000".parse().unwrap(), to: "10.0.0.2:80".parse().unwrap() }
    }

    #[test]
    fn only_new_bytes_are_events_even_where_sequence_numbers_wrap() {
        let mut flows = Flows::<()>::default();
        let mut naming = Naming::new(Vec::new(), String::new(), None).unwrap();
        let mut see = |segment, length| {
            let packet = Packet { direction: direction(), kind: Kind::Tcp(segment), length };
            flows.observe(&packet, |opposite| naming.label(&packet, opposite)).1
        };
        let data = |sequence| Segment { sequence, acknowledges: Some(1), ..Segment::default() };
        let syn = |sequence| Segment { sequence, syn: true, ..Segment::default() };
        assert_eq!(see(syn(u32::MAX - 5), 0), Some(Op::Connect));
        assert_eq!(see(syn(u32::MAX - 5), 0), None);
        assert_eq!(see(data(u32::MAX - 4), 10), Some(Op::Send));
        assert_eq!(see(data(5), 10), Some(Op::Send));
        assert_eq!(see(data(u32::MAX - 4), 10), None);
        assert_eq!(see(Segment { fin: true, ..data(15) }, 0), Some(Op::Close));
        assert_eq!(see(Segment { fin: true, ..data(15) }, 0), None);
        assert_eq!(see(syn(1), 0), Some(Op::Connect), "the ports are used again");
    }

    #[test]
    fn segments_leave_in_order_however_they_are_decided() {
        for seed in 0..200 {
            let (mut dice, mut flows, mut delivered) = (Dice::new(seed), Flows::default(), Vec::new());
            let mut places: Vec<u64> = (0..20).map(|number| flows.join(direction(), number, None)).collect();
            while !places.is_empty() {
                let place = places.swap_remove(dice.below(places.len() as u64) as usize);
                flows.decide(direction(), place, Outcome::Proceed, |number, _| delivered.push(number));
            }
            assert_eq!(delivered, Vec::from_iter(0..20));
            assert!(!flows.is_blocked(direction()));
        }
    }
}
