//! FUSE's requests: which of them are events, and what each does to the backing folder.
//!
//! Locks are left to the kernel, which keeps them for each mount.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::path::Path;
use std::sync::Arc;

use fuser::{
    FallocateFlags, FileHandle, FileType, Filesystem, FopenFlags, INodeNo, InitFlags, KernelConfig,
    LockOwner, Mode, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory,
    ReplyEmpty, ReplyEntry, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, RequestId,
    SecurityContext, SetAttr, Whence, WriteFlags, XattrFlags,
};
use nix::fcntl::{self, AT_FDCWD, AtFlags, OFlag};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::{self, SFlag};
use nix::sys::statvfs::fstatvfs;
use nix::unistd::{self, UnlinkatFlags};
use orchestrator_core::{Op, Spinner};
use parking_lot::Mutex;

use crate::backing::{Backing, mode_of};
use crate::gate::{Access, Gate};
use crate::reply::{KINDS, Refuse, Reply, Xattr};
use crate::syncs::Extent;
use crate::sys::{self, creating, path_of};

pub struct Inspector {
    backing: Arc<Backing>,
    gate: Gate,
    /// Owned by the session, which outlives every call.
    device: RawFd,
    spinner: Mutex<Spinner>,
    caching: FopenFlags,
}

impl Inspector {
    pub fn new(backing: Arc<Backing>, gate: Gate, device: RawFd) -> Self {
        Self { backing, gate, device, spinner: Mutex::default(), caching: FopenFlags::FOPEN_NOFLUSH }
    }

    fn on_file(&self, op: Op, ino: INodeNo) -> Access {
        Access { op, path: self.backing.path(ino, None), offset: 0, length: 0 }
    }

    fn on_entry(&self, op: Op, parent: INodeNo, name: &OsStr) -> Access {
        Access { op, path: self.backing.path(parent, Some(name)), offset: 0, length: 0 }
    }

    /// Answers a request that is no event.
    fn answer<T>(&self, reply: impl Reply<T>, work: impl FnOnce(&Backing) -> nix::Result<T>) {
        reply.send(work(&self.backing));
        self.await_next();
    }

    /// Does `work` when the orchestrator allows it, and answers with its result.
    fn intercept<T>(
        &self,
        request: &Request,
        access: Access,
        reply: impl Reply<T>,
        work: impl FnOnce(&Backing) -> nix::Result<T> + Send + 'static,
    ) {
        self.intercept_data(request, access, &[], reply, |backing, _, reply| reply.send(work(backing)));
    }

    /// The same for work that needs the request's data, or that answers later.
    fn intercept_data<R: Refuse>(
        &self,
        request: &Request,
        access: Access,
        data: &[u8],
        reply: R,
        work: impl FnOnce(&Backing, &[u8], R) + Send + 'static,
    ) {
        let backing = Arc::clone(&self.backing);
        self.gate.pass(request, access, data, move |data| match data {
            Ok(data) => work(&backing, data, reply),
            Err(errno) => reply.refuse(errno),
        });
        self.await_next();
    }

    /// fuser blocks in its next read, so this is the only place to look out for a request.
    fn await_next(&self) {
        // SAFETY: requests are handled only while the session holds the device open.
        let mut device = [PollFd::new(unsafe { BorrowedFd::borrow_raw(self.device) }, PollFlags::POLLIN)];
        self.spinner.lock().spin(|| (poll(&mut device, PollTimeout::ZERO) != Ok(0)).then_some(()));
    }

    fn remove(&self, request: &Request, op: Op, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (access, name) = (self.on_entry(op, parent, name), name.to_owned());
        let flag = if op == Op::Rmdir { UnlinkatFlags::RemoveDir } else { UnlinkatFlags::NoRemoveDir };
        self.intercept(request, access, reply, move |fs| unistd::unlinkat(fs.pin(parent)?, &*name, flag));
    }

    fn read_xattr(&self, ino: INodeNo, name: Option<&OsStr>, size: u32, reply: ReplyXattr) {
        self.answer(reply, |fs| {
            let mut value = vec![0; size as usize];
            let length = match name {
                Some(name) => sys::get_xattr(fs.pin(ino)?, name, &mut value)?,
                None => sys::list_xattrs(fs.pin(ino)?, &mut value)?,
            };
            value.truncate(length);
            Ok(if size == 0 { Xattr::Size(length) } else { Xattr::Value(value) })
        });
    }
}

// Kept compact: the trait's signatures would otherwise take most of the file.
#[rustfmt::skip]
impl Filesystem for Inspector {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let wanted = InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_POSIX_ACL | InitFlags::FUSE_DONT_MASK | InitFlags::FUSE_AUTO_INVAL_DATA;
        let offered = wanted & config.capabilities();
        // Direct I/O shows every read. Before Linux 6.6 it rules out shared mappings, which
        // databases need, so there reads that the page cache serves go unseen.
        self.caching.set(FopenFlags::FOPEN_DIRECT_IO, offered.contains(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP));
        config.add_capabilities(offered).map_err(|refused| io::Error::other(format!("{refused:?}")))
    }

    fn interrupt(&self, _: &Request, id: RequestId) -> Result<(), fuser::Errno> {
        // The kernel interrupts only once; EAGAIN has fuser ask again, in case a kill follows.
        if self.gate.interrupt(id) { Err(fuser::Errno::EAGAIN) } else { Ok(()) }
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.answer(reply, |fs| fs.lookup(parent, name));
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        self.backing.forget(ino, lookups);
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.answer(reply, |fs| fs.getattr(ino));
    }

    fn setattr(&self, request: &Request, ino: INodeNo, changes: SetAttr, _: Option<FileHandle>, _: bool,
               reply: ReplyAttr) {
        let access = match changes.size {
            Some(size) => self.on_file(Op::Truncate, ino).range(size, 0),
            None => self.on_file(Op::Setattr, ino),
        };
        self.intercept(request, access, reply, move |fs| fs.setattr(ino, changes));
    }

    fn readlink(&self, _: &Request, ino: INodeNo, reply: ReplyData) {
        self.answer(reply, |fs| fs.readlink(ino));
    }

    fn mknod(&self, request: &Request, parent: INodeNo, name: &OsStr, kind: FileType, mode: Mode, umask: Mode,
             device: u32, owner: Owner, _: &[SecurityContext<'_>], reply: ReplyEntry) {
        let (access, name) = (self.on_entry(Op::Create, parent, name), name.to_owned());
        let bits = KINDS.iter().find(|(known, _)| *known == kind).map_or(0, |(_, bits)| *bits);
        self.intercept(request, access, reply, move |fs| fs.make(parent, &name, |folder| {
            let kind = SFlag::from_bits_truncate(bits);
            creating(owner, mode_of(umask), || stat::mknodat(folder, &*name, kind, mode_of(mode), device.into()))
        }));
    }

    fn mkdir(&self, request: &Request, parent: INodeNo, name: &OsStr, mode: Mode, umask: Mode, owner: Owner,
             _: &[SecurityContext<'_>], reply: ReplyEntry) {
        let (access, name) = (self.on_entry(Op::Mkdir, parent, name), name.to_owned());
        self.intercept(request, access, reply, move |fs| fs.make(parent, &name, |folder| {
            creating(owner, mode_of(umask), || stat::mkdirat(folder, &*name, mode_of(mode)))
        }));
    }

    fn symlink(&self, request: &Request, parent: INodeNo, name: &OsStr, target: &Path, owner: Owner,
               _: &[SecurityContext<'_>], reply: ReplyEntry) {
        let (access, name, target) = (self.on_entry(Op::Symlink, parent, name), name.to_owned(), target.to_owned());
        self.intercept(request, access, reply, move |fs| fs.make(parent, &name, |folder| {
            creating(owner, stat::Mode::empty(), || unistd::symlinkat(&target, folder, &*name))
        }));
    }

    fn link(&self, request: &Request, ino: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (access, name) = (self.on_entry(Op::Link, parent, name), name.to_owned());
        self.intercept(request, access, reply, move |fs| fs.make(parent, &name, |folder| {
            let pin = fs.pin(ino)?;
            unistd::linkat(AT_FDCWD, &*path_of(&pin), folder, &*name, AtFlags::AT_SYMLINK_FOLLOW)
        }));
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, Op::Unlink, parent, name, reply);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, Op::Rmdir, parent, name, reply);
    }

    fn rename(&self, request: &Request, parent: INodeNo, name: &OsStr, new_parent: INodeNo, new_name: &OsStr,
              flags: RenameFlags, _: Option<Owner>, reply: ReplyEmpty) {
        // The new name is the stable one: the old is often a temporary file's.
        let access = self.on_entry(Op::Rename, new_parent, new_name);
        let (name, new_name) = (name.to_owned(), new_name.to_owned());
        let flags = fcntl::RenameFlags::from_bits_retain(flags.bits());
        self.intercept(request, access, reply, move |fs| fs.rename((parent, &name), (new_parent, &new_name), flags));
    }

    fn open(&self, request: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let (flags, caching) = (OFlag::from_bits_truncate(flags.0), self.caching);
        self.intercept(request, self.on_file(Op::Open, ino), reply, move |fs| fs.open_file(ino, flags, caching));
    }

    fn create(&self, request: &Request, parent: INodeNo, name: &OsStr, mode: Mode, umask: Mode, flags: OpenFlags,
              _: bool, owner: Owner, _: &[SecurityContext<'_>], reply: ReplyCreate) {
        let (access, name) = (self.on_entry(Op::Create, parent, name), name.to_owned());
        let (flags, caching) = (OFlag::from_bits_truncate(flags.0), self.caching);
        self.intercept(request, access, reply, move |fs| {
            creating(owner, mode_of(umask), || fs.create((parent, &name), flags, mode_of(mode), caching))
        });
    }

    fn tmpfile(&self, request: &Request, parent: INodeNo, mode: Mode, umask: Mode, flags: OpenFlags, kill: bool,
               owner: Owner, contexts: &[SecurityContext<'_>], reply: ReplyCreate) {
        let flags = OpenFlags(flags.0 | libc::O_TMPFILE);
        self.create(request, parent, OsStr::new("."), mode, umask, flags, kill, owner, contexts, reply);
    }

    fn read(&self, request: &Request, ino: INodeNo, handle: FileHandle, offset: u64, size: u32, _: OpenFlags,
            _: Option<LockOwner>, reply: ReplyData) {
        let access = self.on_file(Op::Read, ino).range(offset, size.into());
        self.intercept(request, access, reply, move |fs| fs.read(handle, offset, size));
    }

    fn write(&self, request: &Request, ino: INodeNo, handle: FileHandle, offset: u64, data: &[u8],
             write_flags: WriteFlags, flags: OpenFlags, _: Option<LockOwner>, reply: ReplyWrite) {
        let access = self.on_file(Op::Write, ino).range(offset, data.len() as u64);
        // Mapped pages are written back through any handle of the file, whose flags do not apply.
        let from_mapping = write_flags.contains(WriteFlags::FUSE_WRITE_CACHE);
        let flags = if from_mapping { OFlag::empty() } else { OFlag::from_bits_truncate(flags.0) };
        let offset = (!flags.contains(OFlag::O_APPEND)).then_some(offset);
        self.intercept_data(request, access, data, reply, move |fs, data, reply| {
            let unprivileged = write_flags.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID);
            let cleared = if unprivileged { fs.clear_set_id_bits(handle) } else { Ok(()) };
            let written = cleared.and_then(|()| fs.write(handle, offset, data));
            if written.is_err() || !flags.contains(OFlag::O_DSYNC) {
                return reply.send(written);
            }
            // Under direct I/O the kernel sends no fsync for O_SYNC and O_DSYNC.
            let extent = if flags.contains(OFlag::O_SYNC) { Extent::All } else { Extent::Data };
            fs.sync(handle, extent, move |synced| reply.send(synced.and(written)));
        });
    }

    fn fsync(&self, request: &Request, ino: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        let extent = if data_only { Extent::Data } else { Extent::All };
        self.intercept_data(request, self.on_file(Op::Fsync, ino), &[], reply, move |fs, _, reply| {
            fs.sync(handle, extent, |synced| reply.send(synced));
        });
    }

    fn fallocate(&self, request: &Request, ino: INodeNo, handle: FileHandle, offset: u64, length: u64,
                 mode: FallocateFlags, reply: ReplyEmpty) {
        let access = self.on_file(Op::Fallocate, ino).range(offset, length);
        let mode = fcntl::FallocateFlags::from_bits_retain(mode.bits());
        self.intercept(request, access, reply, move |fs| {
            fcntl::fallocate(fs.file(handle)?, mode, offset as i64, length as i64)
        });
    }

    fn lseek(&self, _: &Request, _: INodeNo, handle: FileHandle, offset: u64, whence: Whence, reply: ReplyLseek) {
        let whence = if whence == Whence::Data { unistd::Whence::SeekData } else { unistd::Whence::SeekHole };
        self.answer(reply, |fs| unistd::lseek(fs.file(handle)?, offset as i64, whence));
    }

    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        self.answer(reply, |_| Ok(()));
    }

    fn release(&self, request: &Request, ino: INodeNo, handle: FileHandle, flags: OpenFlags, _: Option<LockOwner>,
               _: bool, reply: ReplyEmpty) {
        self.releasedir(request, ino, handle, flags, reply);
    }

    fn opendir(&self, request: &Request, ino: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        self.intercept(request, self.on_file(Op::Opendir, ino), reply, move |fs| {
            fs.open_file(ino, OFlag::O_DIRECTORY, FopenFlags::empty())
        });
    }

    fn readdir(&self, _: &Request, _: INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let filled = self.backing.read_folder(handle, offset, &mut reply);
        self.answer(reply, |_| filled);
    }

    fn fsyncdir(&self, request: &Request, ino: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        self.fsync(request, ino, handle, data_only, reply);
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.backing.release(handle);
        self.answer(reply, |_| Ok(()));
    }

    fn statfs(&self, _: &Request, ino: INodeNo, reply: ReplyStatfs) {
        self.answer(reply, |fs| fstatvfs(fs.pin(ino)?));
    }

    fn getxattr(&self, _: &Request, ino: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        self.read_xattr(ino, Some(name), size, reply);
    }

    fn listxattr(&self, _: &Request, ino: INodeNo, size: u32, reply: ReplyXattr) {
        self.read_xattr(ino, None, size, reply);
    }

    fn setxattr(&self, _: &Request, ino: INodeNo, name: &OsStr, value: &[u8], flags: XattrFlags, _: u32, _: bool,
                reply: ReplyEmpty) {
        self.answer(reply, |fs| sys::set_xattr(fs.pin(ino)?, name, value, flags.bits()));
    }

    fn removexattr(&self, _: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.answer(reply, |fs| sys::remove_xattr(fs.pin(ino)?, name));
    }
}
