//! The network loads: servers, and clients that each return one figure.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, setrlimit};

use crate::loads::rate;

const ECHO: u16 = 7001;
const SINK: u16 = 7002;
const MESSAGE: usize = 64;
const BLOCK: usize = 128 << 10;
const BURST: usize = 100;

/// `host` runs [`serve`]. A name may end in an MTU.
pub fn run(name: &str, host: &str) -> f64 {
    let (name, mtu) = name.split_once(", MTU ").unwrap_or((name, "65535"));
    set_mtu(if host == "127.0.0.1" { "lo" } else { "eth0" }, mtu);
    let connect = |port| {
        let stream = TcpStream::connect((host, port)).unwrap();
        stream.set_nodelay(true).map(|()| stream).unwrap()
    };
    let round_trips = |streams: Vec<TcpStream>| rate(|_| exchange(&streams)) * streams.len() as f64;
    match name {
        "round trips" => round_trips(vec![connect(ECHO)]),
        "128 KiB writes" => {
            let (mut stream, block) = (connect(SINK), vec![0; BLOCK]);
            rate(|_| stream.write_all(&block).unwrap())
        }
        "round trips, 8 connections" => thread::scope(|scope| {
            let clients = [(); 8].map(|()| scope.spawn(|| round_trips(vec![connect(ECHO)])));
            clients.into_iter().map(|client| client.join().unwrap()).sum()
        }),
        "round trips, 1,000 connections" => round_trips((0..1000).map(|_| connect(ECHO)).collect()),
        "new connections" => rate(|_| exchange(&[connect(ECHO)])),
        "UDP round trips" => datagrams(host, 1),
        "UDP round trips, 100 at once" => datagrams(host, BURST),
        other => panic!("there is no load called {other}"),
    }
}

/// The smaller of the two ends' decides.
fn set_mtu(link: &str, mtu: &str) {
    assert!(Command::new("ip").args(["link", "set", link, "mtu", mtu]).status().unwrap().success());
}

fn exchange(streams: &[TcpStream]) {
    let mut message = [0; MESSAGE];
    streams.iter().for_each(|mut stream| stream.write_all(&message).unwrap());
    streams.iter().for_each(|mut stream| stream.read_exact(&mut message).unwrap());
}

/// Fails if one is lost.
fn datagrams(host: &str, at_once: usize) -> f64 {
    let (socket, mut message) = (UdpSocket::bind("0.0.0.0:0").unwrap(), [0; MESSAGE]);
    socket.connect((host, ECHO)).and(socket.set_read_timeout(Some(Duration::from_secs(5)))).unwrap();
    let bursts = rate(|_| {
        (0..at_once).for_each(|_| assert_eq!(socket.send(&message).unwrap(), MESSAGE));
        (0..at_once).for_each(|_| assert_eq!(socket.recv(&mut message).unwrap(), MESSAGE));
    });
    bursts * at_once as f64
}

/// Returns once all listen.
pub fn serve() {
    setrlimit(Resource::RLIMIT_NOFILE, 4096, 4096).unwrap();
    listen(ECHO, |mut stream| {
        let mut message = [0; MESSAGE];
        while stream.read_exact(&mut message).and_then(|()| stream.write_all(&message)).is_ok() {}
    });
    listen(SINK, |mut stream| {
        let mut buffer = vec![0; BLOCK];
        while stream.read(&mut buffer).is_ok_and(|length| length > 0) {}
    });
    let (socket, mut message) = (UdpSocket::bind(("0.0.0.0", ECHO)).unwrap(), [0; MESSAGE]);
    thread::spawn(move || {
        while let Ok((_, sender)) = socket.recv_from(&mut message) {
            socket.send_to(&message, sender).unwrap();
        }
    });
}

fn listen(port: u16, converse: fn(TcpStream)) {
    let listener = TcpListener::bind(("0.0.0.0", port)).unwrap();
    nix::sys::socket::listen(&listener, nix::sys::socket::Backlog::MAXCONN).unwrap();
    thread::spawn(move || {
        listener.incoming().flatten().for_each(|stream| drop(thread::spawn(move || converse(stream))))
    });
}

/// Sends `bursts` of `size` TCP messages over a loopback, and returns how long each message took.
pub fn travel_times(bursts: usize, size: usize) -> Vec<Duration> {
    let listener = TcpListener::bind(("127.0.0.1", ECHO)).unwrap();
    let mut near = TcpStream::connect(("127.0.0.1", ECHO)).unwrap();
    let (mut far, mut message) = (listener.accept().unwrap().0, [0; MESSAGE]);
    near.set_nodelay(true).unwrap();
    let burst = |_| {
        let sent = Instant::now();
        (0..size).for_each(|_| near.write_all(&message).unwrap());
        Vec::from_iter((0..size).map(|_| far.read_exact(&mut message).map(|()| sent.elapsed()).unwrap()))
    };
    (0..bursts).flat_map(burst).collect()
}
