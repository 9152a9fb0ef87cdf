//! A proxy registers with its controller while it loads default routes from disk. If the controller's routes
//! arrive first, the defaults overwrite them.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::thread;

use crate::plumbing::disk::{self, format_pairs, parse_pairs};
use crate::plumbing::net::{self, OK, Peer, REFUSED};
use crate::plumbing::{fixed, lock, nodes, number, share, sleep, usage, var, wrong};

const SERVICES: u64 = 10;
const DEFAULT_BACKEND: u64 = 1;
const OVERRIDES: [(&str, u64); 1] = [("service2", 7)];

pub fn run(role: &str) {
    match role {
        "controller" => controller(),
        "init" => init(),
        "proxy" => proxy(),
        "workload" | "check" => verify(),
        _ => usage(),
    }
}

fn services() -> impl Iterator<Item = String> {
    (0..SERVICES).map(|id| format!("service{id}"))
}

fn controller() {
    net::serve(|request| {
        let ["register", proxy] = *request else { return REFUSED.into() };
        let mut proxy = Peer::new(proxy);
        thread::spawn(move || {
            // Pushes are debounced, which usually hides the race.
            sleep(60);
            proxy.insist(&format!("routes {}", format_pairs(OVERRIDES)));
        });
        OK.into()
    });
}

fn init() {
    for service in services() {
        disk::write_synced(&service, DEFAULT_BACKEND.to_string().as_bytes());
    }
}

fn proxy() {
    let routes = share(BTreeMap::new());
    let (pushed, ready) = (OnceLock::new(), OnceLock::new());
    let answer = |request: &[&str]| match *request {
        ["routes", ref pairs @ ..] => {
            lock(routes).extend(parse_pairs(pairs).into_iter().map(|(service, to)| (service.to_owned(), to)));
            pushed.get_or_init(|| ());
            OK.into()
        }
        ["get", service] if ready.get().is_some() => lock(routes).get(service).unwrap_or(&0).to_string(),
        _ => REFUSED.into(),
    };
    thread::scope(|scope| {
        scope.spawn(|| net::serve(answer));
        scope.spawn(|| {
            let mut controller = Peer::new("controller");
            // The controller forgets a pending push when it crashes.
            while pushed.get().is_none() {
                controller.insist(&format!("register {}", var("NMZ_NODE")));
                sleep(200);
            }
        });
        for service in services() {
            let backend = number(&disk::read_text(&service).expect("init wrote the defaults"));
            if fixed() {
                lock(routes).entry(service).or_insert(backend);
            } else {
                lock(routes).insert(service, backend);
            }
        }
        pushed.wait();
        ready.get_or_init(|| ());
        println!("ready");
    });
}

fn verify() {
    let overrides = BTreeMap::from(OVERRIDES);
    for node in nodes().iter().filter(|node| *node != "controller") {
        let mut proxy = Peer::new(node);
        for service in services() {
            let (found, expected) =
                (proxy.get(&service), *overrides.get(&*service).unwrap_or(&DEFAULT_BACKEND));
            if found != expected {
                wrong(format!("{node} routes {service} to backend {found} instead of {expected}"));
            }
        }
    }
}
