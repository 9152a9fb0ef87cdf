//! The memory of a traced process, and the files whose code is in it.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;

use framehop::ExplicitModuleSectionInfo;
use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use procfs::process::{MMPermissions, MMapPath, MemoryMap, Process};

use super::{Image, Registers};

const DEEPEST_STACK: usize = 32;

/// Each file is opened once, by its device and inode.
pub type Library = HashMap<((i32, i32), u64), Option<Rc<Image>>>;

/// The executable part of a file in memory.
#[derive(Clone)]
pub struct Module {
    pub image: Rc<Image>,
    pub range: Range<u64>,
    /// What to add to the file's addresses.
    pub bias: u64,
}

/// An address in a file.
pub type Frame = (Rc<Image>, u64);

pub struct Space {
    process: i32,
    memory: File,
    maps: Vec<MemoryMap>,
    pub modules: Vec<Module>,
}

impl Space {
    /// `process` may be any of its threads. The space is that of its present program.
    pub fn open(process: i32, library: &mut Library) -> io::Result<Self> {
        let memory = File::options().read(true).write(true).open(format!("/proc/{process}/mem"))?;
        let mut space = Self { process, memory, maps: Vec::new(), modules: Vec::new() };
        space.refresh(process, library);
        Ok(space)
    }

    /// Through `thread`, since the main thread may have ended.
    pub fn refresh(&mut self, thread: i32, library: &mut Library) {
        self.process = thread;
        self.read_maps();
        let module = |map: &MemoryMap| {
            let (MMapPath::Path(path), (start, end)) = (&map.pathname, map.address) else { return None };
            let name = path.file_name()?.to_str()?.trim_end_matches(" (deleted)");
            let link = format!("/proc/{thread}/map_files/{start:x}-{end:x}");
            // The link leads to a file that was replaced or lies in another mount namespace, but takes privilege.
            let open =
                || Image::open(Path::new(&link), name).or_else(|| Image::open(path, name)).map(Rc::new);
            let image = library.entry((map.dev, map.inode)).or_insert_with(open).clone()?;
            Some(Module { bias: start.wrapping_sub(image.address_of(map.offset)?), range: start..end, image })
        };
        let code = MMPermissions::READ | MMPermissions::EXECUTE | MMPermissions::PRIVATE;
        self.modules = self.maps.iter().filter(|map| map.perms == code).filter_map(module).collect();
    }

    fn read_maps(&mut self) {
        if let Ok(maps) = Process::new(self.process).and_then(|process| process.maps()) {
            self.maps = maps.0;
        }
    }

    /// The mapping around `address`, as it was when it was first asked for.
    pub fn mapping(&mut self, thread: i32, address: u64) -> Option<&MemoryMap> {
        let find = |maps: &[MemoryMap]| {
            let index = maps.partition_point(|map| map.address.1 <= address);
            maps.get(index).is_some_and(|map| map.address.0 <= address).then_some(index)
        };
        if find(&self.maps).is_none() && self.read::<1>(address).is_some() {
            self.process = thread;
            self.read_maps();
        }
        find(&self.maps).map(|index| &self.maps[index])
    }

    pub fn module_at(&self, address: u64) -> Option<&Module> {
        self.modules.iter().find(|module| module.range.contains(&address))
    }

    pub fn read<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.read_into(address, &mut bytes).map(|()| bytes)
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        self.read(address).map(u64::from_le_bytes)
    }

    pub fn read_into(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        self.memory.read_exact_at(bytes, address).ok()
    }

    /// Even to code. It fails only once the memory is gone.
    pub fn write(&self, address: u64, bytes: &[u8]) {
        let _ = self.memory.write_all_at(bytes, address);
    }

    /// Innermost first.
    pub fn stack(&self, registers: &Registers) -> Vec<Frame> {
        let mut unwinder = UnwinderX86_64::<&[u8]>::new();
        for Module { image, range, bias } in &self.modules {
            let (table, index) = (image.section(".eh_frame"), image.section(".eh_frame_hdr"));
            let sections = ExplicitModuleSectionInfo {
                text_svma: image.section(".text"),
                eh_frame: table.clone().map(|range| image.bytes(range)),
                eh_frame_hdr: index.clone().map(|range| image.bytes(range)),
                eh_frame_svma: table,
                eh_frame_hdr_svma: index,
                ..Default::default()
            };
            unwinder.add_module(framehop::Module::new(String::new(), range.clone(), *bias, sections));
        }
        let start = UnwindRegsX86_64::new(registers.rip, registers.rsp, registers.rbp);
        let (mut cache, mut read) =
            (CacheX86_64::<framehop::MayAllocateDuringUnwind>::new(), |address| self.word(address).ok_or(()));
        let mut frames = unwinder.iter_frames(registers.rip, start, &mut cache, &mut read);
        let addresses = std::iter::from_fn(|| frames.next().ok()?.map(|frame| frame.address_for_lookup()));
        let frame = |address: u64| {
            self.module_at(address).map(|at| (at.image.clone(), address.wrapping_sub(at.bias)))
        };
        addresses.take(DEEPEST_STACK).filter_map(frame).collect()
    }
}
