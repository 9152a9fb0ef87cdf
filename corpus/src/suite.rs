//! Runs cases side by side, and the tests of each one after another, since they share its folder.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use campaign::{CommandLine, Finding, Interrupt, Log, Observer, Options, Scenario, Summary};
use history::{Status, Verdict};
use inspector_app::Python;
use orchestrator_core::words::count;
use parking_lot::Mutex;

use crate::Case;
use crate::building::Builder;
use crate::case::{Kind, VECTORS, has_vectors};
use crate::vector_file::VectorFile;

const VECTOR_TIMEOUT: Duration = Duration::from_secs(60);
static MACHINE: Mutex<()> = Mutex::new(());
const UNBUILT: &str = "the build did not succeed";

/// A build step, a scenario, a failure file or a vector.
#[derive(Default)]
pub struct Test {
    pub name: String,
    pub status: Status,
    pub message: String,
    /// Of a build step that did not pass.
    pub output: String,
    /// The run that did not pass.
    pub finding: Option<Finding>,
    /// What limited the campaign.
    pub notices: Vec<String>,
    pub time: Duration,
}

impl Test {
    /// The message of one that was skipped after a failure or a signal.
    pub const STOPPED: &str = "testing had stopped";

    fn new(status: Status, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), ..Self::default() }
    }

    fn error(error: anyhow::Error) -> Self {
        Self::new(Status::Error, format!("{error:#}"))
    }
}

pub struct Session<'a> {
    /// How a scenario is to be searched. Its runs and records serve replays too.
    pub options: &'a (dyn Fn(&Scenario) -> Result<Options> + Sync),
    pub jobs: usize,
    pub keep_going: bool,
    pub build_timeout: Duration,
    pub test_timeout: Option<Duration>,
    pub interrupt: &'a Interrupt,
    pub on_test: &'a (dyn Fn(&Case, &Test) + Sync),
    pub on_case: &'a (dyn Fn(&Case, &[Test]) + Sync),
}

impl Session<'_> {
    pub fn run(&self, cases: &[Case]) {
        let queue = Mutex::new(cases.iter());
        let next = || queue.lock().next();
        let jobs = (self.jobs / cases.len().max(1)).max(1);
        let work = || {
            while let Some(case) = next() {
                let tests =
                    Suite { session: self, case, jobs, tests: Vec::new(), builds: HashMap::new() }.run();
                (self.on_case)(case, &tests);
            }
        };
        thread::scope(|scope| (0..self.jobs.min(cases.len())).for_each(|_| drop(scope.spawn(work))));
    }
}

struct Suite<'a> {
    session: &'a Session<'a>,
    case: &'a Case,
    /// For each campaign.
    jobs: usize,
    tests: Vec<Test>,
    /// Whether each `build` of a scenario has succeeded, by its folder and its text.
    builds: HashMap<(PathBuf, String), bool>,
}

impl Suite<'_> {
    fn run(mut self) -> Vec<Test> {
        let case = self.case;
        let has_vectors = has_vectors(&case.folder);
        let program = (has_vectors && !case.is_python()).then(|| self.build_program());
        if has_vectors && case.subjects.iter().all(|(kind, _)| *kind != Kind::Vector) {
            self.record(VECTORS, Instant::now(), Test::new(Status::Error, "it holds no *.json"));
        }
        for (kind, path) in &case.subjects {
            let mut began = Instant::now();
            let mut test = || {
                let mut scenario = match (kind, &program) {
                    _ if self.session.interrupt.is_raised() => {
                        return Ok(Test::new(Status::Skipped, Test::STOPPED));
                    }
                    (_, Some(None)) => return Ok(Test::new(Status::Skipped, UNBUILT)),
                    (Kind::Vector, program) => match VectorFile::read(path)? {
                        Err(reason) => return Ok(Test::new(Status::Skipped, reason)),
                        Ok(file) => self.scenario_of(file, path, program.clone().flatten())?,
                    },
                    _ => case.load(path)?,
                };
                if !self.build_scenario(&mut scenario) {
                    return Ok(Test::new(Status::Skipped, UNBUILT));
                }
                began = Instant::now();
                self.session.test_timeout.into_iter().for_each(|timeout| scenario.set_timeout(timeout));
                self.campaign(&scenario, *kind)
            };
            let test = test().unwrap_or_else(Test::error);
            let name = match kind {
                Kind::Vector => {
                    path.with_extension("").strip_prefix(case.folder.join(VECTORS)).map(Path::to_owned)
                }
                _ => path.strip_prefix(&case.folder).map(Path::to_owned),
            };
            self.record(&name.unwrap_or_default().to_string_lossy(), began, test);
        }
        self.tests
    }

    fn record(&mut self, name: &str, began: Instant, test: Test) {
        let test = Test { name: name.to_owned(), time: began.elapsed(), ..test };
        (self.session.on_test)(self.case, &test);
        if matches!(test.status, Status::Failed | Status::Error) && !self.session.keep_going {
            self.session.interrupt.raise();
        }
        self.tests.push(test);
    }

    fn build_program(&mut self) -> Option<PathBuf> {
        let built = self.case.build(self)?;
        built.map_err(|error| self.record("program", Instant::now(), Test::error(error))).ok()
    }

    fn build_scenario(&mut self, scenario: &mut Scenario) -> bool {
        let Some(script) = scenario.build.clone() else { return true };
        scenario.is_built = true;
        let key = (scenario.folder.clone(), script);
        let known = self.builds.get(&key).copied();
        let has_succeeded =
            known.unwrap_or_else(|| self.step("build", &key.0, &["sh", "-c", &key.1]).is_some());
        self.builds.insert(key, has_succeeded);
        has_succeeded
    }

    fn scenario_of(&self, mut file: VectorFile, path: &Path, program: Option<PathBuf>) -> Result<Scenario> {
        let folder = &self.case.folder;
        let mut scenario = Scenario::bare(CommandLine::Shell(Python::CALLER.to_owned()), folder.clone());
        scenario.set_timeout(VECTOR_TIMEOUT);
        let Some(program) = program.filter(|_| self.case.is_library() || !file.calls_python()) else {
            let (vector, python) = file.into_python_call().with_context(|| path.display().to_string())?;
            (scenario.vector, scenario.python) = (Some(vector), Some(python));
            return Ok(scenario);
        };
        // Relative, so that a failure file can be committed.
        let program = Path::new(".").join(program.strip_prefix(folder).unwrap_or(&program));
        let arguments = match self.case.is_library() {
            true => vec!["lib".to_owned(), "-c".to_owned(), path.display().to_string()],
            false => file.argv.take().unwrap_or_default(),
        };
        scenario.workload =
            CommandLine::Arguments([program.display().to_string()].into_iter().chain(arguments).collect());
        scenario.vector = Some(file.into_vector());
        Ok(scenario)
    }

    fn campaign(&self, scenario: &Scenario, kind: Kind) -> Result<Test> {
        let mut options = (self.session.options)(scenario)?;
        let has_machine = options.needs_machine(scenario).then(|| MACHINE.lock());
        options.jobs = Some(if has_machine.is_some() { 1 } else { self.jobs });
        let (interrupt, notices) = (self.session.interrupt.child(), Notices::default());
        let (summary, remark) = if kind == Kind::Failure {
            let (summary, fidelity) =
                campaign::replay(scenario, (options.runs, false), &options.records, &interrupt, &notices)?;
            (summary, if fidelity.in_order.runs == 0 { "; the order no longer happens" } else { "" })
        } else {
            (campaign::search(scenario, &options, &interrupt, &notices)?, "")
        };
        let Summary { passed, mut failures, mut errors, broken, exhausted, .. } = summary;
        let found = |status, prefix: &str, finding: Finding| {
            let message = format!("{prefix}{}", finding.reason);
            Test { finding: Some(finding), ..Test::new(status, message) }
        };
        let test = match (failures.pop(), errors.pop()) {
            (Some(failure), _) => {
                found(Status::Failed, if broken { "even undisturbed, " } else { "" }, failure)
            }
            (None, Some(error)) => found(Status::Error, "", error),
            _ if passed < options.runs && !exhausted => Test::new(Status::Skipped, Test::STOPPED),
            _ => Test::new(Status::Passed, count(passed, "run") + remark),
        };
        Ok(Test { notices: notices.0.into_inner(), ..test })
    }

    fn execute(&self, folder: &Path, words: &[&str]) -> (Option<Verdict>, String) {
        let command = CommandLine::Arguments(words.iter().map(|word| word.to_string()).collect());
        match self.session.interrupt.is_raised() {
            true => (None, String::new()),
            false => {
                campaign::run_build(command, folder, Some(self.session.build_timeout), self.session.interrupt)
            }
        }
    }
}

impl Builder for Suite<'_> {
    fn step(&mut self, name: &str, folder: &Path, words: &[&str]) -> Option<String> {
        let began = Instant::now();
        let (verdict, output) = self.execute(folder, words);
        let (status, message) = match verdict {
            Some(Verdict::Passed) => {
                self.record(name, began, Test::default());
                return Some(output);
            }
            Some(Verdict::Failed(reason)) => (Status::Failed, reason),
            Some(Verdict::Error(reason)) => (Status::Error, reason),
            None => (Status::Skipped, Test::STOPPED.to_owned()),
        };
        let for_people = output.split_inclusive('\n').filter(|line| !line.starts_with(r#"{"reason":"#));
        self.record(name, began, Test { output: for_people.collect(), ..Test::new(status, message) });
        None
    }

    fn ask(&mut self, folder: &Path, words: &[&str]) -> Option<String> {
        let (verdict, output) = self.execute(folder, words);
        (verdict == Some(Verdict::Passed)).then_some(output)
    }
}

#[derive(Default)]
struct Notices(Mutex<Vec<String>>);

impl Observer for Notices {
    fn progress(&self, _: u64, _: &str) {}

    fn notice(&self, text: &str, _: Option<&Log>) {
        self.0.lock().push(text.to_owned());
    }
}
