// The same policy and watcher as main.rs, with nothing to compile:
//
//     sudo nmz run --script examples/custom-policy/hooks.rhai SCENARIO

// A disk that takes up to 20 ms for each sync.
fn decide(event) {
    if event.op == "fsync" {
        #{ hold: `${(event.random * 20000.0).to_int()}us` }
    }
}

// No node sends while its log has unsynced writes.
fn watch(event) {
    if event.op == "send" && unsynced(event.node, "*log") {
        fail(`${event.node} sent while its log had unsynced writes`);
    }
}
