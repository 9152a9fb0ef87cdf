//! Calls that nix lacks, and creating files on a caller's behalf.

use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::ops::{Deref, Range};
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;

use caps::CapSet;
use fuser::{FileType, Owner};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{FchmodatFlags, Mode, UtimensatFlags, fchmodat, umask, utimensat};
use nix::sys::time::TimeSpec;
use nix::sys::uio::pwrite;
use nix::unistd::{Gid, Uid, Whence, fchownat, lseek, setfsgid, setfsuid};
use nix::{NixPath, Result};

/// The most that Linux allows for an extended attribute's value, and for the list of names.
const LARGEST_XATTR: usize = 64 << 10;

pub const KINDS: [(FileType, libc::mode_t); 7] = [
    (FileType::RegularFile, libc::S_IFREG),
    (FileType::Directory, libc::S_IFDIR),
    (FileType::Symlink, libc::S_IFLNK),
    (FileType::NamedPipe, libc::S_IFIFO),
    (FileType::Socket, libc::S_IFSOCK),
    (FileType::CharDevice, libc::S_IFCHR),
    (FileType::BlockDevice, libc::S_IFBLK),
];

#[derive(Clone, Copy)]
pub struct Stat(libc::statx);

impl Deref for Stat {
    type Target = libc::statx;

    fn deref(&self) -> &libc::statx {
        &self.0
    }
}

impl Stat {
    pub fn device(&self) -> u64 {
        libc::makedev(self.stx_dev_major, self.stx_dev_minor)
    }

    pub fn special_device(&self) -> u64 {
        libc::makedev(self.stx_rdev_major, self.stx_rdev_minor)
    }

    pub fn birth(&self) -> u64 {
        (self.stx_btime.tv_sec as u64) << 30 | u64::from(self.stx_btime.tv_nsec)
    }

    pub fn kind(&self) -> FileType {
        let kind = KINDS.iter().find(|(_, bits)| *bits == u32::from(self.stx_mode) & libc::S_IFMT);
        kind.map_or(FileType::RegularFile, |(kind, _)| *kind)
    }

    pub fn mode(&self) -> Mode {
        Mode::from_bits_truncate(self.stx_mode.into())
    }

    pub fn has_one_link(&self) -> bool {
        self.stx_nlink <= 1 || self.kind() == FileType::Directory
    }
}

/// An empty `name` means `at` itself.
pub fn stat(at: impl AsFd, name: &OsStr) -> Result<Stat> {
    statx(at, name, libc::STATX_BASIC_STATS | libc::STATX_BTIME, 0)
}

/// Asking for a file's times would make the kernel store finer ones at the next write.
pub fn size_and_mode(file: impl AsFd) -> Result<(u64, Mode)> {
    statx(file, OsStr::new(""), libc::STATX_SIZE | libc::STATX_MODE, 0)
        .map(|stat| (stat.stx_size, stat.mode()))
}

pub fn cached_device(path: &Path) -> Result<u64> {
    statx(AT_FDCWD, path.as_os_str(), 0, libc::AT_STATX_DONT_SYNC).map(|stat| stat.device())
}

fn statx(at: impl AsFd, name: &OsStr, wanted: u32, flags: i32) -> Result<Stat> {
    let (flags, mut stat) = (flags | libc::AT_EMPTY_PATH | libc::AT_SYMLINK_NOFOLLOW, MaybeUninit::uninit());
    // SAFETY: the name ends in NUL, and the kernel fills in all of `stat` if it succeeds.
    name.with_nix_path(|name| unsafe {
        Errno::result(libc::statx(at.as_fd().as_raw_fd(), name.as_ptr(), flags, wanted, stat.as_mut_ptr()))?;
        Ok(Stat(stat.assume_init()))
    })?
}

/// A path to the very file that `pin` names, for calls that take no `O_PATH` descriptor.
pub fn path_of(pin: impl AsFd) -> String {
    format!("/proc/self/fd/{}", pin.as_fd().as_raw_fd())
}

pub fn set_owner(pin: impl AsFd, uid: Option<u32>, gid: Option<u32>) -> Result<()> {
    fchownat(pin, "", uid.map(Uid::from_raw), gid.map(Gid::from_raw), AtFlags::AT_EMPTY_PATH)
}

pub fn set_mode(pin: impl AsFd, mode: Mode) -> Result<()> {
    fchmodat(AT_FDCWD, &*path_of(&pin), mode, FchmodatFlags::FollowSymlink)
}

pub fn set_times(pin: impl AsFd, accessed: TimeSpec, modified: TimeSpec) -> Result<()> {
    utimensat(AT_FDCWD, &*path_of(&pin), &accessed, &modified, UtimensatFlags::FollowSymlink)
}

/// Runs `create` so that the backing file system applies the caller's ownership and umask.
pub fn creating<T>(owner: Owner, mask: Mode, create: impl FnOnce() -> Result<T>) -> Result<T> {
    // The umask is shared between threads until they part ways.
    unshare(CloneFlags::CLONE_FS)?;
    let own_mask = umask(mask);
    let own_gid = (owner.gid != Gid::effective().as_raw()).then(|| setfsgid(Gid::from_raw(owner.gid)));
    let result = if owner.uid == Uid::effective().as_raw() { create() } else { as_user(owner.uid, create) };
    own_gid.map(setfsgid);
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

/// Adds up to `length` bytes of `file` to `buffer`, and returns how many.
pub fn read_into(buffer: &mut Vec<u8>, file: impl AsFd, offset: u64, length: usize) -> Result<usize> {
    buffer.reserve(length);
    let room = buffer.spare_capacity_mut().as_mut_ptr();
    // SAFETY: there is room for `length` bytes, and only those that the kernel wrote are added.
    unsafe {
        let read = Errno::result(libc::pread(file.as_fd().as_raw_fd(), room.cast(), length, offset as i64))?;
        buffer.set_len(buffer.len() + read as usize);
        Ok(read as usize)
    }
}

pub fn write_all(file: impl AsFd, mut data: &[u8], mut offset: u64) -> Result<()> {
    while !data.is_empty() {
        let written = pwrite(&file, data, offset as i64)?;
        (data, offset) = (&data[written..], offset + written as u64);
    }
    Ok(())
}

/// Writes at the end of the file, wherever that is by now.
pub fn append(file: impl AsFd, data: &[u8]) -> Result<usize> {
    let vector = libc::iovec { iov_base: data.as_ptr().cast_mut().cast(), iov_len: data.len() };
    // SAFETY: the one iovec describes `data`, which the kernel only reads.
    let written = unsafe { libc::pwritev2(file.as_fd().as_raw_fd(), &vector, 1, 0, libc::RWF_APPEND) };
    Errno::result(written).map(|written| written as usize)
}

/// The parts of `range` that are no holes, in pieces of at most `longest` bytes.
pub fn data_in(file: impl AsFd, range: Range<u64>, longest: u64) -> impl Iterator<Item = Range<u64>> {
    let mut extent = range.start..range.start;
    std::iter::from_fn(move || {
        if extent.is_empty() {
            let start = lseek(&file, extent.end as i64, Whence::SeekData).ok()?;
            extent = start as u64..(lseek(&file, start, Whence::SeekHole).ok()? as u64).min(range.end);
        }
        let piece = extent.start..extent.end.min(extent.start + longest);
        extent.start = piece.end;
        Some(piece).filter(|piece| !piece.is_empty())
    })
}

fn xattr_call(
    pin: impl AsFd,
    name: &OsStr,
    call: impl FnOnce(*const libc::c_char, *const libc::c_char) -> isize,
) -> Result<usize> {
    let result = path_of(&pin)
        .as_str()
        .with_nix_path(|path| name.with_nix_path(|name| call(path.as_ptr(), name.as_ptr())));
    Errno::result(result??).map(|size| size as usize)
}

/// The value of the extended attribute `name`, or without one the list of names.
pub fn get_xattr(pin: impl AsFd, name: Option<&OsStr>) -> Result<Vec<u8>> {
    let get = |value: &mut [u8]| {
        // SAFETY: both strings end in NUL, and the length is that of `value`.
        xattr_call(&pin, name.unwrap_or_default(), |path, c_name| unsafe {
            match name {
                Some(_) => libc::getxattr(path, c_name, value.as_mut_ptr().cast(), value.len()),
                None => libc::listxattr(path, value.as_mut_ptr().cast(), value.len()),
            }
        })
    };
    let mut value = vec![0; get(&mut [])?.min(LARGEST_XATTR)];
    let length = get(&mut value)?;
    value.truncate(length);
    Ok(value)
}

/// Without a `value`, removes the attribute.
pub fn set_xattr(pin: impl AsFd, name: &OsStr, value: Option<&[u8]>, flags: i32) -> Result<()> {
    // SAFETY: both strings end in NUL, and the length is that of `value`.
    let call = |path, name| unsafe {
        match value {
            Some(value) => libc::setxattr(path, name, value.as_ptr().cast(), value.len(), flags) as isize,
            None => libc::removexattr(path, name) as isize,
        }
    };
    xattr_call(pin, name, call).map(drop)
}
