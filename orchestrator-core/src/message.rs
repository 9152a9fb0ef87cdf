//! Tells the messages of one connection apart, so that a rare one stands out among heartbeats.
//!
//! What comes of this enters failure files, so it never changes.

use std::fmt::Write;

use crate::{Detail, Event, Op};

/// How much of a payload is looked at.
pub const OPENING: usize = 64;
/// Ends the message of a packet that is no text.
pub(crate) const BYTES: &str = " bytes";
/// The message of a line that runs while its process has other threads.
pub(crate) const CONCURRENT: &str = "concurrent";
/// The keys with which JSON commonly says what a message is.
const TELLING_KEYS: [&str; 9] = ["type", "method", "op", "cmd", "command", "action", "kind", "event", "msg"];
const LOG_WORDS: usize = 8;
const LOG_OPENING: usize = 300;

/// Fills `message` with the first word of a packet of text or the type of one in JSON, the size of any other packet, or the first words
/// of a log line, or with [`CONCURRENT`]. Other events have none.
pub(crate) fn read(event: &Event<'_>, message: &mut String) {
    message.clear();
    match event.detail {
        Detail::Packet { opening, length, .. } if event.op == Op::Send => {
            let opening = &opening[..opening.len().min(OPENING)];
            if is_text(opening) {
                let is_key = |word: &&[u8]| TELLING_KEYS.iter().any(|key| key.as_bytes() == *word);
                let told = words(opening).skip_while(|word| !is_key(word)).nth(1);
                join(
                    told.filter(|_| opening.starts_with(b"{")).or_else(|| words(opening).next()).into_iter(),
                    message,
                );
            } else {
                let _ = write!(message, "{length}{BYTES}");
            }
        }
        Detail::Log { line } => {
            join(words(&line.as_bytes()[..line.len().min(LOG_OPENING)]).take(LOG_WORDS), message);
        }
        Detail::Function { is_alone: false, .. } if event.op == Op::Line => message.push_str(CONCURRENT),
        _ => {}
    }
}

/// A header of a few bytes may come before the text.
pub(crate) fn is_text(bytes: &[u8]) -> bool {
    let printable = bytes.iter().filter(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace()).count();
    printable * 4 >= bytes.len() * 3
}

/// Whatever holds a digit, and a letter by itself, is likely to differ from one message to the next.
fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let tokens = text.split(|byte| !byte.is_ascii_alphanumeric() && *byte != b'_');
    tokens.filter(|token| token.len() > 1 && !token.iter().any(u8::is_ascii_digit))
}

fn join<'a>(words: impl Iterator<Item = &'a [u8]>, message: &mut String) {
    for word in words {
        message.extend((!message.is_empty()).then_some(' '));
        message.extend(word.iter().copied().map(char::from));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(op: Op, detail: Detail<'_>) -> String {
        let mut message = String::new();
        read(&Event { node: "a", op, target: "", detail }, &mut message);
        message
    }

    #[test]
    fn a_message_holds_nothing_that_varies() {
        let cases: [(&[u8], &str); 7] = [
            (br#"{"key":"YQ==","value":"MQ=="}"#, "key"),
            (b"17 PUT k7 apple\nGET k7\n", "PUT"),
            (b"*3\r\n$3\r\nSET\r\n$1\r\na\r\n", "SET"),
            (br#"{"id":7,"type":"vote_request","term":3}"#, "vote_request"),
            (b"\0\0\0\x0cPING from n1", "PING"),
            (b"\x08\x01\x10\xfeok", "99 bytes"),
            (b"42\n", ""),
        ];
        for (opening, expected) in cases {
            let packet =
                Detail::Packet { to: "b", port: None, length: 99, sender: "a", receiver: "b", opening };
            assert_eq!(message(Op::Send, packet), expected);
        }
        let line = "12:00:01 I | raft: 8e9e05c5 became leader at term 2";
        assert_eq!(message(Op::Log, Detail::Log { line }), "raft became leader at term");
    }
}
