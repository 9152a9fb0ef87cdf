//! What is to go to a server, on local disk until it has arrived. Each parcel is a folder.
//!
//! The server takes nothing twice, so any process may deliver any parcel, with no lock.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::documents::Documents;
use crate::backend::{Record, files_in, write_files};
use crate::{Campaign, Case, Entry};

/// Is written last and removed first.
const MANIFEST: &str = "parcel.json";
const TRAIL: &str = "trail.json.gz";
const FILES: &str = "files";
/// A folder that has had no manifest for this long is a killed process's.
const ABANDONED: Duration = Duration::from_secs(3600);

/// A later nmz must still read these, so fields can only be added.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Manifest {
    Campaign(Campaign),
    Run { campaign: Campaign, entry: Box<Entry>, rules: String },
    Case(Case),
}

/// Returns the parcel.
pub fn post(outbox: &Path, manifest: &Manifest, record: Option<&Record<'_>>) -> Result<PathBuf> {
    let parcel = outbox.join(Uuid::now_v7().simple().to_string());
    let write = || {
        fs::create_dir_all(&parcel)?;
        if let Some(Record { trail, files, .. }) = record {
            trail.iter().try_for_each(|trail| fs::write(parcel.join(TRAIL), trail))?;
            write_files(&parcel.join(FILES), files)?;
        }
        fs::write(parcel.join("draft"), serde_json::to_vec(manifest)?)?;
        fs::rename(parcel.join("draft"), parcel.join(MANIFEST))
    };
    write().inspect_err(|_| drop(fs::remove_dir_all(&parcel)))?;
    Ok(parcel)
}

pub fn is_whole(parcel: &Path) -> bool {
    parcel.join(MANIFEST).exists()
}

/// The oldest first.
pub fn waiting(outbox: &Path) -> Vec<PathBuf> {
    let folders = fs::read_dir(outbox).into_iter().flatten().flatten().map(|entry| entry.path());
    let (mut whole, partial): (Vec<_>, Vec<_>) = folders.partition(|parcel| is_whole(parcel));
    let is_abandoned = |parcel: &&PathBuf| {
        parcel
            .metadata()
            .and_then(|folder| folder.modified())
            .is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED))
    };
    partial.iter().filter(is_abandoned).for_each(|parcel| drop(fs::remove_dir_all(parcel)));
    whole.sort();
    whole
}

pub fn deliver(documents: &Documents, parcels: &[&Path]) -> Result<()> {
    let manifests = Vec::from_iter(parcels.iter().map(|parcel| read(parcel)));
    let mut records = Vec::new();
    for (parcel, manifest) in parcels.iter().zip(&manifests) {
        match manifest {
            Some(Manifest::Campaign(campaign)) => drop(documents.campaign_id(campaign)?),
            Some(Manifest::Case(case)) => documents.put_case(case)?,
            Some(Manifest::Run { campaign, entry, rules }) => {
                let (trail, files) =
                    (if_present(fs::read(parcel.join(TRAIL)))?, files_in(&parcel.join(FILES))?);
                records.push(Record {
                    campaign,
                    entry: Entry::clone(entry),
                    rules: rules.clone(),
                    trail,
                    files,
                });
            }
            None => {}
        }
    }
    documents.add_runs(&records)?;
    for (parcel, _) in parcels.iter().zip(&manifests).filter(|(_, manifest)| manifest.is_some()) {
        // One that stays is only delivered again.
        let _ = fs::remove_file(parcel.join(MANIFEST)).and_then(|()| fs::remove_dir_all(parcel));
    }
    Ok(())
}

/// `None` if another process has delivered it, or if it is damaged.
fn read(parcel: &Path) -> Option<Manifest> {
    let bytes = if_present(fs::read(parcel.join(MANIFEST)));
    let manifest =
        bytes.and_then(|bytes| Ok(bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose()?));
    manifest.inspect_err(|error| log::warn!("cannot read {}, so it stays: {error}", parcel.display())).ok()?
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    result.map(Some).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(None) } else { Err(error) })
}
