use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use orchestrator_core::Dice;

use crate::support::{Lab, PATIENCE, Running};

const LOOPBACKS: [&str; 2] = ["127.0.0.1", "::1"];

/// Queues all of the lab's packets, as a user would.
fn inspect(lab: &Lab, options: &str) -> Running {
    let inspector = lab.start(&format!("nmz-net --queue 42 {options}")).once_it_says("serving queue 42");
    lab.sh("for tool in iptables ip6tables; do $tool -A INPUT -j NFQUEUE --queue-num 42; done").succeeds();
    inspector
}

fn udp_to_itself(address: &str) -> UdpSocket {
    let socket = UdpSocket::bind((address, 0)).unwrap();
    socket.connect(socket.local_addr().unwrap()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn send_all(socket: &UdpSocket, bytes: impl Iterator<Item = u8>) {
    bytes.for_each(|byte| assert_eq!(socket.send(&[byte]).unwrap(), 1));
}

fn receive(socket: &UdpSocket, datagrams: usize) -> Vec<u8> {
    let mut byte = [0];
    (0..datagrams).map(|_| socket.recv(&mut byte).map(|_| byte[0]).unwrap()).collect()
}

fn connection(address: &str, port: u16) -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind((address, port)).unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let server = listener.accept().unwrap().0;
    client.set_nodelay(true).and(server.set_read_timeout(Some(PATIENCE))).unwrap();
    (client, server)
}

fn read_bytes<const N: usize>(mut stream: &TcpStream) -> [u8; N] {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

#[test]
fn datagrams_are_reordered_and_their_delays_overlap() {
    let lab = Lab::new();
    let inspector = inspect(&lab, "--delay 200ms..400ms");
    for socket in LOOPBACKS.map(udp_to_itself) {
        let started = Instant::now();
        send_all(&socket, 0..100);
        let mut arrived = receive(&socket, 100);
        // One after another they would take 20 s or more.
        assert!((Duration::from_millis(200)..Duration::from_secs(10)).contains(&started.elapsed()));
        assert!(!arrived.is_sorted());
        arrived.sort();
        assert_eq!(arrived, Vec::from_iter(0..100));
    }
    inspector.stop(Signal::SIGINT).succeeds().says("saw 200 packets; held 200, failed 0");
}

#[test]
fn dumb_keeps_the_order_and_a_rule_drops_just_its_packet() {
    let lab = Lab::new();
    lab.rules(&["when = { op = 'send', nth = 3 }; do = 'drop'"]);
    let _inspector = inspect(&lab, "--policy dumb --rules rules.toml");
    let socket = udp_to_itself("::1");
    send_all(&socket, 1..=100);
    assert_eq!(receive(&socket, 99), Vec::from_iter((1..=100).filter(|byte| *byte != 3)));
}

#[test]
fn a_held_segment_is_overtaken_by_other_connections_but_not_by_its_own_or_by_a_resend() {
    for address in LOOPBACKS {
        let lab = Lab::new();
        lab.rules(&["when = { op = 'send', port = 7001, nth = 1 }; do = { hold = '1500ms' }"]);
        let inspector = inspect(&lab, "--policy dumb --rules rules.toml");
        let ((mut slow, slow_end), (mut quick, quick_end)) =
            (connection(address, 7001), connection(address, 7002));

        let started = Instant::now();
        b"abcdef".iter().for_each(|byte| slow.write_all(&[*byte]).unwrap());
        quick.write_all(b"x").unwrap();
        assert_eq!(&read_bytes(&quick_end), b"x");
        slow_end.set_nonblocking(true).unwrap();
        assert!(slow_end.peek(&mut [0]).is_err());
        slow_end.set_nonblocking(false).unwrap();
        assert_eq!(&read_bytes(&slow_end), b"a");
        // TCP would have resent it after 200 ms.
        assert!(started.elapsed() >= Duration::from_millis(1500));
        assert_eq!(&read_bytes(&slow_end), b"bcdef");
        inspector.stop(Signal::SIGTERM).succeeds().says("held 1,");
    }
}

#[test]
fn a_large_stream_survives_delays_and_drops() {
    let lab = Lab::new();
    let inspector = inspect(&lab, "--delay 0ms..2ms --fault-rate 0.05 --seed 1");
    for address in LOOPBACKS {
        let (mut client, mut server) = connection(address, 0);
        let mut dice = Dice::new(1);
        let sent: Vec<u8> = (0..1 << 19).flat_map(|_| dice.roll().to_le_bytes()).collect();
        let mut received = Vec::new();
        thread::scope(|scope| {
            scope.spawn(|| {
                client.write_all(&sent).and_then(|()| client.shutdown(std::net::Shutdown::Write)).unwrap()
            });
            server.read_to_end(&mut received).unwrap();
        });
        assert!(received == sent);
    }
    assert!(!inspector.stop(Signal::SIGTERM).succeeds().err.contains("failed 0"));
}

#[test]
fn icmp_is_delayed_each_way_in_a_private_network() {
    let lab = Lab::new();
    for address in LOOPBACKS {
        let ping = lab
            .sh(&format!("nmz-net run --delay 50ms -- ping -U -c 1 {address}"))
            .succeeds()
            .says("saw 2 packets; held 2");
        let milliseconds: f64 =
            ping.out.split("time=").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
        assert!(milliseconds >= 100.0);
    }
    assert!(!lab.sh("iptables -S").out.contains("NFQUEUE"));
}

#[test]
fn ports_that_the_kernel_chose_stay_out_of_keys() {
    let lab = Lab::new();
    let keys = || {
        let trace = lab.sh("NMZ_LOG=debug nmz-net run --policy dumb -- stale-cache --fixed").succeeds().err;
        let classes =
            trace.lines().filter_map(|line| line.rsplit_once(" #")).map(|(class, _)| class.to_owned());
        classes.collect::<std::collections::BTreeSet<_>>()
    };
    let first = keys();
    assert!(
        first.contains("nmz-net: net send stale-cache:#1")
            && first.contains("nmz-net: net send stale-cache from :#1"),
        "{first:?}"
    );
    assert_eq!(first, keys());
}

#[test]
fn held_packets_are_delivered_however_the_inspector_ends() {
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let lab = Lab::new();
        lab.rules(&["when = { op = 'send', nth = 50 }; do = { shell = 'echo holding' }"]);
        let inspector = inspect(&lab, "--delay 1h --rules rules.toml");
        let socket = udp_to_itself("127.0.0.1");
        send_all(&socket, 0..50);
        inspector.once_it_says("holding").stop(signal).says("rule remains");
        assert_eq!(receive(&socket, 50), Vec::from_iter(0..50));
    }
}

#[test]
fn a_busy_queue_is_named() {
    let lab = Lab::new();
    let _first = inspect(&lab, "");
    lab.sh("nmz-net --queue 42").exits(2).says("queue 42 is busy").says("use another number");
}

#[test]
fn an_overflow_of_the_queue_is_reported() {
    let lab = Lab::new();
    let inspector = inspect(&lab, "--delay 1h");
    send_all(&udp_to_itself("127.0.0.1"), std::iter::repeat_n(0, 100_100));
    inspector.stop(Signal::SIGINT).exits(2).says("the kernel dropped");
}
