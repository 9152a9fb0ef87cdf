//! What is kept of campaigns and runs.

use std::borrow::Cow;
use std::time::Duration;

use orchestrator_core::{Fired, Tally, Trail};
use serde::{Deserialize, Serialize};

/// The origin of a run that a failure file planned.
pub const REPLAY: &str = "replay";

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
    pub subject: &'a str,
    pub title: &'a str,
    pub policy: &'a str,
    pub seed: u64,
}

pub struct Run<'a> {
    /// Counts the campaign's runs from 1.
    pub attempt: u64,
    pub seed: u64,
    pub disturbed: bool,
    /// What planned it.
    pub origin: &'a str,
    pub verdict: &'a Verdict,
    pub signature: Option<String>,
    /// The log that says most about the verdict.
    pub witness: Option<&'a str>,
    pub length: Duration,
    pub cpu: Duration,
    pub tally: Tally,
    /// How many orders of two kinds of event the campaign has had so far.
    pub orders: usize,
    /// The rules that fired.
    pub rules: &'a [Fired],
    pub trail: Option<&'a Trail>,
    /// Names and contents.
    pub files: Vec<(String, Cow<'a, str>)>,
}
