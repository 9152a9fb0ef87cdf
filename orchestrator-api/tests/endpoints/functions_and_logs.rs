//! The protobuf protocol, and syslog.

use std::net::UdpSocket;

use orchestrator_api::Options;

use crate::support::{HOLD_CALLS, Lab, Peer, ack, function, nested, number, request};

fn exit(entity: &str) -> Vec<u8> {
    request(entity, 1, 3, &[nested(7, [number(1, 3), nested(4, number(1, 0))].concat()), number(9, 0)])
}

fn initiation(entity: &str) -> Vec<u8> {
    request(entity, 2, 0, &[nested(8, nested(1, entity))])
}

#[test]
fn calls_and_returns_are_acknowledged_on_their_own_connections() {
    let lab = Lab::new(&[]);
    let mut first = Peer::says(lab.protobuf, request("zk1", 1, 1, &[function(1, "foo"), number(9, 0)]));
    assert_eq!(first.take(8), ack(1));
    assert_eq!(lab.next().0, "zk1 call foo");

    let stack = nested(3, [nested(1, "T.java"), nested(2, "T"), nested(3, "foo"), number(4, -1)].concat());
    let param = |name, value| nested(5, [nested(1, name), nested(2, value)].concat());
    let java =
        [nested(1, "main"), number(2, 1), stack, number(4, 2), param("a", "1"), param("b", "x")].concat();
    let returned = request("zk1", 1, 2, &[function(2, "foo"), number(9, 1), nested(10, java)]);
    assert_eq!(Peer::says(lab.protobuf, returned).take(8), ack(2));
    assert_eq!(
        lab.next(),
        (
            "zk1 return foo".into(),
            "Function { thread: \"main\", text: \"a=1, b=x\", is_alone: false }".into()
        )
    );
}

#[test]
fn the_last_exit_is_reported_and_none_is_answered() {
    let (tell, told) = crossbeam_channel::unbounded();
    let on_all_exited = Box::new(move || tell.send(()).unwrap());
    let lab = Lab::with(&[], None, Options { on_all_exited: Some(on_all_exited), ..Options::default() });
    let mut peer =
        Peer::says(lab.protobuf, [initiation("a"), initiation("b"), exit("a"), initiation("b")].concat());
    assert_eq!(peer.take(24), [ack(0); 3].concat());
    assert!(told.is_empty());
    peer.say([exit("b"), request("c", 1, 4, &[function(1, "f")])].concat());
    assert_eq!((peer.take(8), told.len()), (ack(4).to_vec(), 1));
}

#[test]
fn a_held_call_is_overtaken_and_acknowledged_at_the_end() {
    let mut lab = Lab::new(&[HOLD_CALLS]);
    let mut peer =
        Peer::says(lab.protobuf, [1, 2].map(|id| request("a", 1, id.into(), &[function(id, "f")])).concat());
    assert_eq!(peer.take(8), ack(2));
    lab.endpoints = None;
    assert_eq!(peer.rest(), ack(1));
}

#[test]
fn datagrams_of_text_are_log_events() {
    let (lab, socket) = (Lab::new(&[]), UdpSocket::bind("127.0.0.1:0").unwrap());
    let stun = b"\0\x01\0\x10\x21\x12\xa4\x42 became leader";
    for datagram in [&stun[..], b"<13>caf\xe9\n\0", b" plain\r\n"] {
        socket.send_to(datagram, lab.syslog).unwrap();
    }
    for line in ["<13>caf\u{fffd}", "plain"] {
        assert_eq!(lab.next(), ("127.0.0.1 log".into(), format!("Log {{ line: \"{line}\" }}")));
    }
}
