//! nmz with a policy and a watcher compiled in. Use it as you would `nmz`:
//!
//!     sudo target/debug/examples/custom-policy run SCENARIO

use std::process::ExitCode;
use std::time::Duration;

use nmz::{Action, Event, Extension, Glob, Moment, Op, Policy, Watcher};

/// A disk that takes up to 20 ms for each sync.
struct SlowSyncs;

impl Policy for SlowSyncs {
    fn decide(&mut self, event: &Event<'_>, moment: Moment<'_>) -> Action {
        match event.op {
            Op::Fsync => Action::Hold(moment.dice().between(Duration::ZERO, Duration::from_millis(20))),
            _ => Action::Accept,
        }
    }
}

/// No node sends while its log has unsynced writes.
struct SyncBeforeSend {
    log: Glob,
}

impl Watcher for SyncBeforeSend {
    fn see(&mut self, event: &Event<'_>, moment: Moment<'_>) -> Result<(), String> {
        if event.op == Op::Send && moment.is_unsynced(event.node, &self.log) {
            return Err(format!("{} sent while its log had unsynced writes", event.node));
        }
        Ok(())
    }
}

fn main() -> ExitCode {
    nmz::main_with(Extension {
        policy: Some(|| Box::new(SlowSyncs)),
        watcher: Some(|| Box::new(SyncBeforeSend { log: "*log".to_owned().into() })),
    })
}
