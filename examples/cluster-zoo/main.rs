//! Small distributed and storage programs with one bug each. `ZOO_FIXED=1` selects the correct twin.

mod background_write;
mod double_deposit;
mod expired_hold;
mod ignored_error;
mod late_purge;
mod late_snapshot;
mod missing_dirsync;
mod plumbing;
mod quorum_read;
mod rare_message;
mod recovery_crash;
mod stale_leader;
mod startup_defaults;
mod torn_record;
mod unsynced_reply;

use std::{env, panic, process};

fn main() {
    // Exiting before the stack unwinds keeps locks held, so no thread carries on after a disk error.
    panic::set_hook(Box::new(|info| {
        eprintln!("{info}");
        process::exit(3);
    }));
    let args: Vec<String> = env::args().skip(1).collect();
    let [bug, role] = &args[..] else { plumbing::usage() };
    match bug.as_str() {
        "background-write" => background_write::run(role),
        "double-deposit" => double_deposit::run(role),
        "expired-hold" => expired_hold::run(role),
        "ignored-error" => ignored_error::run(role),
        "late-purge" => late_purge::run(role),
        "late-snapshot" => late_snapshot::run(role),
        "missing-dirsync" => missing_dirsync::run(role),
        "quorum-read" => quorum_read::run(role),
        "rare-message" => rare_message::run(role),
        "recovery-crash" => recovery_crash::run(role),
        "stale-leader" => stale_leader::run(role),
        "startup-defaults" => startup_defaults::run(role),
        "torn-record" => torn_record::run(role),
        "unsynced-reply" => unsynced_reply::run(role),
        _ => plumbing::usage(),
    }
}
