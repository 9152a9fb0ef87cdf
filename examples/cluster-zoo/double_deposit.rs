//! A gateway retries requests to a ledger. The ledger recognises only a repeat of the very last deposit, so
//! it applies an abandoned attempt that arrives after the next one.

use crate::plumbing::disk::Store;
use crate::plumbing::net::{self, OK, Peer};
use crate::plumbing::{fixed, lock, number, share, sleep, usage, wrong};

const DEPOSITS: u64 = 5;
const AMOUNT: u64 = 10;

pub fn run(role: &str) {
    match role {
        "gateway" => gateway(),
        "ledger" => ledger(),
        "workload" => workload(),
        "check" => verify(&mut Peer::new("gateway"), DEPOSITS),
        _ => usage(),
    }
}

fn gateway() {
    let ledger = share(Peer::new("ledger"));
    net::serve(|request| lock(ledger).insist(&request.join(" ")));
}

fn ledger() {
    let store = share(Store::open());
    net::serve(|request| {
        let mut store = lock(store);
        let ["deposit", serial, amount] = *request else { return store.answer(request) };
        let (serial, last) = (number(serial), store.get("serial"));
        let repeated = if fixed() { serial <= last } else { serial == last };
        if !repeated {
            let balance = store.get("balance") + number(amount);
            store.set(&[("serial", serial), ("balance", balance)]);
        }
        OK.into()
    });
}

fn workload() {
    let mut gateway = Peer::new("gateway");
    for serial in 1..=DEPOSITS {
        gateway.insist(&format!("deposit {serial} {AMOUNT}"));
        for page in 0..6 {
            gateway.insist(&format!("put page{page} {serial}"));
            verify(&mut gateway, serial);
        }
        sleep(5);
    }
}

fn verify(gateway: &mut Peer, deposits: u64) {
    let balance = gateway.get("balance");
    if balance != deposits * AMOUNT {
        wrong(format!("the balance is {balance} after {deposits} deposits of {AMOUNT}"));
    }
}
