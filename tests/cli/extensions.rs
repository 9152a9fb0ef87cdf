//! The user's own policies and watchers.

use crate::support::{Ended, Lab};

fn with_script(script: &str, options: &str) -> Ended {
    let lab = Lab::new();
    lab.write("own.rhai", script);
    lab.sh(&format!("nmz run -j 1 --runs 2 --script own.rhai {options} -- sh -c 'cd $TMPDIR; mkdir a b c'"))
}

#[test]
fn the_examples_catch_a_reply_before_its_sync_and_spare_the_twin() {
    let scenario = "--runs 3 --faults reset $EXAMPLES/cluster-zoo/unsynced-reply.toml";
    for nmz in ["custom-policy run", "nmz run --script $EXAMPLES/custom-policy/hooks.rhai"] {
        let lab = Lab::new();
        lab.sh(&format!("{nmz} {scenario}"))
            .exits(2)
            .says("the watcher objected: broker")
            .says("20th ok message to client");
        let twin = lab.sh(&format!("ZOO_FIXED=1 {nmz} {scenario}")).succeeds();
        assert!(!twin.out.contains("held 0"), "{}", twin.out);
    }
}

#[test]
fn a_watcher_keeps_state_and_fails_a_disturbed_run_that_then_replays() {
    let lab = Lab::new();
    lab.write(
        "own.rhai",
        r#"fn start() { this.seen = []; }
        fn decide(event) { if event.path == "x/a" { #{ hold: "1s" } } }
        fn watch(event) {
            if event.op == "mkdir" { this.seen.push(event.path); }
            if event.path == "x/b" && "y/c" in this.seen { fail(`b came after ${this.seen}`); }
        }"#,
    );
    let test = "cd $TMPDIR; mkdir x y; mkdir x/a x/b & sleep 0.5; mkdir y/c; wait";
    let found = lab.sh(&format!("nmz run -j 1 --only fs --script own.rhai -- sh -c '{test}'")).exits(1);
    found.says(r#"b came after ["x", "y", "x/a", "y/c""#).says("1. hold main's 1st mkdir of x/a for 1 s");
    lab.sh("nmz replay 2").exits(1).says("1 of 1 run");
}

#[test]
fn a_watcher_sees_the_last_line_of_a_long_output_and_may_keep_them_all() {
    let lab = Lab::new();
    let script = r#"fn start() { this.all = []; }
        fn watch(event) { this.all.push(event); if event.text == "BAD" { fail("saw it"); } }"#;
    lab.write("own.rhai", script);
    lab.sh("nmz run --timeout 5s --script own.rhai -- sh -c 'seq 5000; echo BAD'")
        .exits(2)
        .says("failed 5 undisturbed runs")
        .says("saw it");
}

#[test]
fn a_script_that_goes_wrong_is_an_error_with_its_line() {
    let cases = [
        ("fn watch(event) {\n\n  loop {}\n}", "own.rhai, line 3: `watch` was still running"),
        (
            "fn watch(event) {\n  this.all = [];\n  loop { this.all.push(event) }\n}",
            "line 3: `watch` was still",
        ),
        ("fn watch(event) {\n  throw \"no\";\n}", "line 2: Runtime error: no"),
        ("fn watch(event) {\n  event.nood\n}", "line 2: Property not found: nood"),
        ("fn deep(n) { deep(n + 1) }\nfn watch(event) { deep(0) }", "line 1: Stack overflow"),
        ("fn watch(event) {\n\n  let = 3\n}", "(line 3"),
        ("fn wacth(event) {}", "has neither `fn decide(event)` nor `fn watch(event)`"),
        ("fn decide(event) { 7 }", "`decide` returned 7, which is no `do` of a rule"),
        ("fn decide(event) { \"io-error\" }", "add \"io-error\" to `faults`"),
        ("fn decide(event) { \"drop\" }", "does not fit the event"),
        ("fn decide(event) { \"kill\" }", "write a rule"),
    ];
    for (script, words) in cases {
        with_script(script, "").exits(2).says(words);
    }
    with_script("fn watch(event) {}", "--policy custom")
        .exits(2)
        .says("needs a script with `fn decide(event)`");
    with_script("fn decide(event) { if event.path == \"b\" { \"io-error\" } }", "--faults io-error")
        .exits(1)
        .says("mkdir of b");
}
