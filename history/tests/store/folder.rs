use std::fs;
use std::path::Path;
use std::time::Duration;

use history::{Location, Store};
use orchestrator_core::Trail;
use rusqlite::Connection;
use tempfile::TempDir;

use crate::{add_failures, open};

#[test]
fn files_of_a_run_that_was_never_committed_do_not_pass_for_the_next_run_s() {
    let folder = TempDir::new().unwrap();
    add_failures(&open(folder.path()), 1);
    let orphan = folder.path().join("runs/2");
    fs::create_dir(&orphan).unwrap();
    fs::write(orphan.join("failure.toml"), "").unwrap();
    assert_eq!(add_failures(&open(folder.path()), 1), [2]);
    assert!(!orphan.join("failure.toml").exists());
}

#[test]
fn what_is_not_a_store_of_this_format_is_left_alone() {
    let refusal = |folder: &Path| {
        format!("{:#}", Store::open(&Location::Folder(folder.into()), Duration::ZERO).err().unwrap())
    };
    let foreign = TempDir::new().unwrap();
    fs::create_dir_all(foreign.path().join("runs/1")).unwrap();
    assert!(refusal(foreign.path()).contains("will not overwrite"));

    let later = TempDir::new().unwrap();
    Connection::open(later.path().join("history.sqlite"))
        .unwrap()
        .pragma_update(None, "user_version", 5)
        .unwrap();
    assert!(refusal(later.path()).contains("has format 5"));
}

#[test]
fn stores_of_earlier_formats_keep_their_runs() {
    let formats = [
        include_str!("../../src/sqlite/schema.sql"),
        include_str!("../../src/sqlite/memories.sql"),
        include_str!("../../src/sqlite/trails.sql"),
    ];
    for format in 1..=formats.len() {
        let folder = TempDir::new().unwrap();
        let run = r#"INSERT INTO campaigns (scenario, policy, seed) VALUES ('', 'auto', '1');
            INSERT INTO runs VALUES (1, 1, 1, '2027-01-01T00:00:00.000Z', '1', 1, 'failed', 'check exited 1', 1, 1, 0, 0, 0,
                                     '[{"rule": {"when": {"op": "write"}, "do": "io-error"}, "times": 1}]');"#;
        let database = Connection::open(folder.path().join("history.sqlite")).unwrap();
        database
            .execute_batch(&format!(
                "{}{run}{} PRAGMA user_version = {format}",
                formats[0],
                formats[1..format].concat()
            ))
            .unwrap();

        assert_eq!(add_failures(&open(folder.path()), 1), [2]);
        let store = open(folder.path());
        assert_eq!(store.entry(1).unwrap().signature.as_deref(), Some("check exited 1"));
        let mut page = Vec::new();
        history::report::write_page(&store, None, &[], &mut page).unwrap();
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
