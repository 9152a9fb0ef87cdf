//! Each test is given what names a new store.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::thread;
use std::time::Duration;

use history::{Campaign, Case, Content, Entry, Filter, Location, Shard, Status, Store, Test, Verdict};
use orchestrator_core::{Dice, Trail};
use tempfile::TempDir;

use crate::{add_failures, open, run};

macro_rules! on_both {
    ($($test:ident),+) => {
        mod in_a_folder {
            $(#[test]
            fn $test() {
                super::$test(tempfile::TempDir::new().unwrap().path().join("store").as_os_str().to_owned())
            })+
        }

        #[cfg(feature = "mongodb")]
        mod on_a_server {
            $(#[test]
            fn $test() {
                super::$test(super::database(stringify!($test)))
            })+
        }
    };
}

on_both!(
    parallel_writers_share_a_new_store,
    a_run_larger_than_a_document_comes_back_whole,
    filters_choose_runs,
    a_merge_adds_each_run_once,
    a_second_try_hides_no_failed_case,
    memories_are_kept_by_topic
);

/// On one mongod for all tests, which ends with the namespaces of scripts/contained.
#[cfg(feature = "mongodb")]
fn database(name: &str) -> OsString {
    static STARTED: std::sync::Once = std::sync::Once::new();
    STARTED.call_once(|| {
        let home = concat!(env!("CARGO_TARGET_TMPDIR"), "/mongod");
        std::fs::create_dir_all(home).unwrap();
        let start = format!(
            "mount -t tmpfs none {home:?} && mongod --fork --nounixsocket --dbpath {home:?} --logpath {home:?}/log"
        );
        assert!(std::process::Command::new("sh").args(["-c", &start]).output().unwrap().status.success());
        std::env::set_current_dir(home).unwrap();
    });
    format!("mongodb://127.0.0.1/{name}").into()
}

fn all(store: &Store) -> Vec<Entry> {
    store.flush(|| false).unwrap();
    store.runs(&Filter::default()).unwrap()
}

fn shard(campaign: &str, index: u32) -> Option<Shard> {
    Some(Shard { campaign: campaign.to_owned(), index, count: Some(2) })
}

fn parallel_writers_share_a_new_store(place: OsString) {
    assert!(Store::existing(&Location::from(place.clone())).is_err());
    let ids: BTreeSet<i64> = thread::scope(|scope| {
        let writers = Vec::from_iter((0..6).map(|_| scope.spawn(|| add_failures(&open(&place), 20))));
        writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect()
    });
    let store = open(place);
    assert_eq!((ids.len(), store.totals(None).unwrap()), (120, [0, 120, 0]));
    for id in ids {
        let entry = store.entry(id).unwrap();
        assert_eq!(store.log(id, "a").unwrap(), entry.attempt.to_string());
        assert_eq!(
            (entry.seed, entry.reason.unwrap()),
            (u64::MAX.to_string(), "it's \"gone\"; --".to_owned())
        );
    }
}

fn a_run_larger_than_a_document_comes_back_whole(place: OsString) {
    let (store, mut dice) = (open(place), Dice::new(1));
    let mut text = |length| String::from_iter((0..length / 16).map(|_| format!("{:016x}", dice.roll())));
    let texts = [0, 16, 200 << 10, 200 << 10, 4 << 20, 17 << 20].map(&mut text);
    let trail = Trail { names: vec![text(1 << 20)], ..Trail::default() };
    let (mut campaign, mut large) = (Campaign::new(1), run(1, &Verdict::Passed));
    (campaign.scenario, campaign.shard) = (texts[5].clone(), shard("c", 1));
    large.files =
        (0..).zip(&texts).map(|(name, text)| (format!("{name}.log"), Content::Text(text.into()))).collect();
    large.trail = Some(&trail);
    store.add_run(&campaign, large).unwrap();

    let id = all(&store)[0].run;
    assert!((0..).zip(&texts).all(|(name, text)| store.log(id, &name.to_string()).unwrap() == *text));
    assert!(store.trail(id).unwrap().names == trail.names);
    assert!(store.campaigns("c").unwrap()[0].scenario == campaign.scenario);
    let folder = store.folder_of(id).unwrap();
    store.remove(&[id]).unwrap();
    assert!(store.entry(id).is_err() && !folder.exists());
}

fn filters_choose_runs(place: OsString) {
    let store = open(place);
    let verdicts =
        [Verdict::Passed, Verdict::Failed("f".into()), Verdict::Error("e".into()), Verdict::Passed];
    for (subject, shard) in [("a", None), ("a", shard("night", 1)), ("b", shard("night", 2))] {
        let mut campaign = Campaign::new(1);
        (campaign.subject, campaign.shard) = (subject.to_owned(), shard);
        (1..)
            .zip(&verdicts)
            .for_each(|(attempt, verdict)| drop(store.add_run(&campaign, run(attempt, verdict))));
    }
    let ids = Vec::from_iter(all(&store).iter().map(|entry| entry.run).rev());
    let none = Filter::default();
    let cases: [(Filter, &[usize]); 8] = [
        (Filter { limit: Some(2), ..none }, &[11, 10]),
        (Filter { until: Some(ids[1]), ..none }, &[1, 0]),
        (Filter { verdict: Some("error"), ..none }, &[10, 6, 2]),
        (Filter { subject: Some("a"), signature: Some("$gone"), ..none }, &[5, 1]),
        (Filter { campaign: Some("night"), shard: Some(2), ..none }, &[11, 10, 9, 8]),
        (Filter { campaign: Some("day"), ..none }, &[]),
        (Filter { older_than: Some(Duration::from_secs(600)), ..none }, &[]),
        (Filter { older_than: Some(Duration::ZERO), until: Some(ids[0]), ..none }, &[0]),
    ];
    for (filter, expected) in cases {
        let found = store.runs(&filter).unwrap().into_iter().map(|entry| entry.run);
        assert_eq!(Vec::from_iter(found), Vec::from_iter(expected.iter().map(|place| ids[*place])));
    }
    assert_eq!([store.totals(None).unwrap(), store.totals(Some("night")).unwrap()], [[6, 3, 3], [4, 2, 2]]);
}

fn a_merge_adds_each_run_once(place: OsString) {
    let (store, folder) = (open(place), TempDir::new().unwrap());
    let [one, other, back] = ["one", "other", "back"].map(|name| open(folder.path().join(name)));
    add_failures(&one, 70);
    add_failures(&other, 3);
    other.merge(&one).unwrap();
    [&one, &other, &one].into_iter().for_each(|source| store.merge(source).unwrap());
    store.flush(|| false).unwrap();
    back.merge(&store).unwrap();

    let essence = |store: &Store| {
        let text = |entry: Entry| {
            format!("{:?} {:?}", store.log(entry.run, "a"), Entry { run: 0, campaign: 0, ..entry })
        };
        let mut runs = Vec::from_iter(all(store).into_iter().map(text));
        runs.sort();
        runs
    };
    assert_eq!(essence(&back).len(), 73);
    assert_eq!(essence(&back), essence(&other));
}

fn a_second_try_hides_no_failed_case(place: OsString) {
    let store = open(place);
    let case = |name: &str, is_finished, status| {
        let tests = vec![Test { status, ..Test::default() }];
        Case { shard: shard("c", 1), name: name.to_owned(), subject: String::new(), is_finished, tests }
    };
    let tries = [
        case("b", false, Status::Skipped),
        case("b", true, Status::Passed),
        case("b", false, Status::Skipped),
        case("a", false, Status::Failed),
        case("a", true, Status::Passed),
    ];
    tries.iter().for_each(|case| store.put_case(case).unwrap());
    store.flush(|| false).unwrap();
    assert_eq!(store.cases("c").unwrap(), [tries[3].clone(), tries[1].clone()]);
    assert_eq!(store.troubled_cases("c").unwrap(), [tries[3].clone()]);
    assert_eq!(store.cases("d").unwrap(), []);
}

fn memories_are_kept_by_topic(place: OsString) {
    let store = open(place);
    store.remember("a", "old").and(store.remember("a", "new")).unwrap();
    assert_eq!([store.recall("a").unwrap(), store.recall("b").unwrap()], [Some("new".to_owned()), None]);
}
