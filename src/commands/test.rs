//! `nmz test`

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anstream::ColorChoice;
use anyhow::{Context, Result, ensure};
use campaign::{Options, Records, Scenario};
use clap::Args;
use corpus::{Case, Session};
use history::{Campaign, Shard, Status, Store};
use orchestrator_core::words::count;
use parking_lot::Mutex;
use regex::Regex;
use sandbox::Invoker;
use sandbox::privileges::{self, Ability};

use super::conduct::conduct;
use super::run::usual_options;
use crate::entry::ERROR;
use crate::options::{PolicyOptions, StoreOption, seconds_or_duration};
use crate::sharding::Sharding;
use crate::terminal::{harmless, junit, shards, tests};

/// Runs every case below a folder, each under many schedules
#[derive(Args)]
#[command(
    after_help = "A case is a folder with nmz.toml, with failure files, or with test_case/ and test_vectors/*.json.

Exit status: 0 if nothing failed, 1 if a test failed or no case was found, 2 on a missing tool or another error.

Example:
  sudo nmz test examples/corpus --keep-going --junit-xml results.xml"
)]
pub struct Test {
    #[arg(default_value = ".")]
    dir: PathBuf,
    /// Runs for each test, of which the first is undisturbed
    #[arg(long, value_name = "N", default_value = "20")]
    runs: NonZeroU64,
    /// Runs side by side, or 0 for one on each core
    #[arg(short, long, value_name = "N", default_value = "0")]
    jobs: u16,
    /// Only cases whose path below DIR matches. Repeatable
    #[arg(short, long = "match", value_name = "REGEX")]
    matches: Vec<Regex>,
    /// Only cases in or below this folder of DIR. Repeatable
    #[arg(short, long = "subset", value_name = "PATH")]
    subsets: Vec<PathBuf>,
    /// Names the cases, and runs nothing
    #[arg(long)]
    list: bool,
    /// Carries on after a test that did not pass
    #[arg(long)]
    keep_going: bool,
    /// For each step of a build
    #[arg(long, value_name = "DURATION", value_parser = timeout, default_value = "10m")]
    build_timeout: Duration,
    /// For each run [default: the scenario's, or 60s for a vector]
    #[arg(long, value_name = "DURATION", value_parser = timeout)]
    test_timeout: Option<Duration>,
    /// Shows whole diffs and build logs
    #[arg(short, long)]
    verbose: bool,
    /// Prints no colours, even on a terminal
    #[arg(long)]
    no_color: bool,
    /// Writes the results as JUnit XML
    #[arg(short = 'x', long, value_name = "FILE")]
    junit_xml: Option<PathBuf>,
    #[command(flatten)]
    store: StoreOption,
    #[command(flatten)]
    policy: PolicyOptions,
    #[command(flatten)]
    sharding: Sharding,
}

fn timeout(text: &str) -> Result<Duration, String> {
    Some(seconds_or_duration(text)?)
        .filter(|time| !time.is_zero())
        .ok_or_else(|| "it must be more than zero".to_owned())
}

pub fn execute(arguments: &Test) -> Result<u8> {
    Invoker::adopt_for_files()?;
    if arguments.no_color {
        ColorChoice::Never.write_global();
    }
    let (mut cases, shard) = (arguments.select()?, arguments.sharding.shard()?);
    if cases.is_empty() {
        let chosen = if arguments.matches.is_empty() && arguments.subsets.is_empty() {
            ""
        } else {
            " that the options select"
        };
        log::error!("{} holds no case{chosen}; see nmz test --help", arguments.dir.display());
        return Ok(1);
    }
    if let Some(shard) = &shard {
        ensure!(
            shard.count.is_some(),
            "the job array does not say how many shards there are; pass --shard auto/N"
        );
        let mut places = 0..;
        cases.retain(|_| places.next().is_some_and(|place| shard.owns(place)));
    }
    if arguments.list {
        cases.iter().try_for_each(|case| writeln!(io::stdout(), "{}", harmless(&case.name)))?;
        return Ok(0);
    }
    cases.iter().try_for_each(Case::require_tools)?;
    privileges::require(&[Ability::Namespaces])?;
    // Now, so that neither a bad path nor an old report shows only after the tests.
    let create =
        |path: &PathBuf| File::create(path).with_context(|| format!("cannot write {}", path.display()));
    let (report, began) = (arguments.junit_xml.as_ref().map(create).transpose()?, Instant::now());

    let records = arguments.store.records(shard)?;
    let (mut results, otherwise) = arguments.run(cases, &records)?;
    results.sort_by(|a, b| Path::new(&a.name).cmp(Path::new(&b.name)));
    if let Some(report) = report {
        junit::write(report, &results).context("cannot write the JUnit report")?;
    }
    // A reader that has gone must not change the exit status.
    let _ = write!(anstream::stdout(), "{}", tests::summary(&results, began.elapsed()));
    let any = |status| results.iter().any(|case| case.has(status));
    let codes = [(any(Status::Failed), 1), (any(Status::Error), ERROR)];
    Ok(codes.into_iter().find_map(|(applies, code)| applies.then_some(code)).unwrap_or(otherwise))
}

impl Test {
    fn select(&self) -> Result<Vec<Case>> {
        let mut cases = corpus::discover(&self.dir)?;
        let locate = |subset: &PathBuf| {
            let folder = self.dir.join(subset);
            folder.canonicalize().with_context(|| format!("cannot read the subset {}", folder.display()))
        };
        let subsets = self.subsets.iter().map(locate).collect::<Result<Vec<_>>>()?;
        cases.retain(|case| {
            subsets.is_empty() || subsets.iter().any(|subset| case.folder.starts_with(subset))
        });
        cases.retain(|case| {
            self.matches.is_empty() || self.matches.iter().any(|regex| regex.is_match(&case.name))
        });
        Ok(cases)
    }

    fn run(&self, mut cases: Vec<Case>, records: &Records) -> Result<(Vec<history::Case>, u8)> {
        let Records { store, shard, .. } = records;
        let results =
            Mutex::new(shard.as_ref().map_or(Ok(Vec::new()), |shard| resume(store, shard, &mut cases))?);
        let options = |scenario: &Scenario| {
            Ok(Options { runs: self.runs.get(), ..usual_options(scenario, &self.policy, records.clone())? })
        };
        let on_case = |case: &Case, tests: &[corpus::Test]| {
            let result = tests::record(case, tests, shard.clone());
            shard
                .iter()
                .filter_map(|_| store.put_case(&result).err())
                .for_each(|error| log::warn!("{error:#}"));
            results.lock().push(result);
        };
        let trouble = || match shard.as_ref().filter(|_| !self.keep_going) {
            Some(shard) => Ok(store.troubled_cases(&shard.campaign)?.pop()),
            None => Ok(None),
        };
        let jobs = if self.jobs == 0 { thread::available_parallelism()?.get() } else { self.jobs.into() };
        let (stopped_by, otherwise) = conduct(records, None, |interrupt, progress| {
            let on_test =
                |case: &Case, test: &corpus::Test| progress.print(&tests::describe(case, test, self.verbose));
            let Self { keep_going, build_timeout, test_timeout, .. } = *self;
            let (options, on_test, on_case) = (&options, &on_test, &on_case);
            let session = Session {
                options,
                jobs,
                keep_going,
                build_timeout,
                test_timeout,
                interrupt,
                on_test,
                on_case,
            };
            let known = trouble()?.inspect(|_| interrupt.raise());
            Ok(campaign::until_found(interrupt, trouble, || session.run(&cases)).1.or(known))
        })?;
        if let Some(history::Case { name, shard: Some(other), .. }) = stopped_by {
            log::info!(
                "the campaign is over, since {} did not pass in {}",
                harmless(&name),
                shards::name_of(&other)
            );
        }
        Ok((results.into_inner(), otherwise))
    }
}

/// Takes out the cases that the shard has finished before, and returns their results. The others are entered as
/// unfinished, so that a report misses none.
fn resume(store: &Store, shard: &Shard, cases: &mut Vec<Case>) -> Result<Vec<history::Case>> {
    let mut start = Campaign::new(0);
    start.shard = Some(shard.clone());
    store.add_campaign(&start)?;
    let mut settled = store.cases(&shard.campaign)?;
    let own = HashSet::<&Path>::from_iter(cases.iter().map(|case| &*case.folder));
    settled.retain(|result| {
        own.contains(Path::new(&result.subject)) && (result.is_finished || result.has(Status::Failed))
    });
    let done = HashSet::<&Path>::from_iter(settled.iter().map(|result| Path::new(&result.subject)));
    cases.retain(|case| !done.contains(&*case.folder));
    if !settled.is_empty() {
        log::info!("{} had done {} before", shards::name_of(shard), count(settled.len() as u64, "case"));
    }
    cases.iter().try_for_each(|case| store.put_case(&tests::record(case, &[], Some(shard.clone()))))?;
    Ok(settled)
}
