//! Notices the system calls that an inspector must know of and cannot see: sync(2) and syncfs(2), of which
//! most kernels tell a FUSE file system nothing, and ptrace(2), which fails on a thread that nmz traces.
//! LeakSanitizer calls that from a CLONE_UNTRACED helper, which would die at a breakpoint in its code.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::{mem, thread};

use anyhow::{Context, Result};
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use nix::errno::Errno;

const TRACEME: u64 = 0;
const ATTACH: u32 = 16;
const SEIZE: u32 = 0x4206;
/// Has the kernel make the call again, once the thread has dealt with what is pending for it.
const ERESTARTNOINTR: i32 = 513;

/// Covers every process that the calling thread starts from now on, and their descendants.
///
/// A sync waits until `on_sync`, which is given the caller's thread id if it is known, has returned.
/// `let_go` is given a thread that is about to be traced, and whether it may wait until that is free. It
/// returns whether nmz was tracing it.
pub fn watch_calls(
    on_sync: impl Fn(Option<i32>) + Send + 'static,
    let_go: impl Fn(i32, bool) -> bool + Send + 'static,
) -> Result<()> {
    let listener = install_filter().context("cannot watch for calls of sync(2), since seccomp refused")?;
    thread::spawn(move || {
        loop {
            // SAFETY: all zeros is what the kernel demands.
            let mut call: libc::seccomp_notif = unsafe { mem::zeroed() };
            // SAFETY: the request matches the argument's type.
            let received =
                unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) };
            let (number, mut is_repeated) = (i64::from(call.data.nr), false);
            match (Errno::result(received), call.data.args) {
                (Ok(_), _) if matches!(number, libc::SYS_sync | libc::SYS_syncfs) => {
                    on_sync(Some(call.pid as i32))
                }
                // The caller cannot stop to be let go while it waits here.
                (Ok(_), [request, ..]) if request == TRACEME || number == libc::SYS_clone => {
                    is_repeated = let_go(call.pid as i32, false)
                }
                (Ok(_), [_, target, ..]) => drop(let_go(target as i32, true)),
                // A signal ended the call meanwhile. sync(2) has no way to tell its caller so.
                (Err(Errno::ENOENT), _) => on_sync(None),
                (Err(Errno::EINTR), _) => continue,
                (Err(errno), _) => panic!("cannot receive system calls: {errno}"),
            }
            let (error, flags) = if is_repeated {
                (-ERESTARTNOINTR, 0)
            } else {
                (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32)
            };
            let answer = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
            // SAFETY: as above. It fails only if the caller is gone.
            unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) };
        }
    });
    Ok(())
}

fn install_filter() -> nix::Result<OwnedFd> {
    let instruction = |code: u32, k: u32, jt: u8, jf: u8| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset: usize| instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    let skip_if =
        |value: u32, equal: u8, unequal: u8| instruction(BPF_JMP | BPF_JEQ | BPF_K, value, equal, unequal);
    let mut filter = [
        load(mem::offset_of!(libc::seccomp_data, nr)),
        skip_if(libc::SYS_sync as u32, 10, 0),
        skip_if(libc::SYS_syncfs as u32, 9, 0),
        skip_if(libc::SYS_clone as u32, 0, 2),
        load(mem::offset_of!(libc::seccomp_data, args)),
        instruction(BPF_JMP | BPF_JSET | BPF_K, libc::CLONE_UNTRACED as u32, 6, 5),
        skip_if(libc::SYS_ptrace as u32, 0, 4),
        load(mem::offset_of!(libc::seccomp_data, args)),
        skip_if(TRACEME as u32, 3, 0),
        skip_if(ATTACH, 2, 0),
        skip_if(SEIZE, 1, 0),
        instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0, 0),
        instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_USER_NOTIF, 0, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // Without SPEC_ALLOW, some kernels slow a filtered process down with mitigations.
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    let install = |flags: libc::c_ulong| {
        // SAFETY: `program` describes `filter`, and the result is a new descriptor.
        unsafe {
            let listener = libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program);
            Errno::result(listener).map(|listener| OwnedFd::from_raw_fd(listener as RawFd))
        }
    };
    // Since Linux 5.19, harmless signals can be kept from ending a call that has been received.
    install(flags | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV).or_else(|_| install(flags))
}
