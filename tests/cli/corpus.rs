//! `nmz test`

use nix::sys::signal::Signal;

use crate::support::Lab;

/// A case whose driver is the shell, so that each vector brings its own program.
fn shell_case(lab: &Lab, name: &str, vectors: &[(&str, &str)]) {
    let project = "cmake_minimum_required(VERSION 3.19)\nproject(shell NONE)\nfile(CREATE_LINK /bin/sh ${CMAKE_BINARY_DIR}/driver SYMBOLIC)";
    lab.write(&format!("{name}/test_case/CMakeLists.txt"), project);
    vectors.iter().for_each(|(vector, text)| lab.write(&format!("{name}/test_vectors/{vector}.json"), text));
}

fn xpath(lab: &Lab, path: &str) -> String {
    lab.sh(&format!("xmllint --xpath \"{path}\" out.xml")).succeeds().out.trim_end().to_owned()
}

#[test]
fn the_example_corpus_passes() {
    let lab = Lab::new();
    lab.sh("cp -r $EXAMPLES/corpus . && nmz test corpus --runs 6 -x out.xml")
        .succeeds()
        .says("of 8 cases")
        .says("0 failed, 0 errors, 1 skipped");
    assert_eq!(xpath(&lab, "string(//testcase[@name='overflow']/skipped/@message)"), "signed overflow");
    assert_eq!(xpath(&lab, "count(//testsuite[@name='clamp_lib']/testcase)"), "4");
}

#[test]
fn a_committed_failure_catches_its_bug_coming_back() {
    let lab = Lab::new();
    lab.sh("cp -r $EXAMPLES/corpus/journal . && sed -i /flock/d journal/append.sh").succeeds();
    lab.sh("nmz test --runs 5 journal --policy dumb").exits(1).says("FAIL  journal: lost-line.toml");
}

#[test]
fn junit_tells_failure_error_and_skipped_apart_and_output_stays_text() {
    let lab = Lab::new();
    let vectors = [
        ("bad-json", "{"),
        ("bad-regex", r#"{"stdout": {"pattern": "(", "is_regex": true}}"#),
        ("hang", r#"{"argv": ["-c", "sleep 60"]}"#),
        (
            "markup",
            r#"{"argv": ["-c", "printf '<b>]]>&\\033[2J\\377\\000\\357\\277\\277\\n'"], "stdout": {"pattern": "plain\n"}}"#,
        ),
        ("noisy", r#"{"argv": ["-c", "echo oops >&2; exit 3"]}"#),
        (
            "right",
            "\u{feff}{\"argv\": [\"-c\", \"cat; kill -ABRT $$\"], \"stdin\": \"é\", \"rc\": -6, \"stdout\": {\"pattern\": \"é\"}}",
        ),
        ("undefined", r#"{"has_ub": "<overflow>"}"#),
    ];
    shell_case(&lab, "a <case>", &vectors);
    let ended = lab
        .sh("nmz test --runs 2 --keep-going --verbose --test-timeout 1 --store 'my store' -x out.xml")
        .exits(1);
    let ended = ended
        .says("-plain\n    +<b>]]>&·[2J")
        .says("workload exited 3 where rc is 0, and stderr is not as expected");
    assert!(!ended.out.contains('\x1b'));
    for (kind, names) in
        [("failure", "hang markup noisy"), ("error", "bad-json bad-regex"), ("skipped", "undefined")]
    {
        let found =
            xpath(&lab, &format!("//testcase[{kind}]/@name")).replace("name=", "").replace(['"', '\n'], "");
        assert_eq!(found.trim(), names);
    }
    let text = xpath(&lab, "string(//testcase[@name='noisy']/failure)");
    lab.sh(text.split("replay: ").nth(1).unwrap()).exits(1).says("+oops");

    // The store's failure files are no cases.
    assert_eq!(lab.sh("nmz test --list").out, "a <case>\n");
    lab.sh("nmz test -x out.xml").exits(2).says("6 tests did not finish");
    assert_eq!(xpath(&lab, "count(//skipped)"), "6");
    assert!(lab.sh("CLICOLOR_FORCE=1 nmz test").out.contains('\x1b'));
    assert!(!lab.sh("CLICOLOR_FORCE=1 nmz test --no-color").out.contains('\x1b'));
}

#[test]
fn a_vector_is_tried_under_many_schedules() {
    let lab = Lab::new();
    let racy = r#"{"argv": ["-c", "(mkdir $TMPDIR/d; echo a) & sleep 0.1; echo b; wait"], "stdout": {"pattern": "a\nb\n"}}"#;
    shell_case(&lab, "racy", &[("order", racy)]);
    lab.sh("nmz test --runs 100").exits(1).says("stdout is not as expected");
}

#[test]
fn cases_are_selected_by_subset_and_by_match() {
    let lab = Lab::new();
    for case in ["a/one", "a/two", "ab/one", ".hidden/one"] {
        lab.write(&format!("{case}/nmz.toml"), "workload = 'true'");
    }
    lab.write("c/old.toml", "format = 4\nworkload = 'true'\n<<<<<<< HEAD");
    lab.write("d/Cargo.toml", "[package]");
    let listed = |options| lab.sh(&format!("nmz test --list {options}")).succeeds().out.replace('\n', " ");
    assert_eq!(listed(""), "a/one a/two ab/one c ");
    assert_eq!(listed("-s a -s c"), "a/one a/two c ");
    assert_eq!(listed("-m two -m ^ab"), "a/two ab/one ");
    assert_eq!(listed("-s a -m one"), "a/one ");
    lab.sh("nmz test -m three").exits(1).says("holds no case");
    lab.sh("nmz test -s e").exits(2).says("cannot read the subset");
    lab.sh("nmz test c").exits(2).says("ERROR c: old.toml");
}

#[test]
fn builds_can_fail_hang_or_lack_a_tool() {
    let lab = Lab::new();
    lab.write("rust/test_case/Cargo.toml", "[package]\nname = 'hello'\nedition = '2024'\n[workspace]");
    lab.write("rust/test_case/src/main.rs", "fn main() { print!(\"hi\") }");
    lab.write("rust/test_vectors/hi.json", r#"{"stdout": {"pattern": "hi"}}"#);
    lab.sh("nmz test --runs 2").succeeds().says("2 passed");
    lab.write("rust/test_case/src/main.rs", "fn main() { nothing }");
    lab.sh("nmz test --keep-going")
        .exits(1)
        .says("cannot find value `nothing`")
        .says("the build did not succeed");
    lab.sh("nmz=$(command -v nmz); PATH=/none $nmz test").exits(2).says("`cargo` is not on the PATH");

    lab.write("slow/nmz.toml", "build = 'sleep 60'\nworkload = 'true'");
    lab.sh("nmz test slow --build-timeout 200ms").exits(1).says("build did not finish within 200 ms");
}

#[test]
fn an_interrupt_ends_every_case_and_leaves_a_report() {
    let lab = Lab::new();
    lab.write("quick/nmz.toml", "workload = 'true'");
    lab.write("slow/nmz.toml", "workload = 'sleep 600'");
    lab.start("nmz test -j 2 --runs 1 -x out.xml").once_it_says("quick").stop(Signal::SIGINT).exits(130);
    assert_eq!(xpath(&lab, "string(//testcase[skipped]/@classname)"), "slow");
}

#[test]
fn nothing_passes_for_want_of_being_tested() {
    let lab = Lab::new();
    shell_case(&lab, "linked", &[]);
    lab.write("shared/deep/wrong.json", r#"{"rc": 1}"#);
    lab.sh("ln -s ../shared linked/test_vectors && nmz test linked")
        .exits(1)
        .says("FAIL  linked: deep/wrong");
    lab.sh("rm -r shared/deep && nmz test linked").exits(2).says("it holds no *.json");

    lab.write("new/bug.toml", &format!("format = 5\nworkload = 'true'\nfolder = {:?}", lab.path("shared")));
    lab.sh("nmz test new").exits(2).says("in another tree");
}

#[test]
fn cases_on_the_host_network_take_turns() {
    let lab = Lab::new();
    let scenario = "host_network = true\nworkload = 'mkdir ../port && sleep 0.2 && rmdir ../port'";
    ["a", "b"].iter().for_each(|case| lab.write(&format!("{case}/nmz.toml"), scenario));
    lab.sh("nmz test -j 4 --runs 2").succeeds();
}
