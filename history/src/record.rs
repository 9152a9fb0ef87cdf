//! What is kept of campaigns and runs.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use orchestrator_core::{Fired, Tally, Trail};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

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

/// One of the processes that share a named campaign.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shard {
    pub campaign: String,
    /// From 1.
    pub index: u32,
    /// Not every scheduler tells.
    pub count: Option<u32>,
}

impl Shard {
    /// Whether this piece of work is its own, and not another shard's.
    pub fn owns(&self, piece: u64) -> bool {
        self.count.is_none_or(|count| piece % u64::from(count) + 1 == u64::from(self.index))
    }
}

/// What one process does with one scenario.
#[derive(Clone, Serialize, Deserialize)]
pub struct Campaign {
    /// The same in every store, and no other campaign's.
    pub(crate) key: String,
    pub(crate) started: String,
    /// As TOML.
    pub scenario: String,
    pub subject: String,
    pub title: String,
    pub policy: String,
    pub(crate) seed: String,
    pub shard: Option<Shard>,
}

impl Campaign {
    /// Starts now, and is empty otherwise.
    pub fn new(seed: u64) -> Self {
        let [scenario, subject, title, policy] = Default::default();
        let (key, started) = (Uuid::new_v4().simple().to_string(), timestamp(SystemTime::now()));
        Self { key, started, scenario, subject, title, policy, seed: seed.to_string(), shard: None }
    }
}

/// As text, these sort by time.
pub(crate) fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

#[derive(Clone)]
pub enum Content<'a> {
    Text(Cow<'a, str>),
    File(PathBuf),
}

impl Content<'_> {
    pub(crate) fn open(&self) -> io::Result<Box<dyn Read + '_>> {
        Ok(match self {
            Self::Text(text) => Box::new(text.as_bytes()),
            Self::File(path) => Box::new(File::open(path)?),
        })
    }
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
    pub files: Vec<(String, Content<'a>)>,
}
