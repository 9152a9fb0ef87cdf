//! The one interface to a folder and to a server.

use std::io::{BufReader, BufWriter, IntoInnerError};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use orchestrator_core::{Fired, Trail};

use crate::backend::{Backend, Record};
use crate::location::public_parts;
use crate::sqlite::{self, Sqlite};
use crate::{Campaign, Case, Entry, Filter, Location, Receipt, Run, RunId};

/// Its clones share one connection.
#[derive(Clone)]
pub struct Store {
    pub(crate) backend: Arc<dyn Backend>,
    /// Holds no password.
    pub name: String,
}

impl Store {
    /// Makes the store if it is not there. A server that is away gets this long to answer, now and in [`Self::flush`].
    pub fn open(location: &Location, patience: Duration) -> Result<Self> {
        Self::connect(location, patience, true)
    }

    pub fn existing(location: &Location) -> Result<Self> {
        if let Location::Folder(folder) = location {
            ensure!(
                Self::is_at(folder),
                "there is no store at {location}; `nmz run` makes one, and --store names another"
            );
        }
        Self::connect(location, Duration::ZERO, false)
    }

    fn connect(location: &Location, patience: Duration, may_create: bool) -> Result<Self> {
        let backend = match location {
            Location::Folder(folder) => Sqlite::open(folder).map(|sqlite| Arc::new(sqlite) as _),
            Location::Url(url) => connect_to_server(url, patience, may_create),
        };
        let backend = backend.with_context(|| format!("cannot open the store {location}"))?;
        Ok(Self { backend, name: location.to_string() })
    }

    pub fn is_at(folder: &Path) -> bool {
        sqlite::is_at(folder)
    }

    pub(crate) fn read<T>(&self, work: impl FnOnce(&dyn Backend) -> Result<T>) -> Result<T> {
        work(&*self.backend).with_context(|| format!("cannot read the store {}", self.name))
    }

    pub(crate) fn write<T>(&self, work: impl FnOnce(&dyn Backend) -> Result<T>) -> Result<T> {
        work(&*self.backend).with_context(|| format!("cannot write to the store {}", self.name))
    }

    pub fn add_campaign(&self, campaign: &Campaign) -> Result<()> {
        self.write(|backend| backend.add_campaign(campaign))
    }

    /// Each start of each shard of this name.
    pub fn campaigns(&self, name: &str) -> Result<Vec<Campaign>> {
        Ok(self
            .read(|backend| backend.campaigns(Some(name)))?
            .into_iter()
            .map(|(_, campaign)| campaign)
            .collect())
    }

    pub fn add_run(&self, campaign: &Campaign, run: Run<'_>) -> Result<Receipt> {
        let (entry, rules) = (Entry::new(campaign, &run), serde_json::to_string(run.rules)?);
        let record =
            Record { campaign, entry, rules, trail: run.trail.map(pack).transpose()?, files: run.files };
        self.write(|backend| backend.post_run(record))
    }

    /// Waits for what is on its way to a server, unless `gives_up`. The error says where the rest waits.
    pub fn flush(&self, gives_up: impl Fn() -> bool) -> Result<()> {
        self.backend.flush(&gives_up)
    }

    /// The latest first.
    pub fn runs(&self, filter: &Filter<'_>) -> Result<Vec<Entry>> {
        self.read(|backend| backend.runs(filter))
    }

    pub fn entry(&self, run: RunId) -> Result<Entry> {
        let latest = self.runs(&Filter { until: Some(run), limit: Some(1), ..Filter::default() })?.pop();
        latest
            .filter(|entry| entry.run == run)
            .with_context(|| format!("the store {} has no run {run}", self.name))
    }

    /// How many runs have passed, failed and been errors, in the campaign of this name or else in all.
    pub fn totals(&self, campaign: Option<&str>) -> Result<[u64; 3]> {
        let count = |verdict| {
            self.read(|backend| {
                backend.count(&Filter { campaign, verdict: Some(verdict), ..Filter::default() })
            })
        };
        Ok([count("passed")?, count("failed")?, count("error")?])
    }

    pub fn rules(&self, run: RunId) -> Result<Vec<Fired>> {
        serde_json::from_str(&self.read(|backend| backend.rules(run))?)
            .with_context(|| format!("cannot read the rules of run {run}"))
    }

    /// Empty for an error of nmz's, and for a run from before format 3.
    pub fn trail(&self, run: RunId) -> Result<Trail> {
        let Some(packed) = self.read(|backend| backend.trail(run))? else { return Ok(Trail::default()) };
        serde_json::from_reader(BufReader::new(GzDecoder::new(&packed[..])))
            .with_context(|| format!("cannot read the events of run {run}"))
    }

    /// A folder on this machine that has the run's files.
    pub fn folder_of(&self, run: RunId) -> Result<PathBuf> {
        self.read(|backend| backend.folder_of(run))
    }

    /// Empty if the run has none of this name.
    pub fn log(&self, run: RunId, name: &str) -> Result<String> {
        Ok(std::fs::read_to_string(self.folder_of(run)?.join(format!("{name}.log"))).unwrap_or_default())
    }

    /// Deletes these runs, and gives their room back.
    pub fn remove(&self, runs: &[RunId]) -> Result<()> {
        self.write(|backend| backend.remove(runs))
    }

    /// What the search has learnt about a scenario.
    pub fn recall(&self, topic: &str) -> Result<Option<String>> {
        self.read(|backend| backend.recall(topic))
    }

    pub fn remember(&self, topic: &str, memory: &str) -> Result<()> {
        self.write(|backend| backend.remember(topic, memory))
    }

    pub fn put_case(&self, case: &Case) -> Result<()> {
        self.write(|backend| backend.put_case(case))
    }

    /// In the order of their names.
    pub fn cases(&self, campaign: &str) -> Result<Vec<Case>> {
        self.read(|backend| backend.cases(Some(campaign), 0))
    }

    /// Those with a test that failed or was an error.
    pub fn troubled_cases(&self, campaign: &str) -> Result<Vec<Case>> {
        self.read(|backend| backend.cases(Some(campaign), Case::TROUBLED))
    }
}

#[cfg_attr(not(feature = "mongodb"), expect(unused_variables))]
fn connect_to_server(url: &str, patience: Duration, may_create: bool) -> Result<Arc<dyn Backend>> {
    let (scheme, place) =
        public_parts(url).context("expected mongodb://USER:PASSWORD@HOST:PORT/DATABASE, with %2F, %3F and %40 for `/`, `?` and `@` in a password")?;
    ensure!(["mongodb", "mongodb+srv"].contains(&scheme), "a store is a folder, or a mongodb:// URL");
    cfg_select! {
        feature = "mongodb" => Ok(Arc::new(crate::server::Server::connect(url, place, patience, may_create)?)),
        _ => Err(anyhow::anyhow!("this nmz was built without MongoDB; install it with `--features mongodb`")),
    }
}

fn pack(trail: &Trail) -> Result<Vec<u8>> {
    let mut packer = BufWriter::new(GzEncoder::new(Vec::new(), Compression::fast()));
    serde_json::to_writer(&mut packer, trail)?;
    Ok(packer.into_inner().map_err(IntoInnerError::into_error)?.finish()?)
}
