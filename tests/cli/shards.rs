//! Campaigns of several shards, in folders. `server.rs` has those on MongoDB.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{Lab, eventually};

pub fn runs(lab: &Lab, options: &str) -> Vec<Value> {
    let listed = lab.sh(&format!("nmz list -n 0 --json {options}"));
    if listed.code == 0 { listed.json()["runs"].as_array().unwrap().clone() } else { Vec::new() }
}

pub fn distinct(runs: &[Value], key: &str) -> usize {
    BTreeSet::from_iter(runs.iter().map(|run| run[key].to_string())).len()
}

#[test]
fn a_killed_shard_makes_only_the_runs_that_are_left_and_no_seed_repeats() {
    let lab = Lab::new();
    let shard =
        |index| format!("nmz run --seed 1 -j 1 --runs 12 --campaign c --shard {index}/2 -- sleep 0.03");
    let first = lab.start(&shard(1));
    eventually("some runs are stored", || runs(&lab, "").len() >= 2);
    first.stop(Signal::SIGKILL);
    lab.sh("nmz report --campaign c -x out.xml && cat out.xml")
        .says("the shard did not finish")
        .says(r#"errors="2""#);
    let before = runs(&lab, "").len();
    lab.sh(&shard(1)).succeeds().says(&format!("shard 1/2 of c, which had made {before} runs before"));
    lab.sh(&shard(2)).succeeds().says("12 passed");
    lab.sh(&shard(2)).succeeds().says("0 runs in");
    let all = runs(&lab, "--campaign c");
    assert_eq!((all.len(), distinct(&all, "seed")), (24, 24));
}

#[test]
fn one_failure_stops_every_shard_unless_they_keep_going() {
    let lab = Lab::new();
    let shard = |index, options| {
        let command = "sh -c 'test $NMZ_SEED -gt 0 && echo >>ran && ! rmdir bug 2>/dev/null || test $ME = 1'";
        format!("env ME={index} nmz run -j 1 --campaign c --shard {index}/3 {options} -- {command}")
    };
    let sound = lab.start(&shard(1, "--for 10m").replace("rmdir bug", "false"));
    eventually("it is under way", || lab.path("ran").exists());
    lab.sh(&format!("mkdir bug; {}", shard(2, ""))).exits(1);
    sound.wait().succeeds().says("the campaign is over, since run").says("failed in shard 2");
    lab.sh(&shard(3, "")).succeeds().says("0 runs in");
    lab.sh(&shard(2, "")).exits(1).says("with 1 failed");
    lab.sh(&shard(3, "--keep-going --runs 3")).succeeds().says("3 passed");
    lab.sh("nmz report --campaign c -x out.xml && xmllint out.xml")
        .succeeds()
        .says(r#"failures="1""#)
        .says("nmz show");
}

#[test]
fn shards_divide_the_faults_and_skip_those_that_others_have_tried() {
    let lab = Lab::new();
    lab.write("write.sh", "cd $TMPDIR; for name in p q r s t u v w x y z; do echo 1 >$name; done");
    let tried = |campaign: &str, shards: [&str; 2]| {
        for shard in shards {
            let options = "-j 1 --runs 7 --only fs --faults kill --check true --strategy disk";
            lab.sh(&format!("{shard} --campaign {campaign} --seed 1 {options} -- sh write.sh")).succeeds();
        }
        let query = "SELECT count(*), count(DISTINCT rules ->> '$[0].rule') FROM runs WHERE disturbed";
        lab.sh(&format!("sqlite3 {campaign}/history.sqlite \"{query}\"")).succeeds().out
    };
    // With no count, only the store tells them.
    let told = ["JOB_COMPLETION_INDEX=0 nmz run --store told", "JOB_COMPLETION_INDEX=1 nmz run --store told"];
    assert_eq!(tried("told", told), "12|12\n");
    let apart = ["nmz run --store other --shard 1/2", "nmz run --store apart --shard 2/2"];
    tried("apart", apart);
    lab.sh("nmz merge other --store apart").succeeds();
    assert_eq!(tried("apart", ["true"; 2]), "12|12\n");
}

#[test]
fn the_stores_of_test_shards_merge_into_one_report() {
    let lab = Lab::new();
    for (name, workload) in
        [("a", "true"), ("b", "false"), ("c", "true"), ("d", "test -e ../go || exec sleep 600")]
    {
        lab.write(&format!("cases/{name}/nmz.toml"), &format!("workload = 'touch ran; {workload}'"));
    }
    let shard = |index| {
        format!("nmz test cases -j 1 --runs 2 --keep-going --campaign c --shard {index}/3 --store s{index}")
    };
    let report = || {
        lab.sh("nmz merge s[0-9] && nmz report --campaign c -x out.xml").succeeds();
        let count = |what| format!("count(//testcase{what})");
        let counts = ["", "/failure", "/error", "/skipped"].map(count).join(", ' ', ");
        lab.sh(&format!("xmllint --xpath \"concat({counts})\" out.xml")).out
    };
    let first = lab.start(&shard(1));
    eventually("the last case runs", || lab.path("cases/d/ran").exists());
    first.stop(Signal::SIGKILL);
    assert_eq!(report(), "4 0 3 0\n");

    lab.sh(&format!("touch cases/go; rm cases/a/ran; {}", shard(1)))
        .succeeds()
        .says("had done 1 case")
        .says("2 passed");
    assert!(!lab.path("cases/a/ran").exists());
    lab.sh(&shard(2)).exits(1);
    lab.sh(&shard(3)).succeeds();
    assert_eq!(report(), "4 1 0 0\n");
    assert_eq!(runs(&lab, "").len(), 3 * 2 + 5);
    lab.sh("nmz merge s1 s2").succeeds().says("added 0 runs");
    lab.sh("nmz test cases --campaign c --shard 3/3 --store s2")
        .succeeds()
        .says("since b did not pass in shard 2/3");
}

#[test]
fn nothing_hides_a_failure_or_an_error_in_the_same_campaign() {
    let lab = Lab::new();
    lab.write("t/a/nmz.toml", "workload = 'true'");
    lab.write("u/a/nmz.toml", "workload = 'false'");
    let shard = "--runs 1 --keep-going --campaign c --shard 1/1";
    lab.sh(&format!("nmz test t {shard}")).succeeds();
    lab.sh(&format!("nmz test u {shard}")).exits(1);
    for _ in 0..2 {
        lab.sh(&format!("nmz run {shard} -- ./nonesuch")).exits(2);
    }
    lab.sh("nmz prune --keep 0 --failures && nmz report --campaign c -x out.xml && cat out.xml")
        .says(r#"name="nmz" tests="3""#)
        .says("<failure")
        .says("<error");
}

#[test]
fn a_shard_must_know_its_place() {
    let lab = Lab::new();
    lab.write("nmz.toml", "workload = 'true'");
    lab.sh("nmz run --campaign c .").exits(2).says("pass --shard I/N");
    lab.sh("nmz run --shard 0/2 --campaign c .").exits(2).says("from 1/N to N/N");
    lab.sh("JOB_COMPLETION_INDEX=0 nmz test --campaign c").exits(2).says("pass --shard auto/N");
    lab.sh("nmz run --runs 1 . && nmz report --campaign d").exits(2).says("has no campaign `d`");
}
