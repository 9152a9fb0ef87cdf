//! Reads the messages of a switch.

use std::fmt;

use anyhow::{Context, Result, ensure};

use super::frame::Frame;
use super::protocol::{BASIC_FIELDS, FIELD_LIST, FLOW_LIST, HEADER, NICIRA_FIELDS, VERSION, kind};

const VERSION_BITMAP: u16 = 1;
const MORE_PARTS: u16 = 1;
const ERROR_TYPES: [&str; 6] =
    ["HELLO_FAILED", "BAD_REQUEST", "BAD_ACTION", "BAD_INSTRUCTION", "BAD_MATCH", "FLOW_MOD_FAILED"];

#[derive(Debug, PartialEq)]
pub enum Message {
    Hello { speaks_ours: bool },
    Error(Refusal),
    Echo { xid: u32, data: Vec<u8> },
    Features { datapath: u64 },
    Config { flags: u16 },
    Frame(Frame),
    Flows { xid: u32, flows: Vec<Flow>, is_last: bool },
    Barrier { xid: u32 },
    Other,
}

#[derive(Debug, PartialEq)]
pub struct Flow {
    pub priority: u16,
    pub cookie: u64,
    pub frames: u64,
}

#[derive(Debug, PartialEq)]
pub struct Refusal {
    class: u16,
    code: u16,
    /// The kind of the message that was refused.
    pub request: Option<u8>,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.request {
            Some(kind::FLOW_MOD) => "a flow",
            Some(kind::PACKET_OUT) => "a frame",
            _ => "a request",
        };
        let class =
            ERROR_TYPES.get(usize::from(self.class)).map_or(self.class.to_string(), |name| name.to_string());
        write!(f, "refused {what} with OpenFlow error {class}, code {}", self.code)
    }
}

/// Takes the first message off `bytes`, if all of it is there.
pub fn take(bytes: &mut &[u8]) -> Result<Option<Message>> {
    let Some(&[version, kind, high, low, xid @ ..]) = bytes.first_chunk::<HEADER>() else { return Ok(None) };
    let length = usize::from(u16::from_be_bytes([high, low]));
    // A hello has the newest version that its sender speaks.
    ensure!((version == VERSION || kind == kind::HELLO) && length >= HEADER, "sent what is not OpenFlow 1.3");
    let Some(whole) = bytes.split_off(..length) else { return Ok(None) };
    let message = parse(version, kind, u32::from_be_bytes(xid), Reader(&whole[HEADER..]));
    message.with_context(|| format!("sent a malformed message of type {kind}")).map(Some)
}

fn parse(version: u8, kind: u8, xid: u32, mut body: Reader<'_>) -> Option<Message> {
    Some(match kind {
        kind::HELLO => Message::Hello { speaks_ours: speaks_ours(version, body)? },
        kind::ERROR => {
            Message::Error(Refusal { class: body.u16()?, code: body.u16()?, request: body.0.get(1).copied() })
        }
        kind::ECHO_REQUEST => Message::Echo { xid, data: body.0.to_vec() },
        kind::FEATURES_REPLY => Message::Features { datapath: body.u64()? },
        kind::GET_CONFIG_REPLY => Message::Config { flags: body.u16()? },
        kind::PACKET_IN => Message::Frame(frame(body)?),
        kind::MULTIPART_REPLY if body.u16()? == FLOW_LIST => {
            let is_last = body.u16()? & MORE_PARTS == 0;
            Message::Flows { xid, flows: flows(body.after(4)?)?, is_last }
        }
        kind::BARRIER_REPLY => Message::Barrier { xid },
        _ => Message::Other,
    })
}

fn speaks_ours(newest: u8, mut elements: Reader<'_>) -> Option<bool> {
    while let Some(element) = elements.u16() {
        let length = usize::from(elements.u16()?);
        if element == VERSION_BITMAP {
            return Some(elements.u32()? & 1 << VERSION != 0);
        }
        elements.take(length.next_multiple_of(8).checked_sub(4)?)?;
    }
    Some(newest >= VERSION)
}

fn frame(mut body: Reader<'_>) -> Option<Frame> {
    let full_length = usize::from(body.after(4)?.u16()?);
    // The reason, the table and the cookie.
    (body.after(10)?.u16()? == FIELD_LIST).then_some(())?;
    let length = usize::from(body.u16()?);
    let mut fields = Reader(body.take(length.checked_sub(4)?)?);
    let bytes = body.after(length.next_multiple_of(8) - length + 2)?.0;
    let (mut port, mut context) = (None, Vec::new());
    while !fields.0.is_empty() {
        let [.., length] = *fields.0.first_chunk::<4>()?;
        let whole = fields.take(4 + usize::from(length))?;
        let mut field = Reader(whole);
        let (class, [number_and_mask, _]) = (field.u16()?, field.array()?);
        match (class, number_and_mask >> 1) {
            (BASIC_FIELDS, 0) => port = Some(field.u32()?),
            // What a frame can arrive with and an action can set: a tunnel's key, ends and options, and the mark.
            (BASIC_FIELDS, 38) | (NICIRA_FIELDS, 31..=33 | 38..=103 | 109 | 110) => {
                context.push(whole.into())
            }
            _ => {}
        }
    }
    (bytes.len() == full_length).then_some(Frame { port: port?, context, bytes: bytes.into() })
}

fn flows(list: &mut Reader<'_>) -> Option<Vec<Flow>> {
    let mut flows = Vec::new();
    while let Some(length) = list.u16() {
        let mut flow = Reader(list.take(usize::from(length).checked_sub(2)?)?);
        flows.push(Flow {
            priority: flow.after(10)?.u16()?,
            cookie: flow.after(10)?.u64()?,
            frames: flow.u64()?,
        });
    }
    Some(flows)
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    fn after(&mut self, skipped: usize) -> Option<&mut Self> {
        self.take(skipped).map(|_| self)
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_be_bytes)
    }
}

#[cfg(test)]
mod tests {
    use orchestrator_core::Dice;

    use super::*;

    fn message(version: u8, kind: u8, parts: &[&[u8]]) -> Vec<u8> {
        let body = parts.concat();
        [&[version, kind], &((HEADER + body.len()) as u16).to_be_bytes(), &[0, 0, 0, 7][..], &body].concat()
    }

    /// A message's bytes, and what they mean.
    fn sample(dice: &mut Dice) -> (Vec<u8>, Message) {
        let data = Vec::from_iter((0..dice.below(100)).map(|_| dice.roll() as u8));
        let number = dice.roll();
        match dice.below(5) {
            0 => {
                let (unknown, versions) = ([0, 9, 0, 5, 1, 0, 0, 0], number as u8);
                let bytes = message(6, kind::HELLO, &[&unknown, &[0, 1, 0, 8, 0, 0, 0, versions]]);
                (bytes, Message::Hello { speaks_ours: versions & 16 != 0 })
            }
            1 => (message(4, kind::ECHO_REQUEST, &[&data]), Message::Echo { xid: 7, data }),
            2 => {
                let flow = [
                    &[0, 56][..],
                    &[1; 10],
                    &[0, 5],
                    &[1; 10],
                    &number.to_be_bytes(),
                    &[0, 0, 0, 0, 0, 0, 0, 9],
                    &[1; 16],
                ]
                .concat();
                let flows = Vec::from([(); 2].map(|()| Flow { priority: 5, cookie: number, frames: 9 }));
                let bytes = message(4, kind::MULTIPART_REPLY, &[&[0, 1, 0, 1, 0, 0, 0, 0], &flow, &flow]);
                (bytes, Message::Flows { xid: 7, flows, is_last: false })
            }
            3 => (message(4, 12, &[&data]), Message::Other),
            _ => {
                let (port, mark) = (number as u32, [0, 1, 33 << 1, 4, 0, 0, 0, 1]);
                let head = [&[255; 4][..], &[0, data.len() as u8], &[1; 10], &[0, 1, 0, 20]].concat();
                let parts: [&[u8]; _] = [&head, &[128, 0, 0, 4], &port.to_be_bytes(), &mark, &[0; 6], &data];
                let bytes = message(4, kind::PACKET_IN, &parts);
                (bytes, Message::Frame(Frame { port, context: vec![mark.into()], bytes: data.into() }))
            }
        }
    }

    #[test]
    fn a_stream_reads_the_same_wherever_it_is_cut() {
        for mut dice in (0..300).map(Dice::new) {
            let (parts, expected): (Vec<_>, Vec<_>) = (0..10).map(|_| sample(&mut dice)).unzip();
            let (mut pending, mut read) = (Vec::new(), Vec::new());
            for piece in parts.concat().chunks(1 + dice.below(200) as usize) {
                pending.extend(piece);
                let mut rest = &pending[..];
                read.extend(std::iter::from_fn(|| take(&mut rest).unwrap()));
                pending = rest.to_vec();
            }
            assert_eq!((read, pending), (expected, Vec::new()));
        }
    }

    #[test]
    fn a_damaged_message_is_refused_or_read_to_the_length_that_it_states() {
        let mut refused = 0;
        for mut dice in (0..20_000).map(Dice::new) {
            let mut bytes = sample(&mut dice).0;
            for _ in 0..=dice.below(3) {
                let at = dice.below(bytes.len().min(48) as u64) as usize;
                bytes[at] = (dice.roll() as u8) >> dice.below(8);
            }
            let (stated, mut rest) = (usize::from(u16::from_be_bytes([bytes[2], bytes[3]])), &bytes[..]);
            match take(&mut rest) {
                Ok(Some(_)) => assert!(stated >= HEADER && rest == &bytes[stated..]),
                Ok(None) => assert!(stated > bytes.len() && rest == bytes),
                Err(_) => refused += 1,
            }
        }
        assert!(refused > 1000);
    }
}
