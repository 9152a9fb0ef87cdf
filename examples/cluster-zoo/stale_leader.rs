//! Three nodes replicate a counter under an elected leader. The leader answers reads by itself during a
//! lease that outlasts the election timeout, so it can miss the writes of its successor.

use std::net::SocketAddr;
use std::sync::{Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use crate::plumbing::disk::Store;
use crate::plumbing::net::{self, Caller, Datagrams, OK, PORT, Peer, REFUSED, resolve_all};
use crate::plumbing::{fixed, lock, nodes, number, other_nodes, retry, sleep, usage, var, wrong};

const LEASE: Duration = Duration::from_millis(500);

pub fn run(role: &str) {
    match role {
        "node" => node(),
        "workload" => workload(),
        _ => usage(),
    }
}

struct State {
    store: Store,
    /// The last term that this process won. It leads while it knows of no later one.
    won: Option<u64>,
    /// When a leader or candidate was last heard, or this leader last reached a majority.
    contact: Instant,
}

impl State {
    fn leading(&self) -> Option<u64> {
        self.won.filter(|&term| term == self.store.get("term"))
    }
}

struct Node {
    state: Mutex<State>,
    peers: Vec<SocketAddr>,
    joined: OnceLock<()>,
}

impl Node {
    /// Votes, heartbeats and writes are one message: each side learns the other's term and value.
    fn follow(&self, request: &[&str]) -> String {
        let ["sync", term, value] = *request else { return REFUSED.into() };
        let mut state = lock(&self.state);
        if number(term) >= state.store.get("term") {
            state.store.raise("term", number(term));
            state.store.raise("value", number(value));
            state.contact = Instant::now();
            self.joined.get_or_init(|| ());
        }
        format!("{} {}", state.store.get("term"), state.store.get("value"))
    }

    /// Has one peer accept the term and the value, which with this node is a majority.
    fn replicate(&self, caller: &mut Caller, term: u64) -> Option<()> {
        let value = lock(&self.state).store.get("value");
        let replies = caller.ask(&self.peers, &format!("sync {term} {value}"), 1)?;
        let (their_term, their_value) = replies[0].split_once(' ')?;
        let mut state = lock(&self.state);
        state.store.raise("term", number(their_term));
        state.store.raise("value", number(their_value));
        state.contact = Instant::now();
        (state.store.get("term") == term).then_some(())
    }

    fn keep_a_leader(&self) {
        let index = number(&var("NMZ_INDEX"));
        let patience = Duration::from_millis(40 + 40 * index);
        let mut caller = Caller::new();
        loop {
            sleep(20);
            let mut state = lock(&self.state);
            let term = match state.leading() {
                Some(term) => term,
                None if state.contact.elapsed() < patience => continue,
                None => {
                    // The remainder is the node's index, so no two nodes share a term.
                    let term = (state.store.get("term") / 4 + 1) * 4 + index;
                    state.store.raise("term", term);
                    term
                }
            };
            drop(state);
            if self.replicate(&mut caller, term).is_some() {
                if lock(&self.state).won.replace(term) != Some(term) {
                    println!("leading term {term}");
                }
                self.joined.get_or_init(|| ());
            }
        }
    }

    fn answer(&self, caller: &Mutex<Caller>, request: &[&str]) -> Option<String> {
        let mut state = lock(&self.state);
        let term = state.leading()?;
        let reply = match *request {
            ["put", value] => {
                state.store.raise("value", number(value));
                OK.into()
            }
            ["get"] => state.store.get("value").to_string(),
            _ => return None,
        };
        let local = !fixed() && request == ["get"] && state.contact.elapsed() < LEASE;
        drop(state);
        if !local {
            self.replicate(&mut lock(caller), term)?;
        }
        Some(reply)
    }
}

fn node() {
    let state = Mutex::new(State { store: Store::open(), won: None, contact: Instant::now() });
    let node = Node { state, peers: resolve_all(&other_nodes()), joined: OnceLock::new() };
    let caller = Mutex::new(Caller::new());
    thread::scope(|scope| {
        scope.spawn(|| Datagrams::bind(PORT).serve(|request| node.follow(request)));
        scope.spawn(|| node.keep_a_leader());
        node.joined.wait();
        net::serve(|request| node.answer(&caller, request).unwrap_or(REFUSED.into()));
    });
}

/// Stays with the first server until that fails to answer as the leader.
fn ask_leader(servers: &mut [Peer], request: &str) -> String {
    retry(|| {
        let reply = servers[0].call(request);
        if reply.is_none() {
            servers.rotate_left(1);
        }
        reply
    })
}

fn workload() {
    let (mut writer, mut reader) = (Peer::all(&nodes()), Peer::all(&nodes()));
    for value in 1..=24 {
        ask_leader(&mut writer, &format!("put {value}"));
        if value % 3 == 0 {
            let found = number(&ask_leader(&mut reader, "get"));
            if found != value {
                wrong(format!("read {found} after {value} was acknowledged"));
            }
        }
        sleep(3);
    }
}
