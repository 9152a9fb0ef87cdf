//! The table of functions and lines that every Go program carries, stripped or not, since Go 1.18.
//! Its layout is that of `pcHeader` and `_func` in Go's runtime.

use std::ops::Range;

use gimli::{EndianSlice, LittleEndian, Reader, leb128};
use object::{Object, ObjectSection};

use super::image::Elf;

const GO_1_18: u32 = 0xffff_fff0;
const GO_1_20: u32 = 0xffff_fff1;
const IS_ASSEMBLY: u8 = 4;
/// The scheduler, allocator and collector are left alone. Maps are the program's own data.
const RUNTIME: [&str; 7] = [
    "runtime.",
    "runtime/internal",
    "internal/runtime",
    "internal/abi",
    "internal/bytealg",
    "sync.runtime_",
    "time.",
];
const MAPS: [&str; 2] = ["runtime.map", "internal/runtime/maps"];

#[derive(Clone, Copy)]
pub struct Table<'a> {
    bytes: &'a [u8],
    text: u64,
    /// Where a goroutine's structure has its id.
    pub id_offset: u64,
}

pub struct Function<'a> {
    table: Table<'a>,
    record: &'a [u8],
    pub range: Range<u64>,
}

impl<'a> Table<'a> {
    pub fn find(elf: &Elf<'a>) -> Option<Self> {
        let section =
            |end: &str| elf.sections().find(|s| s.name().is_ok_and(|name| name.ends_with(end)))?.data().ok();
        let bytes =
            section(".gopclntab").filter(|bytes| matches!(number(bytes, 0), Some(GO_1_18 | GO_1_20)))?;
        // Since 1.26 only the module's data says where the code begins.
        let text = word(bytes, 24).filter(|text| *text != 0).or_else(|| word(section(".go.module")?, 160))?;
        let version = section(".go.buildinfo")?.get(33..39)?;
        let id_offset = if matches!(version, b"go1.23" | b"go1.24") { 160 } else { 152 };
        (text != 0).then_some(Self { bytes, text, id_offset })
    }

    pub fn functions(self) -> impl Iterator<Item = Function<'a>> {
        (0..word(self.bytes, 8).unwrap_or(0) as usize).map_while(move |index| {
            let list = self.part(4)?;
            let start = |index: usize| Some(self.text + u64::from(number(list, index * 8)?));
            let record = list.get(number(list, index * 8 + 4)? as usize..)?;
            Some(Function { table: self, record, range: start(index)?..start(index + 1)? })
        })
    }

    pub fn creator(self) -> Option<Range<u64>> {
        self.functions().find(|function| function.name() == "runtime.newproc1").map(|function| function.range)
    }

    /// In order: names, units, files, values by address, and functions.
    fn part(self, index: usize) -> Option<&'a [u8]> {
        self.bytes.get(word(self.bytes, 32 + index * 8)? as usize..)
    }
}

impl<'a> Function<'a> {
    pub fn name(&self) -> &'a str {
        number(self.record, 4).and_then(|name| text(self.table.part(0)?, name)).unwrap_or_default()
    }

    /// Whether it is the program's or a library's, and keeps the goroutine in r14.
    pub fn is_studied(&self) -> bool {
        let flags = if number(self.table.bytes, 0) == Some(GO_1_18) { 37 } else { 41 };
        let is_in = |packages: &[&str]| packages.iter().any(|package| self.name().starts_with(package));
        self.record.get(flags).is_some_and(|flags| flags & IS_ASSEMBLY == 0)
            && (!is_in(&RUNTIME) || is_in(&MAPS))
    }

    pub fn file_at(&self, address: u64) -> Option<&'a str> {
        let (_, file) = self.values(20).find(|(range, _)| range.contains(&address))?;
        let index = number(self.record, 32)?.checked_add_signed(file)?;
        text(self.table.part(2)?, number(self.table.part(1)?, index as usize * 4)?)
    }

    pub fn lines(&self) -> impl Iterator<Item = (Range<u64>, i32)> + use<'a> {
        self.values(24)
    }

    /// Decodes pairs of a change in value and a length.
    fn values(&self, field: usize) -> impl Iterator<Item = (Range<u64>, i32)> + use<'a> {
        let start = number(self.record, field).filter(|start| *start != 0);
        let bytes = start.and_then(|start| self.table.part(3)?.get(start as usize..)).unwrap_or_default();
        let mut reader = EndianSlice::new(bytes, LittleEndian);
        let (entry, mut address, mut value) = (self.range.start, self.range.start, -1i32);
        std::iter::from_fn(move || {
            let change =
                leb128::read::unsigned(&mut reader).ok().filter(|change| *change != 0 || address == entry)?;
            value = value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
            let range = address..address.checked_add(reader.read_uleb128().ok()?)?;
            address = range.end;
            Some((range, value))
        })
    }
}

fn number(bytes: &[u8], at: usize) -> Option<u32> {
    bytes.get(at..)?.first_chunk().copied().map(u32::from_le_bytes)
}

fn word(bytes: &[u8], at: usize) -> Option<u64> {
    bytes.get(at..)?.first_chunk().copied().map(u64::from_le_bytes)
}

fn text(bytes: &[u8], at: u32) -> Option<&str> {
    std::ffi::CStr::from_bytes_until_nul(bytes.get(at as usize..)?).ok()?.to_str().ok()
}
