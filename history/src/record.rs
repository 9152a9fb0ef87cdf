//! What is kept of campaigns and runs.

use std::time::Duration;

use orchestrator_core::{Fired, Tally};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    Passed,
    /// The program's fault.
    Failed(String),
    /// nmz's or the machine's fault, which says nothing about the program.
    Error(String),
}

impl Verdict {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Failed(_) => "failed",
            Self::Error(_) => "error",
        }
    }

    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Passed => None,
            Self::Failed(reason) | Self::Error(reason) => Some(reason),
        }
    }
}

pub struct Campaign<'a> {
    /// As TOML.
    pub scenario: &'a str,
    pub policy: &'a str,
    pub seed: u64,
}

pub struct Run<'a> {
    /// Counts the campaign's runs from 1.
    pub attempt: u64,
    pub seed: u64,
    pub disturbed: bool,
    pub verdict: &'a Verdict,
    pub length: Duration,
    pub cpu: Duration,
    pub tally: Tally,
    /// The rules that fired.
    pub rules: &'a [Fired],
    /// Names and contents.
    pub files: Vec<(String, &'a str)>,
}
