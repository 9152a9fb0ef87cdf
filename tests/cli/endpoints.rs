//! `nmz serve` on the network, and the inspectors as its REST clients.

use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};

use nix::sys::signal::Signal;

use crate::support::{Lab, Running, eventually};

const URL: &str = "--orchestrator http://127.0.0.1:10080/api/v3";

fn serve(lab: &Lab, options: &str) -> Running {
    lab.start(&format!("nmz serve --rest 10080 {options}")).once_it_says("listening for REST")
}

#[test]
fn all_three_inspectors_obey_a_server_over_rest() {
    let lab = Lab::new();
    lab.rules(&[
        "when = { node = 'db', op = 'write', caller = 'dd' }; do = { fail = 'ENOSPC' }",
        "when = { node = 'db', protocol = 'icmp', nth = 1 }; do = 'drop'",
        "when = { op = 'threads' }; do = { schedule = 'mild' }",
    ]);
    let server = serve(&lab, "--policy dumb --seed 5 --rules rules.toml");
    lab.sh(&format!("mkdir d && nmz-fs run {URL} --entity db --dir d -- dd if=/dev/zero of=d/f count=1"))
        .exits(1)
        .says("No space left")
        .says("failed 1; seed 5");
    lab.sh(&format!("nmz-net run {URL} --entity db -- ping -c 2 -i 0.01 -W 0.5 127.0.0.1"))
        .says("1 received");
    lab.sh(&format!("nmz-proc run {URL} -- timeout 30 sh -c 'until chrt -p $$ | grep BATCH; do :; done'"))
        .succeeds();
    let ended = server.stop(Signal::SIGTERM).succeeds().says("failed 2");
    assert!(!ended.err.contains("never fired") && !lab.path("nmz.sock").exists());
}

#[test]
fn a_dead_server_releases_what_it_held() {
    let lab = Lab::new();
    lab.rules(&[
        "when = { op = 'mkdir' }; do = { shell = 'touch held' }",
        "when = { op = 'mkdir' }; do = { hold = '1h' }",
    ]);
    let server = serve(&lab, "--policy dumb --rules rules.toml");
    let client = lab.start(&format!("nmz-fs run {URL} --dir tmp -- mkdir tmp/a tmp/b"));
    eventually("the event is held", || lab.path("held").exists());
    server.stop(Signal::SIGKILL);
    client.wait().succeeds().says("is gone: released 1 held event");
    lab.sh(&format!("nmz-proc run {URL} -- true")).exits(2).says("nmz serve --rest");
    lab.sh("nmz-proc run --orchestrator https://127.0.0.1:1/api/v3 -- true").exits(2).says("not of the form");
}

#[test]
fn other_hosts_need_a_token_or_an_opt_out() {
    let lab = Lab::new();
    lab.sh("nmz serve --rest 0.0.0.0:10080").exits(2).says("NMZ_TOKEN").says("--insecure");
    lab.sh("NMZ_TOKEN=s3cret nmz serve --protobuf 0.0.0.0:10000").exits(2).says("carries no token");
    lab.start("nmz serve --syslog 0.0.0.0:514 --insecure")
        .once_it_says("syslog on 0.0.0.0:514")
        .stop(Signal::SIGINT);

    let server = lab
        .start("env NMZ_TOKEN=s3cret NMZ_LOG=trace nmz serve --rest 0.0.0.0:10080")
        .once_it_says("listening");
    lab.sh(&format!("NMZ_TOKEN=wrong nmz-proc run {URL} -- true")).exits(2).says("401");
    let client = lab.sh(&format!("NMZ_TOKEN=s3cret NMZ_LOG=trace nmz-proc run {URL} -- true")).succeeds();
    let log = client.err + &server.stop(Signal::SIGTERM).succeeds().err;
    assert!(!log.contains("s3cret") && !log.contains("ureq"), "{log}");
}

#[test]
fn other_hosts_may_know_it_by_a_domain_unless_they_are_browsers() {
    let lab = Lab::new();
    lab.sh("ip address add 10.0.0.1/32 dev lo").succeeds();
    let _server = lab.start("nmz serve --rest 10.0.0.1:10080 --insecure").once_it_says("listening");
    for (header, status) in [("User-Agent: Go-http-client/1.1", " 200 "), ("Accept-Language: en", " 403 ")] {
        let (mut stream, mut reply) = (TcpStream::connect("10.0.0.1:10080").unwrap(), String::new());
        write!(stream, "GET / HTTP/1.0\r\nHost: ci.example\r\n{header}\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        assert!(reply.contains(status), "{reply}");
    }
}

#[test]
fn a_syslog_line_fires_a_rule_and_runs_nothing_itself() {
    let lab = Lab::new();
    lab.rules(&["when = { log = 'leader' }; do = { shell = 'echo $NMZ_EVENT_NODE >new && mv new fired' }"]);
    let _server = serve(&lab, "--syslog 10514 --rules rules.toml");
    UdpSocket::bind("127.0.0.2:0").unwrap().send_to(b"<13>leader $(touch run)", "127.0.0.1:10514").unwrap();
    eventually("the rule fires", || lab.path("fired").exists());
    assert_eq!((lab.read("fired").as_str(), lab.path("run").exists()), ("127.0.0.2\n", false));
}

#[test]
fn a_run_takes_events_on_each_node_s_loopback() {
    let lab = Lab::new();
    let post = r#"import json, urllib.request as web
base = "http://127.0.0.1:10080/api/v3"
event = {"class": "FilesystemEvent", "entity": "e", "uuid": "u", "deferred": True, "option": {"op": "pre-fsync", "path": "wal"}}
web.urlopen(f"{base}/events/e/u", json.dumps(event).encode())
exit(json.load(web.urlopen(f"{base}/actions/e"))["class"] != "EventAcceptanceAction")"#;
    lab.write("post.py", post);
    let scenario = r#"
        faults = ["io-error"]
        workload = "/usr/bin/python3 post.py"
        endpoints = { rest = 10080, syslog = 514 }
        [[node]]
        name = "db"
        command = "logger -n 127.0.0.1 -d -P 514 elected; exec sleep 60"
        ready = { command = "test -e $NMZ_WORKING_DIR/heard" }
        [[rule]]
        when = { boot = true, node = "db", log = "elected" }
        do = { shell = "touch $NMZ_WORKING_DIR/heard" }
        [[rule]]
        when = { node = "client", op = "fsync", path = "wal" }
        do = "io-error""#;
    lab.write("nmz.toml", scenario);
    lab.sh("nmz replay nmz.toml").exits(1).says("workload exited 1").says("2 of 2 rules fired");
}

#[test]
fn a_run_ends_once_every_entity_has_reported_its_exit() {
    let lab = Lab::new();
    let entities = r#"import socket, struct, time
def send(entity, event):
    frame = b"\x0a\x01" + entity + b"\x10\x01\x18\x00\x20\x00\x28\x01\x3a" + bytes([len(event)]) + event
    link = socket.create_connection(("127.0.0.1", 10000))
    link.sendall(struct.pack("<I", len(frame)) + frame)
    return link
CALL, EXIT = b"\x08\x01\x12\x03\x0a\x01f", b"\x08\x03\x22\x02\x08\x00"
send(b"a", CALL).recv(8); send(b"b", CALL).recv(8)
send(b"a", EXIT); send(b"b", CALL).recv(8)
open("done", "w"); send(b"b", EXIT); time.sleep(600)"#;
    lab.write("entities.py", entities);
    let keys = "workload = '/usr/bin/python3 entities.py'\ncheck = 'test -e done'\ntimeout = '30s'";
    lab.write("nmz.toml", &format!("{keys}\nendpoints = {{ protobuf = 10000, until_exits = true }}"));
    let summary = lab.sh("nmz run --json --runs 1 .").succeeds().json();
    assert_eq!((&summary["events"]["app"], &summary["events"]["net"]), (&3.into(), &0.into()));
    lab.write("entities.py", &entities.replace("time.sleep(600)", "time.sleep(0.1); exit(3)"));
    lab.sh("nmz replay --runs 1 nmz.toml").exits(1).says("workload exited 3");
}
