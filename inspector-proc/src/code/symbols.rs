//! Between addresses and what people call them.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use addr2line::Location;
use object::{Object, ObjectSymbol, SymbolKind};

use super::golang::Table;
use super::mangling::demangle;
use super::{Frame, Image, Role};

/// Code from these folders is the language's, and says little of what the program was doing.
const LANGUAGE_FILES: [&str; 7] =
    ["/rustc/", "/rust/deps/", "library/", "/usr/include/", "/usr/lib/gcc/", "/src/sync/", "/src/internal/"];
const LANGUAGE_FUNCTIONS: [&str; 8] =
    ["std::", "core::", "alloc::", "<std::", "<core::", "<alloc::", "__", "runtime."];

const NEAR_LINES: u32 = 10;

/// The target of a `reach`.
#[derive(Debug, PartialEq)]
pub enum Spot {
    /// `bank+0x11d9`, or that in brackets after any description.
    Address { file: String, address: u64 },
    /// `bank.c:12`
    Line { file: String, line: u32 },
    /// `deposit`
    Function(String),
}

/// One level of a call stack, inlined or not.
struct Source {
    function: Option<String>,
    line: Option<(String, u32)>,
}

impl Spot {
    pub fn parse(target: &str) -> Self {
        let bracketed =
            target.strip_suffix(']').and_then(|rest| rest.rsplit_once('[')).map(|(_, inside)| inside);
        let address = bracketed.unwrap_or(target).rsplit_once("+0x").and_then(|(file, address)| {
            Some(Self::Address { file: file.to_owned(), address: u64::from_str_radix(address, 16).ok()? })
        });
        let line = || {
            target
                .rsplit_once(':')
                .and_then(|(file, line)| Some(Self::Line { file: file.to_owned(), line: line.parse().ok()? }))
        };
        address.or_else(line).unwrap_or_else(|| Self::Function(target.to_owned()))
    }

    /// Its addresses in `image`. A line has one for each function that it is part of.
    pub fn find(&self, image: &Image) -> Vec<u64> {
        match self {
            Self::Address { file, address } => Vec::from_iter((*file == image.name).then_some(*address)),
            Self::Function(wanted) => {
                let ends_so = |path: &str| {
                    path.strip_suffix(wanted)
                        .is_some_and(|rest| rest.is_empty() || rest.ends_with([':', '.', '/']))
                };
                // C++ has its parameters in brackets, and Go its receiver.
                let is_wanted = |name: &str| {
                    ends_so(name)
                        || name.split('(').next().is_some_and(ends_so)
                        || ends_so(&name.replace(['(', '*', ')'], ""))
                };
                let functions = image.functions().into_iter();
                functions.filter(|(_, _, name)| is_wanted(&demangle(name))).map(|(start, ..)| start).collect()
            }
            Self::Line { file, line } => {
                let (mut addresses, functions) = (image.addresses_of(file, *line), image.functions());
                addresses.sort_unstable();
                addresses.dedup_by_key(|address| functions.partition_point(|(start, ..)| start <= address));
                addresses
            }
        }
    }
}

impl Image {
    pub fn name_of(&self, address: u64) -> String {
        format!("{}+{address:#x}", self.name)
    }

    /// The start, end and mangled name of each, sorted.
    pub(super) fn functions(&self) -> Vec<(u64, u64, &str)> {
        let elf = self.elf();
        let symbols = elf
            .symbols()
            .chain(elf.dynamic_symbols())
            .filter(|s| s.kind() == SymbolKind::Text && s.is_definition());
        let symbols = symbols.filter_map(|s| Some((s.address(), s.address() + s.size(), s.name().ok()?)));
        let in_go =
            self.go().into_iter().flat_map(Table::functions).map(|f| (f.range.start, f.range.end, f.name()));
        let mut functions: Vec<_> = in_go.chain(symbols).collect();
        // Of aliases, the one without underscores is the one that people call.
        functions.sort_by_key(|(start, _, name)| (*start, name.starts_with('_')));
        functions.dedup_by_key(|(start, ..)| *start);
        functions
    }

    fn addresses_of(&self, file: &str, line: u32) -> Vec<u64> {
        let is_wanted = |path: Option<&str>| path.is_some_and(|path| Path::new(path).ends_with(file));
        let mut addresses = Vec::new();
        for function in self.go().into_iter().flat_map(Table::functions) {
            let starts =
                function.lines().filter(|(_, number)| *number == line as i32).map(|(range, _)| range.start);
            addresses.extend(starts.filter(|start| is_wanted(function.file_at(*start))));
        }
        let Some(dwarf) = self.dwarf() else { return addresses };
        let rows =
            |range: Range<u64>| dwarf.find_location_range(range.start, range.end).ok().into_iter().flatten();
        // A line that only calls inlined code has no row of its own, so the functions near it are searched.
        let is_near = |row: &Location<'_>| {
            is_wanted(row.file) && row.line.is_some_and(|near| near.abs_diff(line) <= NEAR_LINES)
        };
        let functions = self.functions();
        let around = |address: u64| functions.partition_point(|(start, ..)| *start <= address).checked_sub(1);
        let near = BTreeSet::from_iter(
            rows(0..u64::MAX).filter(|(.., row)| is_near(row)).filter_map(|(start, ..)| around(start)),
        );
        let is_there = |source: &Source| {
            source.line.as_ref().is_some_and(|(path, at)| *at == line && is_wanted(Some(path)))
        };
        for (start, end, _) in near.into_iter().map(|index| functions[index]) {
            addresses.extend(
                rows(start..end)
                    .map(|(start, ..)| start)
                    .find(|start| self.sources(*start).iter().any(is_there)),
            );
        }
        addresses
    }

    /// Innermost first.
    fn sources(&self, address: u64) -> Vec<Source> {
        let mut sources = Vec::new();
        if let Some(mut frames) = self
            .dwarf()
            .filter(|_| self.role != Role::Runtime)
            .and_then(|dwarf| dwarf.find_frames(address).ok())
        {
            while let Ok(Some(frame)) = frames.next() {
                let function =
                    frame.function.and_then(|name| name.raw_name().ok().map(|name| demangle(&name)));
                let line = frame.location.and_then(|at| Some((at.file?.to_owned(), at.line?)));
                sources.push(Source { function, line });
            }
        }
        if sources.iter().all(|source| source.function.is_none()) {
            let functions = self.functions();
            let function = functions.iter().find(|(start, end, _)| (*start..*end).contains(&address));
            let line = sources.pop().and_then(|source| source.line).or_else(|| self.go_line(address));
            sources = vec![Source { function: function.map(|(.., name)| demangle(name)), line }];
        }
        sources
    }

    fn go_line(&self, address: u64) -> Option<(String, u32)> {
        let function = self.go()?.functions().find(|function| function.range.contains(&address))?;
        let (_, line) = function.lines().find(|(range, _)| range.contains(&address))?;
        Some((function.file_at(address)?.to_owned(), line.try_into().ok()?))
    }
}

impl Source {
    fn is_language(&self) -> bool {
        match (&self.line, &self.function) {
            (Some((file, _)), _) => LANGUAGE_FILES.iter().any(|folder| file.contains(folder)),
            (None, function) => function
                .as_ref()
                .is_some_and(|name| LANGUAGE_FUNCTIONS.iter().any(|start| name.starts_with(start))),
        }
    }

    fn text(&self) -> Option<String> {
        let function = self.function.as_ref()?;
        let line = self
            .line
            .as_ref()
            .map(|(file, line)| format!(" ({}:{line})", file.rsplit('/').next().unwrap_or(file)));
        Some(function.clone() + &line.unwrap_or_default())
    }
}

/// Each level of the stack with its frame, and how many lie inside the first that is the program's own.
fn levels(stack: &[Frame]) -> (Vec<(&Frame, Source)>, Option<usize>) {
    let mut levels = Vec::new();
    for frame @ (image, address) in stack {
        for source in image.sources(*address) {
            let is_own = image.role != Role::Runtime && !source.is_language();
            levels.push((frame, source));
            if is_own {
                let depth = levels.len() - 1;
                return (levels, Some(depth));
            }
        }
    }
    (levels, None)
}

/// `function (file:line)` for the program's innermost own code on the stack, if there are symbols.
pub fn describe(stack: &[Frame]) -> Option<String> {
    let (levels, own) = levels(stack);
    own.and_then(|own| levels[own].1.text()).or_else(|| levels.first()?.1.text())
}

/// What the program called, and where.
pub fn describe_wait(stack: &[Frame]) -> String {
    let (levels, own) = levels(stack);
    let call = levels[..own.unwrap_or(levels.len().min(1))]
        .iter()
        .rev()
        .find_map(|(_, source)| source.function.as_ref());
    let place = own
        .map(|own| &levels[own])
        .map(|((image, address), source)| source.text().unwrap_or_else(|| image.name_of(*address)));
    let parts = [call.map(|call| format!(" in {call}")), place.map(|place| format!(" at {place}"))];
    parts.into_iter().flatten().collect()
}
