//! One way to answer each kind of request, from the result of a system call.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{
    FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr,
};
use nix::errno::Errno;
use nix::sys::stat::FileStat;
use nix::sys::statvfs::Statvfs;

/// A file's attributes, and how long the kernel may trust them.
pub struct Attributes {
    pub attr: FileAttr,
    pub ttl: Duration,
}

pub struct Opened {
    pub handle: FileHandle,
    pub flags: FopenFlags,
}

pub enum Xattr {
    Size(usize),
    Value(Vec<u8>),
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
    ReplyEntry: |reply, file: Attributes| reply.entry(&file.ttl, &file.attr, Generation(0));
    ReplyOpen: |reply, opened: Opened| reply.opened(opened.handle, opened.flags);
    ReplyCreate: |reply, (file, opened): (Attributes, Opened)| {
        reply.created(&file.ttl, &file.attr, Generation(0), opened.handle, opened.flags)
    };
    ReplyXattr: |reply, xattr: Xattr| match xattr {
        Xattr::Size(size) => reply.size(size as u32),
        Xattr::Value(value) => reply.data(&value),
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

pub const KINDS: [(FileType, libc::mode_t); 7] = [
    (FileType::RegularFile, libc::S_IFREG),
    (FileType::Directory, libc::S_IFDIR),
    (FileType::Symlink, libc::S_IFLNK),
    (FileType::NamedPipe, libc::S_IFIFO),
    (FileType::Socket, libc::S_IFSOCK),
    (FileType::CharDevice, libc::S_IFCHR),
    (FileType::BlockDevice, libc::S_IFBLK),
];

pub fn attr_of(ino: INodeNo, stat: &FileStat) -> FileAttr {
    let kind = KINDS.iter().find(|(_, bits)| *bits == stat.st_mode & libc::S_IFMT);
    FileAttr {
        ino,
        size: stat.st_size as u64,
        blocks: stat.st_blocks as u64,
        atime: time_of(stat.st_atime, stat.st_atime_nsec),
        mtime: time_of(stat.st_mtime, stat.st_mtime_nsec),
        ctime: time_of(stat.st_ctime, stat.st_ctime_nsec),
        crtime: UNIX_EPOCH,
        kind: kind.map_or(FileType::RegularFile, |(kind, _)| *kind),
        perm: (stat.st_mode & 0o7777) as u16,
        nlink: stat.st_nlink as u32,
        uid: stat.st_uid,
        gid: stat.st_gid,
        rdev: stat.st_rdev as u32,
        blksize: stat.st_blksize as u32,
        flags: 0,
    }
}

fn time_of(seconds: i64, nanoseconds: i64) -> SystemTime {
    let whole = Duration::from_secs(seconds.unsigned_abs());
    let second = if seconds < 0 { UNIX_EPOCH - whole } else { UNIX_EPOCH + whole };
    second + Duration::from_nanos(nanoseconds as u64)
}
