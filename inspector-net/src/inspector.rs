//! The loop that receives packets, and the verdicts.

use std::io::{self, ErrorKind, PipeReader, PipeWriter};
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use nfq::{Message, Verdict};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use orchestrator_core::words::count;
use orchestrator_core::{Answer, Op, Orchestrator, Outcome, Spinner};
use parking_lot::Mutex;

use crate::flows::Flows;
use crate::naming::Naming;
use crate::packet::{Packet, Protocol};
use crate::queue::{self, Counters};

/// How many packets may pass between two looks at whether to stop.
const BATCH: usize = 4096;

pub struct Config {
    pub queue: u16,
    /// Names for addresses. A packet belongs to the node that has its sender's name.
    pub hosts: Vec<(IpAddr, String)>,
    /// The node of all other packets.
    pub node: String,
}

pub struct Inspector {
    shared: Arc<Mutex<Shared>>,
    counters: Counters,
    /// Closing it ends the thread.
    stop: PipeWriter,
    thread: JoinHandle<io::Result<()>>,
}

/// What both the receiving thread and the releasing one need. It is locked before the orchestrator.
struct Shared {
    verdicts: Verdicts,
    flows: Flows<Message>,
}

struct Verdicts {
    queue: nfq::Queue,
    first_error: Option<io::Error>,
}

impl Verdicts {
    fn give(&mut self, mut message: Message, accepted: bool) {
        message.set_verdict(if accepted { Verdict::Accept } else { Verdict::Drop });
        if let Err(error) = self.queue.verdict(message) {
            self.first_error.get_or_insert(error);
        }
    }
}

impl Inspector {
    /// Serves a queue of the calling thread's network namespace.
    pub fn start(config: Config, orchestrator: Arc<dyn Orchestrator>) -> Result<Self> {
        let queue::Opened { queue, socket, counters } = queue::open(config.queue)?;
        let shared = Shared { verdicts: Verdicts { queue, first_error: None }, flows: Flows::default() };
        let shared = Arc::new(Mutex::new(shared));
        let naming = Naming::new(config.hosts, config.node)?;
        let mut receiver = Receiver { shared: Arc::clone(&shared), orchestrator, naming };
        let (stopped, stop) = io::pipe()?;
        let thread = thread::spawn(move || receiver.run(&socket, &stopped));
        Ok(Self { shared, counters, stop, thread })
    }

    /// Fails if packets were lost that no rule or policy dropped. Calm the orchestrator first: the
    /// kernel drops what is still held when the queue closes.
    pub fn finish(self) -> Result<()> {
        drop(self.stop);
        self.thread.join().expect("the packet thread panicked").context("cannot receive packets")?;
        if let Some(error) = self.shared.lock().verdicts.first_error.take() {
            return Err(error).context("the kernel refused a verdict on a packet");
        }
        let lost = self.counters.read()?.lost;
        anyhow::ensure!(
            lost == 0,
            "the packet queue overflowed, and the kernel dropped {}",
            count(lost, "packet")
        );
        Ok(())
    }
}

struct Receiver {
    shared: Arc<Mutex<Shared>>,
    orchestrator: Arc<dyn Orchestrator>,
    naming: Naming,
}

impl Receiver {
    fn run(&mut self, socket: &OwnedFd, stopped: &PipeReader) -> io::Result<()> {
        let mut spinner = Spinner::default();
        loop {
            let mut ready = [socket.as_fd(), stopped.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            match poll(&mut ready, PollTimeout::NONE) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
            for _ in 0..BATCH {
                let Some(message) = self.receive().or_else(|| spinner.spin(|| self.receive())) else { break };
                self.inspect(message?);
            }
            if ready[1].any() == Some(true) {
                return Ok(());
            }
        }
    }

    fn receive(&self) -> Option<io::Result<Message>> {
        match self.shared.lock().verdicts.queue.recv() {
            // ENOENT answers a verdict on a packet that the kernel has flushed, as when a link goes away.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::WouldBlock | ErrorKind::Interrupted | ErrorKind::NotFound
                ) =>
            {
                None
            }
            received => Some(received),
        }
    }

    fn inspect(&mut self, message: Message) {
        let Shared { verdicts, flows } = &mut *self.shared.lock();
        let Some(packet) = Packet::parse(message.get_payload(), message.get_original_len()) else {
            return verdicts.give(message, true);
        };
        let Protocol::Tcp(segment) = packet.protocol else {
            return match self.orchestrator.submit(&self.naming.event(&packet, Op::Send, None)) {
                Answer::Now(outcome) => verdicts.give(message, accepts(&outcome)),
                Answer::Later(slot) => {
                    let shared = Arc::clone(&self.shared);
                    slot.fill(move |outcome| shared.lock().verdicts.give(message, accepts(&outcome)));
                }
            };
        };
        // A bare ACK tells the program nothing, and holding it would only make the peer resend.
        if packet.length == 0 && !(segment.syn || segment.fin || segment.rst) {
            return verdicts.give(message, true);
        }

        let direction = packet.direction;
        let answer = match flows.observe(direction, segment, packet.length) {
            Some((op, from_listener)) => {
                self.orchestrator.submit(&self.naming.event(&packet, op, from_listener))
            }
            None => Answer::Now(Outcome::Proceed),
        };
        match answer {
            Answer::Now(outcome) if flows.is_blocked(direction) => {
                flows.join(direction, message, Some(accepts(&outcome)));
            }
            Answer::Now(outcome) => verdicts.give(message, accepts(&outcome)),
            Answer::Later(slot) => {
                let (place, shared) = (flows.join(direction, message, None), Arc::clone(&self.shared));
                slot.fill(move |outcome| {
                    let Shared { verdicts, flows } = &mut *shared.lock();
                    flows.decide(direction, place, accepts(&outcome), |message, accepted| {
                        verdicts.give(message, accepted)
                    });
                });
            }
        }
    }
}

fn accepts(outcome: &Outcome) -> bool {
    *outcome != Outcome::Drop
}
