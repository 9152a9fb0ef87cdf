//! An unnamed file for the histories that outgrow memory. The kernel deletes it with this process.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statvfs::statvfs;

pub struct Spill {
    file: File,
    end: u64,
    in_use: u64,
    limit: u64,
    /// Something could not be stored.
    failed: bool,
}

pub struct Extent {
    offset: u64,
    length: u64,
}

impl Spill {
    pub fn new(folder: &Path) -> io::Result<Self> {
        let (file, limit) = (tempfile::tempfile_in(folder)?, Self::share_of(folder)?);
        Ok(Self { file, end: 0, in_use: 0, limit, failed: false })
    }

    /// The disk space that tracking may take from the program.
    pub fn share_of(folder: &Path) -> io::Result<u64> {
        Ok(statvfs(folder).map(|disk| disk.blocks_available() * disk.fragment_size() / 4)?)
    }

    pub fn is_empty(&self) -> bool {
        self.end == 0
    }

    pub fn is_full(&self) -> bool {
        self.failed || self.in_use > self.limit
    }

    pub fn store(&mut self, parts: [&[u8]; 2]) -> Option<Extent> {
        let (offset, length) = (self.end, (parts[0].len() + parts[1].len()) as u64);
        let first = self.file.write_all_at(parts[0], offset);
        self.failed |=
            first.and_then(|()| self.file.write_all_at(parts[1], offset + parts[0].len() as u64)).is_err();
        self.end += length;
        self.in_use += length;
        (!self.failed).then_some(Extent { offset, length })
    }

    pub fn load(&self, extent: &Extent, skipping: usize, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(buffer, extent.offset + skipping as u64)
    }

    pub fn free(&mut self, extents: impl Iterator<Item = Extent>) {
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let extents: Vec<Extent> = extents.collect();
        self.in_use -= extents.iter().map(|extent| extent.length).sum::<u64>();
        if self.in_use == 0 {
            return self.clear();
        }
        for run in extents.chunk_by(|one, next| one.offset + one.length == next.offset) {
            let length: u64 = run.iter().map(|extent| extent.length).sum();
            // Where there are no holes, the space comes back when all is synced.
            let _ = fallocate(&self.file, punch, run[0].offset as i64, length as i64);
        }
    }

    pub fn clear(&mut self) {
        if self.end > 0 {
            let _ = self.file.set_len(0);
        }
        (self.end, self.in_use, self.failed) = (0, 0, false);
    }
}
