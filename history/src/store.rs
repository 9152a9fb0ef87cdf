//! The store on disk. Several campaigns may write to it at once.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use orchestrator_core::Layer;
use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params};

use crate::{Campaign, Run};

/// Each leads to the next format. SQLite's `user_version` says how many a store has had.
const MIGRATIONS: [&str; 2] = [include_str!("schema.sql"), include_str!("memories.sql")];
const DATABASE: &str = "history.sqlite";
const BUSY_TIMEOUT: Duration = Duration::from_secs(60);

pub type CampaignId = i64;
pub type RunId = i64;

pub struct Store {
    folder: PathBuf,
    database: Connection,
}

impl Store {
    /// Makes the store if it is not there.
    pub fn open(folder: &Path) -> Result<Self> {
        ensure!(
            !folder.to_string_lossy().contains("://"),
            "the store {} looks like a URL, but must be a folder",
            folder.display()
        );
        let database =
            connect(folder).with_context(|| format!("cannot open the store {}", folder.display()))?;
        Ok(Self { folder: folder.to_owned(), database })
    }

    pub fn is_at(folder: &Path) -> bool {
        folder.join(DATABASE).exists()
    }

    pub fn run_folder(store: &Path, run: RunId) -> PathBuf {
        store.join("runs").join(run.to_string())
    }

    pub fn add_campaign(&self, campaign: &Campaign<'_>) -> Result<CampaignId> {
        let insert = "INSERT INTO campaigns (scenario, policy, seed) VALUES (?, ?, ?)";
        self.database
            .execute(insert, params![campaign.scenario, campaign.policy, campaign.seed.to_string()])
            .with_context(|| format!("cannot write to the store {}", self.folder.display()))?;
        Ok(self.database.last_insert_rowid())
    }

    /// What the last campaign of this scenario left for the next.
    pub fn recall(&self, scenario: &str) -> Result<Option<String>> {
        let memory =
            self.database
                .query_row("SELECT memory FROM memories WHERE scenario = ?", [scenario], |row| row.get(0));
        memory.optional().with_context(|| format!("cannot read the store {}", self.folder.display()))
    }

    pub fn remember(&self, scenario: &str, memory: &str) -> Result<()> {
        let written =
            self.database.execute("INSERT OR REPLACE INTO memories VALUES (?, ?)", [scenario, memory]);
        written.map(drop).with_context(|| format!("cannot write to the store {}", self.folder.display()))
    }

    /// A run appears in the database only once its files are complete.
    pub fn add_run(&mut self, campaign: CampaignId, run: &Run<'_>) -> Result<RunId> {
        self.try_add_run(campaign, run)
            .with_context(|| format!("cannot write to the store {}", self.folder.display()))
    }

    fn try_add_run(&mut self, campaign: CampaignId, run: &Run<'_>) -> Result<RunId> {
        let transaction = self.database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let events = |layer| run.tally.events(layer) as i64;
        let insert =
            "INSERT INTO runs (campaign, attempt, seed, disturbed, verdict, reason, seconds, cpu_seconds,
                                        fs_events, net_events, proc_events, rules)
                      VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        transaction.prepare_cached(insert)?.execute(params![
            campaign,
            run.attempt as i64,
            run.seed.to_string(),
            run.disturbed,
            run.verdict.name(),
            run.verdict.reason(),
            run.length.as_secs_f64(),
            run.cpu.as_secs_f64(),
            events(Layer::Fs),
            events(Layer::Net),
            events(Layer::Proc),
            serde_json::to_string(run.rules)?,
        ])?;
        let id = transaction.last_insert_rowid();

        let folder = Self::run_folder(&self.folder, id);
        // A writer that was killed before its commit leaves files under the number that is now ours.
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        for (name, content) in &run.files {
            fs::create_dir_all(&folder)?;
            fs::write(folder.join(name), content)?;
        }
        transaction.commit()?;
        Ok(id)
    }
}

fn connect(folder: &Path) -> Result<Connection> {
    if !folder.exists() {
        fs::create_dir_all(folder)?;
        fs::write(folder.join(".gitignore"), "*\n")?;
    }
    // SQLite does not wait for a busy database while it changes the journal mode.
    let lock = File::open(folder)?;
    lock.lock()?;
    ensure!(
        Store::is_at(folder) || !folder.join("runs").exists(),
        "it holds `runs` but no {DATABASE}, and nmz will not overwrite those; name another folder with --store"
    );
    let database = Connection::open(folder.join(DATABASE))?;
    database.busy_timeout(BUSY_TIMEOUT)?;
    let (format, latest) =
        (database.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0))?, MIGRATIONS.len());
    ensure!(
        format as usize <= latest,
        "it has format {format}, and this nmz reads formats up to {latest}; upgrade nmz"
    );
    for (next, migration) in (1..).zip(MIGRATIONS).skip(format as usize) {
        database.execute_batch(&format!(
            "PRAGMA journal_mode = WAL; BEGIN IMMEDIATE; {migration} PRAGMA user_version = {next}; COMMIT;"
        ))?;
    }
    database.pragma_update(None, "synchronous", "NORMAL")?;
    Ok(database)
}
