//! FUSE's requests: the event that each is, and what it does to the volume.
//!
//! Locks are left to the kernel, which keeps them for each mount.

use std::ffi::OsStr;
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{io, thread};

use fuser::{
    FallocateFlags, FileHandle, FileType, Filesystem, FopenFlags, INodeNo, InitFlags, KernelConfig,
    LockOwner, Mode, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory,
    ReplyEmpty, ReplyEntry, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, RequestId,
    SecurityContext, SetAttr, Whence, WriteFlags, XattrFlags,
};
use nix::fcntl::{self, OFlag};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::{self, SFlag};
use nix::sys::statvfs::fstatvfs;
use nix::unistd;
use orchestrator_core::{Op, Spinner};
use parking_lot::Mutex;

use crate::Disk;
use crate::caller::Caller;
use crate::companion::Companion;
use crate::descriptors::Use;
use crate::gate::{ABANDONED, Access, Exit, Gate, Passage};
use crate::inode::{Inode, Slot};
use crate::reply::{Opened, Refuse, Reply, Xattr};
use crate::syncs::{Extent, Syncs};
use crate::sys::{self, KINDS, creating};
use crate::volume::{Volume, mode_of, use_of};

pub struct Inspector {
    disk: Arc<Disk>,
    gate: Arc<Gate>,
    syncs: Arc<Syncs>,
    /// Owned by the session, which outlives every call.
    device: RawFd,
    spinner: Mutex<Spinner>,
    companion: Arc<Companion>,
    /// How files are opened so that every read and write shows.
    uncached: FopenFlags,
}

/// The inode that a request names. A kernel that names an unknown one gets ESTALE.
macro_rules! inode {
    ($inspector:ident, $number:ident, $reply:ident) => {
        match $inspector.disk.inode($number) {
            Ok(inode) => inode,
            Err(errno) => return $reply.refuse(errno),
        }
    };
}

macro_rules! slot {
    ($inspector:ident, $folder:ident, $name:ident, $reply:ident) => {
        Slot { folder: inode!($inspector, $folder, $reply), name: $name.to_owned() }
    };
}

impl Inspector {
    pub fn new(disk: Arc<Disk>, gate: Arc<Gate>, syncs: Syncs, device: RawFd) -> Self {
        let (syncs, (spinner, companion)) = (Arc::new(syncs), Default::default());
        Self { disk, gate, syncs, device, spinner, companion, uncached: FopenFlags::FOPEN_NOFLUSH }
    }

    /// Does `work` when the orchestrator allows it, and answers with its result.
    fn intercept<T: Send + 'static>(
        &self,
        request: &Request,
        access: Access,
        reply: impl Reply<T>,
        work: impl FnOnce(&mut Volume, Caller) -> nix::Result<T> + Send + 'static,
    ) {
        self.pass(request, access, &[], reply, |disk, Passage { caller, data }, exit| {
            let result = data.and_then(|_| work(&mut disk.volume.lock(), caller));
            exit.send(result);
        });
    }

    /// The same for work that needs the request's data, or that answers by itself.
    fn pass<R: Refuse>(
        &self,
        request: &Request,
        access: Access,
        data: &[u8],
        reply: R,
        work: impl FnOnce(Arc<Disk>, Passage<'_>, Exit<R>) + Send + 'static,
    ) {
        let disk = Arc::clone(&self.disk);
        self.companion.count(request.pid());
        self.gate.pass(request, access, data, reply, move |passage, exit| work(disk, passage, exit));
        self.await_next();
    }

    /// fuser blocks in its next read, so this is the only place to look out for a request.
    fn await_next(&self) {
        if self.companion.is_visiting() {
            return;
        }
        // SAFETY: requests are handled only while the session holds the device open.
        let mut device = [PollFd::new(unsafe { BorrowedFd::borrow_raw(self.device) }, PollFlags::POLLIN)];
        self.spinner.lock().spin(|| (poll(&mut device, PollTimeout::ZERO) != Ok(0)).then_some(()));
    }

    /// The page cache may serve a reader if no rule or policy looks at its reads. Writers stay direct,
    /// so that their events do not depend on the rules.
    fn caching(&self, inode: &Inode, path: &str, purpose: Use) -> FopenFlags {
        let unseen = purpose == Use::Read && !inode.has_writers() && !self.gate.watches_reads_of(path);
        if unseen { FopenFlags::FOPEN_NOFLUSH | FopenFlags::FOPEN_KEEP_CACHE } else { self.uncached }
    }

    fn remove(&self, request: &Request, op: Op, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let slot = slot!(self, parent, name, reply);
        self.intercept(request, Access::new(op, slot.path()), reply, move |fs, caller| {
            fs.remove(caller, op, slot)
        });
    }

    fn read_xattr(
        &self,
        request: &Request,
        ino: INodeNo,
        name: Option<&OsStr>,
        room: u32,
        reply: ReplyXattr,
    ) {
        let (inode, name) = (inode!(self, ino, reply), name.map(OsStr::to_owned));
        let op = if name.is_some() { Op::Getxattr } else { Op::Listxattr };
        self.intercept(request, Access::new(op, inode.path()), reply, move |_, _| {
            Ok(Xattr { value: sys::get_xattr(inode.pin()?, name.as_deref())?, room })
        });
    }

    fn write_xattr(
        &self,
        request: &Request,
        ino: INodeNo,
        name: &OsStr,
        set: Option<(&[u8], i32)>,
        reply: ReplyEmpty,
    ) {
        let (inode, name) = (inode!(self, ino, reply), name.to_owned());
        let op = if set.is_some() { Op::Setxattr } else { Op::Removexattr };
        let (value, flags) = set.map(|(value, flags)| (value.to_vec(), flags)).unzip();
        self.intercept(request, Access::new(op, inode.path()), reply, move |fs, caller| {
            fs.set_xattr(caller, &inode, (&name, value.as_deref()), flags.unwrap_or(0))
        });
    }

    /// Whatever the orchestrator says, the kernel has let go of the handle.
    fn close(&self, request: &Request, inode: Arc<Inode>, reply: ReplyEmpty) {
        self.intercept(request, Access::new(Op::Release, inode.path()), reply, |_, _| Ok(()));
    }
}

fn sync(
    (disk, syncs): (&Disk, &Syncs),
    (inode, handle): (&Arc<Inode>, FileHandle),
    extent: Extent,
    done: impl FnOnce(nix::Result<()>) + Send + 'static,
) {
    disk.volume.lock().unsynced.sync(inode);
    let earlier = inode.take_error(handle);
    syncs.sync(inode, extent, move |synced| done(earlier.and(synced)));
}

// Kept compact: the trait's signatures would otherwise take most of the file.
#[rustfmt::skip]
impl Filesystem for Inspector {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let wanted = InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_POSIX_ACL | InitFlags::FUSE_DONT_MASK | InitFlags::FUSE_AUTO_INVAL_DATA;
        let offered = (wanted | self.syncs.wanted_capabilities()) & config.capabilities();
        self.disk.hears_sync_calls.store(offered.contains(InitFlags::FUSE_HAS_SYNCFS), Ordering::Relaxed);
        // Direct I/O shows every read. Before Linux 6.6 it rules out shared mappings, which
        // databases need, so there reads that the page cache serves go unseen.
        self.uncached.set(FopenFlags::FOPEN_DIRECT_IO, offered.contains(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP));
        config.add_capabilities(offered).map_err(|refused| io::Error::other(format!("{refused:?}")))
    }

    fn interrupt(&self, _: &Request, id: RequestId) -> Result<(), fuser::Errno> {
        self.companion.go_home();
        // The kernel interrupts only once; EAGAIN has fuser ask again, in case a kill follows.
        if self.gate.interrupt(id) { Err(fuser::Errno::EAGAIN) } else { Ok(()) }
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let slot = slot!(self, parent, name, reply);
        self.intercept(request, Access::new(Op::Lookup, slot.path()), reply, move |fs, _| fs.lookup(&slot));
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        self.disk.volume.lock().forget(ino, lookups);
        self.await_next();
    }

    fn getattr(&self, request: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let inode = inode!(self, ino, reply);
        self.intercept(request, Access::new(Op::Getattr, inode.path()), reply, move |fs, _| fs.getattr(&inode));
    }

    fn setattr(&self, request: &Request, ino: INodeNo, changes: SetAttr, _: Option<FileHandle>, _: bool,
               reply: ReplyAttr) {
        let inode = inode!(self, ino, reply);
        let access = match changes.size {
            Some(size) => Access::new(Op::Truncate, inode.path()).range(size, 0),
            None => Access::new(Op::Setattr, inode.path()),
        };
        self.intercept(request, access, reply, move |fs, caller| fs.setattr(caller, &inode, changes));
    }

    fn readlink(&self, request: &Request, ino: INodeNo, reply: ReplyData) {
        let inode = inode!(self, ino, reply);
        self.intercept(request, Access::new(Op::Readlink, inode.path()), reply, move |_, _| {
            Ok(fcntl::readlinkat(inode.pin()?, "")?.into_vec())
        });
    }

    fn mknod(&self, request: &Request, parent: INodeNo, name: &OsStr, kind: FileType, mode: Mode, umask: Mode,
             device: u32, owner: Owner, _: &[SecurityContext<'_>], reply: ReplyEntry) {
        let slot = slot!(self, parent, name, reply);
        let kind = SFlag::from_bits_truncate(KINDS.iter().find(|(known, _)| *known == kind).map_or(0, |(_, bits)| *bits));
        self.intercept(request, Access::new(Op::Create, slot.path()), reply, move |fs, caller| {
            fs.make(caller, Op::Create, slot, |folder, name| {
                creating(owner, mode_of(umask), || stat::mknodat(folder, name, kind, mode_of(mode), device.into()))
            })
        });
    }

    fn mkdir(&self, request: &Request, parent: INodeNo, name: &OsStr, mode: Mode, umask: Mode, owner: Owner,
             _: &[SecurityContext<'_>], reply: ReplyEntry) {
        let slot = slot!(self, parent, name, reply);
        self.intercept(request, Access::new(Op::Mkdir, slot.path()), reply, move |fs, caller| {
            fs.make(caller, Op::Mkdir, slot, |folder, name| {
                creating(owner, mode_of(umask), || stat::mkdirat(folder, name, mode_of(mode)))
            })
        });
    }

    fn symlink(&self, request: &Request, parent: INodeNo, name: &OsStr, target: &Path, owner: Owner,
               _: &[SecurityContext<'_>], reply: ReplyEntry) {
        let (slot, target) = (slot!(self, parent, name, reply), target.to_owned());
        self.intercept(request, Access::new(Op::Symlink, slot.path()), reply, move |fs, caller| {
            fs.make(caller, Op::Symlink, slot, |folder, name| {
                creating(owner, stat::Mode::empty(), || unistd::symlinkat(&target, folder, name))
            })
        });
    }

    fn link(&self, request: &Request, ino: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (inode, slot) = (inode!(self, ino, reply), slot!(self, parent, name, reply));
        self.intercept(request, Access::new(Op::Link, slot.path()), reply, move |fs, caller| fs.link(caller, &inode, slot));
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, Op::Unlink, parent, name, reply);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, Op::Rmdir, parent, name, reply);
    }

    fn rename(&self, request: &Request, parent: INodeNo, name: &OsStr, new_parent: INodeNo, new_name: &OsStr,
              flags: RenameFlags, _: Option<Owner>, reply: ReplyEmpty) {
        let (from, to) = (slot!(self, parent, name, reply), slot!(self, new_parent, new_name, reply));
        let flags = fcntl::RenameFlags::from_bits_retain(flags.bits());
        // The new name is the stable one: the old is often a temporary file's.
        self.intercept(request, Access::new(Op::Rename, to.path()), reply, move |fs, caller| fs.rename(caller, from, to, flags));
    }

    fn open(&self, request: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let (inode, purpose) = (inode!(self, ino, reply), use_of(OFlag::from_bits_truncate(flags.0)));
        let access = Access::new(Op::Open, inode.path());
        let flags = self.caching(&inode, &access.path, purpose);
        self.intercept(request, access, reply, move |fs, _| {
            inode.descriptor(purpose).map(|_| Opened { handle: fs.open(&inode, purpose), flags })
        });
    }

    fn create(&self, request: &Request, parent: INodeNo, name: &OsStr, mode: Mode, umask: Mode, flags: OpenFlags,
              _: bool, owner: Owner, _: &[SecurityContext<'_>], reply: ReplyCreate) {
        let (slot, flags) = (slot!(self, parent, name, reply), OFlag::from_bits_truncate(flags.0));
        let caching = self.uncached;
        self.intercept(request, Access::new(Op::Create, slot.path()), reply, move |fs, caller| {
            let (file, handle) = creating(owner, mode_of(umask), || fs.create(caller, slot, flags, mode_of(mode)))?;
            Ok((file, Opened { handle, flags: caching }))
        });
    }

    fn tmpfile(&self, request: &Request, parent: INodeNo, mode: Mode, umask: Mode, flags: OpenFlags, kill: bool,
               owner: Owner, contexts: &[SecurityContext<'_>], reply: ReplyCreate) {
        let flags = OpenFlags(flags.0 | libc::O_TMPFILE);
        self.create(request, parent, OsStr::new("(unnamed)"), mode, umask, flags, kill, owner, contexts, reply);
    }

    fn read(&self, request: &Request, ino: INodeNo, _: FileHandle, offset: u64, size: u32, _: OpenFlags,
            _: Option<LockOwner>, reply: ReplyData) {
        let inode = inode!(self, ino, reply);
        self.intercept(request, Access::new(Op::Read, inode.path()).range(offset, size.into()), reply, move |_, _| {
            let mut data = Vec::new();
            sys::read_into(&mut data, inode.descriptor(Use::Read)?, offset, size as usize).map(|_| data)
        });
    }

    fn write(&self, request: &Request, ino: INodeNo, handle: FileHandle, offset: u64, data: &[u8],
             write_flags: WriteFlags, flags: OpenFlags, _: Option<LockOwner>, reply: ReplyWrite) {
        let (inode, syncs) = (inode!(self, ino, reply), Arc::clone(&self.syncs));
        let by_kernel = write_flags.contains(WriteFlags::FUSE_WRITE_CACHE);
        let access = Access { by_kernel, ..Access::new(Op::Write, inode.path()).range(offset, data.len() as u64) };
        // Mapped pages are written back through any handle of the file, whose flags do not apply.
        let flags = if by_kernel { OFlag::empty() } else { OFlag::from_bits_truncate(flags.0) };
        let offset = (!flags.contains(OFlag::O_APPEND)).then_some(offset);
        let unprivileged = write_flags.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID);
        self.pass(request, access, data, reply, move |disk, Passage { caller, data }, exit| {
            let written = data.and_then(|data| {
                disk.volume.lock().with_room(|fs| fs.write(caller, &inode, (offset, data), unprivileged))
            });
            if written.is_err() || !flags.contains(OFlag::O_DSYNC) {
                return exit.send(written);
            }
            // Under direct I/O the kernel sends no fsync for O_SYNC and O_DSYNC.
            let extent = if flags.contains(OFlag::O_SYNC) { Extent::All } else { Extent::Data };
            sync((&disk, &syncs), (&inode, handle), extent, move |synced| exit.send(synced.and(written)));
        });
    }

    fn fsync(&self, request: &Request, ino: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        let (inode, syncs) = (inode!(self, ino, reply), Arc::clone(&self.syncs));
        let (extent, companion) = (if data_only { Extent::Data } else { Extent::All }, Arc::clone(&self.companion));
        self.pass(request, Access::new(Op::Fsync, inode.path()), &[], reply, move |disk, passage, exit| {
            match passage.data {
                Ok(_) => sync((&disk, &syncs), (&inode, handle), extent, |synced| exit.send(synced)),
                Err(ABANDONED) => exit.send(Err(ABANDONED)),
                Err(errno) => {
                    companion.go_home();
                    thread::spawn(move || {
                        disk.fail_sync(&inode, errno);
                        let _ = inode.take_error(handle);
                        exit.send(Err(errno));
                    });
                }
            }
        });
    }

    fn syncfs(&self, _: &Request, _: INodeNo, reply: ReplyEmpty) {
        self.disk.volume.lock().unsynced.sync_all();
        reply.ok();
    }

    fn fallocate(&self, request: &Request, ino: INodeNo, _: FileHandle, offset: u64, length: u64,
                 mode: FallocateFlags, reply: ReplyEmpty) {
        let (inode, mode) = (inode!(self, ino, reply), fcntl::FallocateFlags::from_bits_retain(mode.bits()));
        self.intercept(request, Access::new(Op::Fallocate, inode.path()).range(offset, length), reply, move |fs, caller| {
            fs.with_room(|fs| fs.fallocate(caller, &inode, (offset, length), mode))
        });
    }

    fn lseek(&self, request: &Request, ino: INodeNo, _: FileHandle, offset: u64, whence: Whence, reply: ReplyLseek) {
        let inode = inode!(self, ino, reply);
        let whence = if whence == Whence::Data { unistd::Whence::SeekData } else { unistd::Whence::SeekHole };
        self.intercept(request, Access::new(Op::Lseek, inode.path()).range(offset, 0), reply, move |_, _| {
            unistd::lseek(inode.descriptor(Use::Read)?, offset as i64, whence)
        });
    }

    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.ok();
    }

    fn release(&self, request: &Request, ino: INodeNo, handle: FileHandle, flags: OpenFlags, _: Option<LockOwner>,
               _: bool, reply: ReplyEmpty) {
        let inode = inode!(self, ino, reply);
        inode.closed(handle, use_of(OFlag::from_bits_truncate(flags.0)));
        self.close(request, inode, reply);
    }

    fn opendir(&self, request: &Request, ino: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let inode = inode!(self, ino, reply);
        self.intercept(request, Access::new(Op::Opendir, inode.path()), reply, move |fs, _| {
            inode.pin().map(|_| Opened { handle: fs.new_handle(), flags: FopenFlags::empty() })
        });
    }

    fn readdir(&self, request: &Request, ino: INodeNo, handle: FileHandle, offset: u64, reply: ReplyDirectory) {
        let inode = inode!(self, ino, reply);
        self.pass(request, Access::new(Op::Readdir, inode.path()), &[], reply, move |disk, passage, mut exit| {
            let filled = passage.data.and_then(|_| {
                let Volume { listings, tree, .. } = &mut *disk.volume.lock();
                listings.read(tree, (&inode, handle), offset, &mut exit.reply)
            });
            exit.send(filled);
        });
    }

    fn fsyncdir(&self, request: &Request, ino: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        self.fsync(request, ino, handle, data_only, reply);
    }

    fn releasedir(&self, request: &Request, ino: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.disk.volume.lock().listings.close(handle);
        self.close(request, inode!(self, ino, reply), reply);
    }

    fn statfs(&self, request: &Request, ino: INodeNo, reply: ReplyStatfs) {
        let inode = inode!(self, ino, reply);
        self.intercept(request, Access::new(Op::Statfs, inode.path()), reply, move |_, _| fstatvfs(inode.pin()?));
    }

    fn getxattr(&self, request: &Request, ino: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        self.read_xattr(request, ino, Some(name), size, reply);
    }

    fn listxattr(&self, request: &Request, ino: INodeNo, size: u32, reply: ReplyXattr) {
        self.read_xattr(request, ino, None, size, reply);
    }

    fn setxattr(&self, request: &Request, ino: INodeNo, name: &OsStr, value: &[u8], flags: XattrFlags, _: u32,
                _: bool, reply: ReplyEmpty) {
        self.write_xattr(request, ino, name, Some((value, flags.bits())), reply);
    }

    fn removexattr(&self, request: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.write_xattr(request, ino, name, None, reply);
    }
}
