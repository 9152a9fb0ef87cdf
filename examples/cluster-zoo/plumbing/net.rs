//! Requests and replies of one line each, over TCP and UDP.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use super::{number, random, retry, words};

pub const PORT: u16 = 7000;
pub const OK: &str = "ok";
pub const REFUSED: &str = "refused";

const TIMEOUT: Duration = Duration::from_millis(100);

/// Grows so that a slow peer gets to answer, but stays short so that the end of an outage is noticed.
fn next_timeout(last: Duration, answered: bool) -> Duration {
    if answered { TIMEOUT } else { (last * 2).min(TIMEOUT * 8) }
}

pub fn resolve(host: &str, port: u16) -> SocketAddr {
    let mut addresses = (host, port).to_socket_addrs().expect("resolve a host");
    addresses.find(SocketAddr::is_ipv4).expect("an IPv4 address")
}

pub fn resolve_all(hosts: &[String]) -> Vec<SocketAddr> {
    hosts.iter().map(|host| resolve(host, PORT)).collect()
}

struct Connection(BufReader<TcpStream>);

impl Connection {
    fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self(BufReader::new(stream)))
    }

    fn send(&mut self, line: &str) -> io::Result<()> {
        self.0.get_mut().write_all(format!("{line}\n").as_bytes())
    }

    fn receive(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        if line.pop() == Some('\n') { Ok(line) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }
}

pub fn listen(port: u16) -> TcpListener {
    TcpListener::bind(("0.0.0.0", port)).expect("listen")
}

/// Answers requests for ever, with a thread for each connection.
pub fn serve_on(listener: TcpListener, answer: impl Fn(&[&str]) -> String + Sync) {
    let answer = &answer;
    thread::scope(|scope| {
        for stream in listener.incoming().flatten() {
            scope.spawn(move || -> io::Result<()> {
                let mut connection = Connection::new(stream)?;
                loop {
                    let request = connection.receive()?;
                    connection.send(&answer(&words(&request)))?;
                }
            });
        }
    });
}

pub fn serve(answer: impl Fn(&[&str]) -> String + Sync) {
    serve_on(listen(PORT), answer);
}

/// A TCP client. It reconnects after any failure, so a late reply never answers another request.
pub struct Peer {
    address: SocketAddr,
    connection: Option<Connection>,
    timeout: Duration,
}

impl Peer {
    pub fn new(host: &str) -> Self {
        Self::at(resolve(host, PORT))
    }

    pub fn at(address: SocketAddr) -> Self {
        Self { address, connection: None, timeout: TIMEOUT }
    }

    pub fn all(hosts: &[String]) -> Vec<Self> {
        hosts.iter().map(|host| Self::new(host)).collect()
    }

    /// `None` is an unknown outcome: the request may still take effect.
    pub fn call(&mut self, request: &str) -> Option<String> {
        let reply = self.exchange(request).ok();
        self.timeout = next_timeout(self.timeout, reply.is_some());
        reply.filter(|reply| reply != REFUSED)
    }

    pub fn insist(&mut self, request: &str) -> String {
        retry(|| self.call(request))
    }

    pub fn get(&mut self, key: &str) -> u64 {
        number(&self.insist(&format!("get {key}")))
    }

    fn exchange(&mut self, request: &str) -> io::Result<String> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => Connection::new(TcpStream::connect_timeout(&self.address, self.timeout)?)?,
        };
        connection.0.get_ref().set_read_timeout(Some(self.timeout))?;
        connection.send(request)?;
        let reply = connection.receive()?;
        self.connection = Some(connection);
        Ok(reply)
    }
}

pub struct Datagrams(UdpSocket);

impl Datagrams {
    pub fn bind(port: u16) -> Self {
        Self(UdpSocket::bind(("0.0.0.0", port)).expect("bind"))
    }

    pub fn send(&self, to: SocketAddr, message: &str) {
        // A failed send is one more way to lose a datagram.
        let _ = self.0.send_to(message.as_bytes(), to);
    }

    pub fn receive(&self) -> Option<(SocketAddr, String)> {
        let mut buffer = [0; 512];
        let (length, from) = self.0.recv_from(&mut buffer).ok()?;
        Some((from, String::from_utf8_lossy(&buffer[..length]).into_owned()))
    }

    /// Answers the requests of `Caller`s for ever.
    pub fn serve(&self, mut answer: impl FnMut(&[&str]) -> String) {
        loop {
            if let Some((from, message)) = self.receive()
                && let [id, request @ ..] = &words(&message)[..]
            {
                self.send(from, &format!("{id} {}", answer(request)));
            }
        }
    }
}

/// A UDP client with one request in flight.
pub struct Caller {
    socket: Datagrams,
    id: u64,
    timeout: Duration,
}

impl Caller {
    pub fn new() -> Self {
        Self { socket: Datagrams::bind(0), id: 0, timeout: TIMEOUT }
    }

    pub fn send(&mut self, servers: &[SocketAddr], request: &str) {
        self.id = random();
        for &server in servers {
            self.socket.send(server, &format!("{} {request}", self.id));
        }
    }

    /// Awaits the replies of `count` different servers to the last request.
    pub fn collect(&mut self, count: usize) -> Option<Vec<String>> {
        let deadline = Instant::now() + self.timeout;
        let mut replies = BTreeMap::new();
        while replies.len() < count {
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                break;
            }
            self.socket.0.set_read_timeout(Some(left)).expect("set a timeout");
            if let Some((from, message)) = self.socket.receive()
                && let Some(reply) = message.strip_prefix(&format!("{} ", self.id))
            {
                replies.insert(from, reply.to_owned());
            }
        }
        let answered = replies.len() == count;
        self.timeout = next_timeout(self.timeout, answered);
        answered.then(|| replies.into_values().collect())
    }

    pub fn ask(&mut self, servers: &[SocketAddr], request: &str, count: usize) -> Option<Vec<String>> {
        self.send(servers, request);
        self.collect(count)
    }
}
