//! The node with the lowest random id leads, and moves shards between the other two. It purges the old copy in
//! the background, and a purge that arrives after the shard has moved back deletes the only copy.

use std::sync::{Mutex, OnceLock};
use std::thread;

use crate::plumbing::disk::{self, Store};
use crate::plumbing::net::{self, OK, Peer, REFUSED, resolve};
use crate::plumbing::{
    fixed, lock, nodes, number, other_nodes, random, retry, share, sleep, usage, var, wrong,
};

const SHARDS: u64 = 4;
/// The shard that each round moves, and the epoch of its new placement.
const MOVES: [(u64, u64); 5] = [(0, 1), (1, 1), (2, 1), (3, 1), (1, 2)];

pub fn run(role: &str) {
    match role {
        "node" => node(),
        "workload" => workload(),
        "check" => verify(&mut find_leader(), MOVES.len() as u64),
        _ => usage(),
    }
}

/// A connection to a node's transport port, which the kernel chooses anew at each start.
struct Transport {
    host: String,
    peer: Option<(u16, Peer)>,
    directory: Peer,
}

impl Transport {
    fn new(host: &str) -> Self {
        Self { host: host.to_owned(), peer: None, directory: Peer::new(host) }
    }

    fn insist(&mut self, request: &str) -> String {
        loop {
            if let Some((_, peer)) = &mut self.peer {
                match peer.call(request) {
                    Some(reply) => return reply,
                    None => sleep(10),
                }
            }
            let port = self.directory.insist("port").parse().expect("a port");
            if self.peer.as_ref().is_none_or(|&(known, _)| known != port) {
                self.peer = Some((port, Peer::at(resolve(&self.host, port))));
            }
        }
    }
}

fn hold_shards(store: &mut Store, request: &[&str]) -> String {
    let [verb @ ("load" | "purge"), shard, epoch, ref rest @ ..] = *request else {
        return store.answer(request);
    };
    let (epoch_key, epoch) = (format!("{shard}.epoch"), number(epoch));
    let newer = epoch > store.get(&epoch_key);
    match (verb, rest) {
        ("load", [value]) if newer => store.set(&[(&epoch_key, epoch), (shard, number(value))]),
        ("purge", []) if newer || !fixed() => store.set(&[(shard, 0)]),
        _ => {}
    }
    OK.into()
}

/// The leader's store holds each shard's epoch, whose parity says which follower has it.
fn lead(store: &mut Store, followers: &mut [Transport], request: &[&str]) -> String {
    let [verb, shard, ref rest @ ..] = *request else { return REFUSED.into() };
    let current = store.get(shard);
    let owner = (current % 2) as usize;
    let ("move", [epoch]) = (verb, rest) else { return followers[owner].insist(&request.join(" ")) };
    if number(epoch) == current + 1 {
        let value = followers[owner].insist(&format!("get {shard}"));
        followers[1 - owner].insist(&format!("load {shard} {epoch} {value}"));
        store.raise(shard, number(epoch));
        let (mut former, purge) = (Transport::new(&followers[owner].host), format!("purge {shard} {epoch}"));
        thread::spawn(move || former.insist(&purge));
    }
    OK.into()
}

fn node() {
    let id = disk::read_text("node-id").unwrap_or_else(|| {
        let id = random().to_string();
        disk::swap_in("node-id", id.as_bytes());
        id
    });
    // Opening the store syncs the folder, and so the id.
    let store = share(Store::open());
    let transport = net::listen(0);
    let port = transport.local_addr().expect("a bound port").port();
    thread::spawn(|| net::serve_on(transport, |request| hold_shards(&mut lock(store), request)));

    let leader = OnceLock::new();
    let followers = Mutex::new(other_nodes().iter().map(|host| Transport::new(host)).collect::<Vec<_>>());
    let me = var("NMZ_NODE");
    thread::scope(|scope| {
        scope.spawn(|| {
            let elected = nodes().into_iter().min_by_key(|node| number(&Peer::new(node).insist("id")));
            println!("the leader is {}", leader.get_or_init(|| elected.expect("a node")));
        });
        net::serve(|request| match (request, leader.get()) {
            (["id"], _) => id.clone(),
            (["port"], _) => port.to_string(),
            (["leader"], Some(leader)) => leader.clone(),
            (_, Some(leader)) if *leader == me => lead(&mut lock(store), &mut lock(&followers), request),
            _ => REFUSED.into(),
        });
    });
}

fn find_leader() -> Peer {
    let mut seeds = Peer::all(&nodes());
    Peer::new(&retry(|| seeds.iter_mut().find_map(|seed| seed.call("leader"))))
}

fn workload() {
    let mut leader = find_leader();
    for (round, (moved, epoch)) in (1..).zip(MOVES) {
        for shard in 0..SHARDS {
            leader.insist(&format!("put shard{shard} {round}"));
        }
        leader.insist(&format!("move shard{moved} {epoch}"));
        sleep(25);
        verify(&mut leader, round);
    }
}

fn verify(leader: &mut Peer, round: u64) {
    for shard in 0..SHARDS {
        let found = leader.get(&format!("shard{shard}"));
        if found != round {
            wrong(format!("shard{shard} holds {found}, but {round} was acknowledged"));
        }
    }
}
