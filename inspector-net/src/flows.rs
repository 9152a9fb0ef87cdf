//! Each direction of a TCP connection: which segments are news, and the line in which they wait.

use std::collections::VecDeque;

use orchestrator_core::Op;
use rustc_hash::FxHashMap;

use crate::packet::{Direction, Segment};

/// Past this many directions the idle ones are forgotten. At worst a resent segment then counts as new.
const MOST_FLOWS: usize = 200_000;

pub struct Flows<M> {
    flows: FxHashMap<Direction, Flow<M>>,
    last_place: u64,
}

struct Flow<M> {
    /// The SYN's sequence number, which tells a resent SYN from a new connection on the same ports.
    opening: Option<u32>,
    /// The sequence number after the last one seen.
    next: Option<u32>,
    /// Whether the sender is the connection's listening side, if the handshake was seen.
    from_listener: Option<bool>,
    /// In order of arrival. The first is undecided.
    line: VecDeque<Waiting<M>>,
}

impl<M> Default for Flow<M> {
    fn default() -> Self {
        Self { opening: None, next: None, from_listener: None, line: VecDeque::new() }
    }
}

struct Waiting<M> {
    place: u64,
    message: M,
    accepted: Option<bool>,
}

impl<M> Default for Flows<M> {
    fn default() -> Self {
        Self { flows: FxHashMap::default(), last_place: 0 }
    }
}

impl<M> Flows<M> {
    /// The event that a segment is, or `None` if it only repeats an earlier one. Also whether it
    /// comes from the listening side.
    pub fn observe(
        &mut self,
        direction: Direction,
        segment: Segment,
        length: u32,
    ) -> Option<(Op, Option<bool>)> {
        if self.flows.len() >= MOST_FLOWS {
            self.flows.retain(|_, flow| !flow.line.is_empty());
        }
        if segment.rst {
            // A refused connection has no handshake in this direction, but began one in the other.
            let to_listener = self.flows.get(&direction.reversed()).and_then(|flow| flow.from_listener);
            return Some((Op::Reset, to_listener.map(|listener| !listener)));
        }
        let flow = self.flows.entry(direction).or_default();
        if segment.syn && flow.opening.replace(segment.sequence) != Some(segment.sequence) {
            flow.next = None;
            flow.from_listener = Some(segment.ack);
        }
        let end = segment.sequence.wrapping_add(length + u32::from(segment.syn) + u32::from(segment.fin));
        if flow.next.is_some_and(|next| end.wrapping_sub(next) as i32 <= 0) {
            return None;
        }
        flow.next = Some(end);
        let op = match segment {
            Segment { syn: true, ack: false, .. } => Op::Connect,
            Segment { syn: true, .. } => Op::Accept,
            _ if length > 0 => Op::Send,
            _ => Op::Close,
        };
        Some((op, flow.from_listener))
    }

    pub fn is_blocked(&self, direction: Direction) -> bool {
        self.flows.get(&direction).is_some_and(|flow| !flow.line.is_empty())
    }

    /// Puts a segment at the end of the line, and returns its place. A decided one may only join a
    /// line that [is blocked](Self::is_blocked).
    pub fn join(&mut self, direction: Direction, message: M, accepted: Option<bool>) -> u64 {
        self.last_place += 1;
        self.flows.entry(direction).or_default().line.push_back(Waiting {
            place: self.last_place,
            message,
            accepted,
        });
        self.last_place
    }

    /// Decides the segment at `place`, and hands `deliver` all that no longer wait for an earlier one.
    pub fn decide(
        &mut self,
        direction: Direction,
        place: u64,
        accepted: bool,
        mut deliver: impl FnMut(M, bool),
    ) {
        let Some(Flow { line, .. }) = self.flows.get_mut(&direction) else { return };
        if let Ok(index) = line.binary_search_by_key(&place, |waiting| waiting.place) {
            line[index].accepted = Some(accepted);
        }
        while let Some(accepted) = line.front().and_then(|first| first.accepted) {
            line.pop_front().into_iter().for_each(|first| deliver(first.message, accepted));
        }
    }
}

#[cfg(test)]
mod tests {
    use orchestrator_core::Dice;

    use super::*;

    fn direction() -> Direction {
        Direction { from: "10.0.0.1:40000".parse().unwrap(), to: "10.0.0.2:80".parse().unwrap() }
    }

    #[test]
    fn only_new_bytes_are_events_even_where_sequence_numbers_wrap() {
        let mut flows = Flows::<()>::default();
        let mut see = |segment, length| flows.observe(direction(), segment, length).map(|(op, _)| op);
        let data = |sequence| Segment { sequence, ack: true, ..Segment::default() };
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
                flows.decide(direction(), place, true, |number, _| delivered.push(number));
            }
            assert_eq!(delivered, Vec::from_iter(0..20));
            assert!(!flows.is_blocked(direction()));
        }
    }
}
