//! nmz's own inspectors as clients.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::thread;

use crossbeam_channel::Receiver;
use orchestrator_api::Client;
use orchestrator_core::{Detail, Event, FileError, Op, Orchestrator, Outcome};

use crate::support::{HOLD_CALLS, Lab, PATIENCE, SEED, describe};

const NODE: &str = "db 1/é";
const CALL: Event = Event {
    node: NODE,
    op: Op::Call,
    target: "f",
    detail: Detail::Function { thread: "t", text: "a=\"1\"", is_alone: false },
};

fn connect(address: std::net::SocketAddr) -> Client {
    Client::connect(&format!("http://{address}/api/v3"), NODE, None).unwrap()
}

fn submit(client: &Client, event: &Event<'_>) -> Receiver<Outcome> {
    let (answer, answered) = crossbeam_channel::bounded(1);
    client.submit(event).then(move |outcome| drop(answer.send(outcome)));
    answered
}

#[test]
fn events_and_outcomes_arrive_whole() {
    let lab = Lab::new(&[
        "{ when = { op = 'write', caller = 'cp' }, do = { fail = 'ENOSPC' } }",
        "{ when = { op = 'send' }, do = 'duplicate' }",
        "{ when = { op = 'threads' }, do = { schedule = 'mild' } }",
        "{ when = { op = 'call' }, do = { hold = '1ms' } }",
    ]);
    let client = connect(lab.rest);
    let ask = |event: Event<'_>| submit(&client, &event).recv_timeout(PATIENCE).unwrap();
    let file = Detail::File { path: "a\n\\1", offset: u64::MAX, length: 5, caller: "cp", thread: 9 };
    let packet = Detail::Packet {
        to: "b",
        port: Some(1),
        length: 900,
        sender: "s",
        receiver: "r",
        opening: b"\0\xff\"",
    };
    for (event, outcome) in [
        (Event { op: Op::Write, target: "a\n\\#", detail: file, ..CALL }, Outcome::Fail(FileError::NoSpace)),
        (Event { op: Op::Send, target: "b:1/udp", detail: packet, ..CALL }, Outcome::Duplicate),
        (CALL, Outcome::Proceed),
    ] {
        assert_eq!((ask(event), lab.next()), (outcome, describe(&event)));
    }
    let threads = Event { op: Op::Threads, detail: Detail::ThreadSet { threads: 3, millicores: 1 }, ..CALL };
    assert!(matches!(ask(threads), Outcome::Schedule(assigned) if assigned.len() == 3));
    assert_eq!((client.seed(), client.report().tally), (SEED, lab.local.report().tally));
}

#[test]
fn two_inspectors_of_one_name_get_their_own_answers() {
    let lab = Lab::new(&["{ when = { target = 'g' }, do = { raise = 'E' } }"]);
    let clients = [0; 2].map(|_| connect(lab.rest));
    for _ in 0..20 {
        let answers = [submit(&clients[0], &CALL), submit(&clients[1], &Event { target: "g", ..CALL })];
        let outcomes = answers.map(|answer| answer.recv_timeout(PATIENCE).unwrap());
        assert_eq!(outcomes, [Outcome::Proceed, Outcome::Raise("E".into())]);
    }
}

#[test]
fn a_frozen_server_is_given_up_and_a_long_hold_is_not() {
    let lab = Lab::new(&[HOLD_CALLS]);
    let patient = connect(lab.rest);
    let held = submit(&patient, &CALL);

    let frozen = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = frozen.local_addr().unwrap();
    let greeting = thread::spawn(move || {
        let mut stream = frozen.accept().unwrap().0;
        assert!(stream.read(&mut [0; 999]).unwrap() > 0);
        stream.write_all(b"HTTP/1.1 200 OK\r\nnmz-seed: 1\r\ncontent-length: 0\r\n\r\n").unwrap();
        (frozen, stream)
    });
    let client = connect(address);
    let _open = greeting.join().unwrap();
    // So that the other client's GET has timed out by the time this one gives up.
    thread::sleep(std::time::Duration::from_millis(200));
    assert_eq!(submit(&client, &CALL).recv_timeout(PATIENCE), Ok(Outcome::Proceed));

    assert!(held.is_empty());
    lab.local.calm();
    assert_eq!((held.recv_timeout(PATIENCE), patient.report().tally.held), (Ok(Outcome::Proceed), 1));
}
