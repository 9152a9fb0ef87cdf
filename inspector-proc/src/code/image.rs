//! An executable or a shared library on disk. Addresses here are the file's own.

use std::cell::OnceCell;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;

use addr2line::Loader;
use gimli::{BaseAddresses, CieOrFde, EhFrame, UnwindSection};
use iced_x86::{Decoder, Instruction, Mnemonic, Register};
use memmap2::Mmap;
use object::read::elf::ElfFile64;
use object::{
    Architecture, Object, ObjectSection, ObjectSegment, ObjectSymbol, ObjectSymbolTable, RelocationTarget,
};
use orchestrator_core::trace::Touch;
use rustc_hash::FxHashMap;

use super::Role;
use super::callees::Callee;
use super::golang::Table;
use super::mangling::is_rust_thread_code;

pub type Elf<'a> = ElfFile64<'a, object::LittleEndian>;

const LONGEST_INSTRUCTION: u64 = 15;
/// How much of a function's start is read to tell what it is.
const OPENING: u64 = 64;

pub struct Image {
    pub name: String,
    pub role: Role,
    /// Where a goroutine has its id, if the program is in Go.
    pub goroutine_id: Option<u64>,
    /// The function that returns each new goroutine.
    pub(super) go_creator: Option<Range<u64>>,
    /// Where the C library lies, if it is linked in.
    pub(super) runtime: Range<u64>,
    pub(super) is_stripped: bool,
    file: File,
    bytes: Mmap,
    /// Each with its offset in the file.
    segments: Vec<(Range<u64>, u64)>,
    /// The addresses that calls go to or through.
    callees: OnceCell<FxHashMap<u64, Callee>>,
    pub(super) places: OnceCell<Vec<u64>>,
    thread_code: OnceCell<Vec<Range<u64>>>,
    dwarf: OnceCell<Option<Loader>>,
}

impl Image {
    /// `None` unless it is an ELF file for x86-64.
    pub fn open(path: &Path, name: &str) -> Option<Self> {
        let file = File::open(path).ok()?;
        // SAFETY: the kernel lets nobody write to a running program, and linkers replace a library instead.
        let bytes = unsafe { Mmap::map(&file) }.ok()?;
        let elf = Elf::parse(&*bytes).ok().filter(|elf| elf.architecture() == Architecture::X86_64)?;
        let segments =
            elf.segments().map(|s| (s.address()..s.address() + s.file_range().1, s.file_range().0)).collect();
        let (entry, is_static) = (elf.entry(), elf.section_by_name(".interp").is_none());
        let mut image = Self {
            name: name.to_owned(),
            role: Role::of(name),
            goroutine_id: Table::find(&elf).map(|table| table.id_offset),
            go_creator: Table::find(&elf).and_then(Table::creator),
            runtime: 0..0,
            is_stripped: elf.symbol_table().is_none(),
            file,
            bytes,
            segments,
            callees: OnceCell::new(),
            places: OnceCell::new(),
            thread_code: OnceCell::new(),
            dwarf: OnceCell::new(),
        };
        if is_static && !name.contains(".so") && image.goroutine_id.is_none() {
            // Linkers put the library after the program, starting with what the entry point calls.
            let call = image.decoder(entry..entry + OPENING).into_iter().find(Instruction::is_call_near);
            image.runtime = call.map_or(0..0, |call| call.near_branch_target()..u64::MAX);
        }
        Some(image)
    }

    pub(super) fn elf(&self) -> Elf<'_> {
        Elf::parse(&*self.bytes).expect("it was parsed when it was opened")
    }

    pub(super) fn go(&self) -> Option<Table<'_>> {
        Table::find(&self.elf())
    }

    pub(super) fn dwarf(&self) -> Option<&Loader> {
        self.dwarf
            .get_or_init(|| Loader::new(format!("/proc/self/fd/{}", self.file.as_raw_fd())).ok())
            .as_ref()
    }

    /// The address of a page that is mapped from this offset.
    pub(super) fn address_of(&self, offset: u64) -> Option<u64> {
        let holds = |(range, start): &&(Range<u64>, u64)| {
            (start & !0xfff..start + (range.end - range.start)).contains(&offset)
        };
        // A page that ends one segment and begins the next is code if it is the later one's.
        self.segments.iter().rfind(holds).map(|(range, start)| (range.start + offset).wrapping_sub(*start))
    }

    /// Cut short at the end of its segment.
    pub fn bytes(&self, wanted: Range<u64>) -> &[u8] {
        let segment = self.segments.iter().find(|(range, _)| range.contains(&wanted.start));
        let part = segment.and_then(|(range, offset)| {
            let [start, end] =
                [wanted.start, wanted.end.min(range.end)].map(|at| (at - range.start + offset) as usize);
            self.bytes.get(start..end)
        });
        part.unwrap_or_default()
    }

    pub(super) fn decoder(&self, range: Range<u64>) -> Decoder<'_> {
        Decoder::with_ip(64, self.bytes(range.clone()), range.start, 0)
    }

    pub(super) fn instruction(&self, address: u64) -> Instruction {
        self.decoder(address..address + LONGEST_INSTRUCTION).decode()
    }

    pub(super) fn section(&self, name: &str) -> Option<Range<u64>> {
        self.elf().section_by_name(name).map(|section| section.address()..section.address() + section.size())
    }

    /// The function that the dynamic loader calls around each change to the list of libraries.
    pub fn loader_hook(&self) -> Option<u64> {
        let elf = self.elf();
        let hook = elf.dynamic_symbols().find(|symbol| symbol.name() == Ok("_dl_debug_state"));
        hook.filter(ObjectSymbol::is_definition).map(|symbol| symbol.address())
    }

    /// From the tables for unwinding, which stripping leaves, and which tell code from data.
    pub(super) fn unwound_functions(&self) -> Vec<Range<u64>> {
        let (Some(table), Some(text)) = (self.section(".eh_frame"), self.section(".text")) else {
            return Vec::new();
        };
        let bases = BaseAddresses::default().set_eh_frame(table.start).set_text(text.start);
        let table = EhFrame::new(self.bytes(table), gimli::LittleEndian);
        let (mut entries, mut functions) = (table.entries(&bases), Vec::new());
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(entry) = entry
                && let Ok(entry) = entry.parse(EhFrame::cie_from_offset)
                && !entry.is_signal_trampoline()
                && text.contains(&entry.initial_address())
            {
                functions.push(entry.initial_address()..entry.end_address());
            }
        }
        functions
    }

    pub(super) fn is_runtime(&self, address: u64) -> bool {
        let code = self.thread_code.get_or_init(|| {
            let is_listed = |(.., name): &(u64, u64, &str)| is_rust_thread_code(name);
            self.functions().into_iter().filter(is_listed).map(|(start, end, _)| start..end).collect()
        });
        let around = code.get(code.partition_point(|function| function.end <= address));
        self.runtime.contains(&address) || around.is_some_and(|function| function.contains(&address))
    }

    pub(super) fn callee(&self, address: u64) -> Option<Callee> {
        let named = self.callees.get_or_init(|| self.find_callees()).get(&address).copied();
        named.or_else(|| {
            (self.is_stripped && self.runtime.contains(&address)).then(|| self.guess_callee(address))
        })
    }

    /// Only `free` and `realloc` begin by reading the size that lies before their argument.
    fn guess_callee(&self, address: u64) -> Callee {
        let reads_header = |instruction: Instruction| {
            instruction.memory_base() == Register::RDI && instruction.memory_displacement64() as i64 == -8
        };
        let frees = self.decoder(address..address + OPENING).into_iter().any(reads_header);
        Callee::First(if frees { Touch::Free } else { Touch::Call })
    }

    fn find_callees(&self) -> FxHashMap<u64, Callee> {
        let elf = self.elf();
        let imports = elf.dynamic_relocations().into_iter().flatten().filter_map(|(slot, relocation)| {
            let RelocationTarget::Symbol(index) = relocation.target() else { return None };
            let symbol =
                elf.dynamic_symbol_table()?.symbol_by_index(index).ok().filter(ObjectSymbol::is_undefined)?;
            Some((slot, Callee::in_library(symbol.name().ok()?)?))
        });
        let mut callees: FxHashMap<u64, Callee> = imports.collect();

        for stubs in [".plt", ".plt.sec", ".plt.got"].into_iter().filter_map(|name| self.section(name)) {
            let mut landing = None;
            for instruction in self.decoder(stubs) {
                let start = landing.take().unwrap_or(instruction.ip());
                if instruction.mnemonic() == Mnemonic::Endbr64 {
                    landing = Some(start);
                } else if let Some(&callee) = callees.get(&instruction.ip_rel_memory_address()) {
                    callees.insert(start, callee);
                }
            }
        }
        let linked = (!self.runtime.is_empty())
            .then(|| self.functions())
            .into_iter()
            .flatten()
            .filter(|(start, ..)| self.runtime.contains(start));
        callees.extend(linked.filter_map(|(start, _, name)| Some((start, Callee::in_library(name)?))));
        // Position-independent code calls them through slots that hold only an address.
        let slots = elf.dynamic_relocations().into_iter().flatten().filter(|_| !self.runtime.is_empty());
        let slots =
            Vec::from_iter(slots.filter_map(|(slot, to)| Some((slot, *callees.get(&(to.addend() as u64))?))));
        callees.extend(slots);

        let in_go = self.go().into_iter().flat_map(Table::functions);
        let in_runtime = in_go.filter(|function| function.name().starts_with(['r', 's']));
        callees.extend(
            in_runtime.filter_map(|function| Some((function.range.start, Callee::in_go(function.name())?))),
        );
        callees
    }
}
