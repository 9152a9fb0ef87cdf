//! What nmz costs, beside no interception and beside bindfs. `scripts/bench` runs it as root in
//! private namespaces. Arguments select sections; it exits 1 if a goal is missed.

mod api;
mod bridge;
mod files;
mod functions;
mod loads;
mod network;
mod races;
mod search;
mod store;
mod traffic;
mod writers;

use std::env;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use orchestrator_core::policy::{Allowed, Choice, Delay};
use orchestrator_core::{Detail, Event, Local, Op, Orchestrator, Remote, Scheduler, Server};
use serde_json::Value;

/// Contenders take turns, and the median of this many turns counts.
const ROUNDS: usize = 5;
const HUNTS: u64 = 20;
const NMZ: &str = env!("CARGO_BIN_EXE_nmz");

type Section = fn(&Path) -> bool;

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if be_measured(&Vec::from_iter(arguments.iter().map(String::as_str))) {
        return ExitCode::SUCCESS;
    }
    // SAFETY: no other thread exists yet. Cargo sets the variable, and it would slow every `exec`.
    unsafe { env::remove_var("LD_LIBRARY_PATH") };
    let scratch = tempfile::tempdir_in("/dev/shm").unwrap();
    let sections: [(&str, Section); 26] = [
        ("core", core),
        ("api", api::cycles),
        ("fs", files::beside_bindfs),
        ("db", files::databases),
        ("memory", files::memory),
        ("net", network::throughput),
        ("delay", network::accuracy),
        ("bridge", bridge::throughput),
        ("hosts", network::hosts),
        ("proc", threads),
        ("run", runs),
        ("hunt", hunt),
        ("zoo", races::zoo),
        ("twins", races::twins),
        ("traced", races::sound_programs),
        ("functions", functions::races),
        ("agents", functions::costs),
        ("crash", crashes),
        ("cluster", network::clusters),
        ("search", search::beside_random),
        ("strategies", search::strategies),
        ("fixed", search::twins),
        ("shrink", search::shrinking),
        ("real", search::real_programs),
        ("store", store::limits),
        ("writers", writers::costs),
    ];
    let chosen = sections
        .iter()
        .filter(|(name, _)| arguments.is_empty() || arguments.iter().any(|wanted| wanted == name));
    let missed = chosen.filter(|(_, section)| !section(scratch.path())).count();
    ExitCode::from(u8::from(missed > 0))
}

/// The sections start this program again, as a load. Returns whether that is what `arguments` ask for.
fn be_measured(arguments: &[&str]) -> bool {
    match *arguments {
        ["load", load] => println!("{}", loads::run(load)),
        ["traffic", load, host] => {
            traffic::serve();
            println!("{}", traffic::run(load, host));
        }
        ["serve"] => {
            traffic::serve();
            println!("up");
            std::thread::sleep(Duration::MAX);
        }
        ["travel", bursts, size] => {
            let times = traffic::travel_times(bursts.parse().unwrap(), size.parse().unwrap());
            times.iter().for_each(|time| println!("{}", time.as_secs_f64() * 1e3));
        }
        _ => return false,
    }
    true
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn medians<const N: usize>(contenders: [&dyn Fn() -> f64; N]) -> [f64; N] {
    let rounds: Vec<[f64; N]> = (0..ROUNDS).map(|_| contenders.map(|measure| measure())).collect();
    std::array::from_fn(|index| median(rounds.iter().map(|round| round[index]).collect()))
}

/// Runs a load in `folder`, inside the command `wrapper` if there is one.
fn measure(wrapper: &[&str], folder: &Path, load: &str) -> f64 {
    let own_path = env::current_exe().unwrap();
    let line = [wrapper, &[own_path.to_str().unwrap(), "load", load]].concat();
    output_of(Command::new(line[0]).args(&line[1..]).current_dir(folder)).trim().parse().unwrap()
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Ends a line of the table, and returns whether `value` meets the goal, if there is one.
fn judge(value: f64, goal: Option<f64>) -> bool {
    judge_by(|goal| value >= goal, goal)
}

fn judge_by(meets: impl Fn(f64) -> bool, goal: Option<f64>) -> bool {
    let met = goal.is_none_or(meets);
    println!(
        "{}",
        goal.map_or(String::new(), |goal| format!("   goal {goal}: {}", if met { "met" } else { "MISSED" }))
    );
    met
}

fn core(scratch: &Path) -> bool {
    const BATCH: usize = 1000;
    let paths: Vec<String> = (0..BATCH).map(|number| format!("member/wal/segment-{number}.wal")).collect();
    let events = paths.iter().map(|path| Event {
        node: "db1",
        op: Op::Write,
        target: path,
        detail: Detail::File { path, offset: 0, length: 1, caller: "etcd", thread: 1 },
    });
    let events: Vec<Event> = events.collect();
    let scheduler = |policy: Choice| Scheduler::new(1, policy.build(Allowed::default()), Vec::new());
    let alone = |policy| {
        let (mut scheduler, mut now) = (scheduler(policy), Duration::ZERO);
        loads::rate(|_| {
            for event in &events {
                now += Duration::from_micros(10);
                std::hint::black_box(scheduler.decide(event, now));
                while scheduler.pop_due(now).is_some() {}
            }
        })
    };
    let through = |orchestrator: &dyn Orchestrator| {
        let (answer, answers) = crossbeam_channel::unbounded();
        loads::rate(|_| {
            for event in &events {
                let answer = answer.clone();
                orchestrator.submit(event).then(move |outcome| answer.send(outcome).unwrap());
            }
            answers.iter().take(BATCH).for_each(drop);
        })
    };
    let (local, socket) = (Arc::new(Local::start(scheduler(Choice::Dumb), drop)), scratch.join("socket"));
    let _server = Server::start(&socket, local.clone()).unwrap();
    let remote = Remote::connect(&socket).unwrap();

    let random = Choice::Random { delay: Delay::DEFAULT, fault_rate: 0.0 };
    let rates = medians([
        &|| alone(Choice::Dumb),
        &|| alone(Choice::Auto),
        &|| alone(random),
        &|| through(&*local),
        &|| through(&remote),
    ]);
    let names =
        ["alone, dumb", "alone, auto", "alone, random", "with lock and clock, dumb", "over the socket, dumb"];
    println!("\n{:28}{:>10}", "core, million events/s", "nmz");
    let rows = names.into_iter().zip(rates).map(|(name, batches)| {
        let millions = batches * BATCH as f64 / 1e6;
        print!("{name:28}{millions:10.2}");
        judge(millions, (name == "alone, dumb").then_some(3.0))
    });
    rows.filter(|met| !met).count() == 0
}

fn beside_native(title: &str, wrapper: &[&str], folder: &Path, loads: &[(&str, Option<f64>)]) -> bool {
    println!("\n{title:28}{:>10}{:>10}{:>10}", "native", "nmz", "/ native");
    let rows = loads.iter().map(|(load, goal)| {
        let [native, nmz] = medians([&|| measure(&[], folder, load), &|| measure(wrapper, folder, load)]);
        print!("{load:28}{native:10.0}{nmz:10.0}{:10.2}", nmz / native);
        judge(nmz / native, *goal)
    });
    rows.filter(|met| !met).count() == 0
}

fn threads(scratch: &Path) -> bool {
    let loads = [("lock, 8 threads", None), ("lock, 8 of 500 threads", None)];
    beside_native(
        "threads (mild), per second",
        &[env!("CARGO_BIN_EXE_nmz-proc"), "run", "--policy", "mild", "--"],
        scratch,
        &loads,
    )
}

fn campaign(folder: &Path, arguments: &[&str]) -> Value {
    let output =
        Command::new(NMZ).args(["run", "--json"]).args(arguments).current_dir(folder).output().unwrap();
    assert_ne!(output.status.code(), Some(2), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn runs(scratch: &Path) -> bool {
    const RUNS: u32 = 200;
    let plain = || (0..RUNS).for_each(|_| assert!(Command::new("true").status().unwrap().success()));
    let arguments = ["--runs", &RUNS.to_string(), "-j", "1", "--policy", "dumb", "--", "true"];
    let nmz = || drop(campaign(scratch, &arguments));
    let started = Instant::now();
    let rows: [(&str, &dyn Fn() -> Duration, _); 2] =
        [("wall time", &|| started.elapsed(), Some(6.0)), ("CPU time", &cpu_time, None)];
    println!("\n{:28}{:>10}{:>10}{:>10}", "one run of `true`, ms", "plain", "nmz", "/ plain");
    let rows = rows.map(|(name, clock, goal)| {
        let each = |work: &dyn Fn()| {
            let before = clock();
            work();
            ((clock() - before) / RUNS).as_secs_f64() * 1e3
        };
        let [plain, nmz] = medians([&|| each(&plain), &|| each(&nmz)]);
        print!("{name:28}{plain:10.2}{nmz:10.2}{:10.1}", nmz / plain);
        judge_by(|goal| nmz / plain <= goal, goal)
    });
    rows.iter().all(|met| *met)
}

/// Of this process and the children that it has waited for.
fn cpu_time() -> Duration {
    let usages = [UsageWho::RUSAGE_SELF, UsageWho::RUSAGE_CHILDREN].map(|who| getrusage(who).unwrap());
    let micros = usages.map(|usage| (usage.user_time() + usage.system_time()).num_microseconds() as u64);
    Duration::from_micros(micros.iter().sum())
}

fn hunt(scratch: &Path) -> bool {
    let program = Path::new(NMZ).with_file_name("examples/stale-cache");
    println!("\n{:28}{:>10}{:>10}{:>10}{:>10}", "stale-cache, 20 seeds", "found", "median", "worst", "CPU s");
    let policies: [&[&str]; 3] = [&["--policy", "auto"], &["--delay", "0ms..5ms"], &["--delay", "0ms..30ms"]];
    for policy in policies {
        hunts(scratch, &policy.join(" "), &[policy, &["--", program.to_str().unwrap()]].concat());
        println!();
    }
    let started = Instant::now();
    let plain =
        || Command::new(&program).env("TMPDIR", scratch).stderr(Stdio::null()).status().unwrap().success();
    let failed = (0..1000).filter(|_| !plain()).count();
    println!("plain loop: {failed} of 1000 runs failed in {:.0} s", started.elapsed().as_secs_f64());
    true
}

fn crashes(scratch: &Path) -> bool {
    let scenario = |name: &str| {
        format!("{}/examples/{}.toml", env!("CARGO_MANIFEST_DIR"), name.replace('/', "-power-loss/"))
    };
    let cases = [
        ("sqlite/wal-normal", Some(("sqlite/wal-full", 300))),
        ("sqlite/rollback-full", Some(("sqlite/rollback-extra", 300))),
        ("redis/everysec", Some(("redis/always", 300))),
        ("redis/acl-save", None),
        ("postgres/fsync-off", Some(("postgres/defaults", 50))),
    ];
    println!("\n{:28}{:>10}{:>10}{:>10}{:>10}", "power loss, 20 seeds", "found", "median", "worst", "CPU s");
    let rows = cases.map(|(case, twin)| {
        let found = hunts(scratch, case, &["--runs", "20", &scenario(case)]);
        judge(found, Some(HUNTS as f64))
            & twin.is_none_or(|(name, runs)| self::twin(scratch, name, &scenario(name), runs))
    });
    rows.iter().all(|met| *met)
}

/// Returns whether a scenario that has no bug passes all its runs.
fn twin(scratch: &Path, title: &str, scenario: &str, runs: u32) -> bool {
    let summary = campaign(scratch, &["--keep-going", "--runs", &runs.to_string(), scenario]);
    let [passed, seconds] = ["passed", "seconds"].map(|key| summary[key].as_f64().unwrap());
    print!("  {title}: {passed} of {} runs passed in {seconds:.0} s", summary["runs"]);
    judge(passed, Some(runs.into()))
}

/// Starts a line of the table, and returns how many of the campaigns found a failure.
fn hunts(scratch: &Path, title: &str, arguments: &[&str]) -> f64 {
    let hunt = |seed: u64| campaign(scratch, &[&["--seed", &seed.to_string()], arguments].concat());
    let hunts: Vec<Value> = (1..=HUNTS).map(hunt).collect();
    let column = |key: &str| hunts.iter().map(|hunt| hunt[key].as_f64().unwrap()).collect::<Vec<_>>();
    let (found, worst) =
        (column("failed").iter().sum::<f64>(), column("runs").into_iter().fold(0.0, f64::max));
    print!(
        "{title:28}{found:10}{:10}{worst:10}{:10.2}",
        median(column("runs")),
        median(column("cpu_seconds"))
    );
    found
}
