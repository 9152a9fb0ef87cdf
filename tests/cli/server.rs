//! The history on a real MongoDB, and a job array on a real Slurm.

use nix::sys::signal::Signal;

use crate::shards::{distinct, runs};
use crate::support::{Lab, Running, eventually};

const STORE: &str = "--store mongodb://127.0.0.1/test";

fn mongod(lab: &Lab) -> Running {
    lab.sh("mkdir -p data").succeeds();
    lab.start("mongod --dbpath data --nounixsocket").once_it_says("Waiting for connections")
}

#[test]
fn every_command_works_from_a_server_and_none_shows_the_password() {
    let lab = Lab::new();
    let _server = mongod(&lab);
    lab.write("expected.txt", "first\nsecond");
    lab.write(
        "nmz.toml",
        "workload = 'env >seen; cd $NMZ_DATA; (mkdir a; echo first) & sleep 0.1; echo second; wait'",
    );
    let nmz = |line: &str| {
        let ended =
            lab.sh(&format!("NMZ_LOG=debug NMZ_STORE='mongodb://127.0.0.1/test?appName=hunter2' nmz {line}"));
        assert!(!(ended.out.clone() + &ended.err).contains("hunter2"), "{line}");
        ended
    };
    let found = nmz("run --json --pcap --only fs,net --seed 1 .").exits(1).json();
    let run = found["failures"][0]["run"].as_str().unwrap();
    lab.sh("rm -r .nmz").succeeds();
    nmz("list").succeeds().says("1 failed");
    nmz(&format!("show {run} --events")).succeeds().says("mkdir of a").says("out of order");
    nmz(&format!("replay {run}")).exits(1);
    nmz(&format!("shrink {run} --runs 3")).succeeds().says("stored as run");
    nmz("report").succeeds();
    nmz("prune --keep 0").succeeds();
    nmz("list").says(": 0 passed");
    nmz("run --help").succeeds();
    lab.sh("grep -ra hunter2 .nmz seen nmz-report.html").exits(1);

    nmz("show mongodb://me:hunter2@127.0.0.1").exits(2).says("goes after --store");
    nmz("run --store mongodb:/me:hunter2@127.0.0.1 -- true").exits(2).says("expected mongodb://");
    let refusals = [
        ("me:hunter2@127.0.0.1/test", "cannot open the store mongodb://127.0.0.1/test"),
        ("me:hunter2/x@127.0.0.1", "%2F"),
        ("me:hunter2:x@127.0.0.1", "%3A"),
        (
            "me:hunter2@127.0.0.1:1/?serverSelectionTimeoutMS=50",
            "does not answer: I/O error: Connection refused",
        ),
        ("127.0.0.1/tset", "holds no history"),
    ];
    for (url, words) in refusals {
        nmz(&format!("list --store 'mongodb://{url}'")).exits(2).says(words);
    }
}

#[test]
fn runs_wait_for_a_server_that_is_away_and_arrive_once() {
    let lab = Lab::new();
    let server = mongod(&lab);
    let command = "sh -c 'echo >>made; ! rmdir bug 2>/dev/null'";
    let url = "'mongodb://127.0.0.1/test?serverSelectionTimeoutMS=200'";
    let campaign = lab.start(&format!("nmz run -j 1 --for 10m --store {url} -- {command}"));
    eventually("some runs have arrived", || runs(&lab, STORE).len() > 3);
    server.stop(Signal::SIGKILL);
    let campaign = campaign.once_it_says("runs wait in .nmz/waiting");
    lab.sh("mkdir bug").succeeds();
    let ended = campaign.wait().exits(1).says("attempt ").says("runs still wait");
    let file = ended.out.split("nmz replay ").nth(1).unwrap().lines().next().unwrap();
    assert!(lab.read(file).contains("signature"));

    let _server = mongod(&lab);
    // As if the process had been killed between the server's answer and deleting them.
    lab.sh(&format!("cp -r .nmz/waiting again && nmz list {STORE} && cp -r again/* .nmz/waiting")).succeeds();
    let (all, made) = (runs(&lab, STORE), lab.read("made").len());
    assert_eq!((all.len(), distinct(&all, "attempt")), (made, made));
    assert_eq!(lab.sh("find .nmz/waiting -type f").out, "");
}

#[test]
fn a_job_array_loses_no_run_to_a_killed_task_and_a_killed_database() {
    let lab = Lab::new();
    let root = env!("CARGO_MANIFEST_DIR");
    lab.sh(&format!("{root}/scripts/servers timeout 150 {root}/tests/data/job-array.sh")).succeeds();
    let all = serde_json::from_str::<serde_json::Value>(&lab.read("runs.json")).unwrap()["runs"].take();
    let all = all.as_array().unwrap();
    assert_eq!(
        (all.len(), distinct(all, "seed"), distinct(all, "shard"), distinct(all, "campaign")),
        (60, 60, 2, 3)
    );
    assert!(lab.read("slurm-2_1.out").contains("runs before"), "{}", lab.read("slurm-2_1.out"));
    assert!(lab.read("slurm-2_2.out").contains("the store is back"), "{}", lab.read("slurm-2_2.out"));
    assert_eq!(lab.read("nmz-report.html").matches(r#"{"runs":30,"#).count(), 2);
    assert_eq!(lab.read("results.xml").matches("30 of 30 runs passed").count(), 2);
}
