//! A run in brief, and how runs are chosen.

use std::time::{Duration, SystemTime};

use orchestrator_core::Layer;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::record::timestamp;
use crate::{Campaign, Run, Shard};

pub type CampaignId = i64;
pub type RunId = i64;

/// Servers hold it by these names, so fields can only be added.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    #[serde(serialize_with = "as_text", deserialize_with = "from_text")]
    pub run: RunId,
    pub campaign: CampaignId,
    pub shard: Option<Shard>,
    pub attempt: i64,
    /// In RFC 3339.
    pub finished: String,
    pub subject: String,
    pub title: String,
    pub origin: String,
    pub seed: String,
    pub disturbed: bool,
    pub verdict: String,
    pub reason: Option<String>,
    pub signature: Option<String>,
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub fs_events: i64,
    pub net_events: i64,
    pub proc_events: i64,
    pub app_events: i64,
    /// The log that says most about the verdict.
    pub witness: Option<String>,
    /// How many orders of two kinds of event its campaign had had by then.
    pub orders_so_far: i64,
    /// How many rules fired, if it failed.
    pub rule_count: i64,
}

fn as_text<S: Serializer>(run: &RunId, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(run)
}

fn from_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<RunId, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
}

impl Entry {
    /// Of a run that has just ended, and has no ids yet.
    pub(crate) fn new(campaign: &Campaign, run: &Run<'_>) -> Self {
        let events = |layer| run.tally.events(layer) as i64;
        Self {
            run: 0,
            campaign: 0,
            shard: campaign.shard.clone(),
            attempt: run.attempt as i64,
            finished: timestamp(SystemTime::now()),
            subject: campaign.subject.clone(),
            title: campaign.title.clone(),
            origin: run.origin.to_owned(),
            seed: run.seed.to_string(),
            disturbed: run.disturbed,
            verdict: run.verdict.name().to_owned(),
            reason: run.verdict.reason().map(str::to_owned),
            signature: run.signature.clone(),
            seconds: run.length.as_secs_f64(),
            cpu_seconds: run.cpu.as_secs_f64(),
            fs_events: events(Layer::Fs),
            net_events: events(Layer::Net),
            proc_events: events(Layer::Proc),
            app_events: events(Layer::App),
            witness: run.witness.map(str::to_owned),
            orders_so_far: run.orders as i64,
            rule_count: run.signature.as_ref().map_or(0, |_| run.rules.len() as i64),
        }
    }

    pub fn has_passed(&self) -> bool {
        self.verdict == "passed"
    }

    pub fn has_failed(&self) -> bool {
        self.verdict == "failed"
    }
}

#[derive(Clone, Copy, Default)]
pub struct Filter<'a> {
    /// The latest that may be chosen.
    pub until: Option<RunId>,
    /// The name that shards share.
    pub campaign: Option<&'a str>,
    pub shard: Option<u32>,
    pub verdict: Option<&'a str>,
    pub subject: Option<&'a str>,
    pub signature: Option<&'a str>,
    pub older_than: Option<Duration>,
    pub limit: Option<u32>,
}

impl Filter<'_> {
    /// The timestamp before which a run must have finished.
    pub(crate) fn cutoff(&self) -> Option<String> {
        self.older_than.map(|age| timestamp(SystemTime::now() - age))
    }
}
