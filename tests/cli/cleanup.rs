//! Nothing is left behind, even after `kill -9` in the middle of a hold.

use std::fs;

use nix::sys::signal::Signal;
use procfs::process::{Process, all_processes};

use crate::support::{Lab, Running, children, eventually};

/// Ignores signals, leaves its session, and then does something that is held.
const STUBBORN: &str =
    "trap '' TERM HUP INT; setsid sleep 600 & ping -W 600 -c 1 127.0.0.1 & echo x >${NMZ_DATA:-data}/file";
const HOLD_ALL: [&str; 3] = [
    "when = { op = 'write' }; do = { hold = '1h' }",
    "when = { op = 'send' }; do = { hold = '1h' }",
    "when = { op = 'OP' }; do = { shell = 'touch holding' }",
];

fn state(lab: &Lab) -> [String; 2] {
    [
        fs::read_to_string("/proc/thread-self/mountinfo").unwrap(),
        lab.sh("iptables -S; ip6tables -S; ip -o link; ls -A tmp").out,
    ]
}

/// Every process of a lab has its folder in the environment. A mount or a rule cannot outlive the
/// last process of its namespace.
fn survivors(lab: &Lab) -> Vec<String> {
    let folder = lab.path("");
    let is_ours = |process: &Process| {
        process
            .environ()
            .is_ok_and(|all| all.values().any(|value| std::path::Path::new(value).starts_with(&folder)))
    };
    all_processes()
        .unwrap()
        .flatten()
        .filter(is_ours)
        .flat_map(|process| process.stat())
        .map(|stat| stat.comm)
        .collect()
}

fn descendants(process: i32) -> Vec<i32> {
    children(process).into_iter().flat_map(|child| [vec![child], descendants(child)].concat()).collect()
}

fn assert_kill_leaves_nothing(lab: &Lab, op: &str, start: impl FnOnce() -> Running) {
    lab.rules(&HOLD_ALL.map(|rule| rule.replace("OP", op)).each_ref().map(String::as_str));
    lab.write("stubborn", &format!("{STUBBORN}; wait"));
    let before = state(lab);
    let nmz = start();
    eventually("something is held", || lab.path("holding").exists());
    // A process stuck in its exit has no environment any more, so these are followed by pid.
    let family = descendants(nmz.pid());
    assert!(!family.is_empty() && !survivors(lab).is_empty());

    nmz.stop(Signal::SIGKILL).exits(-1);
    let is_gone = |pid: &i32| {
        Process::new(*pid).and_then(|process| process.stat()).map_or(true, |stat| stat.state == 'Z')
    };
    eventually("every process is gone", || family.iter().all(is_gone) && survivors(lab).is_empty());
    assert_eq!(state(lab), before);
}

#[test]
fn of_a_campaign() {
    let node = "[[node]]\nname = 'db'\ncount = 2\ncommand = 'sleep 600'\n";
    for (op, nodes, workload) in
        [("write", "", "sh stubborn"), ("send", node, "setsid sleep 600 & ping -W 600 -c 1 db2")]
    {
        let lab = Lab::new();
        assert_kill_leaves_nothing(&lab, op, || {
            // The undisturbed first run must pass.
            let scenario =
                format!("workload = 'mkdir first && exit; {workload}'\n{nodes}{}", lab.read("rules.toml"));
            lab.write("nmz.toml", &scenario);
            lab.start("nmz run -j 1 .")
        });
        lab.sh("nmz run --runs 1 -- true && sqlite3 .nmz/history.sqlite 'SELECT count(*) FROM runs'")
            .succeeds()
            .says("\n2\n");
    }
}

#[test]
fn of_an_inspector_that_runs_a_command() {
    for (wrapper, op) in
        [("nmz-fs run --dir data", "write"), ("nmz-net run", "send"), ("nmz-proc run", "threads")]
    {
        let lab = Lab::new();
        lab.sh("mkdir data").succeeds();
        assert_kill_leaves_nothing(&lab, op, || {
            lab.start(&format!("{wrapper} --rules rules.toml -- sh stubborn"))
        });
    }
}

#[test]
fn of_an_inspector_whose_command_is_held_as_it_starts() {
    let lab = Lab::new();
    lab.sh("mkdir data; cp /bin/true data").succeeds();
    let nmz = lab
        .start("env NMZ_LOG=debug nmz-fs run --delay 1h --dir data -- data/true")
        .once_it_says("open true");
    nmz.stop(Signal::SIGKILL);
    eventually("every process is gone", || survivors(&lab).is_empty());
}

#[test]
fn of_a_campaign_whose_workload_is_held_as_it_starts() {
    let lab = Lab::new();
    lab.sh("mkdir data; cp /bin/true data").succeeds();
    lab.write(
        "nmz.toml",
        "dirs = ['data']\nworkload = ['data/true']\n[[rule]]\nwhen = { op = 'open' }\ndo = { hold = '1h' }",
    );
    lab.start("env NMZ_LOG=debug nmz run -j 1 .").once_it_says("Hold(3600s)").stop(Signal::SIGKILL);
    eventually("every process is gone", || survivors(&lab).is_empty());
}

#[test]
fn of_a_mount_whichever_of_its_processes_is_killed() {
    for kill_worker in [false, true] {
        let lab = Lab::new();
        lab.sh("mkdir data mount").succeeds();
        lab.rules(&["when = { op = 'write' }; do = { shell = 'echo holding' }", HOLD_ALL[0]]);
        let before = state(&lab);
        let nmz =
            lab.start("nmz-fs mount --policy dumb --rules rules.toml data mount").once_it_says("mounted");
        let writer = lab.start("sh -c 'echo x >mount/file'");
        let nmz = nmz.once_it_says("holding");
        if kill_worker {
            lab.sh(&format!("kill -9 {}", children(nmz.pid())[0])).succeeds();
            nmz.wait().exits(2).says("ended early");
        } else {
            nmz.stop(Signal::SIGKILL);
            writer.wait().succeeds();
            assert_eq!(lab.read("data/file"), "x\n");
        }
        assert_eq!(state(&lab), before);
    }
}
