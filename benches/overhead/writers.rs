//! What a run costs the store, with many writers at once. Each writer has a connection of its own, as a shard has.

use std::path::Path;
use std::process::Command;
use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use history::{Campaign, Content, Filter, Location, Run, Store, Verdict};
use orchestrator_core::Trail;
use procfs::process::Process;

use crate::{campaign, output_of};

const TURN: Duration = Duration::from_secs(5);
const LOG: usize = 4 << 10;

pub fn costs(scratch: &Path) -> bool {
    // On a real disk, since both wait for theirs.
    let home = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let back = env::current_dir().unwrap();
    env::set_current_dir(&home).unwrap();
    output_of(Command::new("mongod").args("--fork --nounixsocket --dbpath . --logpath log".split(' ')));
    let server = Process::new(fs::read_to_string("mongod.lock").unwrap().trim().parse().unwrap()).unwrap();
    let (own, trail) = (Process::myself().unwrap(), usual_trail(scratch));

    let columns = ["writers", "runs/s", "waits, ms", "own CPU", "server CPU"];
    println!("\n{:28}{}", "a passing run, CPU in ms", columns.map(|title| format!("{title:>12}")).concat());
    let kinds = [
        ("SQLite", "", false),
        ("MongoDB, one by one", "mongodb://127.0.0.1/a", true),
        ("MongoDB, flat out", "mongodb://127.0.0.1/b", false),
    ];
    for ((title, prefix, is_one_by_one), writers) in
        kinds.into_iter().flat_map(|kind| [1, 8, 64].map(|writers| (kind, writers)))
    {
        let location = Location::from(std::ffi::OsString::from(format!("{prefix}{writers}")));
        let stores = Vec::from_iter((0..writers).map(|_| Store::open(&location, Duration::ZERO).unwrap()));
        let (start, began, before) = (Barrier::new(writers), Instant::now(), [&own, &server].map(cpu));
        let waits: Duration = thread::scope(|scope| {
            let threads = Vec::from_iter(
                stores.iter().map(|store| scope.spawn(|| write(store, &trail, &start, is_one_by_one))),
            );
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        let (seconds, after) = (began.elapsed().as_secs_f64(), [&own, &server].map(cpu));
        let runs = stores[0].totals(None).unwrap()[0] as f64;
        let each =
            [waits.as_secs_f64(), after[0] - before[0], after[1] - before[1]].map(|total| total * 1e3 / runs);
        println!(
            "{title:28}{writers:12}{:12.0}{}",
            runs / seconds,
            each.map(|ms| format!("{ms:12.2}")).concat()
        );
    }
    output_of(Command::new("mongod").args(["--shutdown", "--dbpath", "."]));
    env::set_current_dir(back).unwrap();
    true
}

/// As much as a passing run keeps.
fn usual_trail(scratch: &Path) -> Trail {
    let load = "cd $TMPDIR; for n in $(seq 400); do echo $n; echo $n >file-$n; done";
    campaign(scratch, &["--store", "usual", "--runs", "2", "-j", "1", "--", "sh", "-c", load]);
    let store = Store::existing(&Location::Folder(scratch.join("usual"))).unwrap();
    store.trail(store.runs(&Filter::default()).unwrap()[0].run).unwrap()
}

fn cpu(process: &Process) -> f64 {
    let stat = process.stat().unwrap();
    (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64
}

/// Returns how long a campaign would have waited.
fn write(store: &Store, trail: &Trail, start: &Barrier, is_one_by_one: bool) -> Duration {
    let (campaign, log, mut waited) = (Campaign::new(1), "x".repeat(LOG), Duration::ZERO);
    start.wait();
    let began = Instant::now();
    for attempt in (1..).take_while(|_| began.elapsed() < TURN) {
        let run = Run {
            attempt,
            seed: attempt,
            disturbed: true,
            origin: "scatter",
            verdict: &Verdict::Passed,
            signature: None,
            witness: None,
            length: Duration::ZERO,
            cpu: Duration::ZERO,
            tally: Default::default(),
            orders: 0,
            rules: &[],
            trail: Some(trail),
            files: vec![("workload.log".to_owned(), Content::Text(log.as_str().into()))],
        };
        let posted = Instant::now();
        store.add_run(&campaign, run).unwrap();
        waited += posted.elapsed();
        if is_one_by_one {
            store.flush(|| false).unwrap();
        }
    }
    store.flush(|| false).unwrap();
    waited
}
