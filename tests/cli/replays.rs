//! `nmz replay` and `nmz shrink`.

use crate::support::Lab;

/// A failure file for a shell script, with rules given as their lines joined by "; ".
fn failure(lab: &Lab, script: &str, rules: &[String]) {
    lab.write("test", script);
    lab.rules(&Vec::from_iter(rules.iter().map(String::as_str)));
    lab.write(
        "failure.toml",
        &format!(
            "workload = ['sh', 'test']\nonly = ['fs']\nfaults = ['io-error']\n{}",
            lab.read("rules.toml")
        ),
    );
}

fn rule(target: &str, action: &str) -> String {
    format!("when = {{ node = 'main', op = 'mkdir', target = '{target}', nth = 1 }}; do = {action}")
}

#[test]
fn shrinking_keeps_the_cause_of_a_test_that_is_also_flaky() {
    let lab = Lab::new();
    // Every 50th run fails by itself, in the very same words.
    let script = "echo >>runs; cd $TMPDIR; mkdir a b c d e f g h i j k l 2>/dev/null
        if [ ! -e c -a ! -e j ] || [ $(($(wc -l <$NMZ_MATERIALS_DIR/runs) % 50)) = 30 ]; then echo both copies are gone; exit 1; fi";
    failure(&lab, script, &Vec::from_iter(('a'..='l').map(|name| rule(&name.to_string(), "'io-error'"))));
    let shrunk = lab.sh("mkdir cases && nmz shrink --json failure.toml --output cases/gone.toml").succeeds();
    let sentence = |name| format!("fail main's 1st mkdir of {name} with an I/O error");
    assert_eq!(shrunk.json()["rules"], serde_json::json!([sentence("c"), sentence("j")]));
    shrunk.says("2 of 12 rules are needed (fails 20 of 20 runs with them");

    assert!(lab.read("cases/gone.toml").contains("folder = \"..\""));
    let replay = lab.sh("nmz replay --runs 5 cases/gone.toml").exits(1);
    replay.says("2 of 2 rules fired").says("came back in 5 of 5 runs: 100% (between 57% and 100%");
}

#[test]
fn a_shrunk_hold_says_what_it_waits_for_and_a_fix_is_told_from_a_lost_order() {
    let lab = Lab::new();
    // Folders of their own, since a held mkdir blocks its folder.
    let start = "cd $TMPDIR; mkdir x y; (mkdir x/late; echo old >$NMZ_WORKING_DIR/v) &";
    let rest = "sleep 0.3; mkdir y/idle; sleep 0.1; echo new >$NMZ_WORKING_DIR/v; mkdir y/fresh; sleep 0.1; mkdir y/after; wait";
    let verdict = "grep -q new $NMZ_WORKING_DIR/v";
    failure(
        &lab,
        &format!("{start} {rest}; {verdict}"),
        &[rule("x", "{ hold = '5ms' }"), rule("x/late", "{ hold = '1s' }")],
    );
    let shrunk = lab.sh("nmz shrink --runs 4 -j 4 failure.toml").succeeds();
    shrunk.says("1. hold main's 1st mkdir of x/late until main's 1st mkdir of y/fresh");

    let replay = |script: String| {
        lab.write("test", &script);
        lab.sh("nmz replay --runs 1 failure.shrunk.toml").succeeds()
    };
    replay(format!("{start} {rest}")).says("the order happened in 1 run, and the bug did not");
    replay(format!("{start} wait; {rest}; {verdict}"))
        .says("the event that it waits for did not come in time")
        .says("the order no longer happens");
    replay("true".to_owned())
        .says("0 of 1 rule fired")
        .says("the 1st run first diverged at rule 1")
        .says("no such event came");
}

#[test]
fn shrinking_says_so_if_no_rule_is_needed_or_nothing_fails() {
    let lab = Lab::new();
    failure(&lab, "mkdir $TMPDIR/a; exit 3", &[rule("a", "{ hold = '1ms' }")]);
    lab.sh("nmz shrink failure.toml").succeeds().says("no rule is needed: it fails 20 of 20 runs by itself");
    lab.write("test", "mkdir $TMPDIR/a");
    lab.sh("nmz shrink failure.toml -o none.toml").exits(2).says("did not come back in 40 runs");
    assert!(!lab.path("none.toml").exists());
    lab.sh("nmz shrink failure.toml -o no/such.toml").exits(2).says("cannot write no/such.toml");
    lab.sh("nmz shrink 7").exits(2).says("has no failed run 7");
}

#[test]
fn another_failure_is_neither_shrunk_nor_taken_for_a_fix() {
    let lab = Lab::new();
    failure(&lab, "mkdir $TMPDIR/a; echo no such test; exit 1", &[rule("a", "{ hold = '1ms' }")]);
    let text = format!("signature = 'a write is gone'\n{}", lab.read("failure.toml"));
    lab.write("failure.toml", &text);
    lab.sh("nmz shrink failure.toml -o failure.toml").exits(2).says("it failed as `no such test` instead");
    assert_eq!(lab.read("failure.toml"), text);
    let replay = lab.sh("nmz replay failure.toml").exits(1).says("it failed differently: `no such test`");
    assert!(!replay.out.contains("the bug did not"));
}

#[test]
fn replay_finds_a_file_whose_name_has_changed() {
    let lab = Lab::new();
    failure(&lab, "mkdir $TMPDIR/spool-other.d", &[rule("spool-first.d", "'io-error'")]);
    lab.sh("nmz replay --runs 2 failure.toml")
        .exits(1)
        .says("2 of 2 runs")
        .says("was loosened: fail main's 1st mkdir of spool-*.d");
}

#[test]
fn a_failure_file_names_no_port_that_differs_from_run_to_run() {
    let lab = Lab::new();
    lab.write(
        "test.py",
        "import random, socket
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(('127.0.0.1', random.randrange(1100, 30000)))
socket.socket(type=socket.SOCK_DGRAM).sendto(b'hello', server.getsockname())
server.settimeout(0.5)
server.recv(9)",
    );
    let found =
        lab.sh("nmz run --json -j 1 --only net --delay 1s -- /usr/bin/python3 test.py").exits(1).json();
    let file = found["failures"][0]["file"].as_str().unwrap();
    assert!(lab.read(file).contains(":*/udp"), "{}", lab.read(file));
    lab.sh(&format!("nmz replay --runs 2 {file}")).exits(1).says("2 of 2 runs");
}

#[test]
fn a_failure_file_of_format_4_replays_under_any_leader() {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/failure-format-4.toml");
    for leader in ["db1", "db2", "db3"] {
        let replay = Lab::new().sh(&format!("LEADER={leader} nmz replay --runs 1 {file}")).exits(1);
        let replay = replay
            .says(&format!("hold {leader}'s 1st write to log for 10 ms, and then kill"))
            .says("1 of 1 run:");
        assert_eq!(replay.out.contains("the leader's part went from db2"), leader != "db2");
    }
}
