//! `nmz-net --openflow`, against a real Open vSwitch.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::thread;

use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use orchestrator_core::Dice;

use crate::packets::{captured, read_bytes, receive, send_all};
use crate::support::{Lab, PATIENCE, Running, children, eventually};

const MANAGEMENT: &str = "/run/openvswitch/br0.mgmt";
const H2: [&str; 2] = ["10.0.0.2", "fd00::2"];
const HELLO: [u8; 8] = [4, 0, 0, 8, 0, 0, 0, 0];

/// See tests/data/bridge.sh.
struct Bridge {
    _daemons: Running,
    lab: Lab,
}

impl Bridge {
    fn new() -> Self {
        let lab = Lab::new();
        lab.sh("mount -t tmpfs none /run").succeeds();
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/bridge.sh");
        let daemons = lab.start(&format!("unshare --pid --kill-child {script}")).once_it_says("ready");
        Self { _daemons: daemons, lab }
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.lab.sh(script).succeeds().out
    }

    fn inspect(&self, options: &str) -> Running {
        self.lab
            .start(&format!("nmz-net --openflow {MANAGEMENT} {options}"))
            .once_it_says("inspecting bridge")
    }

    fn listen(&self, address: &str, options: &str) -> Running {
        self.lab.start(&format!("nmz-net --openflow {address} {options}")).once_it_says("listening")
    }

    fn flows(&self) -> String {
        self.sh("ovs-ofctl --no-stats --sort dump-flows br0")
    }

    fn on<T: Send>(&self, host: &str, work: impl FnOnce() -> T + Send) -> T {
        let network = File::open(format!("/run/netns/{host}")).unwrap();
        let enter = || setns(network, CloneFlags::CLONE_NEWNET).map(|()| work()).unwrap();
        thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }

    /// From h1 to h2.
    fn udp(&self, address: &str, port: u16) -> (UdpSocket, UdpSocket) {
        let far = self.on("h2", || UdpSocket::bind((address, port)).unwrap());
        let near = self.on("h1", || UdpSocket::bind(("::", 0)).unwrap());
        near.connect((address, port)).and(far.set_read_timeout(Some(PATIENCE))).unwrap();
        (near, far)
    }

    fn tcp(&self, address: &str, port: u16) -> (TcpStream, TcpStream) {
        let listener = self.on("h2", || TcpListener::bind((address, port)).unwrap());
        let near =
            self.on("h1", || TcpStream::connect_timeout(&listener.local_addr().unwrap(), PATIENCE).unwrap());
        let ends = (near, listener.accept().unwrap().0);
        ends.0.set_read_timeout(Some(PATIENCE)).and(ends.1.set_read_timeout(Some(PATIENCE))).unwrap();
        ends
    }

    #[track_caller]
    fn pings(&self) {
        self.sh("ip netns exec h1 ping -c 1 -W 30 10.0.0.2");
    }
}

#[test]
fn as_its_controller_nmz_reorders_datagrams_across_a_bridge() {
    let bridge = Bridge::new();
    let inspector = bridge.listen("6653", "--delay 20ms..200ms");
    bridge.sh("ovs-vsctl set-controller br0 tcp:127.0.0.1:6653");
    let inspector = inspector.once_it_says("inspecting bridge");
    for (near, far) in H2.map(|address| bridge.udp(address, 7000)) {
        send_all(&near, 0..50);
        let mut arrived = receive(&far, 50);
        assert!(!arrived.is_sorted());
        arrived.sort();
        assert_eq!(arrived, Vec::from_iter(0..50));
    }
    inspector.stop(Signal::SIGTERM).succeeds().says("held 100, failed 0").says("del-controller");
    assert_eq!(bridge.flows(), "");
}

#[test]
fn a_stream_of_jumbo_frames_survives_delays() {
    let bridge = Bridge::new();
    let inspector = bridge.inspect("--delay 0ms..5ms");
    for (mut near, mut far) in H2.map(|address| bridge.tcp(address, 7000)) {
        let mut dice = Dice::new(1);
        let (sent, mut received) = (Vec::from_iter((0..1 << 20).map(|_| dice.roll() as u8)), Vec::new());
        thread::scope(|scope| {
            scope.spawn(|| near.write_all(&sent).and_then(|()| near.shutdown(Shutdown::Write)).unwrap());
            far.read_to_end(&mut received).unwrap();
        });
        assert!(received == sent);
    }
    assert!(!inspector.stop(Signal::SIGTERM).succeeds().err.contains("held 0"));
}

#[test]
fn rules_drop_duplicate_reset_and_partition() {
    let bridge = Bridge::new();
    bridge.lab.rules(&[
        "when = { port = 7000, nth = 2 }; do = 'drop'",
        "when = { port = 7000, nth = 3 }; do = 'duplicate'",
        "when = { op = 'send', port = 7001 }; do = 'reset'",
        "when = { port = 7002 }; do = 'partition'; reject = true; on = '10.0.0.2'",
    ]);
    let inspector = bridge.inspect("--policy dumb --rules rules.toml --pcap frames.pcapng");
    let (near, far) = bridge.udp(H2[0], 7000);
    send_all(&near, 1..=4);
    assert_eq!(receive(&far, 4), [1, 3, 3, 4]);

    for (mut near, far) in H2.map(|address| bridge.tcp(address, 7001)) {
        near.write_all(b"x").unwrap();
        for mut end in [far, near] {
            assert_eq!(end.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
        }
    }

    let (near, _far) = bridge.udp(H2[0], 7002);
    eventually("a refusal", || {
        near.send(&[0]).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    });
    inspector.stop(Signal::SIGTERM).succeeds();
    assert!(captured(bridge.lab.path("frames.pcapng")).contains(&(2, "dropped".to_owned())));
}

#[test]
fn held_frames_arrive_and_the_flows_are_as_before_however_the_inspector_ends() {
    let bridge = Bridge::new();
    bridge.sh("ovs-ofctl add-flow br0 priority=9,udp,tp_dst=9,actions=drop && ovs-ofctl set-frags br0 drop");
    bridge.lab.rules(&["when = { op = 'send', nth = 50 }; do = { shell = 'echo holding' }"]);
    let (before, (near, far)) = (bridge.flows(), bridge.udp(H2[0], 7000));
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let inspector = bridge.inspect("--delay 1h --rules rules.toml");
        send_all(&near, 0..50);
        assert!(!inspector.once_it_says("holding").stop(signal).says("held 50").err.contains("warning"));
        assert_eq!(receive(&far, 50), Vec::from_iter(0..50));
        assert_eq!(bridge.flows(), before);
        bridge.pings();
    }
    assert_eq!(bridge.sh("ovs-ofctl get-frags br0"), "drop\n");
}

#[test]
fn the_flows_are_renewed_and_expire_if_nobody_is_left_to_remove_them() {
    let bridge = Bridge::new();
    let (before, inspector) = (bridge.flows(), bridge.inspect(""));
    bridge.sh("ovs-ofctl del-flows br0 ip && ovs-ofctl del-flows br0 ipv6");
    eventually("the flows are back", || bridge.flows().lines().count() == 3);
    kill(Pid::from_raw(children(inspector.pid())[0]), Signal::SIGKILL).unwrap();
    inspector.wait().exits(2);
    eventually("the flows expire", || bridge.flows() == before);
}

/// h2 is moved behind br1, which lets in only what br0's flows have tagged and marked.
#[test]
fn the_flows_of_two_bridges_still_decide_where_frames_go() {
    let bridge = Bridge::new();
    bridge.sh("ovs-vsctl del-port port2 -- add-br br1 -- set bridge br1 datapath_type=netdev \
        -- add-port br1 port2 -- add-port br0 to1 -- set interface to1 type=patch options:peer=to0 \
        -- add-port br1 to0 -- set interface to0 type=patch options:peer=to1");
    let inspector = bridge.listen("/run/openvswitch/nmz.sock", "--policy dumb");
    bridge.sh("for name in br0 br1; do ovs-vsctl set-controller $name unix:nmz.sock; done
        add() { ovs-ofctl -O OpenFlow13 add-flow \"$@\"; }
        add br0 priority=2,udp,tp_dst=9,actions=drop &&
        add br0 'priority=1,ip,in_port=port1,actions=set_field:5->pkt_mark,mod_vlan_vid:7,output:to1' &&
        add br1 priority=3,ip,dl_vlan=7,pkt_mark=5,actions=pop_vlan,output:port2 &&
        add br1 priority=2,ip,actions=drop");
    let inspector = inspector.once_it_says("inspecting bridge").once_it_says("inspecting bridge");
    let [(barred, unreached), (near, far)] = [9, 7000].map(|port| bridge.udp(H2[0], port));
    send_all(&barred, 0..1);
    send_all(&near, 0..10);
    assert_eq!(receive(&far, 10), Vec::from_iter(0..10));
    unreached.set_nonblocking(true).unwrap();
    assert!(unreached.recv(&mut [0]).is_err());
    inspector.stop(Signal::SIGTERM).succeeds().says("saw 21 packets");
    assert_eq!(bridge.flows().lines().count(), 2);
    assert!(!std::path::Path::new("/run/openvswitch/nmz.sock").exists());
}

#[test]
fn a_bridge_without_openflow_13_is_told_of_and_held_frames_outlast_its_connection() {
    let bridge = Bridge::new();
    bridge.lab.rules(&["when = { op = 'send' }; do = { shell = 'echo holding' }"]);
    let (inspector, (near, far)) = (bridge.inspect("--delay 1h --rules rules.toml"), bridge.udp(H2[0], 7000));
    send_all(&near, 7..8);
    let inspector = inspector.once_it_says("holding");
    bridge.sh("ovs-vsctl set bridge br0 protocols=OpenFlow10,OpenFlow14");
    let inspector = inspector.once_it_says("does not speak OpenFlow 1.3");
    bridge.sh("ovs-vsctl set bridge br0 protocols=OpenFlow13");
    inspector.once_it_says("inspecting bridge").stop(Signal::SIGTERM).succeeds();
    assert_eq!(receive(&far, 1), [7]);
}

#[test]
fn a_flow_that_the_bridge_refuses_is_reported_and_the_others_are_removed() {
    let bridge = Bridge::new();
    bridge.sh("ovs-vsctl -- --id=@t create flow_table flow_limit=2 -- set bridge br0 flow_tables=0=@t");
    let before = bridge.flows();
    let inspector = bridge.lab.start(&format!("nmz-net --openflow {MANAGEMENT}"));
    let inspector = inspector.once_it_says("refused a flow with OpenFlow error FLOW_MOD_FAILED, code 1");
    inspector.stop(Signal::SIGTERM).says("no bridge was inspected");
    assert_eq!(bridge.flows(), before);
}

#[test]
fn peers_that_babble_or_stall_hold_up_nobody() {
    let bridge = Bridge::new();
    let mut inspector = bridge.listen("127.0.0.1:6653", "--delay 1ms");
    let call = |bytes: &[&[u8]]| {
        let mut peer = TcpStream::connect("127.0.0.1:6653").unwrap();
        peer.write_all(&bytes.concat()).and(peer.set_read_timeout(Some(PATIENCE))).map(|()| peer).unwrap()
    };
    let _stalled = [call(&[]), call(&[&HELLO, &[4, 10, 255, 255, 0, 0, 0, 0, 1]])];
    let garbage: [(&[&[u8]], _); _] = [
        (&[b"GET / HTTP/1.1\r\n\r\n"], "sent what is not OpenFlow 1.3"),
        (&[&[4, 2, 0, 8, 0, 0, 0, 0]], "did not begin with a hello"),
        (&[&HELLO, &[4, 10, 0, 9, 0, 0, 0, 0, 1]], "sent a malformed message of type 10"),
    ];
    for (bytes, complaint) in garbage {
        call(bytes).read_to_end(&mut Vec::new()).unwrap();
        inspector = inspector.once_it_says(complaint);
    }
    // After nmz's hello and its request for features.
    let answers: [u8; 33] = read_bytes(&call(&[&HELLO, &[4, 2, 0, 9, 1, 2, 3, 4, 5]]));
    assert_eq!(answers[24..], [4, 3, 0, 9, 1, 2, 3, 4, 5]);

    let before = bridge.flows();
    bridge.sh("ovs-vsctl -- --id=@c create controller 'target=\"tcp:127.0.0.1:6653\"' type=service \
        -- add bridge br0 controller @c");
    let inspector = inspector.once_it_says("inspecting bridge");
    bridge.pings();
    inspector.stop(Signal::SIGTERM).succeeds().says("held 2");
    assert_eq!(bridge.flows(), before);
}

#[test]
fn an_address_that_is_exposed_or_of_no_use_is_refused() {
    let lab = Lab::new();
    lab.sh("nmz-net --openflow 0.0.0.0:6653").exits(2).says("--insecure");
    let _first = lab.start("nmz-net --openflow 0.0.0.0:6653 --insecure").once_it_says("tcp:0.0.0.0:6653");
    lab.sh("nmz-net --openflow 6653").exits(2).says("cannot listen on tcp:127.0.0.1:6653");
    lab.sh("nmz-net --openflow 65536").exits(2).says("expected a port");
    lab.sh("nmz-net --openflow ./br0.mgmt").exits(2).says("no bridge answers at ./br0.mgmt");
    lab.write("file", "kept");
    lab.sh("nmz-net --openflow ./file").exits(2).says("cannot listen on unix:./file");
    assert_eq!(lab.read("file"), "kept");
}
