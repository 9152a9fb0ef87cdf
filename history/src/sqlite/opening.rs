//! Opens the database, and brings it to the latest format.

use std::ffi::c_int;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use rusqlite::{Connection, ffi};

use crate::backend::make_home;

/// Each leads to the next format. SQLite's `user_version` says how many a store has had.
const MIGRATIONS: [&str; 4] = [
    include_str!("schema.sql"),
    include_str!("memories.sql"),
    include_str!("trails.sql"),
    include_str!("shards.sql"),
];
const DATABASE: &str = "history.sqlite";
/// With any limit, the last connection empties the journal as it closes.
const LARGEST_JOURNAL: i64 = 8 << 20;
/// On a full disk, `prune` must find room for what only the journal holds.
const PAGES_IN_JOURNAL: i64 = 100;
const BUSY_TIMEOUT: Duration = Duration::from_secs(60);

pub fn is_at(folder: &Path) -> bool {
    folder.join(DATABASE).exists()
}

pub(super) fn connect(folder: &Path) -> Result<Connection> {
    make_home(folder)?;
    // SQLite does not wait for a busy database while it changes the journal mode.
    let lock = File::open(folder)?;
    lock.lock()?;
    ensure!(
        is_at(folder) || !folder.join("runs").exists(),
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
    database.pragma_update(None, "wal_autocheckpoint", PAGES_IN_JOURNAL)?;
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
