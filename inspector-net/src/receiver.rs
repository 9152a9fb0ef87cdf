//! Takes packets from the queue, and feeds them to the pipeline.

use std::io::{self, ErrorKind, PipeReader};
use std::os::fd::{AsFd, OwnedFd};

use nfq::Message;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use orchestrator_core::Spinner;
use parking_lot::Mutex;

use crate::forgery;
use crate::kernel::Kernel;
use crate::pipeline::{Arrival, Pipeline};
use crate::priority::Priority;

/// How many packets may pass between two looks at whether to stop.
const BATCH: usize = 4096;

pub struct Receiver {
    /// Locked until its packet has been inspected, and before anything else.
    pub(crate) queue: Mutex<nfq::Queue>,
    pub(crate) pipeline: Pipeline<Kernel>,
}

impl Receiver {
    pub(crate) fn run(&self, socket: &OwnedFd, stopped: &PipeReader) -> io::Result<()> {
        let (mut spinner, mut priority) = (Spinner::default(), Priority::take_over());
        loop {
            let mut ready = [socket.as_fd(), stopped.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            match poll(&mut ready, PollTimeout::NONE) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
            let is_stopped = ready[1].any() == Some(true);
            for _ in 0..BATCH {
                // Verdicts go out together once no more packets wait.
                let next = self.receive().or_else(|| {
                    self.pipeline.flush();
                    self.receive().or_else(|| if is_stopped { None } else { spinner.spin(|| self.receive()) })
                });
                let Some(length) = next.transpose()? else { break };
                priority.count(length);
            }
            self.pipeline.flush();
            if is_stopped {
                return Ok(());
            }
        }
    }

    /// Returns once the packets that were sent before the call have been events.
    pub fn catch_up(&self) {
        std::iter::from_fn(|| self.receive()?.ok()).take(BATCH).for_each(drop);
        self.pipeline.flush();
    }

    /// Inspects one packet if there is any, and returns its length.
    fn receive(&self) -> Option<io::Result<usize>> {
        let mut queue = self.queue.lock();
        loop {
            match queue.recv() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                // ENOENT answers a verdict on a packet that the kernel has flushed, as when a link goes away.
                Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::NotFound) => {}
                received => {
                    return Some(
                        received
                            .inspect(|message| self.inspect(message))
                            .map(|message| message.get_original_len()),
                    );
                }
            }
        }
    }

    fn inspect(&self, message: &Message) {
        let id = message.get_packet_id();
        if message.get_nfmark() == forgery::MARK {
            return self.pipeline.pass(&id);
        }
        let (start, full_length) = (message.get_payload(), message.get_original_len());
        self.pipeline.inspect(id, Arrival { start, full_length, is_batch: message.is_seg_offloaded() });
    }
}
