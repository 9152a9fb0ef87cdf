//! The wire format. Each side opens with [`GREETING`]; then come frames of a little-endian `u32`
//! length and that many bytes of bincode.

use std::io::{self, Read, Write};

use bincode::config::Config;
use serde::{Deserialize, Serialize};

use crate::{Event, Outcome, Ticket};

/// The last byte is the version. Raise it whenever a type in a frame changes.
const GREETING: [u8; 4] = *b"nmz\x06";
const LARGEST_FRAME: usize = 1 << 20;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Request<'a> {
    pub ticket: Ticket,
    #[serde(borrow)]
    pub event: Event<'a>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    /// Sent first, and then as a heartbeat.
    Alive {
        seed: u64,
    },
    Answer {
        ticket: Ticket,
        outcome: Outcome,
        held: bool,
    },
}

fn config() -> impl Config {
    // Without a limit, a bad length inside a frame makes bincode allocate it and abort the process.
    bincode::config::standard().with_limit::<LARGEST_FRAME>()
}

fn invalid(problem: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem.to_string())
}

pub fn greet(stream: &mut (impl Read + Write)) -> io::Result<()> {
    stream.write_all(&GREETING)?;
    let mut theirs = [0; GREETING.len()];
    stream.read_exact(&mut theirs)?;
    match theirs {
        GREETING => Ok(()),
        [b'n', b'm', b'z', version] => Err(invalid(format!(
            "the peer speaks version {version} of the protocol and this build {}: use one build of nmz for both",
            GREETING[3]
        ))),
        _ => Err(invalid("the peer does not speak nmz's protocol")),
    }
}

pub fn write(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut frame = Vec::with_capacity(128);
    frame.extend([0; 4]);
    let length = bincode::serde::encode_into_std_write(message, &mut frame, config()).map_err(invalid)?;
    frame[..4].copy_from_slice(&(length as u32).to_le_bytes());
    stream.write_all(&frame)
}

pub fn read<'a, T: Deserialize<'a>>(mut stream: impl Read, buffer: &'a mut Vec<u8>) -> io::Result<T> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > LARGEST_FRAME {
        return Err(invalid(format!("a frame of {length} bytes is over the limit of {LARGEST_FRAME}")));
    }
    buffer.resize(length, 0);
    stream.read_exact(buffer)?;
    match bincode::serde::borrow_decode_from_slice(buffer, config()).map_err(invalid)? {
        (message, used) if used == length => Ok(message),
        _ => Err(invalid("a frame is longer than its message")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Detail, Dice, FileError, Op};

    #[test]
    fn the_bytes_belong_to_this_version() {
        let detail = Detail::File { path: "a1", offset: 300, length: 5, caller: "cp", thread: 9 };
        let request = Request { ticket: 7, event: Event { node: "db", op: Op::Write, target: "a#", detail } };
        let reply = Reply::Answer { ticket: 7, outcome: Outcome::Fail(FileError::NoSpace), held: true };
        let mut bytes = GREETING.to_vec();
        write(&mut bytes, &request).unwrap();
        write(&mut bytes, &reply).unwrap();
        assert_eq!(
            bytes,
            b"nmz\x06\x14\0\0\0\x07\x02db\x03\x02a#\0\x02a1\xfb\x2c\x01\x05\x02cp\x09\x05\0\0\0\x01\x07\x01\x01\x01"
        );
        assert_eq!(read::<Request>(&bytes[4..], &mut Vec::new()).unwrap(), request);
    }

    #[test]
    fn whatever_garbage_decodes_is_a_message() {
        let mut dice = Dice::new(1);
        let mut refused = 0;
        for _ in 0..20_000 {
            let length = dice.below(24) as u32;
            let mut frame = length.to_le_bytes().to_vec();
            frame.extend((0..length).map(|_| [0, 1, 2, 253, 255][dice.below(5) as usize]));
            refused += u32::from(read::<Request>(&frame[..], &mut Vec::new()).is_err());
            if let Ok(reply) = read::<Reply>(&frame[..], &mut Vec::new()) {
                let mut again = Vec::new();
                write(&mut again, &reply).unwrap();
                assert_eq!(read::<Reply>(&again[..], &mut Vec::new()).unwrap(), reply);
            }
        }
        assert!(refused > 19_000);
    }
}
