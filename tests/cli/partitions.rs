//! The links between a scenario's hosts, and between the processes of a bare command.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpListener;
use std::thread;
use std::time::{Duration, Instant};

use crate::live::{IDLE_NODES, Live};
use crate::packets::read_bytes;
use crate::support::{Lab, eventually};

const HOSTS: [&str; 4] = ["n1", "n2", "n3", "client"];

/// The links that carry no datagram, each as the last characters of its two hosts' names.
fn cut_links(live: &Live) -> String {
    let sockets = HOSTS.map(|host| live.udp(host, 7000));
    for (from, socket) in sockets.iter().enumerate() {
        for to in &sockets {
            socket.send_to(&[from as u8], to.local_addr().unwrap()).unwrap();
        }
    }
    // Packets are decided in order, so the others have been once this one has arrived.
    let (first, last) = (live.udp("client", 7001), live.udp("spare", 7001));
    first.send_to(b"?", last.local_addr().unwrap()).and_then(|_| last.recv(&mut [0])).unwrap();

    let mut cut = Vec::new();
    for (to, socket) in HOSTS.iter().zip(&sockets) {
        socket.set_nonblocking(true).unwrap();
        let mut byte = [0];
        let heard = Vec::from_iter(std::iter::from_fn(|| socket.recv(&mut byte).ok().map(|_| byte[0])));
        let silent = (0..).zip(HOSTS).filter(|(from, _)| !heard.contains(from));
        cut.extend(silent.map(|(_, from)| format!("{}{}", &from[from.len() - 1..], &to[to.len() - 1..])));
    }
    cut.sort();
    cut.join(" ")
}

#[test]
fn each_shape_cuts_just_its_links_and_one_heal_ends_all() {
    let live = Live::start("", &format!("{IDLE_NODES}[[node]]\nname = 'spare'\ncommand = 'exec sleep 600'"));
    let shapes: [(&[&str], &str); 9] = [
        (&["n1"], "12 13 21 31"),
        (&["n1 --from '*'"], "12 13 1t 21 31 t1"),
        (&["n1 client --from 'n*'"], "12 13 21 2t 31 3t t2 t3"),
        (&["n1 --from n3"], "13 31"),
        (&["n1 --one-way out"], "12 13"),
        (&["n1 --from n2,client --one-way in"], "21 t1"),
        (&["majority --from client"], "1t 2t 3t t1 t2 t3"),
        (&["minority --from majority"], "12 13 21 31"),
        (&["n1", "n1", "n2"], "12 13 21 23 31 32"),
    ];
    for (partitions, cut) in shapes {
        partitions.iter().for_each(|partition| drop(live.ctl(&format!("partition {partition}")).succeeds()));
        assert_eq!(cut_links(&live), cut, "{partitions:?}");
        live.ctl("heal").succeeds();
        assert_eq!(cut_links(&live), "");
    }
    live.ctl("partition n1 --from n2 --for 1h").succeeds();
    live.ctl("partition n2 --from n3 --for 1ms").succeeds();
    eventually("the short one heals by itself", || cut_links(&live) == "12 21");
    live.ctl("status n1").says("n1: running, cannot reach n2");
    live.ctl("partition '*'").exits(2).says("no link lies between");
    live.ctl("partition n9").exits(2).says("no node `n9`; there are: n1, n2, n3, spare, client");
    live.ctl("heal").succeeds();
    live.finish().0.succeeds().says("partitioned 13");
}

#[test]
fn connections_go_on_at_once_after_a_long_partition() {
    let live = Live::start("", IDLE_NODES);
    let (mut near, mut far) = live.tcp("n1", "n2", 7000);
    let listener = live.on("n2", || TcpListener::bind("0.0.0.0:7001")).unwrap();
    // TCP's pauses double: its next tries would come about 13 s and, for a SYN, 11 s or more from here.
    live.ctl("partition n1 --for 7500ms").succeeds();
    let started = Instant::now();
    near.write_all(b"ab").and(far.write_all(b"cd")).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| live.connect("n1", "n2", 7001).unwrap());
        assert_eq!(&read_bytes(&far), b"ab");
        assert!(started.elapsed() > Duration::from_secs(5));
        near.write_all(b"e").unwrap();
        assert_eq!((&read_bytes(&near), &read_bytes(&far)), (b"cd", b"e"));
        listener.accept().unwrap();
    });
    assert!(started.elapsed() < Duration::from_millis(10_500));
}

#[test]
fn a_rejecting_partition_tells_senders() {
    let live = Live::start("", IDLE_NODES);
    let (mut near, _far) = live.tcp("n1", "n2", 7000);
    let _listener = live.on("n2", || TcpListener::bind("0.0.0.0:7001")).unwrap();
    let (sender, receiver) = (live.udp("n1", 7002), live.udp("n2", 7002));
    live.ctl("partition n1 --reject").succeeds();

    assert_eq!(
        near.write_all(b"x").and_then(|()| near.read(&mut [0])).unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
    assert_eq!(live.connect("n1", "n2", 7001).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    sender.connect(receiver.local_addr().unwrap()).and_then(|()| sender.send(b"x")).unwrap();
    assert_eq!(sender.recv(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    live.ctl("heal").succeeds();
    live.connect("n1", "n2", 7001).unwrap();
}

#[test]
fn a_rule_cuts_at_its_very_packet_and_heals_at_another() {
    let rule = "[[rule]]\nwhen = { node = 'n1', protocol = 'udp', nth = 3 }\ndo = 'partition'\nuntil = { node = 'client' }";
    let live = Live::start("", &format!("faults = ['partition']\n{IDLE_NODES}{rule}"));
    let (sender, receiver) = (live.udp("n1", 7000), live.udp("n2", 7000));
    let mut large = vec![0; 60_000];
    let mut send = |number| {
        large[0] = number;
        sender.send_to(&large, receiver.local_addr().unwrap()).unwrap();
    };
    let receive = || {
        let mut bytes = vec![0; 65_000];
        assert_eq!(receiver.recv(&mut bytes).unwrap(), 60_000);
        bytes[0]
    };
    (1..=20).for_each(&mut send);
    assert_eq!([receive(), receive()], [1, 2]);
    eventually("it is cut", || live.ctl("status n1").out.contains("cannot reach n2 and n3"));
    live.udp("client", 7000).send_to(b"x", (live.address("n3"), 9)).unwrap();
    eventually("it heals", || !live.ctl("status n1").out.contains("cannot reach"));
    send(21);
    assert_eq!(receive(), 21);
    let (_, lab) = live.finish();
    assert!(lab.read(".nmz/runs/1/faults.log").contains("heal the cut of n1 from n2 and n3"));
}

#[test]
fn a_partition_with_data_stuck_in_it_and_a_dead_node_can_be_healed() {
    let live = Live::start("", IDLE_NODES);
    let (mut near, far) = live.tcp("n1", "n2", 7000);
    live.ctl("partition n1").succeeds();
    near.set_nonblocking(true).unwrap();
    let stuck: usize = std::iter::from_fn(|| near.write(&[7; 4096]).ok()).sum();
    live.ctl("kill n1 --stay-down").succeeds();
    live.ctl("heal").succeeds();
    assert_eq!(std::io::copy(&mut far.take(stuck as u64), &mut std::io::sink()).unwrap(), stuck as u64);
    live.ctl("status n1").says("n1: down\n");
    live.ctl("resume").succeeds();
    live.ctl("status n1").says("n1: running\n");
    live.finish().0.succeeds();
}

#[test]
fn a_partition_that_nobody_heals_does_not_hang_the_run_or_fail_it() {
    let lab = Lab::new();
    let workload = "nmz ctl partition client && until ping -c 1 -W 0.2 n1; do :; done";
    lab.write("nmz.toml", &format!("timeout = '3s'\nworkload = '{workload}'\n{IDLE_NODES}"));
    lab.sh("nmz run --runs 1 .").succeeds().says("nmz ended a partition");
}

const THREE_SERVERS: &str = "
    for port in 7001 7002 7003; do
        redis-server --port $port --save '' >/dev/null &
        until redis-cli -p $port ping >/dev/null 2>&1; do sleep 0.02; done
    done
    redis-cli -p 7001 set a 1 >/dev/null
    copy() { redis-cli -p 7001 migrate 127.0.0.1 $1 a 0 1000 copy replace; }
";

#[test]
fn processes_on_one_loopback_are_told_apart_and_can_be_parted() {
    let lab = Lab::new();
    let script =
        "copy 7002; nmz ctl partition redis-server --from 'redis-server#3' --reject; copy 7002; copy 7003";
    lab.write("test.sh", &format!("{THREE_SERVERS}{script}"));
    lab.sh("NMZ_LOG=debug nmz run --runs 1 -- sh test.sh")
        .succeeds()
        .says("main send redis-server:7001 by redis-cli #")
        .says("main send redis-server#2:7002 by redis-server #")
        .says("main send redis-server from :7002 by redis-server#2 #");
    assert!(lab.read(".nmz/runs/1/workload.log").starts_with("OK\nOK\nIOERR"));

    lab.rules(&["when = { caller = 'redis-server', to = 'redis-server#2', op = 'connect' }; do = 'reset'"]);
    lab.write("test.sh", &format!("{THREE_SERVERS}copy 7003; copy 7002"));
    lab.sh("nmz-net run --policy dumb --rules rules.toml -- sh test.sh").says("OK\nIOERR");

    lab.rules(&["when = { after = '0s' }; do = 'partition'; on = 'redis-server#2'; from = 'redis-server'"]);
    lab.sh("nmz-net run --policy dumb --rules rules.toml -- sh test.sh").says("OK\nIOERR");
    lab.sh("nmz-net run --policy dumb --rules rules.toml -- ping -c 1 ::1")
        .says("names `redis-server`, but packets went only between [::1]");
}

#[test]
fn the_search_parts_the_servers_that_a_test_starts() {
    let lab = Lab::new();
    lab.write(
        "test.sh",
        &format!("{THREE_SERVERS}for _ in 1 2 3 4 5 6; do copy 7002; done | grep -c OK | grep 6"),
    );
    lab.sh("nmz run --faults partition --strategy outage --seed 1 -j 1 --runs 40 -- sh test.sh")
        .exits(1)
        .says("off from redis-server");
}
