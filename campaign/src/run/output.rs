//! What commands print: kept as logs, and passed on line by line.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Log;

/// Of each log the end is kept, since that is where a failure shows.
const LARGEST_LOG: usize = 16 << 20;
const ABRIDGED: &str = "[nmz: the first";
/// A longer line is passed on in pieces.
const LONGEST_LINE: u64 = 64 << 10;

/// The reading end, which knows how much has been passed on.
struct Pipe {
    end: PipeReader,
    progress: Mutex<Progress>,
    advanced: Condvar,
}

/// In bytes.
#[derive(Default)]
struct Progress {
    read: usize,
    passed_on: usize,
}

impl Read for &Pipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut progress = self.progress.lock();
        progress.passed_on = progress.read;
        self.advanced.notify_all();
        let mut readable = [PollFd::new(self.end.as_fd(), PollFlags::POLLIN)];
        MutexGuard::unlocked(&mut progress, || poll(&mut readable, PollTimeout::NONE))?;
        (&self.end).read(buffer).inspect(|length| progress.read += length)
    }
}

pub struct Output {
    pub name: String,
    pipe: Arc<Pipe>,
    writer: PipeWriter,
    reader: JoinHandle<String>,
}

impl Output {
    /// The log starts with `earlier`.
    pub fn new(name: &str, earlier: String, on_line: impl FnMut(&str) + Send + 'static) -> io::Result<Self> {
        let (end, writer) = io::pipe()?;
        let pipe = Arc::new(Pipe { end, progress: Mutex::default(), advanced: Condvar::new() });
        Ok(Self {
            name: name.to_owned(),
            pipe: Arc::clone(&pipe),
            writer,
            reader: thread::spawn(move || collect(&pipe, earlier, on_line)),
        })
    }

    pub fn writer(&self) -> io::Result<PipeWriter> {
        self.writer.try_clone()
    }

    /// Waits until the lines that have been printed so far have been passed on.
    pub fn catch_up(&self) {
        let (mut progress, mut unread) = (self.pipe.progress.lock(), 0 as libc::c_int);
        // SAFETY: FIONREAD writes one int.
        unsafe { libc::ioctl(self.pipe.end.as_raw_fd(), libc::FIONREAD, &raw mut unread) };
        let printed = progress.read + unread as usize;
        self.pipe.advanced.wait_while(&mut progress, |progress| progress.passed_on < printed);
    }

    /// Waits until every process that writes to it has ended.
    pub fn finish(self) -> Log {
        drop(self.writer);
        Log { name: self.name, text: self.reader.join().expect("a log thread panicked") }
    }
}

impl Log {
    /// Its last `most` bytes.
    pub(crate) fn end(&self, most: usize) -> Cow<'_, str> {
        let start = self.text.ceil_char_boundary(self.text.len().saturating_sub(most));
        without_start(&self.text[start..], start)
    }

    pub(super) fn is_abridged(&self) -> bool {
        self.text.starts_with(ABRIDGED)
    }
}

fn collect(pipe: &Pipe, earlier: String, mut on_line: impl FnMut(&str)) -> String {
    let (mut reader, mut line) = (BufReader::with_capacity(LONGEST_LINE as usize, pipe), Vec::new());
    let (mut kept, mut left_out) = (VecDeque::from(earlier.into_bytes()), 0);
    while (&mut reader).take(LONGEST_LINE).read_until(b'\n', &mut line).is_ok_and(|length| length > 0) {
        on_line(String::from_utf8_lossy(&line).trim_end_matches(['\n', '\r']));
        let excess = (kept.len() + line.len()).saturating_sub(LARGEST_LOG);
        left_out += kept.drain(..excess).len();
        kept.extend(&line);
        line.clear();
    }
    without_start(&String::from_utf8_lossy(kept.make_contiguous()), left_out).into_owned()
}

fn without_start(text: &str, left_out: usize) -> Cow<'_, str> {
    if left_out == 0 {
        text.into()
    } else {
        format!("{ABRIDGED} {left_out} bytes were left out]\n{text}").into()
    }
}
