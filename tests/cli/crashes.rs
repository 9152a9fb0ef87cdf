//! The search for crash points, and what becomes of commands and nodes that are crashed.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::campaigns::run_scenario;
use crate::support::{Ended, Lab};

/// Runs `script` and `check` in the inspected folder. $ACK is a file outside it.
fn search(lab: &Lab, options: &str, script: &str, check: &str) -> Ended {
    for (name, text) in [("script.sh", script), ("check.sh", check)] {
        lab.write(name, &format!("LAB=$PWD ACK=$NMZ_WORKING_DIR/ack; cd $NMZ_DATA\n{text}\n"));
    }
    lab.sh(&format!("nmz run --json {options} --check 'sh check.sh' -- sh script.sh"))
}

const OLD: &str = "echo old >f; sync f .";
const OLD_OR_NEW: &str = r#"[ ! -e f ] && [ ! -e $ACK ] || case $(cat f)$(cat $ACK) in "" ) [ ! -e seen ];; old|new|newyes) ;; *) false;; esac"#;

#[test]
fn each_missing_sync_of_an_atomic_replace_is_found_and_the_complete_one_passes() {
    let lab = Lab::new();
    let replace = |sync_file: &str, sync_folder: &str| {
        let script = format!(
            "{OLD}; touch seen; sync seen; echo new >t; {sync_file}; mv t f; {sync_folder}; echo yes >$ACK"
        );
        search(&lab, "--faults power-loss", &script, OLD_OR_NEW)
    };
    let failure = |ended: Ended| ended.exits(1).json()["failures"][0].clone();

    let unsynced_folder = failure(replace("sync t", ":"));
    let lost = &unsynced_folder["lost"][0];
    assert_eq!([&lost["op"], &lost["from"], &lost["path"], &lost["writer"]], ["rename", "t", "f", "mv"]);
    lab.sh(&format!("nmz replay --runs 5 {}", unsynced_folder["file"])).exits(1).says("0 passed, 5 failed");

    let unsynced_file = failure(replace(":", "sync ."));
    assert_eq!(unsynced_file["lost"][0]["bytes"], json!([0, 4]));
    assert!([unsynced_folder, unsynced_file].iter().all(|failure| failure["attempt"].as_u64() <= Some(10)));
    assert_eq!(replace("sync t", "sync .").succeeds().says("stopped here").json()["exhausted"], true);
}

#[test]
fn no_state_is_tried_twice_and_none_is_left_out() {
    let lab = Lab::new();
    let script = "printf 1 >a; sync a; printf 2 >>a; printf 3 >b";
    let tried = |fault: &str| -> Vec<String> {
        search(
            &lab,
            &format!("-j 1 --faults {fault}"),
            script,
            "echo $(for f in $(ls); do echo $f=$(tr '\\0' _ <$f); done) >>$LAB/states",
        )
        .succeeds();
        let mut states: Vec<String> =
            lab.sh("tail -n +2 states; rm states").out.lines().map(str::to_owned).collect();
        states.sort();
        states
    };
    assert_eq!(tried("kill"), ["", "a=", "a=1", "a=12", "a=12 b=", "a=12 b=3"]);
    let after_a_cut = tried("power-loss");
    assert_eq!(after_a_cut.len(), after_a_cut.iter().collect::<BTreeSet<_>>().len(), "{after_a_cut:?}");
    let with_b = ["a=1", "a=12", "a=1_"]
        .into_iter()
        .flat_map(|a| ["", " b=", " b=3", " b=_"].map(|b| format!("{a}{b}")));
    let expected: BTreeSet<String> = with_b.chain(["".into(), "a=".into()]).collect();
    assert_eq!(after_a_cut.into_iter().collect::<BTreeSet<_>>(), expected);
}

#[test]
fn every_way_to_sync_counts() {
    let lab = Lab::new();
    for write in [
        "echo x >f; sync",
        "echo x >f; sync --file-system f",
        "echo x >f; sync --data f",
        "echo x | dd of=f oflag=dsync status=none",
        "echo x | dd of=f oflag=sync status=none",
    ] {
        search(&lab, "--faults power-loss", &format!("{write}; touch $ACK"), "[ ! -e $ACK ] || grep -q x f")
            .succeeds();
    }
    search(&lab, "--faults power-loss", "echo x >f; touch $ACK", "[ ! -e $ACK ] || grep -q x f").exits(1);
    search(&lab, "--faults power-loss", "echo x >f; touch $ACK; sync", "[ ! -e $ACK ] || grep -q x f")
        .exits(1)
        .says("main's 1st sync");
    search(&lab, "--faults kill", "echo x >f; touch $ACK", "[ ! -e $ACK ] || grep -q x f").succeeds();
}

#[test]
fn one_missing_sync_among_thousands_is_found_at_once() {
    let lab = Lab::new();
    let program = "use IO::Handle; open F, '>log'; F->sync;
        for (1..1500) { syswrite F, qq($_\n); F->sync if $_ != 1400; open A, qq(>$ARGV[0]); syswrite A, $_ }";
    lab.write("log.pl", program);
    search(
        &lab,
        "--faults power-loss --runs 8",
        "perl $LAB/log.pl $ACK",
        "[ ! -s $ACK ] || grep -qx $(cat $ACK) log",
    )
    .exits(1)
    .says("1401st fsync");
}

#[test]
fn only_the_posix_model_loses_the_name_of_a_synced_file() {
    let lab = Lab::new();
    let with = |options| search(&lab, options, "echo x >f; sync f; touch $ACK", "[ ! -e $ACK ] || [ -s f ]");
    with("--faults power-loss").succeeds();
    with("--faults power-loss --disk-model posix").exits(1).says("create f, by sh");
}

#[test]
fn a_script_cannot_acknowledge_what_its_killed_child_never_did() {
    let lab = Lab::new();
    let script = "for n in $(seq 30); do (echo $n | cat >>log); echo $n >$ACK; done";
    let ended = search(&lab, "--faults kill", script, "[ ! -s $ACK ] || grep -qx $(cat $ACK) log").succeeds();
    assert!(ended.json()["passed"].as_u64() > Some(30));
}

#[test]
fn a_command_may_give_up_on_an_io_error_but_not_ignore_it() {
    let lab = Lab::new();
    let with = |script| search(&lab, "--faults io-error", script, "[ ! -e $ACK ] || [ $(cat f) = whole ]");
    with("echo whole >f && sync f && touch $ACK").succeeds().says("stopped here");
    with("echo whole >f && { sync f || sync f; } && touch $ACK")
        .exits(1)
        .says("fail main's 1st fsync of f with");
}

#[test]
fn the_original_of_a_copied_folder_is_durable_and_never_changes() {
    let lab = Lab::new();
    lab.sh("mkdir state; echo old >state/f").succeeds();
    let run = "nmz run --faults power-loss --dir state --check 'grep -q . state/f' -- sh -c";
    lab.sh(&format!("{run} 'echo new >>state/f'")).succeeds();
    lab.sh(&format!("{run} 'echo new >state/f'")).exits(1).says("write state/f, bytes 0..4");
    assert_eq!(lab.read("state/f"), "old\n");

    let text = "faults = ['power-loss']\ndirs = ['state']\nworkload = 'echo new >>state/f'\ncheck = 'grep new state/f'
        [[node]]\nname = 'db'\ncommand = 'sleep 600'";
    run_scenario(&lab, "", text).exits(1).says("db: 1 change lost");
    run_scenario(&lab, "", &format!("{text}\ncount = 2")).exits(2).says("keep each node's data in $NMZ_DATA");
}

#[test]
fn a_node_is_killed_with_its_children_and_comes_back_before_the_check() {
    let lab = Lab::new();
    let text = r#"
        workload = "nmz ctl status db2 && nmz ctl sync db1 && nmz ctl power-loss db1 db2 && nmz ctl kill db3"
        check = "cd $NMZ_WORKING_DIR; cat db1 db2 db3 | xargs >$NMZ_MATERIALS_DIR/starts; [ $(grep -lx sleep /proc/*/comm | wc -l) = 3 ]"
        boot_faults = true
        [[node]]
        name = "db"
        count = 3
        init = "echo init >$NMZ_DATA/log"
        command = "setsid sleep 600 & echo start >>$NMZ_DATA/log; wc -l <$NMZ_DATA/log >$NMZ_WORKING_DIR/$NMZ_NODE; until [ $(cat /proc/$!/comm) = sleep ]; do :; done; echo up; wait"
        ready = { log = "up" }"#;
    run_scenario(&lab, "--runs 1", text).succeeds();
    assert_eq!(lab.read("starts"), "3 2 3\n");
    assert!(
        lab.read(".nmz/runs/1/workload.log")
            .starts_with("db2: running\ndb2: 1 change unsynced:\n  write log, bytes 5..11, by sh")
    );
    assert_eq!(lab.read(".nmz/runs/1/db2.log"), "up\n[nmz: restarted after a power cut]\nup\n");
}

#[test]
fn a_node_that_a_torn_first_write_keeps_from_starting_fails_only_with_boot_faults() {
    let lab = Lab::new();
    let text = r#"
        faults = ["power-loss"]
        workload = "true"
        [[node]]
        name = "db"
        command = """cd $NMZ_DATA
            [ -s f ] || head -c 16384 /dev/zero | dd of=f bs=16k iflag=fullblock conv=fsync status=none
            [ $(wc -c <f) = 16384 ] && echo up && exec sleep 600"""
        ready = { log = "up" }"#;
    run_scenario(&lab, "--runs 20", text).succeeds();
    run_scenario(&lab, "--runs 20", &format!("boot_faults = true\n{text}"))
        .exits(1)
        .says("db exited 1 after a power cut")
        .says("write f, bytes ");
}

#[test]
fn a_node_that_is_slow_to_give_up_on_an_io_error_is_checked_once_it_is_back() {
    let lab = Lab::new();
    let text = r#"
        faults = ["io-error"]
        setup = "mkfifo $NMZ_WORKING_DIR/request $NMZ_WORKING_DIR/answer; touch $NMZ_WORKING_DIR/set-up"
        workload = "cd $NMZ_WORKING_DIR; echo >request; cat answer"
        check = "cd $NMZ_WORKING_DIR; [ ! -e closing ] || { touch checked; false; }"
        [[node]]
        name = "db"
        command = """cd $NMZ_WORKING_DIR; rm -f closing; echo up; until [ -e set-up ]; do sleep 0.01; done
            cat request; echo x >$NMZ_DATA/f || touch closing; echo >answer
            until [ -e checked ]; do sleep 0.01; done; exit 1"""
        ready = { log = "up" }
        [[rule]]
        when = { op = "write" }
        do = "io-error""#;
    lab.write("nmz.toml", text);
    lab.sh("nmz replay nmz.toml --runs 1").succeeds();
    assert!(lab.read(".nmz/runs/1/db.log").contains("restarted after it gave up on an I/O error"));
}

#[test]
fn a_server_gets_its_port_back_after_a_power_cut() {
    let lab = Lab::new();
    // It closes first and does not set SO_REUSEADDR, so its port would be in TIME_WAIT.
    let text = r#"
        faults = ["power-loss"]
        workload = "perl -MIO::Socket -e 'readline IO::Socket::INET->new(q(db:7000))' && nmz ctl power-loss"
        [[node]]
        name = "db"
        command = """perl -MIO::Socket -e '$| = 1; $s = IO::Socket::INET->new(LocalPort => 7000, Listen => 1) or die $!;
            print "up\\n"; close $s->accept while 1'"""
        ready = { log = "up" }"#;
    run_scenario(&lab, "--runs 1", text).succeeds();
    assert!(lab.read(".nmz/runs/1/db.log").ends_with("power cut]\nup\n"));
}

#[test]
fn crashes_that_could_not_be_judged_are_refused() {
    let lab = Lab::new();
    lab.sh("nmz run --faults power-loss -- true").exits(2).says("add --check");
    lab.sh("nmz run --faults power-loss --check true --only net -- true").exits(2).says("add fs");
    lab.rules(&["when = { op = 'write' }; do = 'kill'"]);
    lab.sh("mkdir d; nmz-fs mount --rules rules.toml d d").exits(2).says("this rule needs `nmz run`");
    lab.sh("nmz ctl status").exits(2).says("name the mount point");
    lab.sh("nmz ctl status d").exits(2).says("no nmz-fs");
    lab.sh("nmz ctl power-loss --keep shredded d").exits(2).says("expected one of: none, all");
    lab.sh("nmz run -- nmz ctl power-loss db9").exits(2).says("no node `db9`; there are: main");
}

fn example(lab: &Lab, name: &str, runs: u64) -> (i32, Value) {
    let ended = lab.sh(&format!("nmz run --json --seed 1 --runs {runs} $EXAMPLES/{name}.toml"));
    assert_ne!(ended.code, 2, "{name}: {}", ended.err);
    (ended.code, ended.json())
}

#[track_caller]
fn fails_and_its_twin_passes(unsafe_case: &str, twin: &str, runs: u64, lost_path: &str) {
    let lab = Lab::new();
    let (code, summary) = example(&lab, unsafe_case, 20);
    assert!(code == 1 && summary["failures"][0]["lost"].to_string().contains(lost_path), "{summary}");
    let (code, summary) = example(&lab, twin, runs);
    assert!(code == 0 && summary["passed"] == runs, "{summary}");
}

#[test]
fn sqlite_loses_commits_only_where_its_settings_allow() {
    fails_and_its_twin_passes("sqlite-power-loss/wal-normal", "sqlite-power-loss/wal-full", 60, "db-wal");
    fails_and_its_twin_passes(
        "sqlite-power-loss/rollback-full",
        "sqlite-power-loss/rollback-extra",
        60,
        "db-journal",
    );
}

#[test]
fn redis_loses_writes_only_where_its_settings_allow() {
    fails_and_its_twin_passes("redis-power-loss/everysec", "redis-power-loss/always", 20, "incr.aof");
}

#[test]
fn postgresql_loses_commits_only_where_its_settings_allow() {
    fails_and_its_twin_passes("postgres-power-loss/fsync-off", "postgres-power-loss/defaults", 4, "pg_wal");
}
