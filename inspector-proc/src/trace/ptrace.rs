//! The calls of a tracer. nix's own cannot pass on real-time signals.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::errno::Errno;

use crate::code::Request;

const FOLLOW_ALL: i32 = libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACEEXIT
    | libc::PTRACE_O_TRACESYSGOOD;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Ended(ExitStatus),
    /// It is about to receive this signal.
    Signal(i32),
    Spawned,
    /// It is on its way into or out of a system call that is being followed.
    Calling,
    Executed,
    Exiting,
    /// It was just born, was interrupted, or was continued.
    Paused,
    /// Job control has stopped its process.
    Suspended,
}

/// How a stopped thread goes on.
#[derive(Clone, Copy, PartialEq)]
pub enum Resume {
    /// With this signal, or 0.
    Run(i32),
    /// The same, up to the next start or end of a system call.
    Follow(i32),
    /// Once its process is continued.
    Listen,
}

fn request(request: Request, thread: i32, data: i32) -> nix::Result<()> {
    // SAFETY: these requests take a value, and no pointer.
    Errno::result(unsafe { libc::ptrace(request, thread, 0usize, data as usize) }).map(drop)
}

/// For a child that has yet to execute its program. Should that fail, its parent sees a plain exit.
pub fn seize_before_exec(process: i32) -> nix::Result<()> {
    request(libc::PTRACE_SEIZE, process, libc::PTRACE_O_TRACEEXEC)
}

pub fn seize(thread: i32) -> nix::Result<()> {
    request(libc::PTRACE_SEIZE, thread, FOLLOW_ALL)
}

// The next calls fail only for a thread that has been killed, whose end is then reported.

pub fn follow_all(thread: i32) {
    let _ = request(libc::PTRACE_SETOPTIONS, thread, FOLLOW_ALL);
}

pub fn interrupt(thread: i32) {
    let _ = request(libc::PTRACE_INTERRUPT, thread, 0);
}

pub fn step(thread: i32) {
    let _ = request(libc::PTRACE_SINGLESTEP, thread, 0);
}

pub fn resume(thread: i32, how: Resume) {
    let _ = match how {
        Resume::Follow(signal) => request(libc::PTRACE_SYSCALL, thread, signal),
        Resume::Run(signal) => request(libc::PTRACE_CONT, thread, signal),
        Resume::Listen => request(libc::PTRACE_LISTEN, thread, 0),
    };
}

pub fn detach(thread: i32, how: Resume) {
    let _ = request(libc::PTRACE_DETACH, thread, if let Resume::Run(signal) = how { signal } else { 0 });
}

/// The new thread after a spawn, the former id after an exec, or the status before an exit.
pub fn message(thread: i32) -> Option<i32> {
    let mut message: libc::c_ulong = 0;
    // SAFETY: the kernel writes one unsigned long.
    (unsafe { libc::ptrace(libc::PTRACE_GETEVENTMSG, thread, 0usize, &raw mut message) } == 0)
        .then_some(message as i32)
}

/// `None` if the maker has been killed since it stopped, for then the message is its exit status.
pub fn newborn(maker: i32) -> Option<i32> {
    message(maker).filter(|_| signal_code(maker).is_some_and(|code| code >> 8 != libc::PTRACE_EVENT_EXIT))
}

/// Where the thread keeps the address of the restartable sequence that it is in.
pub fn sequence_pointer(thread: i32) -> Option<u64> {
    const GET_RSEQ_CONFIGURATION: Request = 0x420f;
    let mut area = 0u64;
    // SAFETY: the kernel writes at most the eight bytes that it is told of.
    let length = unsafe { libc::ptrace(GET_RSEQ_CONFIGURATION, thread, size_of::<u64>(), &raw mut area) };
    (length > 0 && area != 0).then_some(area + 8)
}

/// Why the signal was sent.
pub fn signal_code(thread: i32) -> Option<i32> {
    // SAFETY: all zeros is a valid value, and the kernel writes one.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        (libc::ptrace(libc::PTRACE_GETSIGINFO, thread, 0usize, &raw mut info) == 0).then_some(info.si_code)
    }
}

/// A child or traced thread that has something to report, which stays to be [taken](take).
pub fn peek(waits: bool) -> nix::Result<Option<i32>> {
    let flags = libc::WEXITED | libc::WNOWAIT | libc::__WALL | if waits { 0 } else { libc::WNOHANG };
    // SAFETY: all zeros is a valid value, and the kernel writes one.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        Errno::result(libc::waitid(libc::P_ALL, 0, &raw mut info, flags))?;
        Ok(Some(info.si_pid()).filter(|thread| *thread != 0))
    }
}

pub fn take(thread: i32) -> Option<Status> {
    let mut status = 0;
    // SAFETY: `status` is valid to write.
    if unsafe { libc::waitpid(thread, &raw mut status, libc::__WALL | libc::WNOHANG) } <= 0 {
        return None;
    }
    Some(match (status >> 16, libc::WSTOPSIG(status)) {
        _ if !libc::WIFSTOPPED(status) => Status::Ended(ExitStatus::from_raw(status)),
        (0, signal) if signal > libc::SIGRTMAX() => Status::Calling,
        (0, signal) => Status::Signal(signal),
        (libc::PTRACE_EVENT_EXEC, _) => Status::Executed,
        (libc::PTRACE_EVENT_EXIT, _) => Status::Exiting,
        (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => Status::Paused,
        (libc::PTRACE_EVENT_STOP, _) => Status::Suspended,
        _ => Status::Spawned,
    })
}

/// Signal 0 only asks.
pub fn signal_thread(process: i32, thread: i32, signal: i32) -> bool {
    // SAFETY: plain values only.
    unsafe { libc::syscall(libc::SYS_tgkill, process, thread, signal) == 0 }
}
