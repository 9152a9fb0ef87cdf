//! The machine code of traced programs: where it lies, what it touches, and what it is called.

mod callees;
mod golang;
mod image;
mod mangling;
mod places;
mod registers;
mod space;
mod symbols;

pub use image::Image;
pub use places::{Kind, Place};
pub use registers::{IS_X86_64, Registers, Request};
pub use space::{Frame, Library, Module, Space};
pub use symbols::{Spot, describe, describe_wait};

/// What a program is to a search for races, going by its file's name.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// It starts or builds the code under test, or interprets it. Its own threads are not the user's concern.
    Tool,
    /// A runtime library. Calls into it are places, and its inside is not.
    Runtime,
    Subject,
}

const TOOLS: &str = "sh bash dash zsh make gmake ninja cmake ctest cargo cargo-nextest rustc rustdoc rustup \
    go compile link asm cgo vet cc gcc g++ c++ clang clang++ ld ld.lld ld.gold rust-lld mold git sort \
    java node python pypy ruby perl dotnet beam.smp nmz";
const RUNTIMES: &str = "ld-linux-x86-64 ld-musl-x86_64 libc libm libdl librt libpthread libresolv libgcc_s \
    libstdc++ libc++ libc++abi libunwind libasan liblsan libtsan libubsan";

impl Role {
    pub fn of(file_name: &str) -> Self {
        let is_in = |list: &str, name: &str| list.split_whitespace().any(|known| known == name);
        match file_name.split_once(".so") {
            Some((library, _)) if is_in(RUNTIMES, library) => Self::Runtime,
            None if is_in(
                TOOLS,
                file_name.trim_end_matches(|c: char| c.is_ascii_digit() || ".-".contains(c)),
            ) =>
            {
                Self::Tool
            }
            _ => Self::Subject,
        }
    }
}
