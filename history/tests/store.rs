use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use history::{Campaign, Run, RunId, Store, Verdict};
use rusqlite::Connection;
use tempfile::TempDir;

fn add_runs(folder: &Path, runs: u64) -> Vec<RunId> {
    let mut store = Store::open(folder).unwrap();
    let campaign = store.add_campaign(&Campaign { scenario: "", policy: "auto", seed: u64::MAX }).unwrap();
    let verdict = &Verdict::Failed("it's \"gone\"; --".to_owned());
    let run = |attempt| Run {
        attempt,
        seed: u64::MAX,
        disturbed: true,
        verdict,
        length: Duration::ZERO,
        cpu: Duration::ZERO,
        tally: Default::default(),
        rules: &[],
        files: vec![("a.log".to_owned(), "text")],
    };
    (1..=runs).map(|attempt| store.add_run(campaign, &run(attempt)).unwrap()).collect()
}

#[test]
fn parallel_writers_share_a_new_store() {
    let parent = TempDir::new().unwrap();
    let folder = &parent.path().join("store");
    let mut ids: Vec<RunId> = thread::scope(|scope| {
        let writers: Vec<_> = (0..6).map(|_| scope.spawn(|| add_runs(folder, 20))).collect();
        writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect()
    });
    ids.sort();
    assert_eq!(ids, Vec::from_iter(1..=120));
    assert!(ids.iter().all(|id| Store::run_folder(folder, *id).join("a.log").exists()));

    let database = Connection::open(folder.join("history.sqlite")).unwrap();
    let stored: (String, String) =
        database.query_row("SELECT seed, reason FROM runs", [], |row| row.try_into()).unwrap();
    assert_eq!(stored, (u64::MAX.to_string(), "it's \"gone\"; --".to_owned()));
}

#[test]
fn files_of_a_run_that_was_never_committed_do_not_pass_for_the_next_run_s() {
    let folder = TempDir::new().unwrap();
    add_runs(folder.path(), 1);
    let orphan = Store::run_folder(folder.path(), 2);
    fs::create_dir(&orphan).unwrap();
    fs::write(orphan.join("failure.toml"), "").unwrap();
    assert_eq!(add_runs(folder.path(), 1), [2]);
    assert!(!orphan.join("failure.toml").exists());
}

#[test]
fn what_is_not_a_store_of_this_format_is_left_alone() {
    let refusal = |folder: &Path| format!("{:#}", Store::open(folder).err().unwrap());
    let foreign = TempDir::new().unwrap();
    fs::create_dir_all(foreign.path().join("runs/1")).unwrap();
    assert!(refusal(foreign.path()).contains("will not overwrite"));

    let later = TempDir::new().unwrap();
    Connection::open(later.path().join("history.sqlite"))
        .unwrap()
        .pragma_update(None, "user_version", 3)
        .unwrap();
    assert!(refusal(later.path()).contains("has format 3"));
}

#[test]
fn a_store_of_format_1_keeps_its_runs_and_gains_memories() {
    let folder = TempDir::new().unwrap();
    add_runs(folder.path(), 2);
    let database = Connection::open(folder.path().join("history.sqlite")).unwrap();
    database.execute_batch("DROP TABLE memories; PRAGMA user_version = 1").unwrap();

    assert_eq!(add_runs(folder.path(), 1), [3]);
    assert_eq!(database.query_row("SELECT count(*) FROM runs", [], |row| row.get(0)), Ok(3));
    let store = Store::open(folder.path()).unwrap();
    store.remember("a", "old").and(store.remember("a", "new")).unwrap();
    assert_eq!([store.recall("a").unwrap(), store.recall("b").unwrap()], [Some("new".to_owned()), None]);
}
