//! The search on distributed and storage bugs: what finding them costs, and how well they shrink.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::thread;

use serde_json::Value;

use crate::{NMZ, judge, judge_by, median};

const SEEDS: usize = 10;
/// The runs after which a hunt has missed. The others' is the smaller, so a miss costs them less.
const AUTO_BUDGET: &str = "200";
const BUDGET: &str = "50";
const STRATEGY_BUDGET: &str = "20";
const RUNS: usize = 0;
const CPU: usize = 1;
const REPLAYS: &str = "20";
/// Disturbed runs mostly wait, so a core takes this many campaigns before it is full.
const CAMPAIGNS_PER_CORE: usize = 4;
/// Each with the campaigns that a core takes.
const DELAYS: [(&str, usize); 3] = [("0ms..1ms", 6), ("0ms..5ms", 8), ("0ms..25ms", 12)];
/// `recovery` follows up on other runs, and cannot go alone.
const STRATEGIES: [&str; 8] =
    ["scatter", "hold", "threads", "disk", "reply", "packets", "outage", "disk,recovery"];

#[derive(Clone, Default)]
pub struct Target {
    pub name: String,
    pub scenario: PathBuf,
    pub variables: Vec<(&'static str, String)>,
}

impl Target {
    fn example(name: &str, path: &str) -> Self {
        let scenario = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(path);
        Self { name: name.to_owned(), scenario, variables: Vec::new() }
    }

    pub fn with(mut self, name: &'static str, value: String) -> Self {
        self.variables.push((name, value));
        self
    }

    fn first_on_path(self, folder: &Path) -> Self {
        self.with("PATH", format!("{}:{}", folder.display(), env::var("PATH").unwrap()))
    }

    /// `None` if nmz refuses.
    fn nmz(&self, folder: &Path, arguments: &[&str], file: &Path) -> Option<Value> {
        let mut command = Command::new(NMZ);
        command.args(arguments).arg("--json").arg(file).envs(self.variables.clone()).current_dir(folder);
        serde_json::from_slice(&command.output().unwrap().stdout).ok()
    }

    pub fn hunt(&self, folder: &Path, seed: usize, options: &[&str]) -> Option<Value> {
        self.nmz(folder, &[&["run", "--seed", &seed.to_string()], options].concat(), &self.scenario)
    }

    /// The percentage of runs in which the failure comes back.
    pub fn replayed(&self, folder: &Path, file: &Path) -> Option<f64> {
        let rate =
            &self.nmz(folder, &["replay", "--store", "fresh", "--runs", REPLAYS], file)?["replay"]["rate"];
        Some(100.0 * number(&rate["failed"]) / number(&rate["runs"]))
    }
}

fn zoo() -> Vec<Target> {
    let files = fs::read_dir(Target::example("", "cluster-zoo").scenario).unwrap();
    let files = files.map(|file| file.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(files.filter_map(|file| file.strip_suffix(".toml").map(str::to_owned)));
    names.sort();
    let target = |name: &String| Target::example(name, &format!("cluster-zoo/{name}.toml"));
    names.iter().map(|name| target(name).first_on_path(&Path::new(NMZ).with_file_name("examples"))).collect()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// Keeps the order of `tasks`. Each gets a folder of its own.
fn side_by_side<T: Sync, R: Send>(
    scratch: &Path,
    per_core: usize,
    tasks: &[T],
    work: impl Fn(&Path, &T) -> R + Sync,
) -> Vec<R> {
    let (queue, results) = (Mutex::new(tasks.iter().enumerate()), Mutex::new(Vec::new()));
    let next = || queue.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..per_core * thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while let Some((index, task)) = next() {
                    let result = work(tempfile::tempdir_in(scratch).unwrap().path(), task);
                    results.lock().unwrap().push((index, result));
                }
            });
        }
    });
    let mut results = results.into_inner().unwrap();
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// The runs and CPU-seconds of the hunts for one bug.
#[derive(Default)]
struct Cost {
    finds: Vec<[f64; 2]>,
    misses: Vec<[f64; 2]>,
}

impl Cost {
    fn is_miss(&self) -> bool {
        self.misses.len() >= SEEDS / 2 || (self.finds.is_empty() && !self.misses.is_empty())
    }

    /// Once half of the seeds have missed the median is a miss, and it is given the cost of the cheapest.
    fn median(&self, index: usize) -> f64 {
        match self.is_miss() {
            true => self.misses.iter().map(|cost| cost[index]).fold(f64::MAX, f64::min),
            false => median(self.finds.iter().chain(&self.misses).map(|cost| cost[index]).collect()),
        }
    }

    fn describe(&self) -> String {
        match self.finds.len() + self.misses.len() {
            0 => "-".to_owned(),
            _ if self.is_miss() => format!("miss / {:.2}", self.median(CPU)),
            _ => format!("{} / {:.2}", self.median(RUNS), self.median(CPU)),
        }
    }
}

/// Hunts each bug of the zoo, and prints the medians of runs and CPU-seconds.
fn costs(scratch: &Path, per_core: usize, options: &[&str]) -> Vec<Cost> {
    let zoo = zoo();
    let mut costs = Vec::from_iter(zoo.iter().map(|_| Cost::default()));
    for seeds in Vec::from_iter(1..=SEEDS).chunks(SEEDS / 2) {
        let open = (0..zoo.len()).filter(|bug| !costs[*bug].is_miss());
        let tasks = Vec::from_iter(open.flat_map(|bug| seeds.iter().map(move |seed| (bug, *seed))));
        let hunt = |folder: &Path, &(bug, seed): &(usize, usize)| {
            Some((bug, zoo[bug].hunt(folder, seed, &[&["-j", "1"], options].concat())?))
        };
        for (bug, hunt) in side_by_side(scratch, per_core, &tasks, hunt).into_iter().flatten() {
            let list = if hunt["failed"] == 0 { &mut costs[bug].misses } else { &mut costs[bug].finds };
            list.push([number(&hunt["runs"]), number(&hunt["cpu_seconds"])]);
        }
    }
    println!("\n{}: runs / CPU s, and how many hunts found it", options.join(" "));
    for (target, cost) in zoo.iter().zip(&costs) {
        println!("  {:18}{:>14}{:4}", target.name, cost.describe(), cost.finds.len());
    }
    costs
}

pub fn beside_random(scratch: &Path) -> bool {
    let auto = costs(scratch, CAMPAIGNS_PER_CORE, &["--runs", AUTO_BUDGET]);
    costs(scratch, 2, &["--runs", BUDGET, "--policy", "dumb"]);
    let random =
        DELAYS.map(|(delay, per_core)| costs(scratch, per_core, &["--runs", BUDGET, "--delay", delay]));
    let gain = |index: usize| {
        let best = |bug: usize| random.iter().map(|costs| costs[bug].median(index)).fold(f64::MAX, f64::min);
        let logarithms = auto.iter().enumerate().map(|(bug, cost)| (best(bug) / cost.median(index)).ln());
        (logarithms.sum::<f64>() / auto.len() as f64).exp()
    };
    let missed = auto.iter().map(|cost| cost.misses.len()).sum::<usize>() as f64;
    print!("\n{:40}{missed:10}", "hunts of auto that missed");
    let finds_all = judge_by(|goal| missed <= goal, Some(0.0));
    println!("{:40}{:10.1}", "each bug's best random / auto, runs", gain(RUNS));
    print!("{:40}{:10.1}", "each bug's best random / auto, CPU", gain(CPU));
    judge(gain(CPU), Some(5.0)) && finds_all
}

pub fn strategies(scratch: &Path) -> bool {
    for names in STRATEGIES {
        costs(scratch, CAMPAIGNS_PER_CORE, &["--runs", STRATEGY_BUDGET, "--strategy", names]);
    }
    true
}

pub fn twins(scratch: &Path) -> bool {
    let twins = Vec::from_iter(zoo().into_iter().map(|target| target.with("ZOO_FIXED", "1".to_owned())));
    let passes = side_by_side(scratch, CAMPAIGNS_PER_CORE, &twins, |folder, twin| {
        let summary = twin.hunt(folder, 1, &["-j", "1", "--keep-going", "--runs", "200"]).unwrap();
        println!("  {}: {} of {} runs passed", twin.name, summary["passed"], summary["runs"]);
        summary["passed"] == summary["runs"]
    });
    passes.iter().all(|passed| *passed)
}

/// Shrinks a failure, and replays the result with no store. Returns its rules and the percentage that fails.
pub fn shrink_and_replay(target: &Target, folder: &Path, failure: &Value) -> Option<[f64; 2]> {
    let file = folder.join("shrunk.toml");
    let found = Path::new(failure["file"].as_str()?);
    let shrunk = target.nmz(folder, &["shrink", "--output", file.to_str()?], found)?;
    let (rules, share) = (shrunk["rules"].as_array()?, target.replayed(folder, &file)?);
    let sentences = String::from_iter(rules.iter().map(|rule| format!("\n    {}", rule.as_str().unwrap())));
    println!(
        "{}: {share}% after {} runs in {:.0} s{sentences}",
        target.name,
        shrunk["runs"],
        number(&shrunk["seconds"])
    );
    Some([rules.len() as f64, share])
}

pub fn judge_shrunk(targets: &[Target], results: Vec<Option<[f64; 2]>>) -> bool {
    let lost = targets.iter().zip(&results).filter(|(_, result)| result.is_none());
    lost.for_each(|(target, _)| println!("{}: not found, or not replayed", target.name));
    let column =
        |index: usize| Vec::from_iter(results.iter().map(|result| result.unwrap_or([f64::MAX, 0.0])[index]));
    let (rules, middle, worst) =
        (median(column(0)), median(column(1)), column(1).into_iter().fold(100.0, f64::min));
    print!("{:28}{rules:10}", "rules, median");
    let mut is_met = judge_by(|goal| rules <= goal, Some(3.0));
    for (title, value, goal) in [("% replayed, median", middle, 95.0), ("% replayed, worst", worst, 80.0)] {
        print!("{title:28}{value:10}");
        is_met &= judge(value, Some(goal));
    }
    is_met
}

/// Both zoos.
pub fn shrinking(scratch: &Path) -> bool {
    println!();
    let threads = crate::races::programs().into_iter().map(|(name, program)| {
        let scenario = scratch.join(format!("{name}.toml"));
        fs::write(&scenario, format!("workload = ['{}']", program.display())).unwrap();
        Target { name, scenario, ..Target::default() }
    });
    let targets = Vec::from_iter(zoo().into_iter().chain(threads));
    let results = side_by_side(scratch, 2, &targets, |folder, target| {
        shrink_and_replay(target, folder, &target.hunt(folder, 1, &["--runs", "500"])?["failures"][0])
    });
    judge_shrunk(&targets, results)
}

/// One at a time, with default options.
pub fn real_programs(scratch: &Path) -> bool {
    println!();
    let tools = Path::new(NMZ).parent().unwrap().with_file_name("tools");
    let example = |name| Target::example(name, name);
    let targets = [
        example("etcd-lost-put").first_on_path(&tools.join("etcd-3.4.3/bin")),
        example("etcd-first-boot"),
        example("pysyncobj").with("PYTHONPATH", tools.join("pysyncobj-0.3.15").display().to_string()),
    ];
    let results = targets.iter().map(|target| {
        let folder = tempfile::tempdir_in(scratch).unwrap();
        let mut seconds = 0.0;
        // A first boot can also end in a hang, which is another bug. Then the next seed goes on.
        let mut failures = (1..).map_while(|seed| {
            let time = format!("{:.0}s", Some(600.0 - seconds).filter(|left| *left > 0.0)?);
            let hunt = target.hunt(folder.path(), seed, &["--for", &time])?;
            seconds += number(&hunt["seconds"]);
            let failure = &hunt["failures"][0];
            println!(
                "{}: after {seconds:.0} s, in run {}: {}",
                target.name, hunt["runs"], failure["signature"]
            );
            Some(failure.clone())
        });
        let failure = failures.find(|failure| {
            failure["reason"].as_str().is_some_and(|reason| !reason.contains("was not ready"))
        })?;
        shrink_and_replay(target, folder.path(), &failure)
    });
    judge_shrunk(&targets, results.collect())
}
