//! The search on the cluster zoo. `scripts/bench search` measures it; these only see that each strategy works.

use crate::support::Lab;

#[test]
fn each_strategy_finds_its_kind_of_bug_and_spares_the_twin() {
    let cases = [
        ("scatter", "rare-message", "lists it as draining"),
        ("reply", "unsynced-reply", "while anything is unsynced"),
        ("disk", "background-write", "write to tombstones.log"),
        ("disk", "ignored-error", "write to table.tmp"),
        ("disk,recovery", "recovery-crash", "was acknowledged, but is lost"),
        ("outage", "stale-leader", "was acknowledged"),
    ];
    for (strategy, bug, words) in cases {
        let (lab, scenario) = (Lab::new(), format!("$EXAMPLES/cluster-zoo/{bug}.toml"));
        let found =
            lab.sh(&format!("nmz run --json --seed 1 --runs 200 -j 2 --strategy {strategy} {scenario}"));
        let failure = &found.exits(1).says(words).json()["failures"][0];
        lab.sh(&format!("ZOO_FIXED=1 nmz replay --runs 2 {}", failure["run"])).succeeds();
    }
}

#[test]
fn a_strategy_needs_something_to_act_on() {
    let lab = Lab::new();
    lab.sh("nmz run --strategy outage -- true").exits(2).says("--strategy outage finds nothing to act on");
    lab.sh("nmz run --strategy hold --delay 1ms -- true").exits(2).says("belongs to the auto policy");
}

const RACE: &str = "cd $TMPDIR; (echo old >a; echo old >$NMZ_WORKING_DIR/last) & sleep 0.05; echo new >$NMZ_WORKING_DIR/last; wait; grep -q new $NMZ_WORKING_DIR/last";

#[test]
fn the_next_campaign_tries_the_last_failure_first_unless_it_has_a_seed() {
    let lab = Lab::new();
    lab.write("race", RACE);
    let hunt = |options| lab.sh(&format!("nmz run -j 1 --only fs --runs 300 {options} -- sh race")).exits(1);
    let did = |out: String| out.lines().filter(|line| line.contains(". hold")).collect::<String>();
    let first = did(hunt("--seed 1 --strategy hold").out);
    assert_eq!(did(hunt("--strategy hold").says("2 runs in").out), first);
    assert_ne!(did(hunt("--seed 2 --strategy hold").out), first);
}

#[test]
fn greedy_goes_on_where_the_last_campaign_ended() {
    let lab = Lab::new();
    let run = "nmz run -j 1 --only fs --runs 3 --policy greedy -- sh -c 'cd $TMPDIR; mkdir a b c d e f'";
    let held = "SELECT json_extract(rules, '$[#-1].rule.when.target') FROM runs WHERE disturbed";
    assert_eq!(
        lab.sh(&format!("({run} && {run}) >&2 && sqlite3 .nmz/history.sqlite \"{held}\"")).succeeds().out,
        "a\nb\nc\nd\n"
    );
}

#[test]
fn shuffle_and_replayable_disturb_a_lone_inspector_and_greedy_needs_a_campaign() {
    let lab = Lab::new();
    let run = |policy: &str| {
        lab.sh(&format!("mkdir -p d && nmz-fs run --dir d --policy {policy} -- mkdir -p d/{}", &policy[..3]))
    };
    run("shuffle --delay 2ms").succeeds().says("held 1");
    run("replayable").succeeds().says("held 1");
    run("greedy").exits(2).says("needs `nmz run`");
}

#[test]
fn forty_failures_read_as_two_bugs() {
    let lab = Lab::new();
    lab.write(
        "test",
        r#"[ -e first ] || { touch first; exit; }
        if [ $((NMZ_SEED % 2)) = 0 ]; then echo "key $$ was lost after 0.$NMZ_SEED s"; else echo "cannot lock '/tmp/x$$'"; fi
        exit 1"#,
    );
    let ended = lab.sh("nmz run -j 1 --runs 41 --keep-going --json --seed 1 -- sh test").exits(1);
    assert_eq!(ended.json()["bugs"], 2);
    ended.says("40 failures read as 2 bugs").says(": key # was lost after #");
}
