//! The files that say what a run must print and leave.

use crate::support::{Ended, Lab};

fn judged(scenario: &str, file: &str, patterns: &str) -> Ended {
    let lab = Lab::new();
    lab.write("nmz.toml", scenario);
    lab.write(file, patterns);
    lab.sh("nmz run --runs 1 .")
}

#[test]
fn a_line_out_of_order_is_found_and_shrunk_to_its_cause() {
    let lab = Lab::new();
    lab.sh("cp -r $EXAMPLES/corpus/workers . && sed -i /@unordered/d workers/expected.txt").succeeds();
    let found =
        lab.sh("nmz run --json workers").exits(1).says("`worker 2 done` (expected.txt:2) is out of order");
    let run = found.json()["failures"][0]["run"].as_str().unwrap().to_owned();
    lab.sh(&format!("nmz shrink {run} --runs 3 -o late.toml")).succeeds().says("1. hold");
    lab.sh("nmz replay late.toml").exits(1).says("out of order");
}

#[test]
fn a_failure_file_of_format_5_still_replays() {
    let lab = Lab::new();
    lab.write("old.toml", include_str!("../data/failure-format-5.toml"));
    lab.write("expected.txt", "first\nsecond");
    lab.sh("nmz replay old.toml").exits(1).says("`second` (expected.txt:2) is out of order");
}

#[test]
fn the_output_is_the_workloads_and_then_the_checks() {
    let scenario = "workload = 'echo a; printf b >&2'\ncheck = 'echo c'";
    judged(scenario, "expected.txt", "a\nb\nc").succeeds();
    judged(scenario, "expected.txt", "a\nbc").exits(2).says("`bc` (expected.txt:2) is missing");
    judged(&format!("{scenario}\nexpected = []"), "expected.txt", "d").succeeds();
    judged(scenario, "expected.txt", "# @unorderd\na")
        .exits(2)
        .says("expected.txt:1: there is no `@unorderd`");
    judged(scenario, "expected.txt", "a\n# @unordered").exits(2).says("must come before the first pattern");
    judged("workload = 'echo a; head -c 17M /dev/zero'", "expected.txt", "a")
        .exits(2)
        .says("could not be judged");
}

#[test]
fn neither_a_bare_command_nor_one_that_was_cut_off_is_held_to_the_files() {
    let lab = Lab::new();
    lab.write("expected.txt", "done");
    lab.sh("nmz run --runs 1 -- true").succeeds();
    lab.write(
        "nmz.toml",
        "workload = 'cd $NMZ_DATA; echo >a; echo >b; echo done'\ncheck = 'true'\nfaults = ['kill']",
    );
    lab.sh("nmz run --runs 20 .").succeeds().says("crashed");
}

#[test]
fn an_expected_fault_must_come_and_be_the_right_one() {
    let fault = |scenario: &str| judged(scenario, "expected_fault.txt", "bad page");
    fault("workload = 'echo bad page; kill -SEGV $$'").succeeds();
    fault("workload = 'echo bad page; sleep 60'\nidle = '100ms'").succeeds();
    fault("workload = 'echo bad page'").exits(2).says("nothing crashed");
    fault("workload = 'echo other; exit 3'")
        .exits(2)
        .says("workload exited 3, but `bad page` (expected_fault.txt:1) is missing");
    let node = |words: &str| {
        let command = format!(
            "cd $NMZ_WORKING_DIR; mkdir once || {{ mkdir again; exec sleep 60; }}; echo {words}; exit 1"
        );
        let workload = "until [ -e $NMZ_WORKING_DIR/again ]; do sleep 0.01; done";
        fault(&format!("workload = '{workload}'\n[[node]]\nname = 'db'\ncommand = '{command}'"))
    };
    node("bad page").succeeds();
    node("other").exits(2).says("db exited 1, but");
}

#[test]
fn commands_look_at_what_a_run_left() {
    let left =
        |patterns| judged("workload = 'echo one >\"$NMZ_DATA/a \\$b\"'", "expected_debugfs.txt", patterns);
    left("# note\n> ls\n> cat /a $b\na $b\none\n> stat \"a $b\"\nSize: 4\n> ls -l /\n-rw").succeeds();
    left("> cat a $b\ntwo")
        .exits(2)
        .says("`two` (expected_debugfs.txt:2) is missing from the output of `cat a $b`");
    left("> ls gone\ngone").exits(2).says("`ls gone` (expected_debugfs.txt:1) failed");
    left("> stat gone\nNo such file").succeeds();
    left("> stat a $b\nNo such file").exits(2);
    left("> rm a").exits(2).says("`rm` is not `cat`, `ls` or `stat`");
    left("one").exits(2).says("needs a command before it");

    let cluster = "workload = 'true'\n[[node]]\nname = 'db'\ncount = 2\ninit = 'echo $NMZ_NODE >$NMZ_DATA/f'\ncommand = 'sleep 60'";
    judged(cluster, "expected_debugfs.txt", "> cat /db2/f\ndb2").succeeds();
    judged(cluster, "expected_debugfs.txt", "> cat f").exits(2).says("must start with its node: db1, db2");
    let image = include_str!("../../examples/corpus/disk-image/nmz.toml");
    judged(image, "expected_debugfs.txt", "> stat /gone\ngone")
        .exits(2)
        .says("failed")
        .says("File not found");
}

#[test]
fn the_screenshot_example_bears_a_thousand_pixels_and_no_more() {
    let lab = Lab::new();
    for (corner, code) in [("99,159", 0), ("100,159", 2)] {
        let blot =
            format!("mogrify +antialias -fill red -draw 'rectangle 0,150 {corner}' screenshot/expected.png");
        lab.sh(&format!("cp -r $EXAMPLES/corpus/screenshot . && {blot} && nmz run --runs 1 screenshot"))
            .exits(code);
    }
}

#[test]
fn the_files_judge_what_a_fault_has_done() {
    let hunt = |scenario, file, patterns| {
        let lab = Lab::new();
        lab.write("nmz.toml", scenario);
        lab.write(file, patterns);
        lab.sh("nmz run .").exits(1)
    };
    let rewrite = "faults = ['power-loss']\nworkload = 'echo version 2 >$NMZ_DATA/conf'";
    hunt(rewrite, "expected_debugfs.txt", "> cat /conf\nversion").says("cut the power");
    let careless =
        "faults = ['io-error']\ncheck = 'true'\nworkload = 'cd $NMZ_DATA; echo total >r; cat r; exit 0'";
    hunt(careless, "expected.txt", "total").says("is missing");
}

#[test]
fn a_node_s_fault_may_come_late_but_not_in_its_next_life() {
    let node = |first: &str, next: &str| {
        let command = format!(
            "if mkdir $NMZ_DATA/once; then sleep 0.3; echo {first}; exit 1; fi; echo {next}; exec sleep 60"
        );
        judged(
            &format!("workload = 'true'\n[[node]]\nname = 'db'\ncommand = '{command}'"),
            "expected_fault.txt",
            "bad page",
        )
    };
    node("bad page", "up").succeeds();
    node("silence", "bad page").exits(2).says("db exited 1, but");
}
