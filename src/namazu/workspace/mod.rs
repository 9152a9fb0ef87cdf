//! A workspace: a configuration, its materials, and a numbered folder for each run.

mod init;
mod record;
mod run;
mod scripts;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub use self::init::init;
pub use self::record::{Step, Verdict};
pub use self::run::run;

const CONFIG: &str = "config.toml";
const MATERIALS: &str = "materials";
/// Only a workspace has it, while the folder that one is made from may have both of the others.
const COUNTER: &str = "SearchModeInfo";
/// The counter is a struct with one integer in Go's gob format, which begins by describing that.
const TYPE: &[u8] = b"\x32\xff\x81\x03\x01\x01\x0esearchModeInfo\x01\xff\x82\0\x01\x01\x01\x11NrCollectedTraces\x01\x04\0\0\0";

pub struct Workspace<'a>(&'a Path);

pub fn resembles_workspace(path: &Path) -> bool {
    path.join(CONFIG).is_file() && path.join(MATERIALS).is_dir() && !path.join("nmz.toml").exists()
}

impl<'a> Workspace<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        ensure!(path.join(COUNTER).is_file(), "{} is no workspace; `nmz init` makes one", path.display());
        Ok(Self(path))
    }

    /// In order.
    pub fn runs(&self) -> Result<Vec<u32>> {
        let mut runs: Vec<u32> = names_in(self.0)?.iter().filter_map(|name| run_number(name)).collect();
        runs.sort();
        Ok(runs)
    }

    pub fn folder(&self, run: u32) -> PathBuf {
        self.0.join(format!("{run:08x}"))
    }

    /// How many runs were begun, whether their folders are still here or not.
    fn count(&self) -> Option<u32> {
        let bytes = fs::read(self.0.join(COUNTER)).ok()?;
        let [_, 0xff, 0x82, 1, number @ .., 0] = bytes.strip_prefix(TYPE)? else { return None };
        let digits = number.get(usize::from(number.len() > 1)..)?;
        (digits.iter().fold(0u64, |sum, digit| sum << 8 | u64::from(*digit)) / 2).try_into().ok()
    }

    fn set_count(&self, runs: u32) -> Result<()> {
        let doubled = u64::from(runs) * 2;
        let field = match &doubled.to_be_bytes()[doubled.leading_zeros() as usize / 8..] {
            [] => Vec::new(),
            [small @ ..0x80] => vec![1, *small],
            bytes => [&[1, (bytes.len() as u8).wrapping_neg()], bytes].concat(),
        };
        write(&self.0.join(COUNTER), [TYPE, &[field.len() as u8 + 3, 0xff, 0x82], &field, &[0]].concat())
    }
}

fn run_number(name: &str) -> Option<u32> {
    u32::from_str_radix(name, 16).ok().filter(|number| format!("{number:08x}") == name)
}

fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

fn write(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    fs::write(path, bytes).with_context(|| format!("cannot write {}", path.display()))
}
