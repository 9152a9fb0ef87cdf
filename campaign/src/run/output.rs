//! What commands print: kept as logs, and passed on line by line.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read};
use std::thread::{self, JoinHandle};

use super::Log;

/// Of each log the end is kept, since that is where a failure shows.
const LARGEST_LOG: usize = 16 << 20;
/// A longer line is passed on in pieces.
const LONGEST_LINE: u64 = 64 << 10;

pub struct Output {
    pub name: String,
    writer: PipeWriter,
    reader: JoinHandle<String>,
}

impl Output {
    /// The log starts with `earlier`.
    pub fn new(name: &str, earlier: String, on_line: impl FnMut(&str) + Send + 'static) -> io::Result<Self> {
        let (pipe, writer) = io::pipe()?;
        Ok(Self {
            name: name.to_owned(),
            writer,
            reader: thread::spawn(move || collect(pipe, earlier, on_line)),
        })
    }

    pub fn writer(&self) -> io::Result<PipeWriter> {
        self.writer.try_clone()
    }

    /// Waits until every process that writes to it has ended.
    pub fn finish(self) -> Log {
        drop(self.writer);
        Log { name: self.name, text: self.reader.join().expect("a log thread panicked") }
    }
}

fn collect(pipe: PipeReader, earlier: String, mut on_line: impl FnMut(&str)) -> String {
    let (mut reader, mut line) = (BufReader::with_capacity(LONGEST_LINE as usize, pipe), Vec::new());
    let (mut kept, mut left_out) = (VecDeque::from(earlier.into_bytes()), 0);
    while (&mut reader).take(LONGEST_LINE).read_until(b'\n', &mut line).is_ok_and(|length| length > 0) {
        on_line(String::from_utf8_lossy(&line).trim_end_matches(['\n', '\r']));
        let excess = (kept.len() + line.len()).saturating_sub(LARGEST_LOG);
        left_out += kept.drain(..excess).len();
        kept.extend(&line);
        line.clear();
    }
    let text = String::from_utf8_lossy(kept.make_contiguous());
    if left_out == 0 {
        text.into_owned()
    } else {
        format!("[nmz: the first {left_out} bytes were left out]\n{text}")
    }
}
