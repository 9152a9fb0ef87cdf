//! The store and the report at their largest.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use crate::{NMZ, judge_by, median};

/// Prints the median and the slowest of 60 frames that zoom into the whole run.
const FRAMES: &str = "<script>
    timeline.frame(timeline.start, timeline.end);
    const times = Array.from({ length: 60 }, () => {
        const began = performance.now();
        timeline.zoom(0.85);
        timeline.draw();
        timeline.pen.getImageData(0, 0, 1, 1);
        return performance.now() - began;
    }).sort((a, b) => a - b);
    document.body.replaceChildren(`frames ${times[30]} ${times[59]} `);
</script>";

fn shell(folder: &Path, script: &str) -> String {
    let mut command = Command::new("sh");
    let output = command
        .args(["-c", script])
        .env("NMZ", NMZ)
        .current_dir(folder)
        .stderr(Stdio::null())
        .output()
        .unwrap();
    assert!(output.status.success(), "{script}");
    String::from_utf8(output.stdout).unwrap()
}

fn milliseconds(folder: &Path, script: &str) -> f64 {
    let once = |_| {
        let began = Instant::now();
        shell(folder, script);
        began.elapsed().as_secs_f64() * 1000.0
    };
    median((0..5).map(once).collect())
}

fn at_most(title: &str, value: f64, goal: Option<f64>) -> bool {
    print!("{title:52}{value:10.1}");
    judge_by(|goal| value <= goal, goal)
}

pub fn limits(scratch: &Path) -> bool {
    println!();
    let folder = tempfile::tempdir_in(scratch).unwrap();
    [memory(folder.path()), listing(folder.path()), drawing(folder.path())].iter().all(|is_met| *is_met)
}

fn memory(folder: &Path) -> bool {
    let loads = [
        ("lines of 200 bytes", "seq -f %0200.0f 10000000"),
        ("writes", "dd if=/dev/zero of=$TMPDIR/f bs=1 count=10000000"),
    ];
    let results = loads.map(|(name, load)| {
        let peak = shell(
            folder,
            &format!("/usr/bin/time -f %M -o peak $NMZ run --runs 1 -- sh -c '{load}' >&2; cat peak"),
        );
        at_most(
            &format!("10,000,000 {name}, largest process in MiB"),
            peak.trim().parse::<f64>().unwrap() / 1024.0,
            Some(200.0),
        )
    });
    results.iter().all(|is_met| *is_met)
}

/// The runs are copies of a real one.
fn listing(folder: &Path) -> bool {
    shell(folder, "rm -r .nmz; $NMZ run --runs 1 -- echo done");
    let columns =
        "campaign, seed, disturbed, verdict, seconds, cpu_seconds, fs_events, net_events, proc_events, rules";
    let copy = format!(
        "INSERT INTO runs (attempt, {columns}) SELECT value, {columns} FROM runs, generate_series(2, 100000)"
    );
    shell(folder, &format!("sqlite3 .nmz/history.sqlite '{copy}'"));
    let commands =
        [("list", Some(200.0)), ("list --failed", Some(200.0)), ("list -n 0 --json", None), ("report", None)];
    let results = commands.map(|(words, goal)| {
        at_most(
            &format!("100,000 runs, nmz {words}, ms"),
            milliseconds(folder, &format!("$NMZ {words} >/dev/null")),
            goal,
        )
    });
    results.iter().all(|is_met| *is_met)
}

fn drawing(folder: &Path) -> bool {
    let load = r#"bash -c 'cd $TMPDIR; for n in $(seq 25000); do echo $n; echo $n >f; echo $n >/dev/udp/127.0.0.1/9; done'"#;
    shell(folder, &format!("rm -r .nmz; $NMZ run --runs 1 -- {load}"));
    print!("{}", shell(folder, "$NMZ show 1 | tail -n 1"));
    at_most("nmz report of that run, ms", milliseconds(folder, "$NMZ report"), None);
    let page = fs::read_to_string(folder.join("nmz-report.html")).unwrap();
    fs::write(folder.join("frames.html"), page + FRAMES).unwrap();
    let browser =
        "chromium-headless-shell --no-sandbox --disable-background-networking --user-data-dir=browser";
    let page =
        shell(folder, &format!("{browser} --window-size=1600,1000 --dump-dom file://$PWD/frames.html"));
    let mut times = page.rsplit("frames ").next().unwrap().split(' ').map(|time| time.parse().unwrap());
    let is_smooth = at_most("a frame of its timeline, median ms", times.next().unwrap(), Some(16.0));
    at_most("the slowest frame, ms", times.next().unwrap(), None) && is_smooth
}
