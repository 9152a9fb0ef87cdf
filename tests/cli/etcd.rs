//! The main job, on a real etcd.

use nix::sys::signal::Signal;

use crate::support::{Lab, Running};

const ETCD: &str = "etcd --data-dir data/etcd";

fn once_ready(etcd: Running) -> Running {
    etcd.once_it_says("serving insecure client requests")
}

fn put_and_get(lab: &Lab) {
    let ended =
        lab.sh("for n in 1 2 3; do etcdctl put key value$n >/dev/null; done; etcdctl get key").succeeds();
    assert_eq!(ended.out, "key\nvalue3\n");
}

#[test]
fn each_inspector_works_alone() {
    let lab = Lab::new();
    lab.sh("mkdir data").succeeds();
    let etcd = once_ready(lab.start(&format!("nmz-fs run --dir data -- {ETCD}")));
    put_and_get(&lab);
    etcd.stop(Signal::SIGTERM).says("file operations; held");

    let etcd = once_ready(lab.start(&format!("nmz-proc run -- {ETCD}")));
    lab.sh("etcdctl get key").succeeds().says("value3");
    let packets = lab.start("nmz-net --queue 42").once_it_says("serving");
    lab.sh("iptables -A INPUT -p tcp --dport 2379 -j NFQUEUE --queue-num 42 --queue-bypass").succeeds();
    put_and_get(&lab);
    packets.stop(Signal::SIGINT).succeeds().says("packets; held");
    etcd.stop(Signal::SIGTERM).says("thread events; held");
}

#[test]
fn two_inspectors_share_one_order() {
    let lab = Lab::new();
    // etcd gets nowhere unless a packet that one inspector sees releases a write that the other holds.
    lab.rules(&[
        "when = { node = 'disk', op = 'write', path = 'wal/*' }; do = { hold = '1h' }; until = { node = 'wire', port = 9 }",
        "when = { node = 'disk', op = 'write', path = 'wal/*' }; do = { shell = 'echo holding' }",
    ]);
    lab.sh("mkdir data; iptables -A INPUT -j NFQUEUE --queue-num 42 --queue-bypass").succeeds();
    let server = lab.start("nmz serve --policy dumb --rules rules.toml").once_it_says("listening");
    let packets =
        lab.start("nmz-net --queue 42 --orchestrator nmz.sock --entity wire").once_it_says("serving");
    let etcd = lab.start(&format!("nmz-fs run --dir data --orchestrator nmz.sock --entity disk -- {ETCD}"));
    let server = server.once_it_says("holding");

    let knock = std::net::UdpSocket::bind("127.0.0.1:9").unwrap();
    let (_knocking, stopped) = crossbeam_channel::bounded::<()>(0);
    std::thread::spawn(move || {
        while stopped
            .recv_timeout(std::time::Duration::from_millis(20))
            .is_err_and(|error| error.is_timeout())
        {
            knock.send_to(b"", "127.0.0.1:9").unwrap();
        }
    });
    let etcd = once_ready(etcd);
    put_and_get(&lab);
    assert!(!etcd.stop(Signal::SIGTERM).says("file operations; held").err.contains("operations; held 0"));
    packets.stop(Signal::SIGINT).succeeds();
    let server = server.stop(Signal::SIGINT).succeeds().says("file operations, ").says(" packets; held");
    assert!(!server.err.contains("never fired") && !lab.path("nmz.sock").exists());
}

#[test]
fn the_cluster_example_passes_with_events_from_all_layers() {
    let lab = Lab::new();
    let summary = lab.sh("nmz run --runs 8 --json $EXAMPLES/etcd-cluster").succeeds().json();
    assert_eq!(summary["passed"], 8);
    for layer in ["fs", "net", "proc"] {
        assert!(summary["events"][layer].as_u64().unwrap() > 100, "{summary}");
    }
}
