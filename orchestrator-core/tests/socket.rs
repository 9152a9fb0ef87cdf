//! The core behind a real unix socket, with clients that misbehave.

use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use crossbeam_channel::{Receiver, unbounded};
use orchestrator_core::policy::Dumb;
use orchestrator_core::{Detail, Event, Local, Op, Orchestrator, Outcome, Remote, Scheduler, Server};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(30);

fn core(rules: &[&str]) -> Arc<Local> {
    let rules = rules.iter().map(|rule| toml::from_str(rule).unwrap()).collect();
    Arc::new(Local::start(Scheduler::new(42, Box::new(Dumb), rules), drop))
}

fn socket_path() -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("socket");
    (folder, path)
}

fn call(orchestrator: &dyn Orchestrator, function: &str) -> Receiver<Outcome> {
    let (answer, answered) = unbounded();
    let event = Event {
        node: "app",
        op: Op::Call,
        target: function,
        detail: Detail::Function { thread: "", text: "", is_alone: false },
    };
    orchestrator.submit(&event).then(move |outcome| drop(answer.send(outcome)));
    answered
}

fn assert_proceeds(answered: &Receiver<Outcome>) {
    assert_eq!(answered.recv_timeout(PATIENCE), Ok(Outcome::Proceed));
}

#[test]
fn one_client_waits_for_the_event_of_another() {
    let (_folder, path) = socket_path();
    let rule = "when = { target = 'first' }\ndo = { hold = '1h' }\nuntil = { target = 'second' }";
    let _server = Server::start(&path, core(&[rule])).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    let [one, other] = [(); 2].map(|()| Remote::connect(&path).unwrap());
    assert_eq!(one.seed(), 42);

    let first = call(&one, "first");
    assert_proceeds(&call(&one, "unrelated"));
    assert!(first.is_empty());
    assert_proceeds(&call(&other, "second"));
    assert_proceeds(&first);
    assert_eq!(one.report().tally.held, 1);
}

#[test]
fn a_burst_larger_than_the_socket_buffers_is_answered() {
    let (_folder, path) = socket_path();
    let server_core = core(&[]);
    let _server = Server::start(&path, server_core.clone()).unwrap();
    let client = Remote::connect(&path).unwrap();
    let answers: Vec<_> = (0..30_000).map(|_| call(&client, "f")).collect();
    answers.iter().for_each(assert_proceeds);
    assert_eq!(server_core.report().classes[0].count, 30_000);
}

#[test]
fn garbage_and_dead_peers_harm_no_other_client() {
    let (_folder, path) = socket_path();
    let _server =
        Server::start(&path, core(&["when = { target = 'slow' }\ndo = { hold = '10ms' }"])).unwrap();
    let good = Remote::connect(&path).unwrap();

    let huge_string = b"nmz\x06\x0a\0\0\0\x01\xfd\xff\xff\xff\xff\xff\xff\xff\x7f";
    for garbage in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"nmz\x09", b"nmz\x06\xff\xff\xff\xff", huge_string] {
        let mut stream = UnixStream::connect(&path).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(garbage).unwrap();
        let hung_up = stream.take(100).read_to_end(&mut Vec::new());
        assert!(
            hung_up.map_or_else(
                |error| error.kind() == std::io::ErrorKind::ConnectionReset,
                |length| length < 100
            )
        );
    }
    let _silent = UnixStream::connect(&path).unwrap();
    let mut half_a_frame = UnixStream::connect(&path).unwrap();
    half_a_frame.write_all(b"nmz\x06\x20\0\0\0ab").unwrap();
    call(&Remote::connect(&path).unwrap(), "slow");

    assert_proceeds(&call(&good, "slow"));
    assert_eq!(good.report().tally.held, 1, "it was the server that answered");
}

#[test]
fn a_server_that_freezes_holds_nothing_for_ever() {
    let (_folder, path) = socket_path();
    let listener = UnixListener::bind(&path).unwrap();
    let frozen = thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(b"nmz\x06\x02\0\0\0\0\x07").unwrap();
        stream
    });
    let client = Remote::connect(&path).unwrap();
    let _stream = frozen.join().unwrap();
    assert_proceeds(&call(&client, "f"));
    assert_eq!(call(&client, "f").try_recv(), Ok(Outcome::Proceed));
}

#[test]
fn only_a_stale_socket_is_replaced() {
    let (_folder, path) = socket_path();
    let refusal = || format!("{:#}", Server::start(&path, core(&[])).err().unwrap());
    fs::write(&path, "precious").unwrap();
    assert!(refusal().contains("is not a socket"));
    assert_eq!(fs::read_to_string(&path).unwrap(), "precious");

    fs::remove_file(&path).unwrap();
    drop(UnixListener::bind(&path).unwrap());
    let server = Server::start(&path, core(&[])).unwrap();
    assert!(refusal().contains("another server"));
    drop(server);
    assert!(!path.exists());
}
