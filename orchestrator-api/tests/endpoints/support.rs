use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use orchestrator_api::{Access, Endpoints, Options, Socket};
use orchestrator_core::policy::Dumb;
use orchestrator_core::{Event, Local, Moment, Rule, Scheduler, Watcher};
use serde_json::{Value, json};

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);
pub const SEED: u64 = 77;
pub const HOLD_CALLS: &str = "{ when = { op = 'call' }, do = { hold = '1h' } }";

pub struct Lab {
    pub endpoints: Option<Endpoints>,
    pub local: Arc<Local>,
    pub rest: SocketAddr,
    pub protobuf: SocketAddr,
    pub syslog: SocketAddr,
    /// Each event's class, and its detail.
    pub seen: Receiver<(String, String)>,
}

struct Spy(Sender<(String, String)>);

impl Watcher for Spy {
    fn see(&mut self, event: &Event<'_>, _: Moment<'_>) -> Result<(), String> {
        let _ = self.0.send(describe(event));
        Ok(())
    }
}

pub fn describe(Event { node, op, target, detail }: &Event<'_>) -> (String, String) {
    (format!("{node} {op} {target}").trim_end().to_owned(), format!("{detail:?}"))
}

impl Lab {
    pub fn new(rules: &[&str]) -> Self {
        Self::with(rules, None, Options::default())
    }

    pub fn with(rules: &[&str], node: Option<&str>, options: Options) -> Self {
        let rule = |rule: &&str| -> Rule { rule.parse::<toml::Value>().unwrap().try_into().unwrap() };
        let (spy, seen) = crossbeam_channel::unbounded();
        let scheduler = Scheduler::new(SEED, Box::new(Dumb), rules.iter().map(rule).collect());
        let local = Arc::new(Local::start(scheduler.watched_by(vec![Box::new(Spy(spy))]), drop));
        let (access, any) = (Access { token: None, is_insecure: false, opt_out: "" }, "0".parse().unwrap());
        let bound = [access.rest(any), access.protobuf(any), access.syslog(any)].map(Result::unwrap);
        let [rest, protobuf, syslog] = bound.each_ref().map(|transport| transport.address().unwrap());
        let sockets = bound.map(|transport| Socket { transport, node: node.map(str::to_owned) });
        let endpoints = Some(Endpoints::start(local.clone(), sockets, options).unwrap());
        Self { endpoints, local, rest, protobuf, syslog, seen }
    }

    pub fn next(&self) -> (String, String) {
        self.seen.recv_timeout(PATIENCE).unwrap()
    }

    pub fn send(&self, method: &str, path: &str, headers: &str, body: &str) -> Peer {
        let head = format!("{method} {path} HTTP/1.1\r\n{headers}Content-Length: {}", body.len());
        Peer::says(self.rest, format!("{head}\r\n\r\n{body}"))
    }

    pub fn ask(&self, method: &str, path: &str, body: &str) -> Reply {
        self.send(method, path, "Host: localhost:10080\r\nUser-Agent: Go-http-client/1.1\r\n", body).reply()
    }

    pub fn post(&self, event: &Value) -> Reply {
        self.ask("POST", &format!("/api/v3/events/e/{}", event["uuid"].as_str().unwrap()), &event.to_string())
    }

    /// Gets the oldest action of the entity `e`, and deletes it.
    pub fn take(&self) -> Value {
        let action = self.ask("GET", "/api/v3/actions/e", "").json();
        let path = format!("/api/v3/actions/e/{}", action["uuid"].as_str().unwrap());
        assert_eq!(self.ask("DELETE", &path, "").json(), json!({}));
        action
    }

    pub fn cycle(&self, event: &Value) -> Value {
        assert_eq!(self.post(event).json(), json!({}));
        let action = self.take();
        assert_eq!(action["event_uuid"], event["uuid"]);
        action
    }
}

pub fn event(class: &str, option: Value) -> Value {
    json!({ "class": class, "deferred": true, "entity": "e", "option": option, "type": "event", "uuid": "u1" })
}

pub fn with(mut event: Value, key: &str, value: impl Into<Value>) -> Value {
    event[key] = value.into();
    event
}

pub struct Peer(pub BufReader<TcpStream>);

pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Peer {
    pub fn says(address: SocketAddr, bytes: impl AsRef<[u8]>) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut peer = Self(BufReader::new(stream));
        peer.say(bytes);
        peer
    }

    pub fn say(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    pub fn take(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    /// All that comes until the server closes the connection.
    pub fn rest(mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.0.read_to_end(&mut bytes).unwrap();
        bytes
    }

    pub fn reply(&mut self) -> Reply {
        let mut head = String::new();
        while self.0.read_line(&mut head).unwrap() > 2 {}
        let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: "));
        let body = String::from_utf8(self.take(length.map_or(0, |length| length.parse().unwrap()))).unwrap();
        Reply { status: head[9..12].parse().unwrap(), head, body }
    }
}

impl Reply {
    #[track_caller]
    pub fn is(self, status: u16, words: &str) -> Self {
        assert!(self.status == status && self.body.contains(words), "{}{}", self.head, self.body);
        self
    }

    #[track_caller]
    pub fn has(self, header: &str) -> Self {
        assert!(self.head.lines().any(|line| line == header), "{}", self.head);
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.is(200, "}\n").has("Content-Type: application/json; charset=UTF-8").body)
            .unwrap()
    }
}

pub fn number(tag: u8, value: i64) -> Vec<u8> {
    let mut bytes = vec![tag << 3];
    prost::encoding::encode_varint(value as u64, &mut bytes);
    bytes
}

pub fn nested(tag: u8, content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut bytes = number(tag, content.as_ref().len() as i64);
    bytes[0] |= 2;
    [&bytes, content.as_ref()].concat()
}

pub fn frame(fields: &[Vec<u8>]) -> Vec<u8> {
    let message = fields.concat();
    [&(message.len() as u32).to_le_bytes()[..], &message].concat()
}

/// An InspectorMsgReq. `kind` is 1 for an event and 2 for an initiation.
pub fn request(entity: &str, kind: i64, id: i64, more: &[Vec<u8>]) -> Vec<u8> {
    frame(&[nested(1, entity), number(2, kind), number(3, 0), number(4, 1), number(5, id), more.concat()])
}

/// `kind` is 1 for a call and 2 for a return.
pub fn function(kind: u8, name: &str) -> Vec<u8> {
    nested(7, [number(1, kind.into()), nested(kind + 1, nested(1, name))].concat())
}

pub fn ack(id: u8) -> [u8; 8] {
    [4, 0, 0, 0, 8, 1, 16, id]
}
