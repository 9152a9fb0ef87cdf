//! Inside Python and the JVM: how soon the zoo's races are found, and what an event costs.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::search::{Target, judge_shrunk, shrink_and_replay};
use crate::{NMZ, campaign, judge_by, median, medians, output_of};

const PLAIN_RUNS: u32 = 600;
const SEEDS: usize = 10;
const SHRUNK: usize = 2;
const TWIN_RUNS: &str = "100";
const JAVA: &str = "java -XX:-UsePerfData -XX:TieredStopAtLevel=1";

pub fn races(scratch: &Path) -> bool {
    let zoo = Path::new(NMZ).parent().unwrap().with_file_name("zoo");
    fs::write(scratch.join("coupons.py"), include_str!("../../examples/zoo/coupons.py")).unwrap();
    let programs = [
        (
            "sessions",
            format!("{JAVA} -Dfixed=${{FIXED:-false}} -cp {} Sessions", zoo.display()),
            "java.methods = ['Sessions']",
        ),
        ("coupons", "pytest-3 -q -p no:cacheprovider coupons.py".to_owned(), "python.lines = ['./']"),
    ];
    let are_met = programs.map(|(name, command, choice)| {
        let scenario = scratch.join(format!("{name}.toml"));
        fs::write(&scenario, format!("workload = '{command}'\n{choice}")).unwrap();
        race(scratch, &Target { name: name.to_owned(), scenario, ..Target::default() }, &command)
    });
    are_met == [true; 2]
}

fn race(scratch: &Path, target: &Target, command: &str) -> bool {
    let mut plain = Command::new("sh");
    plain.args(["-c", command]).current_dir(scratch).stdout(Stdio::null()).stderr(Stdio::null());
    let failed = (0..PLAIN_RUNS).filter(|_| !plain.status().unwrap().success()).count();
    let hunts = Vec::from_iter((1..=SEEDS).map(|seed| target.hunt(scratch, seed, &[]).unwrap()));
    let column = |key: &str| Vec::from_iter(hunts.iter().map(|hunt| hunt[key].as_f64().unwrap()));
    let files = hunts.iter().filter_map(|hunt| hunt["failures"][0]["file"].as_str());
    let replayed = Vec::from_iter(files.filter_map(|file| target.replayed(scratch, Path::new(file))));
    println!(
        "\n{}: runs {:?}, median {:.1} CPU s",
        target.name,
        column("runs"),
        median(column("cpu_seconds"))
    );
    println!("% replayed as found: {replayed:?}");
    let twin =
        target.clone().with("FIXED", "true".to_owned()).hunt(scratch, 1, &["--runs", TWIN_RUNS]).unwrap();
    let rows = [
        ("% of plain runs that fail", 100.0 * failed as f64 / f64::from(PLAIN_RUNS), 0.5),
        ("worst hunt", column("runs").into_iter().fold(0.0, f64::max), 50.0),
        ("twin's runs not passed", twin["runs"].as_f64().unwrap() - twin["passed"].as_f64().unwrap(), 0.0),
    ];
    let rows = rows.map(|(title, value, goal)| {
        print!("{title:28}{value:10.2}");
        judge_by(|goal| value <= goal, Some(goal))
    });
    let shrunk = hunts[..SHRUNK].iter().map(|hunt| shrink_and_replay(target, scratch, &hunt["failures"][0]));
    judge_shrunk(&vec![target.clone(); SHRUNK], shrunk.collect()) && rows == [true; 3]
}

/// Each writes to the file `time` how many microseconds a call takes, once it has been made `argv[1]` times.
const PYTHON_LOAD: &str = "
import sys, time
def step(n): return n
for n in range(int(sys.argv[1])): step(n)
began = time.perf_counter()
for n in range(800): step(n)
open('time', 'w').write(str((time.perf_counter() - began) * 1e6 / 800))";
const JAVA_LOAD: &str = r#"class Load {
    static int step(int n) { return n; }
    public static void main(String[] all) throws Exception {
        for (int n = 0; n < Integer.parseInt(all[0]); n++) step(n);
        long began = System.nanoTime();
        for (int n = 0; n < 800; n++) step(n);
        double micros = (System.nanoTime() - began) / 8e5;
        java.nio.file.Files.writeString(java.nio.file.Path.of("time"), "" + micros);
    }
}"#;

/// The baselines are Python's own line tracer, and the JVM without its compiler.
pub fn costs(scratch: &Path) -> bool {
    fs::write(scratch.join("load.py"), PYTHON_LOAD).unwrap();
    fs::write(scratch.join("Load.java"), JAVA_LOAD).unwrap();
    output_of(Command::new("javac").arg("Load.java").current_dir(scratch));
    let time = || fs::read_to_string(scratch.join("time")).unwrap().parse::<f64>().unwrap();
    let plain = |line: &str| {
        output_of(Command::new("sh").args(["-c", line]).current_dir(scratch));
        time()
    };
    let watched = |choice: [&str; 2], line: &str| {
        campaign(scratch, &[&choice[..], &["--runs", "1", "--", "sh", "-c", line]].concat());
        time()
    };
    println!(
        "\n{:28}{:>10}{:>10}{:>10}{:>10}",
        "a call and its return, µs", "plain", "baseline", "reported", "hot"
    );
    let python = |name: &str| {
        (["--python", "load.step"], format!("{name} load.py"), format!("{name} -m trace -c -C . load.py"))
    };
    let java = (["--java", "Load.step"], format!("{JAVA} Load"), format!("{JAVA} -Xint Load"));
    for (choice, line, baseline) in [python("/usr/bin/python3"), python("latest-python3"), java] {
        let times = medians([
            &|| plain(&format!("{line} 100000")),
            &|| plain(&format!("{baseline} 100000")),
            &|| watched(choice, &format!("{line} 100")),
            &|| watched(choice, &format!("{line} 100000")),
        ]);
        println!(
            "{:28}{}",
            line.split(' ').next().unwrap(),
            times.map(|time| format!("{time:10.2}")).concat()
        );
    }
    true
}
