//! How many events the REST endpoint takes. A cycle is a POST, a GET and a DELETE.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use orchestrator_api::{Access, Endpoints, Options};
use orchestrator_core::policy::Dumb;
use orchestrator_core::{Local, Scheduler};
use serde_json::{Value, json};

use crate::{judge, medians};

const TIME: Duration = Duration::from_secs(1);

pub fn cycles(_: &Path) -> bool {
    let local = Arc::new(Local::start(Scheduler::new(1, Box::new(Dumb), Vec::new()), drop));
    let rest = Access { token: None, is_insecure: false, opt_out: "" }.rest("0".parse().unwrap()).unwrap();
    let address = rest.address().unwrap();
    let _endpoints = Endpoints::start(local, [rest.into()], Options::default()).unwrap();

    println!("\n{:28}{:>10}", "REST, cycles/s", "nmz");
    let rows = [(1, None), (8, None), (64, Some(10_000.0))].map(|(entities, goal)| {
        let [rate] = medians([&|| rate(address, entities)]);
        print!("{:28}{rate:10.0}", format!("entities: {entities}"));
        judge(rate, goal)
    });
    rows.iter().all(|met| *met)
}

fn rate(address: SocketAddr, entities: usize) -> f64 {
    let started = Instant::now();
    let entity = |number| thread::spawn(move || be_entity(address, &format!("e{number}"), started + TIME));
    let cycles: u32 =
        Vec::from_iter((0..entities).map(entity)).into_iter().map(|thread| thread.join().unwrap()).sum();
    f64::from(cycles) / started.elapsed().as_secs_f64()
}

/// Returns how many cycles it made.
fn be_entity(address: SocketAddr, entity: &str, end: Instant) -> u32 {
    let stream = TcpStream::connect(address).unwrap();
    let mut lines = BufReader::new(&stream).lines().map(Result::unwrap);
    let mut ask = |method: &str, path: &str, body: &str| {
        let head =
            format!("{method} /api/v3/{path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}", body.len());
        (&stream).write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
        assert_eq!(lines.next().unwrap(), "HTTP/1.1 200 OK");
        lines.find(|line| line.starts_with('{')).unwrap()
    };
    let mut cycles = 0;
    while Instant::now() < end {
        let (uuid, option) = (cycles.to_string(), json!({ "op": "pre-fsync", "path": "member/wal/0.wal" }));
        let event = json!({ "class": "FilesystemEvent", "deferred": true, "entity": entity, "option": option, "uuid": uuid });
        ask("POST", &format!("events/{entity}/{uuid}"), &event.to_string());
        let action: Value = serde_json::from_str(&ask("GET", &format!("actions/{entity}"), "")).unwrap();
        assert_eq!(action["event_uuid"], uuid);
        ask("DELETE", &format!("actions/{entity}/{}", action["uuid"].as_str().unwrap()), "");
        cycles += 1;
    }
    cycles
}
