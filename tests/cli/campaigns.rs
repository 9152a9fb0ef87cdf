//! `nmz run` and `nmz replay`.

use nix::sys::signal::Signal;

use crate::support::{Ended, Lab, NOBODY, children, eventually};

/// Passes in its first run, and then runs `script`.
fn after_first(script: &str) -> String {
    format!("mkdir first 2>/dev/null && exit; {script}")
}

pub fn run_scenario(lab: &Lab, options: &str, scenario: &str) -> Ended {
    lab.write("nmz.toml", scenario);
    lab.sh(&format!("nmz run {options} ."))
}

#[test]
fn an_ordering_bug_is_found_and_replays_without_the_store() {
    let lab = Lab::new();
    let found = lab.sh("nmz run --json --seed 1 --runs 300 -- stale-cache").exits(1).says("still serves 10");
    let (summary, failure) = (found.json(), found.json()["failures"][0].clone());
    assert_eq!(
        (&summary["failed"], &summary["errors"], &summary["runs"]),
        (&1.into(), &0.into(), &failure["attempt"])
    );
    assert_eq!(failure["reason"], "workload exited 1");
    let run = failure["run"].as_str().unwrap();
    assert!(lab.read(&format!(".nmz/runs/{run}/workload.log")).contains("still serves"));
    assert!(found.err.contains(". hold "), "{}", found.err);

    lab.sh(&format!("nmz replay {run}")).exits(1).says("still serves 10");
    lab.sh(&format!("mv {} kept.toml && rm -r .nmz && cd tmp && nmz replay ../kept.toml", failure["file"]))
        .exits(1);
}

#[test]
fn the_fixed_program_is_not_blamed() {
    let lab = Lab::new();
    let summary = lab.sh("nmz run --json --runs 40 -- stale-cache --fixed").succeeds().json();
    assert_eq!((&summary["runs"], &summary["passed"]), (&40.into(), &40.into()));
    let history = lab.sh("sqlite3 .nmz/history.sqlite \"SELECT count(*), min(disturbed), max(disturbed) FROM runs WHERE verdict = 'passed'\"");
    assert_eq!(history.out, "40|0|1\n");
}

#[test]
fn a_failure_file_of_format_1_still_replays() {
    let lab = Lab::new();
    lab.sh(concat!(
        "cp ",
        env!("CARGO_MANIFEST_DIR"),
        "/tests/data/failure-format-1.toml . && mkdir state && nmz replay failure-format-1.toml"
    ))
    .exits(1)
    .says("1. fail db1's 1st write to log.# during start-up with an I/O error")
    .says("db1 exited 4 after it gave up on an I/O error");
}

#[test]
fn a_seed_gives_the_same_plans() {
    let lab = Lab::new();
    let plans = |seed| {
        let run = format!(
            "rm -rf .nmz; nmz run -j 1 --runs 6 --only fs --seed {seed} -- sh -c 'cd $TMPDIR; echo $NMZ_SEED >a; mv a b' >&2"
        );
        // The holds' lengths also depend on how long the first run took.
        lab.sh(&format!(
            "{run}; sqlite3 .nmz/history.sqlite \"SELECT seed, rules ->> '$[0].rule.when' FROM runs\""
        ))
        .succeeds()
        .out
    };
    assert_eq!(plans(1), plans(1));
    assert_ne!(plans(1), plans(2));
}

#[test]
fn broken_is_told_from_flaky() {
    let lab = Lab::new();
    let broken = lab.sh("nmz run --json -- sh -c 'echo no route; exit 1'").exits(2);
    assert_eq!(
        broken.says("broken, not flaky").says("no route").says("--host-network").json()["broken"],
        true
    );
    lab.sh("nmz run -- sh -c '! mkdir first'").exits(1).says("nothing was disturbed in this run");
    lab.sh("nmz run --check 'echo bad; exit 3' -- true").exits(2).says("check exited 3").says("bad");
}

#[test]
fn keep_going_counts_every_failure_and_a_time_limit_ends_a_campaign() {
    let lab = Lab::new();
    let summary = lab
        .sh(&format!("nmz run --json --keep-going --runs 6 -- sh -c '{}'", after_first("false")))
        .exits(1)
        .json();
    assert_eq!((&summary["passed"], &summary["failed"]), (&1.into(), &5.into()));
    assert!(
        lab.sh("nmz run --json --for 300ms -- true").succeeds().json()["seconds"].as_f64().unwrap() >= 0.3
    );
}

#[test]
fn a_hang_fails_even_under_constant_disturbance() {
    for policy in ["--policy dumb", "--delay 20ms"] {
        let lab = Lab::new();
        let script = after_first("while :; do echo x >$TMPDIR/file; done");
        lab.sh(&format!("nmz run -j 1 --timeout 1s {policy} -- sh -c '{script}'"))
            .exits(1)
            .says("workload did not finish within 1 s");
    }
}

#[test]
fn time_that_nmz_held_does_not_count_towards_the_timeout() {
    let lab = Lab::new();
    let scenario = "timeout = '2s'\nworkload = 'echo x >$TMPDIR/a'\n[[rule]]\nwhen = { op = 'write' }\ndo = { hold = '3s' }";
    let summary = run_scenario(&lab, "--json -j 1 --runs 2 --policy dumb", scenario).succeeds().json();
    assert!(summary["seconds"].as_f64().unwrap() >= 3.0);
}

#[test]
fn runs_that_collide_in_the_working_directory_are_not_blamed() {
    let lab = Lab::new();
    // After the first run, the next waits with the lock taken until another has collided with it.
    let script = "mkdir lock || { touch collided; exit 1; }; mkdir first || until [ -e collided ]; do sleep 0.01; done; rmdir lock";
    let ended =
        lab.sh(&format!("nmz run --json -j 2 --runs 8 -- sh -c '{script}'")).succeeds().says("one at a time");
    assert_eq!(ended.json()["passed"], 8);
}

#[test]
fn runs_go_side_by_side_each_with_its_own_ports() {
    let lab = Lab::new();
    let meet = after_first("touch here.$NMZ_SEED; until [ $(ls here.* | wc -l) = 3 ]; do sleep 0.01; done");
    let node = "[[node]]\nname = 'db'\ncommand = 'etcd --data-dir $NMZ_DATA/d --listen-client-urls http://$NMZ_ADDR:2379 --advertise-client-urls http://db:2379'\nready = { port = 2379 }";
    run_scenario(&lab, "-j 3 --runs 4 --policy dumb", &format!("workload = '{meet}'\n{node}"))
        .succeeds()
        .says("4 passed");
}

#[test]
fn each_run_gets_a_private_copy_of_a_folder() {
    for only in ["fs", "net"] {
        let lab = Lab::new();
        lab.sh("mkdir 'my data' && echo 1 >'my data/n'").succeeds();
        let command =
            "--check 'test $(cat my*/n) = 2' -- sh -c 'test $(cat my*/n) = 1 && echo 2 >\"my data/n\"'";
        let summary = lab
            .sh(&format!("nmz run --json --runs 5 --only {only} --dir 'my data' {command}"))
            .succeeds()
            .json();
        assert_eq!(summary["events"]["fs"] != 0, only == "fs");
        assert_eq!(lab.read("my data/n"), "1\n");
    }
}

#[test]
fn the_host_network_is_reached_only_on_request() {
    let lab = Lab::new();
    let _listener = std::net::TcpListener::bind("127.0.0.1:7000").unwrap();
    let connect = "--runs 2 -- bash -c ': </dev/tcp/127.0.0.1/7000'";
    lab.sh(&format!("nmz run {connect}")).exits(2).says("refused");
    lab.sh(&format!("nmz run --host-network {connect}")).succeeds();
}

#[test]
fn nodes_are_hosts_and_the_steps_come_in_order() {
    let lab = Lab::new();
    let scenario = r#"
        build    = "echo built >>order"
        setup    = "sort $NMZ_WORKING_DIR/* >>order; echo setup on $(hostname) >>order"
        workload = "for node in $NMZ_NODES; do ping -qc 1 $node >/dev/null && echo reached $node; done >>order"
        check    = "test $PWD = $NMZ_MATERIALS_DIR && echo check ${NMZ_DATA:-without data} >>order"
        [[node]]
        name    = "db"
        count   = 2
        init    = "echo $NMZ_INDEX >$NMZ_DATA/id"
        command = "echo $(hostname) $NMZ_ADDR $(cat $NMZ_DATA/id) >$NMZ_WORKING_DIR/$NMZ_NODE; echo now up; sleep 600"
        ready   = { log = "n.w up" }
        [[node]]
        name    = "web"
        command = "sleep 0.2; getent hosts db2 | tr -s ' ' >$NMZ_DATA/a; mv $NMZ_DATA/a $NMZ_WORKING_DIR/web; sleep 600"
        ready   = { command = "test -s $NMZ_WORKING_DIR/$NMZ_NODE" }
    "#;
    assert_eq!(run_scenario(&lab, "--runs 1 --json", scenario).succeeds().json()["events"]["net"], 6);
    let expected = "built\n10.77.2.2 db2\ndb1 10.77.1.2 1\ndb2 10.77.2.2 2\nsetup on client\n\
                    reached db1\nreached db2\nreached web\ncheck without data\n";
    assert_eq!(lab.read("order"), expected);
}

#[test]
fn many_nodes_take_little_memory() {
    let lab = Lab::new();
    let scenario = "workload = 'ping -qc 1 n40 >&2 && grep RssAnon /proc/1/status >memory'\n[[node]]\nname = 'n'\ncount = 40\ncommand = 'sleep 600'";
    run_scenario(&lab, "--runs 1", scenario).succeeds();
    let kibibytes: u64 = lab.read("memory").split_whitespace().nth(1).unwrap().parse().unwrap();
    assert!(kibibytes < 200 << 10, "{kibibytes}");
}

#[test]
fn a_node_that_dies_or_never_gets_ready_fails_the_run() {
    let cases = [
        (
            "command = 'mkdir first && exec sleep 600; echo last words; kill -ABRT $$'",
            "db was killed by SIGABRT",
            "last words",
        ),
        (
            "command = 'mkdir first && echo up; echo stuck; sleep 600'\nready = { log = 'up' }",
            "db was not ready within 3 s",
            "stuck",
        ),
    ];
    for (node, reason, words) in cases {
        let lab = Lab::new();
        let scenario = format!(
            "timeout = '3s'\nworkload = 'until [ -e first ]; do :; done; mkdir done || sleep 600'\n[[node]]\nname = 'db'\n{node}"
        );
        run_scenario(&lab, "-j 1 --policy dumb", &scenario).exits(1).says(reason).says(words);
    }
}

#[test]
fn a_fault_strikes_only_when_allowed_and_never_in_setup_or_check() {
    let lab = Lab::new();
    let write = "sh -c 'echo x >$TMPDIR/a'";
    lab.sh(&format!("nmz run --runs 20 -- {write}")).succeeds();
    lab.sh(&format!("nmz run --faults io-error -- {write}")).exits(1).says("fail main's 1st");
    let scenario = "faults = ['io-error']\nsetup = 'echo x >$TMPDIR/a'\nworkload = '! cat $TMPDIR/a || mkdir first'\ncheck = 'cat $TMPDIR/a'";
    run_scenario(&lab, "-j 1 --runs 3 --fault-rate 1", scenario).succeeds().says("failed 2");
}

#[test]
fn silence_is_reported() {
    let lab = Lab::new();
    let rules = "[[rule]]\nwhen = { op = 'fsync' }\ndo = { hold = '1ms' }\n[[rule]]\nwhen = { log = '^hi$' }\ndo = { shell = 'touch heard' }";
    let scenario =
        format!("workload = '{}'\n{rules}", after_first("echo hi; until [ -e heard ]; do :; done"));
    let ended =
        run_scenario(&lab, "-j 1 --runs 2", &scenario).succeeds().says("no fs events").says("no net events");
    assert_eq!(ended.says("never fired: hold every fsync").out.matches("never fired").count(), 1);
}

#[test]
fn only_the_end_of_endless_output_is_kept() {
    let lab = Lab::new();
    lab.sh("nmz run --runs 1 -- sh -c 'head -c 20000000 /dev/zero | tr \"\\0\" x; printf \"\\377end\"'")
        .succeeds();
    let log = lab.read(".nmz/runs/1/workload.log");
    assert!(log.len() < 17 << 20 && log.starts_with("[nmz: the first") && log.ends_with("x\u{fffd}end"));
}

#[test]
fn under_sudo_commands_and_the_store_belong_to_the_invoking_user() {
    let lab = Lab::new();
    let command = "sh -c 'touch $TMPDIR/a $NMZ_WORKING_DIR/a made && id -u'";
    lab.sh(&format!(
        "chmod 1777 tmp; umask 077; SUDO_UID={NOBODY} SUDO_GID={NOBODY} nmz run --runs 3 -- {command}"
    ))
    .succeeds();
    assert_eq!(lab.read(".nmz/runs/1/workload.log"), format!("{NOBODY}\n"));
    assert_eq!(lab.sh(&format!("find .nmz made ! -uid {NOBODY}")).succeeds().out, "");
}

#[test]
fn an_interrupted_campaign_still_sums_up() {
    let lab = Lab::new();
    let campaign = lab.start(&format!("nmz run -j 1 -- sh -c '{}'", after_first("touch second; sleep 600")));
    eventually("the second run", || lab.path("second").exists());
    campaign.stop(Signal::SIGINT).exits(130).says("1 passed, 0 failed");
}

#[test]
fn a_run_whose_inspector_dies_is_an_error() {
    let lab = Lab::new();
    let campaign =
        lab.start(&format!("nmz run --json -j 1 -- sh -c '{}'", after_first("touch second; sleep 600")));
    eventually("the second run", || lab.path("second").exists());
    let mut workers = children(campaign.pid()).into_iter().flat_map(children);
    let worker = workers.find(|worker| !children(*worker).is_empty()).unwrap();
    lab.sh(&format!("kill -9 {worker}")).succeeds();
    let summary = campaign.wait().exits(2).says("could not be judged").json();
    assert_eq!(
        (&summary["passed"], &summary["failed"], &summary["errors"]),
        (&1.into(), &0.into(), &1.into())
    );
}

#[test]
fn a_command_may_signal_its_whole_process_group() {
    let lab = Lab::new();
    let summary =
        lab.sh(r#"nmz run --json --runs 8 -- sh -c 'trap "" TERM; kill 0; sleep 0.02'"#).succeeds().json();
    assert_eq!(summary["passed"], 8);
    lab.sh("nmz run -- sh -c 'kill -9 0'").exits(2).says("killed by SIGKILL");
    assert_eq!(lab.sh("ls -A tmp").out, "");
}

#[test]
fn a_run_finds_nothing_of_the_runs_before_it() {
    let lab = Lab::new();
    let script = r#"exec 9>lock; flock -n 9 || exit; sleep 600 &
        mkdir $TMPDIR/new $NMZ_WORKING_DIR/new && ip address add 10.1.1.1 dev lo && [ $(ipcmk -Q | tr -cd 0-9) = 0 ]"#;
    lab.write("script", script);
    lab.sh("nmz run -j 1 --runs 20 --policy dumb -- sh script").succeeds().says("20 passed");
    assert_eq!(lab.sh("ls -A tmp").out, "");
}
