//! The history on a MongoDB server. What a campaign adds goes through local disk, so the server may come and go.

mod blob;
mod courier;
mod documents;
mod link;
mod outbox;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use crossbeam_channel::Receiver;

use self::courier::{Courier, RETRY};
use self::documents::{Documents, fingerprint, label};
use self::link::{Away, Link};
use self::outbox::Manifest;
use crate::backend::{Backend, Receipt, Record, make_home, write_files};
use crate::{Campaign, CampaignId, Case, Entry, Filter, RunId};

/// In the working directory.
const HOME: &str = ".nmz";
/// How long the id of a run that did not pass is waited for, and the least that the last runs are.
const DELIVERY: Duration = Duration::from_secs(5);

pub struct Server {
    documents: Arc<Documents>,
    courier: Courier,
    outbox: PathBuf,
    patience: Duration,
}

impl Server {
    /// `place` is the URL's hosts and database. What earlier processes have left for those is delivered first.
    pub fn connect(url: &str, place: &str, patience: Duration, may_create: bool) -> Result<Self> {
        let (documents, began, notice) =
            (Arc::new(Documents::new(Link::new(url)?)), Instant::now(), Once::new());
        while let Err(error) = documents.prepare(may_create) {
            if !error.is::<Away>() || began.elapsed() >= patience {
                return Err(error);
            }
            notice.call_once(|| log::warn!("waiting for the store: {error:#}"));
            thread::sleep(RETRY);
        }
        let outbox =
            Path::new(HOME).join(format!("waiting/{:016x}", fingerprint(place.trim_end_matches('/')) as u64));
        let server = Self {
            courier: Courier::start(Arc::clone(&documents), outbox.clone()),
            documents,
            outbox,
            patience,
        };
        outbox::waiting(&server.outbox)
            .into_iter()
            .for_each(|parcel| drop(server.courier.send(Some(parcel))));
        match server.flush(&|| false) {
            // One who only reads may not be allowed to deliver.
            Err(error) if !may_create => log::warn!("{error:#}"),
            result => result?,
        }
        Ok(server)
    }

    fn post(&self, manifest: &Manifest, record: Option<&Record<'_>>) -> Result<Receiver<()>> {
        make_home(Path::new(HOME))?;
        let parcel = outbox::post(&self.outbox, manifest, record);
        Ok(self
            .courier
            .send(Some(parcel.with_context(|| format!("cannot write to {}", self.outbox.display()))?)))
    }
}

/// Where a run's files are kept on this machine.
fn copy_of(label: &str) -> PathBuf {
    Path::new(HOME).join("copies").join(label)
}

/// Another process sees all of the folder or none of it.
fn make_copy(label: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let (folder, draft) = (copy_of(label), copy_of(&uuid::Uuid::new_v4().to_string()));
    if !folder.exists() {
        make_home(Path::new(HOME))?;
        fs::create_dir_all(&draft)?;
        let filled = fill(&draft).and_then(|()| Ok(fs::rename(&draft, &folder)?));
        let _ = fs::remove_dir_all(&draft);
        filled.or_else(|error| if folder.exists() { Ok(()) } else { Err(error) })?;
    }
    Ok(folder)
}

impl Backend for Server {
    fn add_campaign(&self, campaign: &Campaign) -> Result<()> {
        self.post(&Manifest::Campaign(campaign.clone()), None).map(drop)
    }

    fn campaigns(&self, name: Option<&str>) -> Result<Vec<(CampaignId, Campaign)>> {
        self.documents.campaigns(name)
    }

    fn add_runs(&self, records: &[Record<'_>]) -> Result<Vec<Receipt>> {
        let folders = records.iter().map(|record| copy_of(&label(record.campaign, record.entry.attempt)));
        let ids = self.documents.add_runs(records)?;
        Ok(ids.into_iter().zip(folders).map(|(run, folder)| Receipt { run: Some(run), folder }).collect())
    }

    fn post_run(&self, record: Record<'_>) -> Result<Receipt> {
        let Record { campaign, entry, rules, files, .. } = &record;
        let manifest = Manifest::Run {
            campaign: (*campaign).clone(),
            entry: entry.clone().into(),
            rules: rules.clone(),
        };
        let (arrival, label) = (self.post(&manifest, Some(&record))?, label(campaign, entry.attempt));
        if entry.has_passed() {
            return Ok(Receipt { run: None, folder: copy_of(&label) });
        }
        let folder = make_copy(&label, |folder| Ok(write_files(folder, files)?))?;
        let wait = if self.courier.is_stuck() { Duration::ZERO } else { DELIVERY };
        // Another process may have been the one to deliver it.
        let run = arrival.recv_timeout(wait).ok().and_then(|()| self.documents.id_of(&label).ok());
        Ok(Receipt { run, folder })
    }

    fn runs(&self, filter: &Filter<'_>) -> Result<Vec<Entry>> {
        self.documents.runs(filter)
    }

    fn count(&self, filter: &Filter<'_>) -> Result<u64> {
        self.documents.count(filter)
    }

    fn rules(&self, run: RunId) -> Result<String> {
        let found = self.documents.part(run, "rules")?;
        Ok(String::from_utf8(blob::bytes_of(&self.documents.link, found.get_document("rules")?)?)?)
    }

    fn trail(&self, run: RunId) -> Result<Option<Vec<u8>>> {
        let found = self.documents.part(run, "trail")?;
        found.get_document("trail").ok().map(|trail| blob::bytes_of(&self.documents.link, trail)).transpose()
    }

    fn folder_of(&self, run: RunId) -> Result<PathBuf> {
        let found = self.documents.part(run, "files")?;
        make_copy(plain_name(found.get_str("label")?)?, |folder| {
            for file in found.get_array("files")?.iter().filter_map(|file| file.as_document()) {
                let copy = File::create(folder.join(plain_name(file.get_str("name")?)?))?;
                blob::unpack(&self.documents.link, file, copy)?;
            }
            Ok(())
        })
    }

    fn remove(&self, runs: &[RunId]) -> Result<()> {
        for label in self.documents.remove(runs)? {
            // Most have no copy here.
            let _ = fs::remove_dir_all(copy_of(plain_name(label.as_str().unwrap_or_default())?));
        }
        Ok(())
    }

    /// A campaign can do without, so neither of these two waits for a server that is known to be away.
    fn recall(&self, topic: &str) -> Result<Option<String>> {
        ensure!(!self.courier.is_stuck(), Away);
        self.documents.recall(topic)
    }

    fn remember(&self, topic: &str, memory: &str) -> Result<()> {
        ensure!(!self.courier.is_stuck(), Away);
        self.documents.remember(topic, memory)
    }

    fn put_case(&self, case: &Case) -> Result<()> {
        self.post(&Manifest::Case(case.clone()), None).map(drop)
    }

    fn cases(&self, campaign: Option<&str>, standing: i64) -> Result<Vec<Case>> {
        self.documents.cases(campaign, standing)
    }

    fn flush(&self, gives_up: &dyn Fn() -> bool) -> Result<()> {
        let (arrival, began) = (self.courier.send(None), Instant::now());
        while arrival.recv_timeout(RETRY).is_err() {
            let is_in_vain = self.courier.is_stuck() && began.elapsed() > self.patience;
            ensure!(
                !is_in_vain && !(gives_up() && began.elapsed() > DELIVERY),
                "runs still wait in {}; any command with this --store delivers them from this folder",
                self.outbox.display()
            );
        }
        Ok(())
    }
}

/// Whoever can write to the server must not be able to write all over this machine.
fn plain_name(name: &str) -> Result<&str> {
    ensure!(Path::new(name).file_name().is_some_and(|last| last == name), "{name:?} is no file's name");
    Ok(name)
}
