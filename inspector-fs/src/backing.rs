//! Each operation, carried out on the backing folder. Nothing here follows a symbolic link.

use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Context;
use fuser::{FileHandle, FileType, FopenFlags, INodeNo, ReplyDirectory, SetAttr, TimeOrNow};
use nix::Result;
use nix::dir::{Dir, Type};
use nix::errno::Errno;
use nix::fcntl::{self, AT_FDCWD, AtFlags, OFlag, RenameFlags};
use nix::sys::stat::{self, FchmodatFlags, FileStat, Mode, UtimensatFlags};
use nix::sys::time::TimeSpec;
use nix::sys::uio::{pread, pwrite};
use nix::unistd::{self, Gid, Uid};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::Ownership;
use crate::inodes::Inodes;
use crate::reply::{Attributes, Opened, attr_of};
use crate::syncs::{Extent, Syncs};
use crate::sys::{self, path_of};

/// How long a change made behind the mount can go unnoticed.
const SHARED_TTL: Duration = Duration::from_secs(1);
const SCRATCH_TTL: Duration = Duration::from_secs(3600);

type Listing = Vec<(INodeNo, FileType, OsString)>;

pub struct Backing {
    inodes: Mutex<Inodes>,
    /// Open files and folders.
    handles: Mutex<FxHashMap<FileHandle, Arc<OwnedFd>>>,
    /// What each open folder held when it was last read from the start.
    listings: Mutex<FxHashMap<FileHandle, Listing>>,
    last_handle: AtomicU64,
    syncs: Syncs,
    prefix: String,
    ttl: Duration,
    out_of_descriptors: AtomicBool,
}

impl Backing {
    pub fn open(root: &Path, prefix: String, ownership: Ownership) -> anyhow::Result<Self> {
        let pin = fcntl::open(root, OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())
            .with_context(|| format!("cannot open {}", root.display()))?;
        let stat = stat::fstat(&pin)?;
        Ok(Self {
            inodes: Mutex::new(Inodes::new(pin, &stat)),
            handles: Mutex::default(),
            listings: Mutex::default(),
            last_handle: AtomicU64::new(0),
            syncs: Syncs::new(ownership),
            prefix,
            ttl: if ownership == Ownership::Shared { SHARED_TTL } else { SCRATCH_TTL },
            out_of_descriptors: AtomicBool::new(false),
        })
    }

    pub fn ran_out_of_descriptors(&self) -> bool {
        self.out_of_descriptors.load(Ordering::Relaxed)
    }

    /// The path of a file, or of the entry `name` in it, as events show it.
    pub fn path(&self, ino: INodeNo, name: Option<&OsStr>) -> String {
        let inodes = self.inodes.lock();
        let prefix = Some(OsStr::new(&self.prefix)).filter(|prefix| !prefix.is_empty());
        let mut names: Vec<&[u8]> =
            name.into_iter().chain(inodes.names(ino)).chain(prefix).map(OsStr::as_bytes).collect();
        names.reverse();
        if names.is_empty() {
            ".".to_owned()
        } else {
            String::from_utf8_lossy(&names.join(&b'/')).into_owned()
        }
    }

    pub fn pin(&self, ino: INodeNo) -> Result<Arc<OwnedFd>> {
        self.inodes.lock().pin(ino)
    }

    pub fn file(&self, handle: FileHandle) -> Result<Arc<OwnedFd>> {
        self.handles.lock().get(&handle).cloned().ok_or(Errno::EBADF)
    }

    fn open_at(
        &self,
        folder: impl std::os::fd::AsFd,
        name: &OsStr,
        flags: OFlag,
        mode: Mode,
    ) -> Result<OwnedFd> {
        fcntl::openat(folder, name, flags | OFlag::O_CLOEXEC, mode).inspect_err(|errno| {
            self.out_of_descriptors
                .fetch_or(matches!(errno, Errno::EMFILE | Errno::ENFILE), Ordering::Relaxed);
        })
    }

    fn reopen(&self, file: &OwnedFd, flags: OFlag) -> Result<OwnedFd> {
        self.open_at(AT_FDCWD, path_of(file).as_ref(), flags, Mode::empty())
    }

    fn attributes(&self, ino: INodeNo, stat: &FileStat) -> Attributes {
        Attributes { attr: attr_of(ino, stat), ttl: self.ttl }
    }

    fn remember(&self, pin: OwnedFd, parent: INodeNo, name: &OsStr) -> Result<Attributes> {
        let stat = stat::fstat(&pin)?;
        let ino = self.inodes.lock().remember(pin, &stat, parent, name);
        Ok(self.attributes(ino, &stat))
    }

    pub fn lookup(&self, parent: INodeNo, name: &OsStr) -> Result<Attributes> {
        let pin = self.open_at(self.pin(parent)?, name, OFlag::O_PATH | OFlag::O_NOFOLLOW, Mode::empty())?;
        self.remember(pin, parent, name)
    }

    pub fn forget(&self, ino: INodeNo, lookups: u64) {
        self.inodes.lock().forget(ino, lookups);
    }

    pub fn getattr(&self, ino: INodeNo) -> Result<Attributes> {
        Ok(self.attributes(ino, &stat::fstat(self.pin(ino)?)?))
    }

    pub fn setattr(&self, ino: INodeNo, changes: SetAttr) -> Result<Attributes> {
        let pin = self.pin(ino)?;
        let path = path_of(&pin);
        if changes.uid.is_some() || changes.gid.is_some() {
            let (uid, gid) = (changes.uid.map(Uid::from_raw), changes.gid.map(Gid::from_raw));
            unistd::fchownat(&pin, "", uid, gid, AtFlags::AT_EMPTY_PATH)?;
        }
        if let Some(mode) = changes.mode {
            stat::fchmodat(AT_FDCWD, &*path, mode_of(mode), FchmodatFlags::FollowSymlink)?;
        }
        if let Some(size) = changes.size {
            unistd::truncate(&*path, size as i64)?;
        }
        if changes.atime.is_some() || changes.mtime.is_some() {
            let (atime, mtime) = (timespec_of(changes.atime), timespec_of(changes.mtime));
            stat::utimensat(AT_FDCWD, &*path, &atime, &mtime, UtimensatFlags::FollowSymlink)?;
        }
        self.getattr(ino)
    }

    pub fn readlink(&self, ino: INodeNo) -> Result<Vec<u8>> {
        Ok(fcntl::readlinkat(self.pin(ino)?, "")?.into_vec())
    }

    /// Makes the entry `name` by calling `make` with its folder.
    pub fn make(
        &self,
        parent: INodeNo,
        name: &OsStr,
        make: impl FnOnce(&OwnedFd) -> Result<()>,
    ) -> Result<Attributes> {
        make(&*self.pin(parent)?)?;
        self.lookup(parent, name)
    }

    pub fn rename(&self, from: (INodeNo, &OsStr), to: (INodeNo, &OsStr), flags: RenameFlags) -> Result<()> {
        fcntl::renameat2(self.pin(from.0)?, from.1, self.pin(to.0)?, to.1, flags)?;
        let exchanged = flags.contains(RenameFlags::RENAME_EXCHANGE).then_some(from);
        for (parent, name) in exchanged.into_iter().chain([to]) {
            if let Ok(stat) = stat::fstatat(self.pin(parent)?, name, AtFlags::AT_SYMLINK_NOFOLLOW) {
                self.inodes.lock().moved(&stat, parent, name);
            }
        }
        Ok(())
    }

    fn opened(&self, file: OwnedFd, flags: FopenFlags) -> Opened {
        let handle = FileHandle(self.last_handle.fetch_add(1, Ordering::Relaxed));
        self.handles.lock().insert(handle, Arc::new(file));
        Opened { handle, flags }
    }

    pub fn open_file(&self, ino: INodeNo, flags: OFlag, caching: FopenFlags) -> Result<Opened> {
        Ok(self.opened(self.reopen(&*self.pin(ino)?, backing_flags(flags) - OFlag::O_NOFOLLOW)?, caching))
    }

    /// With `O_TMPFILE`, `name` is ".".
    pub fn create(
        &self,
        (parent, name): (INodeNo, &OsStr),
        flags: OFlag,
        mode: Mode,
        caching: FopenFlags,
    ) -> Result<(Attributes, Opened)> {
        let file = self.open_at(self.pin(parent)?, name, backing_flags(flags) | OFlag::O_NOFOLLOW, mode)?;
        let name = if flags.contains(OFlag::O_TMPFILE) { OsStr::new("(unnamed)") } else { name };
        let attributes = self.remember(self.reopen(&file, OFlag::O_PATH)?, parent, name)?;
        Ok((attributes, self.opened(file, caching)))
    }

    pub fn release(&self, handle: FileHandle) {
        self.handles.lock().remove(&handle);
        self.listings.lock().remove(&handle);
    }

    pub fn read(&self, handle: FileHandle, offset: u64, size: u32) -> Result<Vec<u8>> {
        let mut data = vec![0; size as usize];
        let length = pread(self.file(handle)?, &mut data, offset as i64)?;
        data.truncate(length);
        Ok(data)
    }

    /// Without an `offset`, appends.
    pub fn write(&self, handle: FileHandle, offset: Option<u64>, data: &[u8]) -> Result<usize> {
        let file = self.file(handle)?;
        offset.map_or_else(|| sys::append(&file, data), |offset| pwrite(&file, data, offset as i64))
    }

    /// A write by an unprivileged caller takes these bits away. Ours, being privileged, would not.
    pub fn clear_set_id_bits(&self, handle: FileHandle) -> Result<()> {
        let file = self.file(handle)?;
        let mode = Mode::from_bits_truncate(stat::fstat(&file)?.st_mode);
        let bits = if mode.contains(Mode::S_IXGRP) { Mode::S_ISUID | Mode::S_ISGID } else { Mode::S_ISUID };
        if mode.intersects(bits) { stat::fchmod(&file, mode - bits) } else { Ok(()) }
    }

    pub fn sync(&self, handle: FileHandle, extent: Extent, done: impl FnOnce(Result<()>) + Send + 'static) {
        match self.file(handle) {
            Ok(file) => self.syncs.sync(file, extent, done),
            Err(errno) => done(Err(errno)),
        }
    }

    pub fn read_folder(&self, handle: FileHandle, offset: u64, reply: &mut ReplyDirectory) -> Result<()> {
        let mut listings = self.listings.lock();
        if offset == 0 || !listings.contains_key(&handle) {
            listings.insert(handle, self.list(&*self.file(handle)?)?);
        }
        for (index, (ino, kind, name)) in listings[&handle].iter().enumerate().skip(offset as usize) {
            if reply.add(*ino, index as u64 + 1, *kind, name) {
                break;
            }
        }
        Ok(())
    }

    fn list(&self, folder: &OwnedFd) -> Result<Listing> {
        let device = stat::fstat(folder)?.st_dev;
        let mut entries = Dir::from_fd(self.reopen(folder, OFlag::O_DIRECTORY)?)?;
        let describe = |entry: nix::dir::Entry| {
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let ino = self.inodes.lock().number(device, entry.ino());
            let kind = match entry.file_type() {
                Some(Type::File) => FileType::RegularFile,
                Some(Type::Directory) => FileType::Directory,
                _ => stat::fstatat(folder, name, AtFlags::AT_SYMLINK_NOFOLLOW)
                    .map_or(FileType::RegularFile, |stat| attr_of(ino, &stat).kind),
            };
            (ino, kind, name.to_owned())
        };
        entries.iter().map(|entry| entry.map(describe)).collect()
    }
}

/// FUSE's buffers lack the alignment that `O_DIRECT` needs. Appending and syncing are decided for
/// each write, since `fcntl` can change them and mapped pages are written through any handle.
fn backing_flags(flags: OFlag) -> OFlag {
    flags - OFlag::O_DIRECT - OFlag::O_APPEND - OFlag::O_SYNC
}

pub fn mode_of(mode: fuser::Mode) -> Mode {
    Mode::from_bits_truncate(mode.bits().into())
}

fn timespec_of(time: Option<TimeOrNow>) -> TimeSpec {
    match time {
        None => TimeSpec::UTIME_OMIT,
        Some(TimeOrNow::Now) => TimeSpec::UTIME_NOW,
        Some(TimeOrNow::SpecificTime(time)) => time
            .duration_since(UNIX_EPOCH)
            .map_or_else(|before| -TimeSpec::from_duration(before.duration()), TimeSpec::from_duration),
    }
}
