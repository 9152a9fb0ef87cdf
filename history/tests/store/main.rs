//! One suite for both kinds of store, and what only a folder does.

mod folder;
mod suite;

use std::ffi::OsString;
use std::time::Duration;

use history::{Campaign, Content, Location, Run, Store, Verdict};

fn open(location: impl Into<OsString>) -> Store {
    Store::open(&Location::from(location.into()), Duration::ZERO).unwrap()
}

fn run(attempt: u64, verdict: &Verdict) -> Run<'_> {
    Run {
        attempt,
        seed: u64::MAX,
        disturbed: true,
        origin: "hold",
        verdict,
        signature: matches!(verdict, Verdict::Failed(_)).then(|| "$gone".to_owned()),
        witness: None,
        orders: 0,
        trail: None,
        length: Duration::ZERO,
        cpu: Duration::ZERO,
        tally: Default::default(),
        rules: &[],
        files: vec![("a.log".to_owned(), Content::Text(attempt.to_string().into()))],
    }
}

/// Of a new campaign. Returns their ids.
fn add_failures(store: &Store, runs: u64) -> Vec<i64> {
    let (campaign, verdict) = (Campaign::new(u64::MAX), Verdict::Failed("it's \"gone\"; --".to_owned()));
    (1..=runs).map(|attempt| store.add_run(&campaign, run(attempt, &verdict)).unwrap().run.unwrap()).collect()
}
