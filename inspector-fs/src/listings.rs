//! What each open folder held when it was last read from the start.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use fuser::{FileHandle, FileType, INodeNo, ReplyDirectory};
use nix::Result;
use nix::dir::{Dir, Type};
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use rustc_hash::FxHashMap;

use crate::inode::Inode;
use crate::tree::Tree;
use crate::{descriptors, sys};

type Listing = Vec<(INodeNo, FileType, OsString)>;

#[derive(Default)]
pub struct Listings {
    open: FxHashMap<FileHandle, Listing>,
}

impl Listings {
    pub fn close(&mut self, handle: FileHandle) {
        self.open.remove(&handle);
    }

    pub fn read(
        &mut self,
        tree: &mut Tree,
        (folder, handle): (&Arc<Inode>, FileHandle),
        offset: u64,
        reply: &mut ReplyDirectory,
    ) -> Result<()> {
        if offset == 0 || !self.open.contains_key(&handle) {
            self.open.insert(handle, list(tree, folder)?);
        }
        for (index, (number, kind, name)) in self.open[&handle].iter().enumerate().skip(offset as usize) {
            if reply.add(*number, index as u64 + 1, *kind, name) {
                break;
            }
        }
        Ok(())
    }
}

fn list(tree: &mut Tree, folder: &Arc<Inode>) -> Result<Listing> {
    let pin = folder.pin()?;
    let entries = Dir::open(&*sys::path_of(&pin), OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty());
    let mut describe = |entry: nix::dir::Entry| {
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let kind = match entry.file_type() {
            Some(Type::File) => FileType::RegularFile,
            Some(Type::Directory) => FileType::Directory,
            _ => sys::stat(&pin, name).map_or(FileType::RegularFile, |stat| stat.kind()),
        };
        (tree.number(folder.identity.device, entry.ino()), kind, name.to_owned())
    };
    entries.inspect_err(descriptors::note_shortage)?.iter().map(|entry| entry.map(&mut describe)).collect()
}
