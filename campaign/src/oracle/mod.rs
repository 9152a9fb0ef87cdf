//! What a scenario expects of a run, said without a script.

mod assignment;
mod leftovers;
mod patterns;
mod vector;

use std::path::Path;

use anyhow::{Result, ensure};
use sandbox::Launcher;
use serde::{Deserialize, Serialize};

pub(crate) use self::leftovers::{Inquiry, Look};
pub(crate) use self::patterns::Patterns;
use self::patterns::numbered_lines;
pub(crate) use self::vector::Called;
pub use self::vector::{Stream, Vector};
use crate::{Scenario, toml_file};

/// A file in the scenario's folder.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Expected {
    #[serde(rename = "expected.txt")]
    Output,
    #[serde(rename = "expected_fault.txt")]
    Fault,
    #[serde(rename = "expected_debugfs.txt")]
    Leftovers,
}

impl Expected {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Output => "expected.txt",
            Self::Fault => "expected_fault.txt",
            Self::Leftovers => "expected_debugfs.txt",
        }
    }

    /// `None` if the folder has none.
    pub fn found_in(folder: &Path) -> Option<Vec<Self>> {
        let is_there = |file: &Self| folder.join(file.name()).symlink_metadata().is_ok();
        let files = Vec::from_iter([Self::Output, Self::Fault, Self::Leftovers].into_iter().filter(is_there));
        (!files.is_empty()).then_some(files)
    }
}

#[derive(Default)]
pub(crate) struct Oracles {
    pub output: Option<Patterns>,
    pub fault: Option<Patterns>,
    pub inquiries: Vec<Inquiry>,
}

impl Oracles {
    pub fn load(scenario: &Scenario) -> Result<Self> {
        let mut oracles = Self::default();
        for &file in scenario.expected.iter().flatten() {
            let text = toml_file::read_text(&scenario.folder.join(file.name()))?;
            let patterns = || Patterns::parse(file.name(), numbered_lines(&text)).map(Some);
            match file {
                Expected::Output => oracles.output = patterns()?,
                Expected::Fault => oracles.fault = patterns()?,
                Expected::Leftovers => oracles.inquiries = leftovers::parse(&text, scenario)?,
            }
        }
        if scenario.disk_image.is_some() {
            ensure!(
                !oracles.inquiries.is_empty(),
                "`disk_image` needs commands in {}",
                Expected::Leftovers.name()
            );
            Launcher::require("debugfs", "e2fsprogs")?;
        }
        Ok(oracles)
    }
}
