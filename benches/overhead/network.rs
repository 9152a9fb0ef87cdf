//! The sections on packets and clusters.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use orchestrator_core::policy::Dumb;
use orchestrator_core::{Action, Detail, Event, Local, Op, Orchestrator, Rule, Scheduler, Trigger};

use crate::{HUNTS, campaign, hunts, judge, median, medians, output_of};

const NMZ_NET: &str = env!("CARGO_BIN_EXE_nmz-net");

fn own_path() -> String {
    env::current_exe().unwrap().display().to_string()
}

/// Native is the same namespaces and routes without the queue. The inspected run is a campaign's first,
/// which records every event.
pub fn throughput(scratch: &Path) -> bool {
    let loads = [
        ("round trips, MTU 1500", Some(1.0)),
        ("round trips, MTU 65535", Some(1.0)),
        ("128 KiB writes, MTU 1500", Some(0.6)),
        ("128 KiB writes, MTU 65535", Some(0.6)),
        ("round trips, 8 connections", None),
        ("round trips, 1,000 connections", None),
        ("new connections", None),
        ("UDP round trips", None),
        ("UDP round trips, 100 at once", None),
    ];
    let program = own_path();
    let server =
        format!("[[node]]\nname = 'server'\ncommand = 'exec {program} serve'\nready = {{ log = 'up' }}");
    let mut met = true;
    for (title, host, nodes) in [("loopback", "127.0.0.1", ""), ("between hosts", "server", &server)] {
        println!("\n{:32}{:>10}{:>10}{:>10}", format!("{title}, per second"), "native", "nmz", "/ native");
        for (load, goal) in loads {
            let scenario = format!("workload = \"{program} traffic '{load}' {host} >rate\"\n{nodes}");
            fs::write(scratch.join("nmz.toml"), scenario).unwrap();
            let measure = |layers| {
                campaign(scratch, &["--runs", "1", "--only", layers, "."]);
                fs::read_to_string(scratch.join("rate")).unwrap().trim().parse::<f64>().unwrap()
            };
            let [native, nmz] = medians([&|| measure("fs"), &|| measure("fs,net")]);
            print!("{load:32}{native:10.0}{nmz:10.0}{:10.2}", nmz / native);
            met &= judge(nmz / native, goal);
        }
    }
    met
}

/// In milliseconds, sorted.
fn travel_times(scratch: &Path, hold: f64, bursts: usize, size: usize) -> Vec<f64> {
    let rule = format!("[[rule]]\nwhen = {{ op = 'send' }}\ndo = {{ hold = '{hold}ms' }}");
    fs::write(scratch.join("rules.toml"), rule).unwrap();
    let mut command = Command::new(NMZ_NET);
    command.args(["run", "--policy", "dumb", "--rules", "rules.toml", "--", &own_path(), "travel"]);
    let output =
        output_of(command.args([bursts, size].map(|number| number.to_string())).current_dir(scratch));
    let mut times: Vec<f64> = output.lines().map(|line| line.parse().unwrap()).collect();
    times.sort_by(f64::total_cmp);
    times
}

fn at_most(value: f64, limit: f64) -> bool {
    println!("   goal {limit}: {}", if value <= limit { "met" } else { "MISSED" });
    value <= limit
}

/// How long after its deadline each of so many holds is released, in milliseconds and sorted.
fn release_lateness(hold: f64, holds: usize) -> Vec<f64> {
    let rule = Rule::new(Trigger::default(), Action::Hold(Duration::from_secs_f64(hold / 1e3)));
    let core = Local::start(Scheduler::new(1, Box::new(Dumb), vec![rule]), drop);
    let event = Event {
        node: "",
        op: Op::Call,
        target: "",
        detail: Detail::Function { thread: "", text: "", is_alone: false },
    };
    let once = |_| {
        let ((tell, told), submitted) = (crossbeam_channel::bounded(1), Instant::now());
        core.submit(&event).then(move |_| tell.send(submitted.elapsed()).unwrap());
        told.recv().unwrap().as_secs_f64() * 1e3 - hold
    };
    let mut late: Vec<f64> = (0..holds).map(once).collect();
    late.sort_by(f64::total_cmp);
    late
}

/// A release is timed in the core. An arrival is timed from the program's write to its read, so it
/// includes waking the inspector and then the program.
pub fn accuracy(scratch: &Path) -> bool {
    let burst = travel_times(scratch, 100.0, 5, 100);
    let (first, last) = (burst[0], burst[burst.len() - 1]);
    print!("\n5 times 100 TCP messages, each held 100 ms, arrive after {first:.1} to {last:.1} ms");
    let mut met = at_most(last, 110.0) && first >= 100.0;

    println!("{:32}{:>10}{:>10}{:>10}{:>10}", "lateness, µs", "least", "median", "p99", "most");
    for (hold, holds) in [(1.0, 3000), (10.0, 1000), (100.0, 100), (1000.0, 5), (5000.0, 3)] {
        let arrivals = travel_times(scratch, hold, holds, 1).iter().map(|time| time - hold).collect();
        for (what, late) in [("releases", release_lateness(hold, holds)), ("arrivals", arrivals)] {
            let [least, middle, p99, most] =
                [0, 50, 99, 100].map(|percent| late[(holds - 1) * percent / 100] * 1e3);
            print!(
                "{:32}{least:10.0}{middle:10.0}{p99:10.0}{most:10.0}",
                format!("{holds} {what} after {hold} ms")
            );
            met &= at_most(p99, 300.0) && least >= 0.0;
        }
    }
    met
}

/// From the start of `nmz run` until the workload starts, and a whole run.
pub fn hosts(scratch: &Path) -> bool {
    println!("\n{:28}{:>10}{:>10}", "idle nodes, ms", "ready", "whole run");
    let rows = [3, 25].map(|count| {
        let nodes = format!("[[node]]\nname = 'n'\ncount = {count}\ncommand = 'exec sleep 60'");
        fs::write(scratch.join("nmz.toml"), format!("workload = 'date +%s.%N >started'\n{nodes}")).unwrap();
        let ready = |_| {
            let began = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
            campaign(scratch, &["--runs", "1", "."]);
            fs::read_to_string(scratch.join("started")).unwrap().trim().parse::<f64>().unwrap() - began
        };
        let ready = median((0..21).map(ready).collect()) * 1e3;
        let seconds =
            campaign(scratch, &["--runs", "20", "-j", "1", "--policy", "dumb", "."])["seconds"].as_f64();
        print!("{count:<28}{ready:10.1}{:10.1}", seconds.unwrap() * 1e3 / 20.0);
        if count == 3 { at_most(ready, 30.0) } else { judge(ready, None) }
    });
    rows.iter().all(|met| *met)
}

pub fn clusters(scratch: &Path) -> bool {
    let scenario = |name: &str| format!("{}/examples/{name}", env!("CARGO_MANIFEST_DIR"));
    println!("\n{:28}{:>10}{:>10}{:>10}{:>10}", "clusters, 20 seeds", "found", "median", "worst", "CPU s");
    let found =
        [("Redis Sentinel", "redis-sentinel"), ("etcd, serializable", "etcd-registers/serializable.toml")]
            .map(|(title, case)| {
                judge(hunts(scratch, title, &["--runs", "10", &scenario(case)]), Some(HUNTS as f64))
            });
    let clean = [("etcd-registers/linearizable.toml", 100), ("zookeeper", 30), ("nats-jetstream", 30)];
    let passed = clean.map(|(case, runs)| crate::twin(scratch, case, &scenario(case), runs));
    found.iter().chain(&passed).all(|met| *met)
}
