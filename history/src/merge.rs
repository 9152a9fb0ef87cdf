//! Copies one store into another.

use std::collections::HashMap;

use anyhow::{Context, Result};

use crate::backend::{Record, files_in};
use crate::{Entry, Filter, Store};

/// How many runs are held in memory, and written together.
const BATCH: usize = 64;

impl Store {
    /// Adds the runs and cases of `other` that this one lacks. Runs get new ids.
    pub fn merge(&self, other: &Self) -> Result<()> {
        // In this order, a run that is added meanwhile cannot come without its campaign.
        let mut entries = other.runs(&Filter::default())?;
        let campaigns = other.read(|backend| backend.campaigns(None))?;
        campaigns.iter().try_for_each(|(_, campaign)| self.add_campaign(campaign))?;
        let campaigns = HashMap::<_, _>::from_iter(campaigns);
        let fetch = |entry: &Entry| {
            other.read(|backend| {
                Ok(Record {
                    campaign: campaigns.get(&entry.campaign).context("a run has no campaign")?,
                    entry: entry.clone(),
                    rules: backend.rules(entry.run)?,
                    trail: backend.trail(entry.run)?,
                    files: files_in(&backend.folder_of(entry.run)?)?,
                })
            })
        };
        entries.reverse();
        for batch in entries.chunks(BATCH) {
            let records = batch.iter().map(fetch).collect::<Result<Vec<_>>>()?;
            self.write(|backend| backend.add_runs(&records))?;
        }
        other.read(|backend| backend.cases(None, 0))?.iter().try_for_each(|case| self.put_case(case))
    }
}
