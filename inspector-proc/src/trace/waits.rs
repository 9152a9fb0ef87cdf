//! Tells from /proc whether a thread waits for something that only another thread can do.
//! The numbers of system calls are those of x86-64.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use procfs::process::{FDTarget, MMPermissions, MMapPath, Process, Status};

use crate::code::IS_X86_64;

const READ: u64 = 0;
const POLL: u64 = 7;
const SELECT: u64 = 23;
const PAUSE: u64 = 34;
const WAIT4: u64 = 61;
const SIGSUSPEND: u64 = 130;
const FUTEX: u64 = 202;
const EPOLL_WAIT: u64 = 232;
const WAITID: u64 = 247;
const PSELECT: u64 = 270;
const PPOLL: u64 = 271;
const EPOLL_PWAIT: u64 = 281;

#[derive(Clone, Copy, PartialEq)]
pub enum Wait {
    /// A futex with no timeout. A shared one is given by its address.
    Lock {
        shared: Option<u64>,
    },
    Other,
}

/// How long a thread has run. Reading it takes no lock in the kernel.
pub struct CpuClock {
    file: File,
    ran: u64,
}

impl CpuClock {
    pub fn open(thread: i32) -> Option<Self> {
        let mut clock =
            Self { file: File::open(format!("/proc/{thread}/task/{thread}/schedstat")).ok()?, ran: 0 };
        clock.lap();
        Some(clock)
    }

    /// Since the last call.
    pub fn lap(&mut self) -> Duration {
        let mut text = [0; 24];
        let nanos = self
            .file
            .read_at(&mut text, 0)
            .ok()
            .and_then(|_| str::from_utf8(&text).ok()?.split(' ').next()?.parse().ok());
        let before = std::mem::replace(&mut self.ran, nanos.unwrap_or(0));
        Duration::from_nanos(self.ran.saturating_sub(before))
    }
}

pub fn state(thread: i32) -> Option<char> {
    Process::new(thread).and_then(|process| process.task_from_tid(thread)?.stat()).ok().map(|stat| stat.state)
}

/// `None` if it runs, or if time or the world outside could wake it. Timeouts past `horizon` do not count.
pub fn wait_of(thread: i32, horizon: Duration) -> Option<Wait> {
    let line =
        fs::read_to_string(format!("/proc/{thread}/task/{thread}/syscall")).ok().filter(|_| IS_X86_64)?;
    let mut words = line.split(' ');
    let call: u64 = words.next()?.parse().ok()?;
    let arguments: Vec<u64> =
        words.map_while(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect();
    let [first, second, third, fourth, fifth, ..] = arguments[..] else { return None };
    let is_long = |millis: u64| {
        u32::try_from(millis as i32).map_or(true, |millis| Duration::from_millis(millis.into()) > horizon)
    };
    let waits = match call {
        FUTEX => return futex(thread, first, second as i32, fourth, horizon),
        WAIT4 | WAITID | PAUSE | SIGSUSPEND => true,
        READ => matches!(Process::new(thread).ok()?.fd_from_fd(first as i32).ok()?.target, FDTarget::Pipe(_)),
        POLL => is_long(third) && is_sealed(thread)?,
        PPOLL => third == 0 && is_sealed(thread)?,
        SELECT | PSELECT => fifth == 0 && is_sealed(thread)?,
        EPOLL_WAIT | EPOLL_PWAIT => is_long(fourth) && is_sealed(thread)?,
        _ => false,
    };
    waits.then_some(Wait::Other)
}

fn futex(thread: i32, address: u64, operation: i32, timeout: u64, horizon: Duration) -> Option<Wait> {
    let clock = match operation & libc::FUTEX_CMD_MASK {
        libc::FUTEX_WAIT => None,
        libc::FUTEX_WAIT_BITSET if operation & libc::FUTEX_CLOCK_REALTIME == 0 => {
            Some(ClockId::CLOCK_MONOTONIC)
        }
        libc::FUTEX_WAIT_BITSET | libc::FUTEX_LOCK_PI => Some(ClockId::CLOCK_REALTIME),
        _ => return None,
    };
    let shared = (operation & libc::FUTEX_PRIVATE_FLAG == 0).then_some(address);
    if timeout == 0 {
        return Some(Wait::Lock { shared });
    }
    let mut seconds = [0; 8];
    File::open(format!("/proc/{thread}/mem")).ok()?.read_exact_at(&mut seconds, timeout).ok()?;
    let now = clock.map_or(Ok(Duration::ZERO), |clock| clock_gettime(clock).map(Duration::from)).ok()?;
    (shared.is_none() && Duration::from_secs(u64::from_le_bytes(seconds)) > now + horizon)
        .then_some(Wait::Other)
}

/// Whether the process has no descriptor through which a socket, timer or device could wake it.
fn is_sealed(thread: i32) -> Option<bool> {
    let is_inert = |descriptor: procfs::process::FDInfo| match descriptor.target {
        FDTarget::Pipe(_) | FDTarget::MemFD(_) => true,
        FDTarget::AnonInode(kind) => ["[eventfd]", "[eventpoll]", "[pidfd]"].contains(&&*kind),
        FDTarget::Path(path) if path.as_os_str() == "/dev/null" => true,
        FDTarget::Path(_) => fs::metadata(format!("/proc/{thread}/fd/{}", descriptor.fd))
            .is_ok_and(|file| !file.file_type().is_fifo() && !file.file_type().is_char_device()),
        _ => false,
    };
    Some(Process::new(thread).ok()?.fd().ok()?.all(|descriptor| descriptor.is_ok_and(is_inert)))
}

/// Whether a process outside the run could map the memory at this address.
pub fn is_public(thread: i32, address: u64) -> bool {
    let maps = Process::new(thread).and_then(|process| process.maps()).into_iter().flatten();
    let is_nameless = |path: &MMapPath| match path {
        MMapPath::Path(path) => {
            ["/dev/zero", "/memfd:"].iter().any(|start| path.to_string_lossy().starts_with(start))
        }
        _ => true,
    };
    !maps
        .filter(|map| (map.address.0..map.address.1).contains(&address))
        .any(|map| !map.perms.contains(MMPermissions::SHARED) || is_nameless(&map.pathname))
}

/// Whether a timer or a descriptor could send the process a signal.
pub fn expects_signal(thread: i32) -> bool {
    let is_asynchronous = |info: fs::DirEntry| {
        let text = fs::read_to_string(info.path()).ok()?;
        let flags = text.lines().find_map(|line| line.strip_prefix("flags:"))?;
        Some(i32::from_str_radix(flags.trim(), 8).ok()? & libc::O_ASYNC != 0)
    };
    let mut descriptors = fs::read_dir(format!("/proc/{thread}/fdinfo")).into_iter().flatten().flatten();
    !fs::read(format!("/proc/{thread}/timers")).is_ok_and(|timers| timers.is_empty())
        || descriptors.any(|info| is_asynchronous(info) != Some(false))
}

fn status(thread: i32) -> Option<Status> {
    Process::new(thread).and_then(|thread| thread.status()).ok()
}

pub fn catches(thread: i32, signal: i32) -> bool {
    status(thread).is_some_and(|status| status.sigcgt >> (signal - 1) & 1 == 1)
}

pub fn is_due(thread: i32, signal: i32) -> bool {
    status(thread).is_some_and(|status| (status.sigpnd & !status.sigblk) >> (signal - 1) & 1 == 1)
}
