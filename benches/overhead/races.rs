//! Races between threads: how soon the zoo's are found, and what the search costs sound programs.

use std::fs;
use std::hint::spin_loop;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use serde_json::Value;

use crate::{NMZ, campaign, judge_by, median, twin};

const SEEDS: u64 = 10;
const PLAIN_RUNS: u32 = 2000;
const MOST_RUNS: u32 = 500;

/// Each racy program of the zoo, by name.
pub fn programs() -> Vec<(String, PathBuf)> {
    let zoo = Path::new(NMZ).parent().unwrap().with_file_name("zoo");
    let files = fs::read_dir(&zoo).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(files.filter_map(|file| file.strip_suffix("-fixed").map(str::to_owned)));
    names.sort();
    names.into_iter().map(|name| (name.clone(), zoo.join(name))).collect()
}

fn number(summary: &Value, key: &str) -> f64 {
    summary[key].as_f64().unwrap()
}

/// The percentage of runs that fail while `spinners` threads keep the cores busy.
fn plain_loop(program: &Path, runs: u32, spinners: usize) -> f64 {
    let is_over = AtomicBool::new(false);
    let fails = |_: &u32| {
        let mut command = Command::new("timeout");
        !command.arg("1").arg(program).stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().success()
    };
    thread::scope(|scope| {
        for _ in 0..spinners {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    spin_loop();
                }
            });
        }
        let failed = (0..runs).filter(fails).count();
        is_over.store(true, Relaxed);
        100.0 * failed as f64 / f64::from(runs)
    })
}

pub fn zoo(scratch: &Path) -> bool {
    let cores = thread::available_parallelism().unwrap().get();
    println!("\n{:12}{:>32}{:>32}", "zoo", "% of runs that fail", "auto: runs to the failure");
    let columns = ["plain", "loaded", "mild", "extreme", "found", "median", "worst", "CPU s"];
    println!("{:12}{}", "", columns.map(|title| format!("{title:>8}")).concat());
    let (mut medians, mut worst, mut plainest, mut missed) = (Vec::new(), 0.0f64, 0.0f64, 0.0);
    for (name, program) in programs() {
        let run = |options: &[&str]| {
            campaign(
                scratch,
                &[options, &["--runs", &MOST_RUNS.to_string(), "--", program.to_str().unwrap()]].concat(),
            )
        };
        let share = |policy| {
            let summary = run(&["--keep-going", "-j", "1", "--policy", policy]);
            100.0 * number(&summary, "failed") / number(&summary, "runs")
        };
        let shares = [
            plain_loop(&program, PLAIN_RUNS, 0),
            plain_loop(&program, MOST_RUNS, cores),
            share("mild"),
            share("extreme"),
        ];
        let hunts = Vec::from_iter((1..=SEEDS).map(|seed| run(&["--seed", &seed.to_string()])));
        let column = |key| Vec::from_iter(hunts.iter().map(|hunt| number(hunt, key)));
        let (found, runs): (f64, _) = (column("failed").iter().sum(), column("runs"));
        let (middle, most) = (median(runs.clone()), runs.into_iter().fold(0.0, f64::max));
        let shown = shares.map(|share| format!("{share:8.2}")).concat();
        println!("{name:12}{shown}{found:8}{middle:8}{most:8}{:8.2}", median(column("cpu_seconds")));
        medians.push(middle);
        (worst, plainest, missed) = (worst.max(most), plainest.max(shares[0]), missed + SEEDS as f64 - found);
    }
    let rows = [
        ("highest plain %", plainest, 0.5),
        ("hunts that missed", missed, 0.0),
        ("median of the medians", median(medians), 20.0),
        ("worst hunt", worst, MOST_RUNS.into()),
    ];
    let rows = rows.map(|(title, value, goal)| {
        print!("{title:28}{value:10}");
        judge_by(|goal| value <= goal, Some(goal))
    });
    rows.iter().all(|met| *met)
}

pub fn twins(scratch: &Path) -> bool {
    println!("\nthe zoo's twins");
    let scenario = scratch.join("twin.toml");
    let passed = programs().into_iter().map(|(name, program)| {
        fs::write(&scenario, format!("workload = ['{}-fixed']", program.display())).unwrap();
        twin(scratch, &name, scenario.to_str().unwrap(), PLAIN_RUNS)
    });
    passed.filter(|passed| !passed).count() == 0
}

/// Whole campaigns on threads alone, beside the same runs with nothing inspected.
pub fn sound_programs(scratch: &Path) -> bool {
    let root = env!("CARGO_MANIFEST_DIR");
    let example = |name: &str| {
        let text = fs::read_to_string(format!("{root}/examples/{name}/nmz.toml")).unwrap();
        let without_faults = Vec::from_iter(text.lines().filter(|line| !line.starts_with("faults")));
        format!("folder = '{root}/examples/{name}'\n{}", without_faults.join("\n"))
    };
    let unit_tests = format!(
        "folder = '{root}'\nworkload = '{} test --offline --workspace --exclude nmz --tests'",
        env!("CARGO")
    );
    println!(
        "\n{:28}{:>10}{:>10}{:>10}{:>10}",
        "auto on threads, s a run", "failed", "plain", "nmz", "/ plain"
    );
    let cases = [
        ("etcd", example("etcd-cluster"), 30),
        ("ZooKeeper", example("zookeeper"), 10),
        ("nmz's unit tests", unit_tests, 10),
    ];
    let rows = cases.map(|(title, scenario, runs): (_, _, u32)| {
        let [plain, traced] = ["[]", "['proc']"].map(|layers| {
            fs::write(scratch.join("nmz.toml"), format!("only = {layers}\n{scenario}")).unwrap();
            campaign(scratch, &["--keep-going", "-j", "1", "--runs", &runs.to_string(), "nmz.toml"])
        });
        let failed = f64::from(runs) - number(&traced, "passed");
        let [plain, traced] = [plain, traced].map(|summary| number(&summary, "seconds") / f64::from(runs));
        print!("{title:28}{failed:10}{plain:10.2}{traced:10.2}{:10.2}", traced / plain);
        judge_by(|goal| failed == 0.0 && traced / plain <= goal, Some(1.5))
    });
    rows.iter().all(|met| *met)
}
