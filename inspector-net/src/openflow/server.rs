//! The one thread that talks to all bridges, and feeds their frames to the pipeline.

use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use parking_lot::{MappedMutexGuard, MutexGuard};

use super::bridges::{Bridges, Held};
use super::door::Door;
use super::switch::Switch;
use crate::pipeline::{Arrival, Pipeline};

const MOST_PEERS: usize = 64;
/// Milliseconds between two looks at the switches' timers.
const TICK: u8 = 50;

pub struct Server {
    pipeline: Pipeline<Bridges>,
    /// `None` while taking leave.
    door: Option<Door>,
    /// A byte asks for a look at the switches, and its end for taking leave.
    bell: UnixStream,
    last_id: u16,
}

impl Server {
    pub fn new(pipeline: Pipeline<Bridges>, door: Door, bell: UnixStream) -> Self {
        // So that two inspectors of one bridge do not both pass on each frame.
        Self { pipeline, door: Some(door), bell, last_id: std::process::id() as u16 }
    }

    pub fn run(mut self) -> io::Result<()> {
        while self.door.is_some() || !self.bridges().switches.is_empty() {
            let (has_rung, has_caller, have_spoken) = self.wait()?;
            if has_rung && self.bell.read(&mut [0; 4096])? == 0 {
                self.door = None;
                self.bridges().switches.iter_mut().for_each(Switch::take_leave);
            }
            // From the end, since a switch may be removed.
            for (index, has_spoken) in have_spoken.into_iter().enumerate().rev() {
                self.serve(index, has_spoken);
            }
            if has_caller {
                self.admit();
            }
        }
        Ok(())
    }

    fn bridges(&self) -> MappedMutexGuard<'_, Bridges> {
        MutexGuard::map(self.pipeline.links.0.lock(), |shared| &mut shared.wire.outlet)
    }

    /// Returns whether the bell, the door and each switch need a look.
    fn wait(&self) -> io::Result<(bool, bool, Vec<bool>)> {
        let channels = Vec::from_iter(
            self.bridges()
                .switches
                .iter()
                .map(|Switch { channel, .. }| (Arc::clone(&channel.socket), channel.interest())),
        );
        let own = self.door.iter().flat_map(|door| [Some(self.bell.as_fd()), door.listener()]).flatten();
        let mut fds =
            Vec::from_iter(channels.iter().map(|(socket, interest)| PollFd::new(socket.as_fd(), *interest)));
        fds.extend(own.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        match poll(&mut fds, TICK) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let mut readable =
            fds.iter().map(|fd| fd.revents().is_none_or(|events| !(events - PollFlags::POLLOUT).is_empty()));
        let have_spoken = readable.by_ref().take(channels.len()).collect();
        // A door without a listener has a timer instead.
        Ok((readable.next().unwrap_or(false), readable.next().unwrap_or(true), have_spoken))
    }

    fn serve(&self, index: usize, has_spoken: bool) {
        let frames = if has_spoken { self.bridges().receive(index) } else { Ok(Vec::new()) };
        let received = frames.map(|frames| frames.into_iter().for_each(|held| self.inspect(held)));
        let Bridges { switches, trouble, .. } = &mut *self.bridges();
        let switch = &mut switches[index];
        // Even a peer that is turned away is told what is left to tell.
        if let Err(error) = received.and(switch.tick()) {
            trouble.complain(format!("{} {error}", switch.name()));
        } else if !switch.is_closed() {
            return;
        }
        switches.remove(index);
    }

    fn inspect(&self, held: Held) {
        let held = Arc::new(held);
        match held.frame.packet().map(|range| &held.frame.bytes[range]) {
            Some(start) => {
                let arrival = Arrival { start, full_length: start.len(), is_batch: false };
                self.pipeline.inspect(Arc::clone(&held), arrival);
            }
            None => self.pipeline.pass(&held),
        }
    }

    fn admit(&mut self) {
        let peers = self.bridges().switches.len();
        let Some(peer) = self.door.as_mut().map(|door| door.next_peer(peers > 0)) else { return };
        match peer {
            Ok(peer) if peers < MOST_PEERS => {
                // 0 is every controller that has not chosen an id.
                self.last_id = self.last_id.checked_add(1).unwrap_or(1);
                self.bridges().switches.push(Switch::greet(peer, self.last_id));
            }
            Ok(_) => {
                self.bridges().trouble.complain(format!("turned a peer away: {MOST_PEERS} are connected"))
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => self.bridges().trouble.complain(format!("cannot take a peer: {error}")),
        }
    }
}
