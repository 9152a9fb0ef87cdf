//! `nmz list`, `show`, `report` and `prune`, and what the store survives.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{Lab, eventually};

/// Run 2 fails: its message is held past a partition, and db2 is killed.
fn failed_cluster() -> Lab {
    let lab = Lab::new();
    let scenario = r#"
        policy = "dumb"
        faults = ["kill", "partition"]
        workload = """
            bash -c 'echo SLOW >/dev/udp/db1/9; echo QUICK >/dev/udp/db1/10'
            printf '</script><img src=x onerror="document.title=1"><!-- \\033[2J\\377\\n'
            sleep 0.3"""
        check = "! [ -e $NMZ_WORKING_DIR/again ] || { echo it came back; exit 1; }"
        [[node]]
        name = "db"
        count = 2
        command = "mkdir $NMZ_DATA/once || touch $NMZ_WORKING_DIR/again; echo up; exec sleep 60"
        ready = { log = "up" }
        [[rule]]
        when = { message = "SLOW", op = "send" }
        do = { hold = "100ms" }
        [[rule]]
        when = { after = "150ms" }
        do = "partition"
        on = "db1"
        for = "50ms"
        [[rule]]
        when = { after = "250ms" }
        do = "kill"
        on = "db2"
    "#;
    lab.write("nmz.toml", scenario);
    lab.sh("nmz run -j 1 .").exits(1).says("run 2 failed");
    lab
}

/// The page as its script leaves it, after `script` has run too.
fn rendered(lab: &Lab, place: &str, script: &str) -> String {
    let catcher = "<script>onerror = (text) => document.body.append('UNCAUGHT ' + text)</script><main>";
    let page = lab.read("nmz-report.html").replacen("<main>", catcher, 1);
    lab.write(
        "test.html",
        &format!(
            "{page}<script>{script}; document.querySelectorAll('script').forEach((s) => s.remove())</script>"
        ),
    );
    let browser = "chromium-headless-shell --no-sandbox --disable-background-networking --user-data-dir=browser --virtual-time-budget=2000";
    let page = lab
        .sh(&format!("{browser} --window-size=1200,900 --dump-dom file://$PWD/test.html#{place}"))
        .succeeds()
        .out;
    assert!(!page.contains("UNCAUGHT"), "{page}");
    page
}

#[test]
fn list_and_show_tell_a_run_and_filter_its_events() {
    let lab = failed_cluster();
    lab.sh("nmz list").succeeds().says("failed: check exited 1").says("2 of 2 runs: 1 passed, 1 failed");
    assert_eq!(lab.sh("nmz list --failed --json").json()["runs"][0]["run"], "2");
    let shown = lab
        .sh("nmz show 2 --events")
        .succeeds()
        .says("3. kill db2")
        .says("check.log ends:\n    it came back");
    let shown = shown.says("client's 1st QUICK message to db1:10/udp before client's 1st SLOW message to db1:9/udp: 1 of 1 failed runs, 0 of 1 passed");
    assert!(!shown.out.contains('\x1b'));

    let events = |options: &str, key: &str| {
        let json = lab.sh(&format!("nmz show 2 --json {options}")).succeeds().json();
        Vec::from_iter(
            json["events"]
                .as_array()
                .unwrap()
                .iter()
                .map(|event| event[key].as_str().unwrap_or("").to_owned()),
        )
    };
    assert_eq!(events("--node db2 --layer fs,log --to -0s", "op"), ["mkdir", "log"]);
    assert_eq!(events("--node db1 --layer net", "fate")[0], "held");
    assert_eq!(events("--layer log --node client --from 0.25", "text"), ["it came back"]);
    let faults = &lab.sh("nmz show 2 --json").json()["faults"];
    assert_eq!([&faults[0]["nodes"][0], &faults[1]["text"]], ["db1", "down after a kill"]);
    assert!((0.15..faults[0]["to"].as_f64().unwrap()).contains(&faults[0]["from"].as_f64().unwrap()));

    lab.sh("nmz show 2 --node db3").exits(2).says("only of: client, db1, db2");
    lab.sh("nmz show 3").exits(2).says("has no run 3");
    lab.sh("nmz list --store none; [ ! -e none ]").succeeds().says("there is no store at none");
}

#[test]
fn the_report_draws_a_failure_and_keeps_its_output_as_text() {
    let lab = failed_cluster();
    lab.sh("nmz report").succeeds();
    let colours =
        "timeline.draw(); const { data: dots } = timeline.pen.getImageData(0, timeline.y(0) - 6, 1100, 1);
        const orange = dots.filter((red, at) => at % 4 == 0 && red > dots[at + 2] + 60).length;
        document.body.append(`lanes ${timeline.lanes}, bar ${orange > 100}, `);
        const span = timeline.to - timeline.from;
        timeline.canvas.dispatchEvent(new WheelEvent('wheel', { deltaY: 100, clientX: 600 }));
        document.body.append(`zoomed ${timeline.to - timeline.from > span}`)";
    let page = rendered(&lab, "", colours);
    let expected = [
        "Run 2 failed: check exited 1",
        "RELEASED after 1",
        "FAULT: down after a kill",
        "&lt;/script&gt;&lt;img src=x",
        "lanes client,db1,db2, bar true, zoomed true",
    ];
    expected.iter().for_each(|words| assert!(page.contains(words), "no {words} in {page}"));
    assert!(!page.contains("<img src=x onerror=\"document.title=1\"><!--"));
    let overview = rendered(&lab, "overview", "");
    assert!(
        ["<td>it came back</td><td>1 of 2 (50%)</td><td>dumb (1)</td>", "Distinct orders"]
            .iter()
            .all(|words| overview.contains(words)),
        "{overview}"
    );

    lab.sh("nmz report 2 --trace -o trace.json").succeeds();
    let trace: Value = serde_json::from_str(&lab.read("trace.json")).unwrap();
    let edges = |name: &str| {
        Vec::from_iter(
            trace["traceEvents"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|event| event["name"] == name)
                .map(|event| event["ts"].as_u64().unwrap()),
        )
    };
    assert!(edges("held: SLOW")[1] - edges("held: SLOW")[0] >= 99_000);
    assert_eq!(edges("gets SLOW"), edges("held: SLOW")[1..]);
}

#[test]
fn a_long_run_keeps_its_start_its_end_and_what_was_disturbed_and_a_passing_one_stays_small() {
    let lab = Lab::new();
    lab.write("nmz.toml", "policy = 'dumb'\nworkload = 'seq 20000; mkdir $NMZ_DATA/d; seq 200000'\n[[rule]]\nwhen = { op = 'mkdir' }\ndo = { hold = '1ms' }");
    lab.sh("nmz run -j 1 --runs 2 .").succeeds();
    for (run, most) in [(1, 200_000), (2, 500)] {
        lab.sh(&format!("nmz show {run} --events >events")).succeeds();
        let events = lab.read("events");
        assert!(
            (most / 2..most + 30).contains(&events.lines().count()) && events.contains("more were not kept")
        );
        assert!(["prints: 1\n", "prints: 200000\n", "mkdir of d"].iter().all(|words| events.contains(words)));
    }
    assert!(lab.read(".nmz/runs/2/workload.log").len() < 5000);
}

#[test]
fn prune_spares_failures_and_the_latest_unless_told_otherwise() {
    let lab = Lab::new();
    lab.sh("nmz run --runs 1 -- sh -c 'echo no; exit 1'; nmz run -j 1 --runs 6 -- echo yes").succeeds();
    lab.sh("nmz prune && nmz prune --older-than 1h").succeeds().says("kept 11\ndeleted 0 runs");
    lab.sh("nmz prune --keep 2").succeeds().says("deleted 4 runs, and kept 7");
    assert_eq!(
        lab.sh("echo $(ls -v .nmz/runs); sqlite3 .nmz/history.sqlite 'SELECT count(*) FROM trails'").out,
        "1 2 3 4 5 10 11\n7\n"
    );
    lab.sh("nmz prune --failures --older-than 1ms").succeeds().says("kept 0");
    lab.sh("nmz run --runs 1 -- true && nmz show 12").succeeds();
}

fn assert_intact(lab: &Lab, store: &str) -> usize {
    let runs = lab.sh(&format!("nmz list --store {store} --json -n 0")).succeeds().json()["runs"]
        .as_array()
        .unwrap()
        .clone();
    for run in runs.iter().map(|run| run["run"].as_str().unwrap()) {
        lab.sh(&format!("nmz show --store {store} {run} --layer log"))
            .succeeds()
            .says("    900\n")
            .says("prints: 900");
    }
    runs.len()
}

#[test]
fn killed_writers_leave_every_finished_run_whole() {
    let lab = Lab::new();
    for round in 1..=4 {
        let writers = [(); 2].map(|()| lab.start("nmz run --only fs --runs 1000 -- seq 900"));
        eventually("more runs", || lab.path(&format!(".nmz/runs/{}", 8 * round)).exists());
        writers.into_iter().for_each(|writer| drop(writer.stop(Signal::SIGKILL)));
    }
    assert!(assert_intact(&lab, ".nmz") >= 31);
}

#[test]
fn a_full_disk_is_an_error_and_the_store_can_still_be_read_and_pruned() {
    let lab = Lab::new();
    lab.sh("mkdir small && mount -t tmpfs -o size=1m none small").succeeds();
    lab.sh("nmz run --store small/store --runs 1000 -- seq 900").exits(2).says("cannot write to the store");
    lab.sh("cat /dev/zero >small/filler").exits(1);
    assert!(assert_intact(&lab, "small/store") > 5);
    lab.sh("nmz prune --store small/store --keep 1").succeeds();
    assert_eq!(assert_intact(&lab, "small/store"), 1);
    lab.sh("cat /dev/zero >>small/filler").exits(1);
    assert_eq!(assert_intact(&lab, "small/store"), 1);
    lab.sh("umount small").succeeds();
}
