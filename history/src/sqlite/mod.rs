//! One SQLite file, and beside it a folder for each run with its files. Several campaigns may write at once.

mod opening;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rusqlite::types::Value;
use rusqlite::{Connection, OptionalExtension, Row, TransactionBehavior, params, params_from_iter};

pub use self::opening::is_at;
use crate::backend::{Backend, Receipt, Record, write_files};
use crate::{Campaign, CampaignId, Case, Entry, Filter, RunId, Shard};

pub struct Sqlite {
    folder: PathBuf,
    database: Mutex<Connection>,
}

impl Sqlite {
    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self { folder: folder.to_owned(), database: Mutex::new(opening::connect(folder)?) })
    }

    fn add_run(&self, database: &Connection, record: &Record<'_>) -> Result<Receipt> {
        let (campaign, entry) = (campaign_id(database, record.campaign)?, &record.entry);
        let known = "SELECT id FROM runs WHERE campaign = ? AND attempt = ?";
        if let Some(run) = database
            .prepare_cached(known)?
            .query_row([campaign, entry.attempt], |row| row.get(0))
            .optional()?
        {
            return Ok(Receipt { run: Some(run), folder: self.folder_of(run)? });
        }
        let insert = "INSERT INTO runs (campaign, attempt, finished, seed, disturbed, verdict, reason, seconds, cpu_seconds,
                          fs_events, net_events, proc_events, app_events, rules, origin, signature, witness, orders)
                      VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        let run = database.prepare_cached(insert)?.insert(params![
            campaign,
            entry.attempt,
            entry.finished,
            entry.seed,
            entry.disturbed,
            entry.verdict,
            entry.reason,
            entry.seconds,
            entry.cpu_seconds,
            entry.fs_events,
            entry.net_events,
            entry.proc_events,
            entry.app_events,
            record.rules,
            entry.origin,
            entry.signature,
            entry.witness,
            entry.orders_so_far,
        ])?;
        if let Some(trail) = &record.trail {
            database.prepare_cached("INSERT INTO trails VALUES (?, ?)")?.execute(params![run, trail])?;
        }

        let folder = self.folder_of(run)?;
        // A writer that was killed before its commit leaves files under the number that is now ours.
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        // On a full disk, half a log would take the last of the room. The lock is still ours.
        write_files(&folder, &record.files).inspect_err(|_| drop(fs::remove_dir_all(&folder)))?;
        Ok(Receipt { run: Some(run), folder })
    }

    fn select<T>(
        &self,
        query: &str,
        values: Vec<Value>,
        read: fn(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        let database = self.database.lock();
        Ok(database
            .prepare_cached(query)?
            .query_map(params_from_iter(values), read)?
            .collect::<Result<_, _>>()?)
    }
}

impl Backend for Sqlite {
    fn add_campaign(&self, campaign: &Campaign) -> Result<()> {
        let mut database = self.database.lock();
        let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        campaign_id(&transaction, campaign)?;
        Ok(transaction.commit()?)
    }

    fn campaigns(&self, name: Option<&str>) -> Result<Vec<(CampaignId, Campaign)>> {
        let query = "SELECT name, shard, shards, id, key, started, scenario, subject, title, policy, seed
                     FROM campaigns WHERE ?1 IS NULL OR name = ?1 ORDER BY id";
        self.select(query, vec![text(name)], |row| {
            let campaign = Campaign {
                shard: read_shard(row)?,
                key: row.get(4)?,
                started: row.get(5)?,
                scenario: row.get(6)?,
                subject: row.get(7)?,
                title: row.get(8)?,
                policy: row.get(9)?,
                seed: row.get(10)?,
            };
            Ok((row.get(3)?, campaign))
        })
    }

    fn add_runs(&self, records: &[Record<'_>]) -> Result<Vec<Receipt>> {
        let mut database = self.database.lock();
        let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let receipts =
            records.iter().map(|record| self.add_run(&transaction, record)).collect::<Result<_>>()?;
        transaction.commit()?;
        Ok(receipts)
    }

    fn runs(&self, filter: &Filter<'_>) -> Result<Vec<Entry>> {
        let ((chosen, values), limit) = (choose(filter), filter.limit.map_or(-1, i64::from));
        let query = format!(
            "SELECT name, shard, shards, runs.id, campaign, attempt, finished, subject, title, origin, runs.seed,
                    disturbed, verdict, reason, signature, seconds, cpu_seconds, fs_events, net_events, proc_events,
                    app_events, witness, orders, iif(signature IS NULL, 0, json_array_length(rules))
             {chosen} ORDER BY runs.id DESC LIMIT {limit}"
        );
        self.select(&query, values, read_entry)
    }

    fn count(&self, filter: &Filter<'_>) -> Result<u64> {
        let (chosen, values) = choose(filter);
        Ok(self.select(&format!("SELECT count(*) {chosen}"), values, |row| row.get::<_, i64>(0))?[0] as u64)
    }

    fn rules(&self, run: RunId) -> Result<String> {
        self.select("SELECT rules FROM runs WHERE id = ?", vec![run.into()], |row| row.get(0))?
            .pop()
            .context("it is gone")
    }

    fn trail(&self, run: RunId) -> Result<Option<Vec<u8>>> {
        Ok(self.select("SELECT trail FROM trails WHERE run = ?", vec![run.into()], |row| row.get(0))?.pop())
    }

    fn folder_of(&self, run: RunId) -> Result<PathBuf> {
        Ok(self.folder.join("runs").join(run.to_string()))
    }

    fn remove(&self, runs: &[RunId]) -> Result<()> {
        // Files first, since on a full disk even deleting a row takes room.
        for run in runs {
            let folder = self.folder_of(*run)?;
            if folder.exists() {
                fs::remove_dir_all(&folder).with_context(|| format!("cannot delete {}", folder.display()))?;
            }
        }
        let mut database = self.database.lock();
        let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for run in runs {
            transaction.prepare_cached("DELETE FROM runs WHERE id = ?")?.execute([run])?;
        }
        transaction.commit()?;
        // The journal is emptied first too, since rewriting the database needs its room.
        database
            .execute_batch("PRAGMA wal_checkpoint(TRUNCATE); VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
            .context("the runs are deleted, but the database could not be made smaller")
    }

    fn recall(&self, topic: &str) -> Result<Option<String>> {
        Ok(self
            .select("SELECT memory FROM memories WHERE scenario = ?", vec![text(Some(topic))], |row| {
                row.get(0)
            })?
            .pop())
    }

    fn remember(&self, topic: &str, memory: &str) -> Result<()> {
        self.database.lock().execute("INSERT OR REPLACE INTO memories VALUES (?, ?)", [topic, memory])?;
        Ok(())
    }

    fn put_case(&self, case: &Case) -> Result<()> {
        let upsert = "INSERT INTO cases VALUES (?1, ?2, ?3, ?4)
                      ON CONFLICT DO UPDATE SET standing = ?3, record = ?4 WHERE standing <= ?3";
        let values = params![case.campaign(), case.key(), case.standing(), serde_json::to_string(case)?];
        self.database.lock().execute(upsert, values)?;
        Ok(())
    }

    fn cases(&self, campaign: Option<&str>, standing: i64) -> Result<Vec<Case>> {
        let query = "SELECT record FROM cases WHERE (?1 IS NULL OR campaign = ?1) AND standing >= ?2 ORDER BY campaign, key";
        let records: Vec<String> =
            self.select(query, vec![text(campaign), standing.into()], |row| row.get(0))?;
        records.iter().map(|record| Ok(serde_json::from_str(record)?)).collect()
    }
}

/// Adds the campaign if it is new.
fn campaign_id(database: &Connection, campaign: &Campaign) -> Result<CampaignId> {
    let Campaign { key, started, scenario, subject, title, policy, seed, shard } = campaign;
    let mut known = database.prepare_cached("SELECT id FROM campaigns WHERE key = ?")?;
    if let Some(id) = known.query_row([key], |row| row.get(0)).optional()? {
        return Ok(id);
    }
    let insert =
        "INSERT INTO campaigns (key, started, scenario, subject, title, policy, seed, name, shard, shards)
                  VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
    let (name, index) = shard.as_ref().map(|shard| (&shard.campaign, shard.index)).unzip();
    let count = shard.as_ref().and_then(|shard| shard.count);
    let values = params![key, started, scenario, subject, title, policy, seed, name, index, count];
    Ok(database.prepare_cached(insert)?.insert(values)?)
}

fn text(value: Option<&str>) -> Value {
    value.map(str::to_owned).into()
}

/// The `FROM` and `WHERE` of a query, and their values.
fn choose(filter: &Filter<'_>) -> (String, Vec<Value>) {
    let conditions = [
        (" AND runs.id <= ?", filter.until.into()),
        (" AND name = ?", text(filter.campaign)),
        (" AND shard = ?", filter.shard.into()),
        (" AND verdict = ?", text(filter.verdict)),
        (" AND subject = ?", text(filter.subject)),
        (" AND signature = ?", text(filter.signature)),
        (" AND finished < ?", filter.cutoff().into()),
    ];
    let (conditions, values): (String, _) =
        conditions.into_iter().filter(|(_, value)| *value != Value::Null).unzip();
    (format!("FROM runs CROSS JOIN campaigns WHERE campaigns.id = campaign{conditions}"), values)
}

/// From the first three columns.
fn read_shard(row: &Row<'_>) -> rusqlite::Result<Option<Shard>> {
    let shard = |campaign| Ok(Shard { campaign, index: row.get(1)?, count: row.get(2)? });
    row.get::<_, Option<String>>(0)?.map(shard).transpose()
}

fn read_entry(row: &Row<'_>) -> rusqlite::Result<Entry> {
    Ok(Entry {
        shard: read_shard(row)?,
        run: row.get(3)?,
        campaign: row.get(4)?,
        attempt: row.get(5)?,
        finished: row.get(6)?,
        subject: row.get(7)?,
        title: row.get(8)?,
        origin: row.get(9)?,
        seed: row.get(10)?,
        disturbed: row.get(11)?,
        verdict: row.get(12)?,
        reason: row.get(13)?,
        signature: row.get(14)?,
        seconds: row.get(15)?,
        cpu_seconds: row.get(16)?,
        fs_events: row.get(17)?,
        net_events: row.get(18)?,
        proc_events: row.get(19)?,
        app_events: row.get(20)?,
        witness: row.get(21)?,
        orders_so_far: row.get(22)?,
        rule_count: row.get(23)?,
    })
}
