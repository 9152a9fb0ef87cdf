//! A shop holds a seat until the order is confirmed or times out. The reaper frees the seat before it marks
//! the order, so a confirmation that arrives in between sells a seat that was given back.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use crate::plumbing::disk::Store;
use crate::plumbing::net::{self, OK, Peer};
use crate::plumbing::{fixed, lock, number, share, sleep, usage, wrong};

const ORDERS: u64 = 12;
const HOLD: Duration = Duration::from_millis(80);

// The states of an order and of its seat. Both only grow.
const HELD: u64 = 1;
const CONFIRMED: u64 = 2;
const EXPIRING: u64 = 3;
const EXPIRED: u64 = 4;

pub fn run(role: &str) {
    match role {
        "shop" => shop(),
        "seats" => seats(),
        "workload" => workload(),
        "check" => check(),
        _ => usage(),
    }
}

fn seats() {
    let store = share(Store::open());
    net::serve(|request| lock(store).answer(request));
}

fn shop() {
    let orders = share(Store::open());
    let seats = share(Peer::new("seats"));
    thread::spawn(|| reap(orders));
    net::serve(|request| match *request {
        ["hold", order] => {
            lock(seats).insist(&format!("put {order} {HELD}"));
            lock(orders).raise(order, HELD);
            OK.into()
        }
        ["confirm", order] => {
            let mut orders = lock(orders);
            orders.raise(order, CONFIRMED);
            orders.get(order).to_string()
        }
        _ => lock(orders).answer(request),
    });
}

fn reap(orders: &Mutex<Store>) {
    let mut seats = Peer::new("seats");
    let mut first_seen = BTreeMap::new();
    loop {
        sleep(10);
        let mut store = lock(orders);
        let due = store.pairs().find(|&(order, state)| match state {
            HELD => first_seen.entry(order.to_owned()).or_insert_with(Instant::now).elapsed() > HOLD,
            state => state == EXPIRING,
        });
        let Some(order) = due.map(|(order, _)| order.to_owned()) else { continue };
        if fixed() {
            store.raise(&order, EXPIRING);
        }
        drop(store);
        seats.insist(&format!("put {order} {EXPIRED}"));
        let mut store = lock(orders);
        if store.get(&order) != CONFIRMED {
            store.raise(&order, EXPIRED);
        }
    }
}

fn workload() {
    let (mut shop, mut seats) = (Peer::new("shop"), Peer::new("seats"));
    for id in 0..ORDERS {
        let order = format!("order{id}");
        shop.insist(&format!("hold {order}"));
        sleep(8);
        // Some customers walk away.
        if id % 4 != 1 && number(&shop.insist(&format!("confirm {order}"))) == CONFIRMED {
            verify(&mut seats, &order);
        }
    }
}

fn check() {
    let (mut shop, mut seats) = (Peer::new("shop"), Peer::new("seats"));
    for order in (0..ORDERS).map(|id| format!("order{id}")) {
        if shop.get(&order) == CONFIRMED {
            verify(&mut seats, &order);
        }
    }
}

fn verify(seats: &mut Peer, order: &str) {
    if seats.get(order) != HELD {
        wrong(format!("{order} is confirmed, but its seat is free"));
    }
}
