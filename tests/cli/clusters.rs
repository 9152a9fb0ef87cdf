//! Faults of nodes, scripted chaos, the end of a run, and histories.

use std::io::{ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use crate::campaigns::run_scenario;
use crate::live::{IDLE_NODES, Live};
use crate::packets::read_bytes;
use crate::support::{Ended, Lab, eventually};

fn replay(lab: &Lab, scenario: &str) -> Ended {
    lab.write("nmz.toml", scenario);
    lab.sh("rm -rf .nmz; nmz replay --runs 1 nmz.toml")
}

/// The lines of faults.log, each with its time.
fn timeline(lab: &Lab) -> Vec<(f64, String)> {
    let entry = |line: &str| {
        line.split_once(" s  ").map(|(time, what)| (time.trim().parse().unwrap(), what.to_owned()))
    };
    lab.read(".nmz/runs/1/faults.log").lines().map(|line| entry(line).unwrap()).collect()
}

fn happenings(lab: &Lab) -> Vec<String> {
    timeline(lab).into_iter().map(|(_, what)| what).collect()
}

#[test]
fn pauses_and_downtimes_overlap_and_end() {
    let live = Live::start("", IDLE_NODES);
    let state =
        |node| live.process(node).and_then(|process| process.stat().ok()).map_or('-', |stat| stat.state);
    // A traced process shows its stop as `t`.
    let states = || String::from_iter(["n1", "n2", "n3"].map(state)).to_uppercase();
    let expect = |wanted: &str| eventually(wanted, || states() == wanted);
    let steps = [
        ("pause majority", "TTS"),
        ("pause n2 n3 --for 1h", "TTT"),
        ("resume n1", "STT"),
        ("kill n3", "STS"),
        ("power-loss n1 --stay-down", "-TS"),
        ("kill n1", "-TS"),
        ("resume", "SSS"),
        ("kill --for 1h", "---"),
        ("resume 'n?'", "SSS"),
        ("pause n2 --for 1h", "STS"),
        ("kill n2 && nmz ctl wait", "SSS"),
        ("pause n1", "TSS"),
    ];
    for (command, states) in steps {
        live.ctl(command).succeeds();
        expect(states);
    }
    live.ctl("pause client").exits(2).says("cannot crash or pause");
    let (ended, lab) = live.finish();
    ended.succeeds();
    assert_eq!(happenings(&lab).last().unwrap(), "wake n1");
}

#[test]
fn peers_hear_a_kill_but_not_a_power_cut() {
    let node = "[[node]]\nname = 'db'\ncommand = 'exec redis-server --protected-mode no --dir $NMZ_DATA'\nready = { port = 6379 }";
    let live = Live::start("", node);
    let connect = || {
        let mut stream = live.connect("client", "db", 6379).unwrap();
        stream.write_all(b"PING\r\n").unwrap();
        assert_eq!(&read_bytes(&stream), b"+PONG\r\n");
        stream
    };
    let mut stream = connect();
    live.ctl("kill --stay-down").succeeds();
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    assert_eq!(live.connect("client", "db", 6379).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    live.ctl("resume && nmz ctl wait").succeeds();

    let (idle, mut busy) = (connect(), connect());
    live.ctl("power-loss --stay-down").succeeds();
    busy.write_all(b"PING\r\n").and(busy.set_read_timeout(Some(Duration::from_millis(300)))).unwrap();
    assert_eq!(busy.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    live.ctl("resume && nmz ctl wait").succeeds();
    connect();
    assert_eq!(busy.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!(
        idle.set_nonblocking(true).and(idle.peek(&mut [0])).unwrap_err().kind(),
        ErrorKind::WouldBlock
    );
}

#[test]
fn wait_returns_once_a_node_is_back_and_ready_and_holds_up_no_other_call() {
    let lab = Lab::new();
    let scenario = r#"
        workload = """
            nmz ctl kill --for 300ms; rm up; nmz ctl wait & waiter=$!
            nmz ctl status && kill -0 $waiter && touch go && wait $waiter && [ -e up ]"""
        [[node]]
        name = "db"
        command = "if ! mkdir first; then until [ -e go ]; do sleep 0.01; done; sleep 0.2; fi; touch up; exec sleep 600"
        ready = { command = "[ -e up ]" }"#;
    replay(&lab, scenario).succeeds();
}

#[test]
fn a_power_cut_ends_a_connection_whose_peer_has_stopped_reading() {
    let server =
        "import socket; peer = socket.create_server(('', 7000)).accept()[0]; peer.sendall(bytes(1 << 26))";
    let live =
        Live::start("", &format!("[[node]]\nname = 'db'\ncommand = \"exec python3 -c \\\"{server}\\\"\""));
    let mut stream = None;
    eventually("it listens", || live.connect("client", "db", 7000).map(|made| stream = Some(made)).is_ok());
    let connections = || live.on("db", || std::fs::read_to_string("/proc/thread-self/net/tcp").unwrap());
    // Timer 4 probes a closed window, and by its fifth pause the next probe is over 3 s away.
    let next_probe = |table: String| {
        let ticks = table.split_whitespace().find_map(|field| field.strip_prefix("04:"));
        ticks.map_or(0, |ticks| u32::from_str_radix(ticks, 16).unwrap())
    };
    eventually("the window stays closed", || next_probe(connections()) > 500);
    live.ctl("power-loss && nmz ctl wait").succeeds();
    let ending = std::io::copy(&mut stream.unwrap(), &mut std::io::sink());
    assert_eq!(ending.unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert!(!live.finish().0.succeeds().err.contains("outlived"));
}

#[test]
fn a_power_cut_does_not_wait_for_a_survivor_that_waits_for_it() {
    let lab = Lab::new();
    let scenario = r#"faults = ["power-loss"]
        dirs = ["shared"]
        workload = "until [ -e restarted ]; do true >shared/$((n += 1)); done; true"
        [[node]]
        name = "db"
        command = "mkdir first || touch restarted; until [ -e shared/50 ]; do sleep 0.01; done; echo now; exec sleep 600"
        [[rule]]
        when = { log = "now", nth = 1 }
        do = "power-loss""#;
    lab.sh("mkdir shared").succeeds();
    replay(&lab, scenario).succeeds();
    let [(cut, _), (restart, _)] = timeline(&lab)[..] else { panic!() };
    assert!(restart - cut < 4.0);
}

#[test]
fn commands_find_nmz_ctl_though_nmz_is_not_on_the_path() {
    Lab::new().sh("nmz=$(command -v nmz); PATH=/usr/bin:/bin $nmz run --runs 1 -- nmz ctl status").succeeds();
}

#[test]
fn readiness_is_asked_again_before_the_check() {
    let lab = Lab::new();
    let steps = "workload = 'rm asked'\ncheck = '[ -e asked ]'";
    replay(&lab, &format!("{steps}\n{IDLE_NODES}ready = {{ command = 'touch asked' }}")).succeeds();
}

#[test]
fn a_sync_that_follows_its_acknowledgement_at_once_comes_too_late() {
    let lab = Lab::new();
    let node = "import os, socket, time
        log, peer = os.open(os.environ['NMZ_DATA'] + '/log', os.O_CREAT | os.O_WRONLY), socket.socket(type=socket.SOCK_DGRAM)
        peer.connect(('client', 9))
        os.write(log, b'x'); peer.send(b'ok'); os.fsync(log); time.sleep(600)";
    lab.write("node.py", &node.replace("\n        ", "\n"));
    let scenario = r#"faults = ["power-loss"]
        workload = "cd $NMZ_WORKING_DIR; touch go; until [ -e left ]; do sleep 0.01; done; [ ! -s left ]"
        [[node]]
        name = "db"
        command = """cd $NMZ_WORKING_DIR; until [ -e go ]; do sleep 0.01; done
            mkdir first && exec python3 $NMZ_MATERIALS_DIR/node.py
            cat $NMZ_DATA/log >l; mv l left; exec sleep 600"""
        [[rule]]
        when = { op = "send", node = "db", while_unsynced = "log" }
        do = "power-loss""#;
    lab.write("nmz.toml", &format!("timeout = '20s'\n{scenario}"));
    lab.sh("nmz replay --runs 10 nmz.toml").succeeds().says("crashed 10");
}

#[test]
fn a_node_that_does_not_come_back_fails_the_run() {
    let lab = Lab::new();
    let scenario = |workload: &str, again: &str| {
        lab.sh("rm -rf n?").succeeds();
        let node = format!("mkdir $NMZ_NODE || {again}; echo up; exec sleep 600");
        let nodes = format!("[[node]]\nname = 'n'\ncount = 3\ncommand = '{node}'\nready = {{ log = '^up' }}");
        replay(&lab, &format!("timeout = '3s'\nworkload = '{workload}'\n{nodes}")).exits(1)
    };
    scenario("nmz ctl kill n2 --stay-down", "exit 7").says("n2 exited 7 after a kill");
    scenario("nmz ctl power-loss n3; nmz ctl wait", "exec sleep 600")
        .says("n3 was not ready after a power cut within 3 s");
}

#[test]
fn rules_strike_at_times_and_log_lines_and_idle_ones_are_reported() {
    let lab = Lab::new();
    let scenario = r#"
        faults = ["partition", "pause", "kill"]
        workload = "until [ -e restarted ]; do sleep 0.02; done"
        [[node]]
        name = "n"
        count = 3
        command = """
            mkdir $NMZ_NODE || exec sh -c 'touch restarted; exec sleep 600'
            [ $NMZ_NODE = n3 ] && until [ -e rang ]; do sleep 0.02; done && echo became leader
            exec sleep 600"""
        [[rule]]
        when = { after = "300ms" }
        do = "partition"
        on = ["n1", "client"]
        until = { log = "became leader" }
        [[rule]]
        when = { after = "600ms" }
        do = { shell = "touch rang" }
        [[rule]]
        when = { log = "became leader" }
        do = { shell = "echo $NMZ_EVENT_NODE >leader" }
        [[rule]]
        when = { log = "became leader" }
        do = "kill"
        on = "majority"
        for = "400ms"
        [[rule]]
        when = { log = "became leader" }
        do = "pause"
        on = "n2"
        for = "1s"
        [[rule]]
        when = { log = "stepped down" }
        do = "heal""#;
    replay(&lab, scenario)
        .succeeds()
        .says("never fired: heal all partitions at every log line matching /stepped down/");
    assert_eq!(lab.read("leader"), "n3\n");
    let expected = [
        (0.3, "cut n1 and client off from n2 and n3"),
        (0.6, "kill n3 and n1, for 400 ms"),
        (0.6, "pause n2, for 1 s"),
        (0.6, "heal the cut of n1 and client from n2 and n3"),
        (1.0, "restart n1"),
        (1.0, "restart n3"),
        (1.6, "wake n2"),
    ];
    assert_eq!(happenings(&lab), expected.map(|(_, what)| what));
    assert!(timeline(&lab).iter().zip(expected).all(|((time, _), (earliest, _))| *time >= earliest));
}

/// A node that sends the client three pings: with its log synced, unsynced, and being written.
fn reply_with(rules: &str) -> String {
    format!(
        r#"faults = ["kill", "power-loss"]
        workload = "touch go; until [ -e done ]; do sleep 0.02; done"
        [[node]]
        name = "db"
        command = """
            mkdir first || {{ cat $NMZ_DATA/log >left; touch done; exec sleep 600; }}
            until [ -e go ]; do sleep 0.02; done
            tell() {{ echo $1 >told; ping -c 1 client; }}
            echo a >$NMZ_DATA/log; sync $NMZ_DATA/log; tell synced
            echo b >>$NMZ_DATA/log; tell unsynced
            echo c >>$NMZ_DATA/log &
            until [ -e holding ]; do sleep 0.02; done; tell held; exec sleep 600"""
        {rules}"#
    )
}

#[test]
fn a_rule_strikes_at_a_message_sent_while_a_write_is_unsynced() {
    let lab = Lab::new();
    let rule = "[[rule]]\nwhen = { node = 'db', op = 'send', while_unsynced = 'log' }\ndo = 'power-loss'";
    replay(&lab, &reply_with(rule)).succeeds();
    assert_eq!([lab.read("told"), lab.read("left")], ["unsynced\n", "a\n"]);
}

#[test]
fn a_rule_strikes_at_a_message_sent_while_a_write_is_held() {
    let lab = Lab::new();
    let rules = "[[rule]]\nwhen = { op = 'write', nth = 3 }\ndo = { hold = '1h' }
        [[rule]]\nwhen = { op = 'write', nth = 3 }\ndo = { shell = 'touch holding' }
        [[rule]]\nwhen = { node = 'db', op = 'send', while_held = { op = 'write', path = 'log' } }\ndo = 'kill'";
    replay(&lab, &reply_with(rules)).succeeds();
    assert_eq!([lab.read("told"), lab.read("left")], ["held\n", "a\nb\n"]);
}

#[test]
fn a_run_ends_once_it_is_idle_but_not_while_something_is_held() {
    let lab = Lab::new();
    let steps =
        "idle = '1s'\nworkload = 'ping -c 1 n1 && touch answered; exec sleep 600'\ncheck = '[ -e answered ]'";
    let started = Instant::now();
    let rule = "[[rule]]\nwhen = { node = 'client', op = 'send' }\ndo = { hold = '1500ms' }";
    replay(&lab, &format!("{steps}\n{IDLE_NODES}{rule}")).succeeds();
    assert!(started.elapsed() >= Duration::from_millis(2500));
    assert_eq!(happenings(&lab), ["stop the workload, after no event for 1 s"]);
    replay(&lab, "idle = '200ms'\nworkload = 'sleep 600'\ncheck = 'exit 3'").exits(1).says("check exited 3");
}

#[test]
fn twenty_five_nodes_reach_each_other_and_survive_the_search() {
    let lab = Lab::new();
    let scenario = r#"
        faults = ["kill"]
        workload = "true"
        check = "[ $(ls $NMZ_WORKING_DIR | wc -l) = 25 ]"
        [[node]]
        name = "n"
        count = 25
        command = """
            for peer in n1 n13 n25 client; do ping -c 1 $peer || exit; done
            touch $NMZ_WORKING_DIR/$NMZ_NODE; echo up; exec sleep 600"""
        ready = { log = "^up" }"#;
    run_scenario(&lab, "--runs 3", scenario).succeeds().says("3 passed");
}

#[test]
fn a_history_is_judged_and_one_that_cannot_be_is_an_error() {
    let lab = Lab::new();
    let judged = |read: &str| {
        let lines = [
            r#""type": "invoke", "f": "write", "value": 1"#,
            r#""type": "ok""#,
            r#""type": "invoke", "f": "read""#,
            read,
        ];
        lab.write("lines", &String::from_iter(lines.map(|line| format!("{{\"process\": 1, {line}}}\n"))));
        replay(&lab, "history = 'linearizable'\nworkload = 'cat lines >>$NMZ_HISTORY'")
    };
    judged(r#""type": "ok", "value": 1"#).succeeds();
    lab.sh("nmz judge linearizable lines").succeeds().says("holds for 2 operations");

    judged(r#""type": "ok", "value": null"#).exits(1).says("is not linearizable").says("lines 1-2");
    lab.sh("nmz judge no-lost-writes .nmz/runs/1/operations.log").exits(1).says("lines 3-4");

    judged(r#""type": "okay""#).exits(2).says("could not be judged").says("line 4");
    judged(r#""type": "info""#).exits(2).says("no successful");
    replay(&lab, "history = 'linearizable'\nworkload = 'nmz ctl partition a'").exits(2).says("no successful");
    lab.sh("nmz judge linearizable lines").exits(2).says("no successful");
}

#[test]
fn a_failure_file_of_format_2_still_replays() {
    let lab = Lab::new();
    lab.sh(concat!(
        "cp ",
        env!("CARGO_MANIFEST_DIR"),
        "/tests/data/failure-format-2.toml . && nmz replay failure-format-2.toml"
    ))
    .exits(1)
    .says(
        "1. cut the way from db1 and client to db2 at 10 ms into the workload, rejecting packets, for 50 ms",
    )
    .says("check exited 5");
}
