//! Nodes exchange a heartbeat for each shard, and on the same socket announce the rare change of their status.
//! A peer adopts whichever announcement arrives last, so a late "draining" sticks for good.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::thread;

use crate::plumbing::disk::Store;
use crate::plumbing::net::{self, Datagrams, OK, PORT, Peer, REFUSED, resolve, resolve_all};
use crate::plumbing::{fixed, lock, number, other_nodes, retry, sleep, usage, words, wrong};

const SHARDS: u64 = 16;
const ACTIVE: u64 = 0;
const DRAINING: u64 = 1;

pub fn run(role: &str) {
    match role {
        "node" => node(),
        "workload" => workload(),
        "check" => verify(),
        _ => usage(),
    }
}

/// What a node knows of a peer.
#[derive(Clone, Copy, Default)]
struct View {
    version: u64,
    status: u64,
}

struct Node {
    socket: Datagrams,
    peers: Vec<SocketAddr>,
    own: Mutex<Store>,
    views: Mutex<BTreeMap<SocketAddr, View>>,
}

impl Node {
    fn view(&self, peer: SocketAddr) -> View {
        lock(&self.views).get(&peer).copied().unwrap_or_default()
    }

    fn announce(&self, own: &Store, peer: SocketAddr) {
        self.socket.send(peer, &format!("status {} {}", own.get("version"), own.get("status")));
    }

    fn beat(&self) {
        for &peer in &self.peers {
            let version = self.view(peer).version;
            for shard in 0..SHARDS {
                self.socket.send(peer, &format!("beat {shard} {version}"));
            }
        }
    }

    fn hear(&self, peer: SocketAddr, message: &[&str]) {
        match *message {
            // The first shard's heartbeat doubles as the acknowledgement of announcements.
            ["beat", "0", version] => {
                let own = lock(&self.own);
                if number(version) < own.get("version") {
                    self.announce(&own, peer);
                }
            }
            ["status", version, status] => {
                let mut views = lock(&self.views);
                let view = views.entry(peer).or_default();
                if fixed() && number(version) < view.version {
                    return;
                }
                *view = View { version: view.version.max(number(version)), status: number(status) };
            }
            _ => {}
        }
    }

    fn answer(&self, request: &[&str]) -> String {
        match *request {
            ["become", version, status] => {
                let mut own = lock(&self.own);
                if number(version) > own.get("version") {
                    own.set(&[("version", number(version)), ("status", number(status))]);
                    self.peers.iter().for_each(|&peer| self.announce(&own, peer));
                }
                OK.into()
            }
            ["status", peer, at_least] => match self.view(resolve(peer, PORT)) {
                view if view.version >= number(at_least) => view.status.to_string(),
                _ => REFUSED.into(),
            },
            _ => REFUSED.into(),
        }
    }
}

fn node() {
    let node = Node {
        own: Mutex::new(Store::open()),
        socket: Datagrams::bind(PORT),
        peers: resolve_all(&other_nodes()),
        views: Mutex::default(),
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            loop {
                node.beat();
                sleep(10);
            }
        });
        scope.spawn(|| {
            loop {
                let (peer, message) = retry(|| node.socket.receive());
                node.hear(peer, &words(&message));
            }
        });
        net::serve(|request| node.answer(request));
    });
}

fn workload() {
    let mut member = Peer::new("member2");
    sleep(70);
    member.insist(&format!("become 1 {DRAINING}"));
    sleep(40);
    member.insist(&format!("become 2 {ACTIVE}"));
    sleep(90);
    verify();
}

fn verify() {
    for observer in ["member1", "member3"] {
        if number(&Peer::new(observer).insist("status member2 2")) != ACTIVE {
            wrong(format!("{observer} has heard that member2 is active again, but lists it as draining"));
        }
    }
}
