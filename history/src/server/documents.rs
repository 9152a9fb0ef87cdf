//! The history as MongoDB's documents. Each change is one that can be made twice.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use mongodb::IndexModel;
use mongodb::bson::{Bson, Document, deserialize_from_document, doc, serialize_to_document};
use mongodb::options::{IndexOptions, ReturnDocument};
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_128;

use super::blob::{Packer, bytes_of};
use super::link::Link;
use crate::backend::Record;
use crate::{Campaign, CampaignId, Case, Entry, Filter, RunId};

/// A change to the documents raises it, and brings a migration.
const FORMAT: i32 = 1;
/// That many ids fit into one command.
const MOST_IDS: usize = 10_000;

pub struct Documents {
    pub link: Link,
    /// By their keys.
    campaigns: Mutex<HashMap<String, CampaignId>>,
}

/// The same for a run in every store, and fit to name a folder.
pub fn label(campaign: &Campaign, attempt: i64) -> String {
    format!("{:016x}-{attempt}", fingerprint(&campaign.key) as u64)
}

pub fn fingerprint(text: &str) -> u128 {
    xxh3_128(text.as_bytes())
}

impl Documents {
    pub fn new(link: Link) -> Self {
        Self { link, campaigns: Mutex::default() }
    }

    pub fn prepare(&self, may_create: bool) -> Result<()> {
        let (link, meta) = (&self.link, self.link.collection("meta"));
        if let Some(found) = link.call(meta.find_one(doc! { "_id": "format" }))? {
            let format = found.get_i32("version")?;
            ensure!(
                format <= FORMAT,
                "it has format {format}, and this nmz reads formats up to {FORMAT}; upgrade nmz"
            );
            // To learn now whether this user may write.
            return if may_create { self.reserve("runs", 0).map(drop) } else { Ok(()) };
        }
        ensure!(may_create, "that database holds no history; `nmz run` starts one");
        let indexes = [
            ("campaigns", doc! { "key": 1 }, true),
            ("campaigns", doc! { "shard.campaign": 1 }, false),
            ("runs", doc! { "label": 1 }, true),
            ("runs", doc! { "verdict": 1, "_id": 1 }, false),
            ("runs", doc! { "shard.campaign": 1, "verdict": 1, "_id": 1 }, false),
            ("cases", doc! { "campaign": 1, "key": 1 }, true),
            ("chunks", doc! { "owner": 1 }, false),
        ];
        for (name, keys, is_unique) in indexes {
            let index =
                IndexModel::builder().keys(keys).options(IndexOptions::builder().unique(is_unique).build());
            link.call(link.collection(name).create_index(index.build()))?;
        }
        link.insert(meta.insert_one(doc! { "_id": "format", "version": FORMAT }))
    }

    /// Returns the first of so many ids that nobody else gets.
    fn reserve(&self, collection: &str, ids: usize) -> Result<i64> {
        let meta = self.link.collection("meta");
        let count =
            meta.find_one_and_update(doc! { "_id": collection }, doc! { "$inc": { "last": ids as i64 } });
        let counter = self.link.call(count.upsert(true).return_document(ReturnDocument::After))?;
        Ok(counter.context("a counter is gone")?.get_i64("last")? + 1 - ids as i64)
    }

    /// Adds the campaign if it is new.
    pub fn campaign_id(&self, campaign: &Campaign) -> Result<CampaignId> {
        if let Some(id) = self.campaigns.lock().get(&campaign.key) {
            return Ok(*id);
        }
        let (link, campaigns) = (&self.link, self.link.collection("campaigns"));
        let mut document = serialize_to_document(campaign)?;
        document.insert(
            "scenario",
            Packer::new(link, label(campaign, 0)).pack("scenario", campaign.scenario.as_bytes())?,
        );
        document.insert("_id", self.reserve("campaigns", 1)?);
        link.insert(campaigns.insert_one(document))?;
        let stored =
            link.call(campaigns.find_one(doc! { "key": &campaign.key }).projection(doc! { "_id": 1 }))?;
        let id = stored.context("a campaign's id was taken")?.get_i64("_id")?;
        self.campaigns.lock().insert(campaign.key.clone(), id);
        Ok(id)
    }

    pub fn campaigns(&self, name: Option<&str>) -> Result<Vec<(CampaignId, Campaign)>> {
        let chosen = given([("shard.campaign", name.map(Bson::from))]);
        let read = |mut document: Document| {
            let scenario = String::from_utf8(bytes_of(&self.link, document.get_document("scenario")?)?)?;
            document.insert("scenario", scenario);
            Ok((document.get_i64("_id")?, deserialize_from_document(document)?))
        };
        self.link
            .all(self.link.collection("campaigns").find(chosen).sort(doc! { "_id": 1 }))?
            .into_iter()
            .map(read)
            .collect()
    }

    pub fn add_runs(&self, records: &[Record<'_>]) -> Result<Vec<RunId>> {
        if records.is_empty() {
            return Ok(Vec::new());
        }
        let (link, runs) = (&self.link, self.link.collection("runs"));
        let ids = self.reserve("runs", records.len())?..;
        let documents = records.iter().zip(ids).map(|(record, run)| self.document(record, run));
        link.insert(runs.insert_many(documents.collect::<Result<Vec<_>>>()?).ordered(false))?;
        // Those that were there already have kept their ids.
        let labels =
            Vec::from_iter(records.iter().map(|record| label(record.campaign, record.entry.attempt)));
        let stored: Vec<Document> =
            link.all(runs.find(doc! { "label": { "$in": &labels } }).projection(doc! { "label": 1 }))?;
        let id = |label: &String| {
            let found = stored.iter().find(|run| run.get_str("label").is_ok_and(|own| own == label));
            Ok(found.context("a run's id was taken")?.get_i64("_id")?)
        };
        labels.iter().map(id).collect()
    }

    fn document(
        &self,
        Record { campaign, entry, rules, trail, files }: &Record<'_>,
        run: RunId,
    ) -> Result<Document> {
        let label = label(campaign, entry.attempt);
        let mut packer = Packer::new(&self.link, label.clone());
        let mut document =
            serialize_to_document(&Entry { run, campaign: self.campaign_id(campaign)?, ..entry.clone() })?;
        document
            .extend(doc! { "_id": run, "label": label, "rules": packer.pack("/rules", rules.as_bytes())? });
        if let Some(trail) = trail {
            document.insert("trail", packer.pack("/trail", &trail[..])?);
        }
        let files = files.iter().map(|(name, content)| packer.pack(name, content.open()?));
        document.insert("files", files.collect::<Result<Vec<_>>>()?);
        Ok(document)
    }

    pub fn runs(&self, filter: &Filter<'_>) -> Result<Vec<Entry>> {
        let runs = self.link.collection("runs");
        let find = runs.find(choose(filter)).projection(doc! { "rules": 0, "trail": 0, "files": 0 });
        self.link.all(find.sort(doc! { "_id": -1 }).limit(filter.limit.map_or(0, i64::from)))
    }

    pub fn count(&self, filter: &Filter<'_>) -> Result<u64> {
        self.link.call(self.link.collection("runs").count_documents(choose(filter)))
    }

    pub fn id_of(&self, label: &str) -> Result<RunId> {
        let runs = self.link.collection("runs");
        let found = self.link.call(runs.find_one(doc! { "label": label }).projection(doc! { "_id": 1 }))?;
        Ok(found.context("the run is gone")?.get_i64("_id")?)
    }

    /// The run's document, with only its label and this field.
    pub fn part(&self, run: RunId, field: &str) -> Result<Document> {
        let runs = self.link.collection("runs");
        let found =
            self.link.call(runs.find_one(doc! { "_id": run }).projection(doc! { "label": 1, field: 1 }))?;
        found.with_context(|| format!("it has no run {run}"))
    }

    /// Returns their labels.
    pub fn remove(&self, ids: &[RunId]) -> Result<Vec<Bson>> {
        let (link, runs, mut all) = (&self.link, self.link.collection("runs"), Vec::new());
        for ids in ids.chunks(MOST_IDS) {
            let chosen = doc! { "_id": { "$in": ids } };
            let labels = link.call(runs.distinct("label", chosen.clone()))?;
            link.call(runs.delete_many(chosen))?;
            link.call(link.collection("chunks").delete_many(doc! { "owner": { "$in": &labels } }))?;
            all.extend(labels);
        }
        Ok(all)
    }

    pub fn recall(&self, topic: &str) -> Result<Option<String>> {
        let found = self.link.call(self.link.collection("memories").find_one(memory_of(topic)))?;
        found.map(|found| Ok(found.get_str("memory")?.to_owned())).transpose()
    }

    pub fn remember(&self, topic: &str, memory: &str) -> Result<()> {
        let memories = self.link.collection("memories");
        self.link.insert(memories.replace_one(memory_of(topic), doc! { "memory": memory }).upsert(true))
    }

    pub fn put_case(&self, case: &Case) -> Result<()> {
        let (json, cases) = (serde_json::to_string(case)?, self.link.collection("cases"));
        let record =
            Packer::new(&self.link, format!("{:x}", fingerprint(&json))).pack("case", json.as_bytes())?;
        let (campaign, key, standing) = (case.campaign(), &case.key(), case.standing());
        let lower = doc! { "campaign": campaign, "key": key, "standing": { "$lte": standing } };
        let document = doc! { "campaign": campaign, "key": key, "standing": standing, "record": record };
        self.link.insert(cases.insert_one(&document))?;
        self.link.call(cases.replace_one(lower, document)).map(drop)
    }

    pub fn cases(&self, campaign: Option<&str>, standing: i64) -> Result<Vec<Case>> {
        let chosen = given([
            ("campaign", campaign.map(Bson::from)),
            ("standing", Some(doc! { "$gte": standing }.into())),
        ]);
        let found: Vec<Document> = self
            .link
            .all(self.link.collection("cases").find(chosen).sort(doc! { "campaign": 1, "key": 1 }))?;
        found
            .iter()
            .map(|case| Ok(serde_json::from_slice(&bytes_of(&self.link, case.get_document("record")?)?)?))
            .collect()
    }
}

fn memory_of(topic: &str) -> Document {
    doc! { "_id": format!("{:x}", fingerprint(topic)) }
}

fn given<const N: usize>(conditions: [(&str, Option<Bson>); N]) -> Document {
    conditions.into_iter().filter_map(|(field, value)| Some((field.to_owned(), value?))).collect()
}

fn choose(filter: &Filter<'_>) -> Document {
    given([
        ("_id", filter.until.map(|run| doc! { "$lte": run }.into())),
        ("shard.campaign", filter.campaign.map(Bson::from)),
        ("shard.index", filter.shard.map(|index| i64::from(index).into())),
        ("verdict", filter.verdict.map(Bson::from)),
        ("subject", filter.subject.map(Bson::from)),
        ("signature", filter.signature.map(Bson::from)),
        ("finished", filter.cutoff().map(|time| doc! { "$lt": time }.into())),
    ])
}
