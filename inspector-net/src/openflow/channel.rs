//! Messages over a socket, without ever waiting for the other end.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nix::poll::PollFlags;

use super::incoming::{self, Message};

/// One peer is read this much at a time, and then the others have their turn.
const READ_AT_ONCE: u64 = 256 << 10;
/// A peer is not listened to while this much waits for it, so its answers cannot pile up.
const CONGESTED: usize = 16 << 20;

pub struct Channel {
    /// Shared, so that it can be polled without a lock.
    pub socket: Arc<File>,
    /// When the peer last took a part of what waited for it, but not all.
    pub was_busy: Instant,
    unread: Vec<u8>,
    unsent: VecDeque<u8>,
}

impl Channel {
    pub fn new(socket: OwnedFd) -> Self {
        Self {
            socket: Arc::new(socket.into()),
            was_busy: Instant::now(),
            unread: Vec::new(),
            unsent: VecDeque::new(),
        }
    }

    pub fn interest(&self) -> PollFlags {
        match self.unsent.len() {
            0 => PollFlags::POLLIN,
            1..CONGESTED => PollFlags::POLLIN | PollFlags::POLLOUT,
            _ => PollFlags::POLLOUT,
        }
    }

    /// The messages that have arrived whole.
    pub fn receive(&mut self) -> Result<Vec<Message>> {
        match (&*self.socket).take(READ_AT_ONCE).read_to_end(&mut self.unread) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            read => ensure!(read.context("hung up")? > 0, "hung up"),
        }
        let mut rest = &self.unread[..];
        let messages = std::iter::from_fn(|| incoming::take(&mut rest).transpose()).collect();
        self.unread.drain(..self.unread.len() - rest.len());
        messages
    }

    /// It leaves with a [`Self::flush`].
    pub fn send(&mut self, message: &[u8]) {
        self.unsent.extend(message);
    }

    /// Writes what the socket takes, and returns whether that was all.
    pub fn flush(&mut self) -> io::Result<bool> {
        let before = self.unsent.len();
        while !self.unsent.is_empty() {
            match (&*self.socket).write(self.unsent.as_slices().0) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                written => drop(self.unsent.drain(..written?)),
            }
        }
        if (1..before).contains(&self.unsent.len()) {
            self.was_busy = Instant::now();
        }
        Ok(self.unsent.is_empty())
    }
}
