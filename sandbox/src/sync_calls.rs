//! Notices calls of sync(2) and syncfs(2), of which most kernels tell a FUSE file system nothing.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::{mem, thread};

use anyhow::{Context, Result};
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use nix::errno::Errno;

/// Covers every process that the calling thread starts from now on, and their descendants. Each call
/// waits until `on_sync`, which is given the caller's thread id if it is known, has returned.
pub fn watch_sync_calls(on_sync: impl Fn(Option<i32>) + Send + 'static) -> Result<()> {
    let listener = install_filter().context("cannot watch for calls of sync(2), since seccomp refused")?;
    thread::spawn(move || {
        loop {
            // SAFETY: all zeros is what the kernel demands.
            let mut call: libc::seccomp_notif = unsafe { mem::zeroed() };
            // SAFETY: the request matches the argument's type.
            match Errno::result(unsafe {
                libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call)
            }) {
                Ok(_) => on_sync(Some(call.pid as i32)),
                // A signal ended the call meanwhile. sync(2) has no way to tell its caller so.
                Err(Errno::ENOENT) => on_sync(None),
                Err(Errno::EINTR) => continue,
                Err(errno) => panic!("cannot receive calls of sync(2): {errno}"),
            }
            let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
            let answer = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
            // SAFETY: as above. It fails only if the caller is gone.
            unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) };
        }
    });
    Ok(())
}

fn install_filter() -> nix::Result<OwnedFd> {
    let instruction = |code: u32, k: u32, jt: u8| sock_filter { code: code as u16, jt, jf: 0, k };
    let mut filter = [
        instruction(BPF_LD | BPF_W | BPF_ABS, mem::offset_of!(libc::seccomp_data, nr) as u32, 0),
        instruction(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_sync as u32, 2),
        instruction(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_syncfs as u32, 1),
        instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
        instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_USER_NOTIF, 0),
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
