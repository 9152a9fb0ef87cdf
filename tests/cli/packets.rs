use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use orchestrator_core::Dice;
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketOption;
use pcap_file::pcapng::blocks::opt_common::CommonOption;
use pcap_file::pcapng::{Block, PcapNgReader};

use crate::live::{IDLE_NODES, Live};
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

pub fn send_all(socket: &UdpSocket, bytes: impl Iterator<Item = u8>) {
    bytes.for_each(|byte| assert_eq!(socket.send(&[byte]).unwrap(), 1));
}

pub fn receive(socket: &UdpSocket, datagrams: usize) -> Vec<u8> {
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

pub fn read_bytes<const N: usize>(mut stream: &TcpStream) -> [u8; N] {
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

/// TCP's own window would let ten through, and the rest only after their delay.
#[test]
fn the_delays_of_tcp_messages_do_not_add_up_between_hosts_or_on_a_loopback() {
    let rule = "[[rule]]\nwhen = { op = 'send' }\ndo = { hold = '2s' }";
    let (hosts, bare) = (Live::start("", &format!("{IDLE_NODES}{rule}")), Live::start("", rule));
    let mut connections = vec![hosts.tcp("n1", "n2", 7000)];
    connections
        .extend(["127.0.0.1", "127.0.0.2", "::1"].map(|address| bare.on("main", || connection(address, 0))));
    let started = Instant::now();
    for (near, _) in &mut connections {
        (0..100).for_each(|number| near.write_all(&[number; 100]).unwrap());
    }
    for (_, far) in &connections {
        (0..100).for_each(|number| assert_eq!(read_bytes(far), [number; 100]));
    }
    assert!((Duration::from_secs(2)..Duration::from_secs(4)).contains(&started.elapsed()));
    // Each was resent meanwhile, and the handshake's are the other two.
    hosts.finish().0.succeeds().says("102 packets").says("held 100,");
}

#[test]
fn the_resend_of_a_dropped_segment_gets_through_and_is_no_event() {
    let live = Live::start(
        "",
        &format!("faults = ['drop']\n{IDLE_NODES}[[rule]]\nwhen = {{ op = 'send' }}\ndo = 'drop'"),
    );
    let (mut near, far) = live.tcp("n1", "n2", 7000);
    let started = Instant::now();
    for byte in *b"abc" {
        near.write_all(&[byte]).unwrap();
        assert_eq!(read_bytes(&far), [byte]);
    }
    assert!(started.elapsed() < Duration::from_secs(5));
    live.finish().0.says("5 packets").says("failed 3");
}

#[test]
fn a_datagram_is_duplicated_whole_and_a_connection_is_reset_at_both_ends() {
    let lab = Lab::new();
    lab.rules(&[
        "when = { protocol = 'udp', port = 7000 }; do = 'duplicate'",
        "when = { op = 'send', port = 7001 }; do = 'reset'",
    ]);
    let inspector = inspect(&lab, "--policy dumb --rules rules.toml");
    for address in LOOPBACKS {
        let socket = UdpSocket::bind((address, 7000)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let (sent, mut received) = (Vec::from_iter((0..60_000).map(|at| (at % 251) as u8)), vec![0; 65_000]);
        for datagram in [&sent[..], b"last"] {
            socket.send_to(datagram, (address, 7000)).unwrap();
            for _ in 0..2 {
                let length = socket.recv(&mut received).unwrap();
                assert!(received[..length] == *datagram);
            }
        }
        let (mut near, far) = connection(address, 7001);
        near.write_all(b"x").unwrap();
        for mut end in [far, near] {
            assert_eq!(end.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
        }
    }
    inspector.stop(Signal::SIGINT).succeeds().says("failed 6");
}

#[test]
fn fifty_thousand_packets_can_be_held() {
    let lab = Lab::new();
    lab.rules(&[
        "when = { op = 'send', times = 50000 }; do = { hold = '1h' }; until = { op = 'send', nth = 50001 }",
    ]);
    let inspector = inspect(&lab, "--policy dumb --rules rules.toml");
    let socket = udp_to_itself("127.0.0.1");
    nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::RcvBufForce, &(256 << 20)).unwrap();
    send_all(&socket, std::iter::repeat_n(0, 50_000).chain([1]));
    let arrived = receive(&socket, 50_001);
    assert_eq!((arrived[0], arrived.iter().filter(|byte| **byte == 0).count()), (1, 50_000));
    inspector.stop(Signal::SIGINT).succeeds().says("held 50000");
}

/// Each packet's last byte, and its comment.
pub fn captured(path: std::path::PathBuf) -> Vec<(u8, String)> {
    let (mut reader, mut packets) =
        (PcapNgReader::new(std::fs::File::open(path).unwrap()).unwrap(), Vec::new());
    while let Some(block) = reader.next_block() {
        let (Block::EnhancedPacket(packet), _) = block.unwrap() else { continue };
        let comment = match &packet.options[..] {
            [EnhancedPacketOption::Common(CommonOption::Comment(text))] => text.to_string(),
            _ => String::new(),
        };
        packets.push((*packet.data.last().unwrap(), comment));
    }
    packets
}

#[test]
fn a_run_saves_its_packets_with_holds_and_drops_as_comments() {
    let rules = "[[rule]]\nwhen = { nth = 1, op = 'send' }\ndo = { hold = '200ms' }\n[[rule]]\nwhen = { nth = 2, op = 'send' }\ndo = 'drop'";
    let live = Live::start("--pcap", &format!("faults = ['drop']\n{IDLE_NODES}{rules}"));
    let (sender, receiver) = (live.udp("n1", 7000), live.udp("n2", 7000));
    sender.connect(receiver.local_addr().unwrap()).unwrap();
    send_all(&sender, 1..=3);
    receive(&receiver, 2);
    live.ctl("partition n1").succeeds();
    send_all(&sender, 4..=4);
    live.udp("client", 7000).send_to(&[5; 3000], receiver.local_addr().unwrap()).unwrap();
    receive(&receiver, 1);
    let (_, lab) = live.finish();

    let mut packets = captured(lab.path(".nmz/runs/1/packets.pcapng"));
    packets.sort();
    assert!(packets[0].1.starts_with("held ") && packets[0].1.ends_with("s by nmz"), "{packets:?}");
    let rest = [(2, "dropped"), (3, ""), (4, "dropped by a partition"), (5, "")];
    assert_eq!(packets[1..], rest.map(|(byte, comment)| (byte, comment.to_owned())));

    lab.sh("nmz-net run --delay 1ms --pcap ping.pcapng -- ping -c 1 ::1").succeeds();
    assert_eq!(captured(lab.path("ping.pcapng")).len(), 2);
}

#[test]
fn a_container_is_inspected_both_ways_and_restored_however_that_ends() {
    let lab = Lab::new();
    let container = lab.start("unshare --net sh -c 'echo made; exec sleep 600'").once_it_says("made");
    let (pid, enter) = (container.pid(), format!("nsenter -n -t {}", container.pid()));
    lab.sh(&format!(
        "ip link add outer type veth peer name odd-name netns {pid} && ip addr add 10.9.0.1/24 dev outer && \
         ip link set outer up && {enter} sh -c 'ip addr add 10.9.0.2/24 dev odd-name && ip link set odd-name up && \
         ip link set lo up && iptables -A INPUT -p icmp -m length --length 500: -j DROP'"
    ))
    .succeeds();
    let state = || {
        lab.sh(&format!("{enter} sh -c 'nft -s list ruleset && cat /proc/net/netfilter/nfnetlink_queue'"))
            .succeeds()
            .out
    };
    let before = state();

    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let inspector = lab.start(&format!("nmz-net --pid {pid} --delay 20ms")).once_it_says("inspecting");
        assert_ne!(state(), before);
        lab.sh(&format!("ping -c 1 10.9.0.2 && {enter} ping -c 1 127.0.0.1")).succeeds();
        // Its own firewall still has its say.
        lab.sh("ping -c 1 -W 0.3 -s 600 10.9.0.2").exits(1);
        inspector.stop(signal).says("saw 5 packets; held 5");
        assert_eq!(state(), before);
    }

    let inspector = lab.start(&format!("nmz-net --pid {pid} --delay 1h")).once_it_says("inspecting");
    nix::sys::signal::kill(
        nix::unistd::Pid::from_raw(crate::support::children(inspector.pid())[0]),
        Signal::SIGKILL,
    )
    .unwrap();
    inspector.wait().exits(2);
    assert_eq!(state(), before);
    lab.sh("ping -c 1 10.9.0.2").succeeds();

    lab.sh("nmz-net --pid $$").exits(2).says("no network namespace of its own");
    let inspector = lab.start(&format!("nmz-net --pid {pid}")).once_it_says("inspecting");
    drop(container);
    inspector.wait().succeeds();
}
