//! An NFQUEUE that loses nothing, its verdicts, and finding out if it did.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use anyhow::{Context, Result, bail};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::socket::{MsgFlags, NetlinkAddr, getsockname, send, setsockopt, sockopt};

use crate::netlink;

/// Room for an IPv6 header, extension headers and a TCP header with options. The payload stays in
/// the kernel.
const COPIED_BYTES: u16 = 192;
const MOST_PACKETS: u32 = 100_000;
const RECEIVE_BUFFER: usize = 64 << 20;
/// The kernel delivers a batch of verdicts in one go, and each receiver is woken once for it.
const VERDICTS_AT_ONCE: usize = 64;
const VERDICT_LENGTH: usize = 32;
/// Far from the numbers that people choose.
pub const FIRST_OWN_NUMBER: u16 = 28_000;
/// One line for each bound queue of the namespace in which the file was opened.
const COUNTERS: &str = "/proc/thread-self/net/netfilter/nfnetlink_queue";

pub struct Opened {
    pub queue: nfq::Queue,
    /// A duplicate of the queue's socket, for polling.
    pub socket: OwnedFd,
    pub verdicts: Verdicts,
    pub counters: Counters,
}

pub fn free_number() -> u16 {
    let is_free = |number: &u16| Counters::open(*number).and_then(|counters| counters.read()).is_err();
    (FIRST_OWN_NUMBER..u16::MAX).find(is_free).unwrap_or(u16::MAX)
}

/// With `whole`, packets come with their payloads.
pub fn open(number: u16, whole: bool) -> Result<Opened> {
    let mut queue = nfq::Queue::open().context("this kernel has no netfilter netlink (module nfnetlink)")?;
    if let Err(error) = queue.bind(number) {
        if let Ok(owner) = Counters::open(number).and_then(|counters| counters.read()) {
            bail!(
                "queue {number} is busy: it is served by netlink port {} (usually the pid); \
                 stop that program, or use another number here and in the iptables rule",
                owner.port
            );
        }
        return Err(error)
            .context(format!("cannot bind queue {number} (the kernel needs the module nfnetlink_queue)"));
    }
    queue.set_copy_range(number, if whole { u16::MAX } else { COPIED_BYTES })?;
    queue.set_queue_max_len(number, MOST_PACKETS)?;
    // Otherwise the kernel cuts each large segment up before it queues it.
    queue.set_recv_gso(number, true)?;
    queue.set_nonblocking(true);

    let counters = Counters::open(number)?;
    let socket = socket_with_port(counters.read()?.port)?;
    setsockopt(&socket, sockopt::RcvBufForce, &RECEIVE_BUFFER)
        .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &RECEIVE_BUFFER))?;
    let verdicts = Verdicts { socket: socket.try_clone()?, number, pending: Vec::new(), first_error: None };
    Ok(Opened { queue, socket, verdicts, counters })
}

/// nfq's own verdicts would take a system call each, and pin 4 KiB for every held packet.
pub struct Verdicts {
    socket: OwnedFd,
    number: u16,
    pending: Vec<u8>,
    pub first_error: Option<io::Error>,
}

impl Verdicts {
    /// It takes effect with the next [`Self::flush`], at the latest.
    pub fn give(&mut self, packet: u32, accepted: bool) {
        let verdict = if accepted { libc::NF_ACCEPT } else { libc::NF_DROP };
        let attribute = [12, libc::NFQA_VERDICT_HDR as u16].map(u16::to_ne_bytes);
        let parts: [&[u8]; 5] = [
            &[0, 0],
            &self.number.to_be_bytes(),
            attribute.as_flattened(),
            &verdict.to_be_bytes(),
            &packet.to_be_bytes(),
        ];
        netlink::append(&mut self.pending, libc::NFNL_SUBSYS_QUEUE << 8 | libc::NFQNL_MSG_VERDICT, 0, &parts);
        if self.pending.len() >= VERDICTS_AT_ONCE * VERDICT_LENGTH {
            self.flush();
        }
    }

    pub fn flush(&mut self) {
        if !self.pending.is_empty()
            && let Err(errno) = send(self.socket.as_raw_fd(), &self.pending, MsgFlags::empty())
        {
            self.first_error.get_or_insert(errno.into());
        }
        self.pending.clear();
    }
}

/// nfq does not expose its descriptor, and leaves it open across `exec`. This finds it among the
/// process's descriptors by its netlink port, mends that, and returns a duplicate.
///
/// A port is unique only within a protocol and namespace, but nmz's other netlink sockets are closed
/// on `exec` from birth, as is one that this function has found before.
fn socket_with_port(port: u32) -> Result<OwnedFd> {
    for entry in fs::read_dir("/proc/self/fd")? {
        let Ok(number) = entry?.file_name().to_string_lossy().parse::<RawFd>() else { continue };
        if getsockname::<NetlinkAddr>(number).is_ok_and(|address| address.pid() == port) {
            // SAFETY: the descriptor was open a moment ago, and only the queue's own is used further.
            let socket = unsafe { BorrowedFd::borrow_raw(number) };
            if fcntl(socket, FcntlArg::F_GETFD) == Ok(0) {
                fcntl(socket, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
                return Ok(socket.try_clone_to_owned()?);
            }
        }
    }
    bail!("cannot find the queue's socket (netlink port {port})")
}

pub struct Counters {
    file: File,
    number: u16,
}

pub struct Counts {
    port: u32,
    /// Packets that the kernel dropped because the queue or the socket was full.
    pub lost: u64,
}

impl Counters {
    fn open(number: u16) -> Result<Self> {
        Ok(Self { file: File::open(COUNTERS).with_context(|| format!("cannot open {COUNTERS}"))?, number })
    }

    pub fn read(&self) -> Result<Counts> {
        let mut text = String::new();
        (&self.file).rewind()?;
        (&self.file).read_to_string(&mut text)?;
        for line in text.lines() {
            let fields = line.split_whitespace().map(str::parse).collect::<Result<Vec<u64>, _>>()?;
            if let [number, port, _waiting, _mode, _range, queue_full, socket_full, ..] = fields[..]
                && number == u64::from(self.number)
            {
                return Ok(Counts { port: port as u32, lost: queue_full + socket_full });
            }
        }
        bail!("queue {} is not in {COUNTERS}", self.number)
    }
}
