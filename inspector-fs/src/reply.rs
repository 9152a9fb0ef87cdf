//! One way to answer each kind of request, from the result of a system call.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{
    FileAttr, FileHandle, FopenFlags, Generation, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory,
    ReplyEmpty, ReplyEntry, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr,
};
use nix::errno::Errno;
use nix::sys::statvfs::Statvfs;

use crate::inode::Inode;
use crate::sys::Stat;

/// A file's attributes, and how long the kernel may trust them.
pub struct Attributes {
    pub attr: FileAttr,
    ttl: Duration,
    /// Tells the kernel when an inode number has passed to another file.
    generation: Generation,
}

pub struct Opened {
    pub handle: FileHandle,
    pub flags: FopenFlags,
}

pub struct Xattr {
    pub value: Vec<u8>,
    /// The size of the caller's buffer. With none, it asks how much it needs.
    pub room: u32,
}

pub trait Refuse: Send + Sized + 'static {
    fn refuse(self, errno: Errno);
}

pub trait Reply<T>: Refuse {
    fn grant(self, value: T);

    fn send(self, result: nix::Result<T>) {
        match result {
            Ok(value) => self.grant(value),
            Err(errno) => self.refuse(errno),
        }
    }
}

macro_rules! replies {
    ($($kind:ty: |$reply:ident, $value:tt: $type:ty| $grant:expr;)+) => {$(
        impl Refuse for $kind {
            fn refuse(self, errno: Errno) {
                self.error(fuser::Errno::from_i32(errno as i32));
            }
        }

        impl Reply<$type> for $kind {
            fn grant(self, $value: $type) {
                let $reply = self;
                $grant
            }
        }
    )+};
}

replies! {
    ReplyEmpty: |reply, _: ()| reply.ok();
    ReplyDirectory: |reply, _: ()| reply.ok();
    ReplyData: |reply, data: Vec<u8>| reply.data(&data);
    ReplyWrite: |reply, written: usize| reply.written(written as u32);
    ReplyLseek: |reply, offset: i64| reply.offset(offset as u64);
    ReplyAttr: |reply, file: Attributes| reply.attr(&file.ttl, &file.attr);
    ReplyEntry: |reply, file: Attributes| reply.entry(&file.ttl, &file.attr, file.generation);
    ReplyOpen: |reply, opened: Opened| reply.opened(opened.handle, opened.flags);
    ReplyCreate: |reply, (file, opened): (Attributes, Opened)| {
        reply.created(&file.ttl, &file.attr, file.generation, opened.handle, opened.flags)
    };
    ReplyXattr: |reply, xattr: Xattr| match xattr.value.len() as u32 {
        size if xattr.room == 0 => reply.size(size),
        size if size > xattr.room => reply.refuse(Errno::ERANGE),
        _ => reply.data(&xattr.value),
    };
    ReplyStatfs: |reply, fs: Statvfs| reply.statfs(
        fs.blocks(),
        fs.blocks_free(),
        fs.blocks_available(),
        fs.files(),
        fs.files_free(),
        fs.block_size() as u32,
        fs.name_max() as u32,
        fs.fragment_size() as u32,
    );
}

impl Attributes {
    pub fn new(inode: &Inode, stat: &Stat, ttl: Duration) -> Self {
        let attr = FileAttr {
            ino: inode.number,
            size: stat.stx_size,
            blocks: stat.stx_blocks,
            atime: time_of(stat.stx_atime),
            mtime: time_of(stat.stx_mtime),
            ctime: time_of(stat.stx_ctime),
            crtime: UNIX_EPOCH,
            kind: inode.kind,
            perm: stat.stx_mode & 0o7777,
            nlink: stat.stx_nlink,
            uid: stat.stx_uid,
            gid: stat.stx_gid,
            rdev: stat.special_device() as u32,
            blksize: stat.stx_blksize,
            flags: 0,
        };
        let birth = inode.identity.birth.unwrap_or(0);
        Self { attr, ttl, generation: Generation(birth % u64::from(i32::MAX.unsigned_abs())) }
    }
}

fn time_of(time: libc::statx_timestamp) -> SystemTime {
    let whole = Duration::from_secs(time.tv_sec.unsigned_abs());
    let second = if time.tv_sec < 0 { UNIX_EPOCH - whole } else { UNIX_EPOCH + whole };
    second + Duration::from_nanos(time.tv_nsec.into())
}
