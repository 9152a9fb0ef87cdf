//! Reads runs back from the store.

use std::io::BufReader;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use flate2::read::GzDecoder;
use orchestrator_core::{Fired, Trail};
use rusqlite::{OptionalExtension, Row, named_params};
use serde::{Serialize, Serializer};

use crate::{CampaignId, RunId, Store};

/// A run in brief.
#[derive(Clone, Serialize)]
pub struct Entry {
    #[serde(serialize_with = "as_text")]
    pub run: RunId,
    pub campaign: CampaignId,
    pub attempt: i64,
    /// In RFC 3339.
    pub finished: String,
    pub subject: String,
    pub title: String,
    pub origin: String,
    pub verdict: String,
    pub reason: Option<String>,
    pub signature: Option<String>,
    pub seconds: f64,
    pub cpu_seconds: f64,
    #[serde(skip)]
    pub witness: Option<String>,
    #[serde(skip)]
    pub orders: i64,
}

fn as_text<S: Serializer>(run: &RunId, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(run)
}

impl Entry {
    pub fn has_passed(&self) -> bool {
        self.verdict == "passed"
    }

    fn read(row: &Row<'_>) -> rusqlite::Result<Self> {
        Ok(Self {
            run: row.get(0)?,
            campaign: row.get(1)?,
            attempt: row.get(2)?,
            finished: row.get(3)?,
            subject: row.get(4)?,
            title: row.get(5)?,
            origin: row.get(6)?,
            verdict: row.get(7)?,
            reason: row.get(8)?,
            signature: row.get(9)?,
            seconds: row.get(10)?,
            cpu_seconds: row.get(11)?,
            witness: row.get(12)?,
            orders: row.get(13)?,
        })
    }
}

#[derive(Default)]
pub struct Filter<'a> {
    /// The latest that may be chosen.
    pub until: Option<RunId>,
    pub verdict: Option<&'a str>,
    pub subject: Option<&'a str>,
    pub signature: Option<&'a str>,
    pub older_than: Option<Duration>,
    pub limit: Option<u32>,
}

impl Store {
    /// The latest first.
    pub fn runs(&self, filter: &Filter<'_>) -> Result<Vec<Entry>> {
        let select =
            "SELECT runs.id, campaign, attempt, finished, subject, title, origin, verdict, reason, signature,
                             seconds, cpu_seconds, witness, orders
                      FROM runs CROSS JOIN campaigns ON campaigns.id = campaign
                      WHERE runs.id <= :until
                        AND (:verdict IS NULL OR verdict = :verdict)
                        AND (:subject IS NULL OR subject = :subject)
                        AND (:signature IS NULL OR signature = :signature)
                        AND (:age IS NULL OR unixepoch('subsec') - unixepoch(finished, 'subsec') > :age)
                      ORDER BY runs.id DESC LIMIT :limit";
        let values = named_params! {
            ":until": filter.until.unwrap_or(RunId::MAX),
            ":verdict": filter.verdict,
            ":subject": filter.subject,
            ":signature": filter.signature,
            ":age": filter.older_than.map(|age| age.as_secs_f64()),
            ":limit": filter.limit.map_or(-1, i64::from),
        };
        let read = || {
            self.database.prepare_cached(select)?.query_map(values, Entry::read)?.collect::<Result<_, _>>()
        };
        read().with_context(|| format!("cannot read the store {}", self.folder.display()))
    }

    pub fn entry(&self, run: RunId) -> Result<Entry> {
        let latest = self.runs(&Filter { until: Some(run), limit: Some(1), ..Filter::default() })?.pop();
        latest
            .filter(|entry| entry.run == run)
            .with_context(|| format!("the store {} has no run {run}", self.folder.display()))
    }

    /// How many runs have passed, failed and been errors.
    pub fn totals(&self) -> Result<[u64; 3]> {
        let select =
            "SELECT total(verdict = 'passed'), total(verdict = 'failed'), total(verdict = 'error') FROM runs";
        let totals: [f64; 3] =
            self.database.query_row(select, [], |row| Ok([row.get(0)?, row.get(1)?, row.get(2)?]))?;
        Ok(totals.map(|total| total as u64))
    }

    pub fn rules(&self, run: RunId) -> Result<Vec<Fired>> {
        let rules: String =
            self.database.query_row("SELECT rules FROM runs WHERE id = ?", [run], |row| row.get(0))?;
        serde_json::from_str(&rules).with_context(|| format!("cannot read the rules of run {run}"))
    }

    /// Of these runs, the latest of those with the fewest rules.
    pub(crate) fn plainest(&self, runs: impl Iterator<Item = RunId>) -> Result<RunId> {
        let select = "SELECT id FROM runs WHERE id IN (SELECT value FROM json_each(?)) ORDER BY json_array_length(rules), id DESC";
        Ok(self
            .database
            .query_row(select, [serde_json::to_string(&Vec::from_iter(runs))?], |row| row.get(0))?)
    }

    /// Empty for an error of nmz's, and for a run from before format 3.
    pub fn trail(&self, run: RunId) -> Result<Trail> {
        let select = "SELECT trail FROM trails WHERE run = ?";
        let packed: Option<Vec<u8>> = self.database.query_row(select, [run], |row| row.get(0)).optional()?;
        let trail = packed.map(|packed| serde_json::from_reader(BufReader::new(GzDecoder::new(&packed[..]))));
        Ok(trail
            .transpose()
            .with_context(|| format!("cannot read the events of run {run}"))?
            .unwrap_or_default())
    }

    pub fn folder_of(&self, run: RunId) -> PathBuf {
        Self::run_folder(&self.folder, run)
    }

    /// Empty if the run has none of this name.
    pub fn log(&self, run: RunId, name: &str) -> String {
        std::fs::read_to_string(self.folder_of(run).join(format!("{name}.log"))).unwrap_or_default()
    }
}
