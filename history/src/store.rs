//! The store on disk. Several campaigns may write to it at once.

use std::borrow::Cow;
use std::ffi::c_int;
use std::fs::{self, File};
use std::io::{BufWriter, IntoInnerError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use orchestrator_core::{Layer, Trail};
use rusqlite::{Connection, OptionalExtension, TransactionBehavior, ffi, params};

use crate::{Campaign, Run};

/// Each leads to the next format. SQLite's `user_version` says how many a store has had.
const MIGRATIONS: [&str; 3] =
    [include_str!("schema.sql"), include_str!("memories.sql"), include_str!("trails.sql")];
const DATABASE: &str = "history.sqlite";
/// With any limit, the last connection empties the journal as it closes.
const LARGEST_JOURNAL: i64 = 8 << 20;
const BUSY_TIMEOUT: Duration = Duration::from_secs(60);

pub type CampaignId = i64;
pub type RunId = i64;

pub struct Store {
    pub(crate) folder: PathBuf,
    pub(crate) database: Connection,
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

    pub fn existing(folder: &Path) -> Result<Self> {
        ensure!(
            Self::is_at(folder),
            "there is no store at {}; `nmz run` makes one, and --store names another",
            folder.display()
        );
        Self::open(folder)
    }

    pub fn is_at(folder: &Path) -> bool {
        folder.join(DATABASE).exists()
    }

    pub fn run_folder(store: &Path, run: RunId) -> PathBuf {
        store.join("runs").join(run.to_string())
    }

    pub fn add_campaign(&self, campaign: &Campaign<'_>) -> Result<CampaignId> {
        let insert = "INSERT INTO campaigns (scenario, subject, title, policy, seed) VALUES (?, ?, ?, ?, ?)";
        self.database
            .execute(
                insert,
                params![
                    campaign.scenario,
                    campaign.subject,
                    campaign.title,
                    campaign.policy,
                    campaign.seed.to_string()
                ],
            )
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
        let trail = run.trail.map(pack).transpose()?;
        let transaction = self.database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let events = |layer| run.tally.events(layer) as i64;
        let insert =
            "INSERT INTO runs (campaign, attempt, seed, disturbed, verdict, reason, seconds, cpu_seconds,
                                        fs_events, net_events, proc_events, rules, origin, signature, witness, orders)
                      VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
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
            run.origin,
            run.signature,
            run.witness,
            run.orders as i64,
        ])?;
        let id = transaction.last_insert_rowid();
        if let Some(trail) = trail {
            transaction.prepare_cached("INSERT INTO trails VALUES (?, ?)")?.execute(params![id, trail])?;
        }

        let folder = Self::run_folder(&self.folder, id);
        // A writer that was killed before its commit leaves files under the number that is now ours.
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        let write = |(name, content): &(String, Cow<'_, str>)| {
            fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(name), content.as_bytes()))
        };
        // On a full disk, half a log would take the last of the room. The lock is still ours.
        run.files.iter().try_for_each(write).inspect_err(|_| drop(fs::remove_dir_all(&folder)))?;
        transaction.commit()?;
        Ok(id)
    }

    /// Deletes these runs, and gives their room back.
    pub fn remove(&mut self, runs: &[RunId]) -> Result<()> {
        // Files first, since on a full disk even deleting a row takes room.
        for folder in
            runs.iter().map(|run| Self::run_folder(&self.folder, *run)).filter(|folder| folder.exists())
        {
            fs::remove_dir_all(&folder).with_context(|| format!("cannot delete {}", folder.display()))?;
        }
        let transaction = self.database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for run in runs {
            transaction.prepare_cached("DELETE FROM runs WHERE id = ?")?.execute([run])?;
        }
        transaction.commit()?;
        self.database
            .execute_batch("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
            .context("the runs are deleted, but the database could not be made smaller")
    }
}

fn pack(trail: &Trail) -> Result<Vec<u8>> {
    let mut packer = BufWriter::new(GzEncoder::new(Vec::new(), Compression::fast()));
    serde_json::to_writer(&mut packer, trail)?;
    Ok(packer.into_inner().map_err(IntoInnerError::into_error)?.finish()?)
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
    // Even a reader needs SQLite's side files, and on a full disk it could not make them.
    let mut keeps: c_int = 1;
    // SAFETY: the handle is open, and this control reads one int.
    unsafe {
        ffi::sqlite3_file_control(
            database.handle(),
            c"main".as_ptr(),
            ffi::SQLITE_FCNTL_PERSIST_WAL,
            (&raw mut keeps).cast(),
        )
    };
    database.pragma_update(None, "journal_size_limit", LARGEST_JOURNAL)?;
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
    database.pragma_update(None, "foreign_keys", true)?;
    database.pragma_update(None, "synchronous", "NORMAL")?;
    Ok(database)
}
