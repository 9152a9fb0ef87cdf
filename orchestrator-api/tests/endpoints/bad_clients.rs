use orchestrator_api::{Access, Options, Token};
use serde_json::json;

use crate::support::{Lab, Peer, ack, event, frame, function, number, request, with};

const ERROR: [u8; 6] = [2, 0, 0, 0, 8, 2];
const POST: &str = "POST /api/v3/events/e/u HTTP/1.1\r\n";

fn assert_serves(lab: &Lab) {
    lab.cycle(&event("PacketEvent", json!({})));
    assert_eq!(Peer::says(lab.protobuf, request("a", 1, 1, &[function(1, "f")])).take(8), ack(1));
}

#[test]
fn malformed_and_oversized_requests_get_an_error() {
    let lab = Lab::new(&[]);
    let large = "x".repeat(1 << 20);
    for (request, status) in [
        ("\x16\x03\x01 hello\r\n\r\n".to_owned(), 400),
        (format!("{POST}Content-Length: -1\r\n\r\n"), 400),
        (format!("{POST}Transfer-Encoding: chunked\r\n\r\nzz\r\n"), 400),
        (format!("{POST}Content-Length: 99999999999\r\n\r\n"), 413),
        (format!("{POST}Transfer-Encoding: chunked\r\n\r\n100001\r\n{large}x\r\n0\r\n\r\n"), 413),
        (format!("{POST}Cookie: {large}\r\n\r\n"), 431),
    ] {
        Peer::says(lab.rest, request).reply().is(status, "");
    }
    for bytes in [
        format!("{POST}\r\n").into_bytes(),
        vec![1, 0, 16, 0],
        frame(&[vec![0xff; 9]]),
        frame(&[]),
        request("a", 1, 1, &[]),
        request("a", 7, 1, &[function(1, "f")]),
        frame(&[number(2, 1), function(1, "f")]),
    ] {
        assert_eq!(Peer::says(lab.protobuf, bytes).rest(), ERROR);
    }
    assert_serves(&lab);
}

#[test]
fn slow_clients_hold_up_nobody_and_are_dropped() {
    let lab = Lab::new(&[]);
    let mut quiet = Peer::says(lab.protobuf, []);
    let mut polling = lab.send("GET", "/api/v3/actions/patient", "", "");
    let slow = [POST, &format!("{POST}Content-Length: 9\r\n\r\n{{")].map(|part| Peer::says(lab.rest, part));
    let half_a_frame = Peer::says(lab.protobuf, [9, 0, 0, 0, 10]);
    assert_serves(&lab);
    slow.into_iter().for_each(|mut peer| drop(peer.reply().is(408, "")));
    assert_eq!(half_a_frame.rest(), ERROR);

    quiet.say(request("a", 1, 1, &[function(1, "f")]));
    assert_eq!(quiet.take(8), ack(1));
    lab.post(&with(event("PacketEvent", json!({})), "entity", "patient")).json();
    polling.reply().json();
}

#[test]
fn vanished_clients_hold_up_nobody_and_lose_no_action() {
    let lab = Lab::new(&[]);
    lab.post(&with(event("PacketEvent", json!({})), "entity", "never polls")).json();
    drop(lab.send("GET", "/api/v3/actions/e", "", ""));
    drop(Peer::says(lab.protobuf, request("a", 1, 1, &[function(1, "f")])));
    assert_serves(&lab);
    assert_eq!(lab.ask("GET", "/api/v3/actions/never%20polls", "").json()["event_uuid"], "u1");
}

#[test]
fn entities_are_limited_while_they_are_owed_something() {
    let lab = Lab::new(&[]);
    let mut peer = Peer::says(lab.rest, "");
    let mut post = |entity: usize| {
        let body = with(
            event("NopEvent", json!({})),
            "entity",
            if entity == 0 { "e".into() } else { entity.to_string() },
        )
        .to_string();
        peer.say(format!(
            "POST /api/v3/events/e/u1 HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        ));
        peer.reply()
    };
    (0..10_000).for_each(|entity| drop(post(entity).is(200, "")));
    post(10_000).is(503, "10000 entities");
    lab.take();
    post(10_000).is(200, "");
}

#[test]
fn a_web_page_cannot_drive_it() {
    let lab = Lab::new(&[]);
    let ask = |headers: &str| lab.send("GET", "/", &format!("{headers}\r\n"), "").reply();
    for headers in [
        "Origin: https://page.example",
        "Origin: null",
        "Sec-Fetch-Site: cross-site",
        "Host: 0.0.0.0:10080\r\nUser-Agent: Mozilla/5.0",
        "Host: rebound.example:10080",
        "Host: 127.0.0.1.rebound.example",
    ] {
        ask(headers).is(403, "");
    }
    for headers in [
        "Host: 127.0.0.1:10080\r\nUser-Agent: python-requests/2.9.1",
        "Host: [::1]:10080",
        "Host: db1:10080",
        "Host: localhost\r\nUser-Agent: node\r\nSec-Fetch-Mode: cors\r\nAccept-Language: *",
    ] {
        ask(headers).is(200, "Hello");
    }
}

#[test]
fn a_token_is_needed_for_every_request() {
    let token = Token::new("s3cret".into()).ok();
    let lab = Lab::with(&[], None, Options { token, ..Options::default() });
    for (bearer, status) in [("", 401), ("Bearer s3cre", 401), ("Basic s3cret", 401), ("Bearer s3cret", 200)]
    {
        let headers = format!("Host: ci.example\r\nAuthorization: {bearer}\r\n");
        lab.send("POST", "/api/v3/control?op=disableOrchestration", &headers, "").reply().is(status, "");
    }
}

#[test]
fn an_unprotected_socket_stays_on_loopback() {
    let access = Access { token: Token::new("t".into()).ok(), is_insecure: false, opt_out: "--insecure" };
    let everywhere = "0.0.0.0:0".parse().unwrap();
    let unprotected = [
        access.protobuf(everywhere),
        access.syslog(everywhere),
        Access { token: None, ..access }.rest(everywhere),
    ];
    for refused in unprotected {
        assert!(refused.err().unwrap().to_string().ends_with("allow that with --insecure"));
    }
}
