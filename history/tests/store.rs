use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use history::{Campaign, Run, RunId, Store, Verdict};
use orchestrator_core::Trail;
use rusqlite::Connection;
use tempfile::TempDir;

fn add_runs(folder: &Path, runs: u64) -> Vec<RunId> {
    let mut store = Store::open(folder).unwrap();
    let campaign = store
        .add_campaign(&Campaign { scenario: "", subject: "", title: "", policy: "auto", seed: u64::MAX })
        .unwrap();
    let verdict = &Verdict::Failed("it's \"gone\"; --".to_owned());
    let run = |attempt| Run {
        attempt,
        seed: u64::MAX,
        disturbed: true,
        origin: "hold",
        verdict,
        signature: None,
        witness: None,
        orders: 0,
        trail: None,
        length: Duration::ZERO,
        cpu: Duration::ZERO,
        tally: Default::default(),
        rules: &[],
        files: vec![("a.log".to_owned(), "text".into())],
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
        .pragma_update(None, "user_version", 4)
        .unwrap();
    assert!(refusal(later.path()).contains("has format 4"));
}

#[test]
fn stores_of_earlier_formats_keep_their_runs() {
    let formats = [include_str!("../src/schema.sql"), include_str!("../src/memories.sql")];
    for format in 1..=formats.len() {
        let folder = TempDir::new().unwrap();
        let run = r#"INSERT INTO campaigns (scenario, policy, seed) VALUES ('', 'auto', '1');
            INSERT INTO runs VALUES (1, 1, 1, '2027-01-01T00:00:00.000Z', '1', 1, 'failed', 'check exited 1', 1, 1, 0, 0, 0,
                                     '[{"rule": {"when": {"op": "write"}, "do": "io-error"}, "times": 1}]');"#;
        let database = Connection::open(folder.path().join("history.sqlite")).unwrap();
        database
            .execute_batch(&format!("{}{run} PRAGMA user_version = {format}", formats[..format].concat()))
            .unwrap();

        assert_eq!(add_runs(folder.path(), 1), [2]);
        let store = Store::open(folder.path()).unwrap();
        assert_eq!(store.entry(1).unwrap().signature.as_deref(), Some("check exited 1"));
        let mut page = Vec::new();
        history::report::write_page(&store, &[], &mut page).unwrap();
        assert!(String::from_utf8(page).unwrap().contains("fail every write with an I/O error"));
        store.remember("a", "old").and(store.remember("a", "new")).unwrap();
        assert_eq!([store.recall("a").unwrap(), store.recall("b").unwrap()], [Some("new".to_owned()), None]);
    }
}

#[test]
fn a_trail_of_format_3_still_reads() {
    let trail: Trail = serde_json::from_str(
        r#"{"zero": 5, "kinds": [{"class": {"boot": false, "node": "a", "op": "send", "target": "b:1"}, "message": "PUT", "count": 2}],
            "names": ["", "a", "b"], "left_out": 1, "bands": [{"from": 6, "to": null, "nodes": ["a"], "text": "pause a"}],
            "steps": [{"at": 7, "held": 3, "fate": "held", "kind": 0, "nth": 2, "actor": 1, "receiver": 2, "length": 4, "text": "PUT k"}]}"#,
    )
    .unwrap();
    let step = &trail.steps[0];
    assert_eq!(
        (&*trail.words(step), trail.name(step.receiver), trail.end()),
        ("a's 2nd PUT message to b:1", "b", 10)
    );
}
