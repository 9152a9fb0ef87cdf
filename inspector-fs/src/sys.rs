//! Calls that nix lacks, and creating files on a caller's behalf.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd};

use caps::CapSet;
use fuser::Owner;
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use nix::{NixPath, Result};

/// A path to the very file that `pin` names, for calls that take no `O_PATH` descriptor.
pub fn path_of(pin: impl AsFd) -> String {
    format!("/proc/self/fd/{}", pin.as_fd().as_raw_fd())
}

/// Runs `create` so that the backing file system applies the caller's ownership and umask.
pub fn creating<T>(owner: Owner, mask: Mode, create: impl FnOnce() -> Result<T>) -> Result<T> {
    // The umask is shared between threads until they part ways.
    unshare(CloneFlags::CLONE_FS)?;
    let own_mask = umask(mask);
    let own_gid = setfsgid(Gid::from_raw(owner.gid));
    let result = if owner.uid == Uid::effective().as_raw() { create() } else { as_user(owner.uid, create) };
    setfsgid(own_gid);
    umask(own_mask);
    result
}

/// The kernel has checked the caller's permission already, with groups that this thread lacks. So
/// the capabilities that `setfsuid` takes away are put back.
fn as_user<T>(uid: u32, create: impl FnOnce() -> Result<T>) -> Result<T> {
    let capabilities = caps::read(None, CapSet::Effective).map_err(|_| Errno::EPERM)?;
    let own_uid = setfsuid(Uid::from_raw(uid));
    let result =
        caps::set(None, CapSet::Effective, &capabilities).map_err(|_| Errno::EPERM).and_then(|()| create());
    setfsuid(own_uid);
    result
}

/// fuser asks for zeroed buffers of 16 MiB and uses little of them. Once glibc has seen one freed, it
/// takes the next from the heap and fills it, which costs the memory and slows every later `fork`.
pub fn keep_large_buffers_untouched() {
    #[cfg(target_env = "gnu")]
    // SAFETY: plain values only.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
    }
}

/// Writes at the end of the file, wherever that is by now.
pub fn append(file: impl AsFd, data: &[u8]) -> Result<usize> {
    let vector = libc::iovec { iov_base: data.as_ptr().cast_mut().cast(), iov_len: data.len() };
    // SAFETY: the one iovec describes `data`, which the kernel only reads.
    let written = unsafe { libc::pwritev2(file.as_fd().as_raw_fd(), &vector, 1, 0, libc::RWF_APPEND) };
    Errno::result(written).map(|written| written as usize)
}

fn xattr_call(
    pin: impl AsFd,
    name: &OsStr,
    call: impl FnOnce(*const libc::c_char, *const libc::c_char) -> isize,
) -> Result<usize> {
    let result = path_of(pin)
        .as_str()
        .with_nix_path(|path| name.with_nix_path(|name| call(path.as_ptr(), name.as_ptr())));
    Errno::result(result??).map(|size| size as usize)
}

/// Returns the value's size. An empty `value` asks for the size alone.
pub fn get_xattr(pin: impl AsFd, name: &OsStr, value: &mut [u8]) -> Result<usize> {
    // SAFETY: both strings end in NUL, and the length is that of `value`.
    xattr_call(pin, name, |path, name| unsafe {
        libc::getxattr(path, name, value.as_mut_ptr().cast(), value.len())
    })
}

pub fn list_xattrs(pin: impl AsFd, names: &mut [u8]) -> Result<usize> {
    // SAFETY: the path ends in NUL, and the length is that of `names`.
    xattr_call(pin, OsStr::new(""), |path, _| unsafe {
        libc::listxattr(path, names.as_mut_ptr().cast(), names.len())
    })
}

pub fn set_xattr(pin: impl AsFd, name: &OsStr, value: &[u8], flags: i32) -> Result<()> {
    // SAFETY: both strings end in NUL, and the length is that of `value`.
    let call = |path, name| unsafe {
        libc::setxattr(path, name, value.as_ptr().cast(), value.len(), flags) as isize
    };
    xattr_call(pin, name, call).map(drop)
}

pub fn remove_xattr(pin: impl AsFd, name: &OsStr) -> Result<()> {
    // SAFETY: both strings end in NUL.
    xattr_call(pin, name, |path, name| unsafe { libc::removexattr(path, name) as isize }).map(drop)
}
