//! What a campaign has found so far, kept in the store as it comes in.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use history::{Campaign, Content, Receipt, RunId, Shard, Store, Verdict};
use orchestrator_core::policy::{Choice, orders};
use orchestrator_core::{Course, Layer, Rule, Tally};

use crate::control::Account;
use crate::loosen::loosen;
use crate::memory::Memory;
use crate::run::{FAULTS_LOG, Job, Keeping, Log, Outcome};
use crate::signature::lines_after_cause;
use crate::{Scenario, interleaving};

pub const FAILURE_FILE: &str = "failure.toml";
const CAPTURE_FILE: &str = "packets.pcapng";

#[derive(Clone)]
pub struct Records {
    pub store: Store,
    /// What its runs are filed under.
    pub shard: Option<Shard>,
    /// Saves each run's packets.
    pub captures: bool,
}

/// Is told how a campaign goes.
pub trait Observer: Sync {
    fn progress(&self, runs: u64, status: &str);

    /// Something that limits what the campaign can find, with the output that goes with it.
    fn notice(&self, text: &str, log: Option<&Log>);
}

#[derive(Default)]
pub struct Summary {
    pub passed: u64,
    pub failures: Vec<Finding>,
    pub errors: Vec<Finding>,
    /// The program fails without being disturbed, every time.
    pub broken: bool,
    /// Every fault was tried, and further runs could only have repeated them.
    pub exhausted: bool,
    pub elapsed: Duration,
    pub cpu: Duration,
    pub tally: Tally,
    /// The scenario's rules that fired in no disturbed run.
    pub idle_rules: Vec<Rule>,
    pub disturbed_runs: u64,
}

impl Summary {
    pub fn runs(&self) -> u64 {
        self.passed + (self.failures.len() + self.errors.len()) as u64
    }

    /// The failures of each signature, the largest group first.
    pub fn bugs(&self) -> Vec<Vec<&Finding>> {
        let mut groups = BTreeMap::<_, Vec<&Finding>>::new();
        self.failures.iter().for_each(|failure| groups.entry(&failure.signature).or_default().push(failure));
        let mut groups = Vec::from_iter(groups.into_values());
        groups.sort_by_key(|group| (Reverse(group.len()), group[0].attempt));
        groups
    }
}

/// A run that did not pass.
pub struct Finding {
    /// `None` while it waits for a server that is away.
    pub run: Option<RunId>,
    pub attempt: u64,
    /// Since the campaign began.
    pub after: Duration,
    pub reason: String,
    /// An error has none.
    pub signature: Option<String>,
    /// Holds the logs and, for a failure, the [`FAILURE_FILE`].
    pub folder: PathBuf,
    /// The first of the rules that fired, and how many there were.
    pub rules: (Vec<Rule>, usize),
    /// The start of what happened to nodes and links, with times.
    pub faults: Vec<String>,
    /// The end of the log that says most about it.
    pub witness: Option<Log>,
    /// The start of what each crash lost.
    pub crashes: Vec<Account>,
}

const BRIEF_LOG: usize = 4 << 10;
const MOST_ORDERS: usize = 1 << 20;
const SHOWN_RULES: usize = 10;
const SHOWN_LOSSES: usize = 1000;
const SHOWN_LINES: usize = 15;
const SHOWN_OF_CAUSE: usize = 5;
const SHOWN_LINE_LENGTH: usize = 400;

pub(crate) struct Ledger<'a> {
    store: &'a Store,
    campaign: Campaign,
    observer: &'a dyn Observer,
    started: Instant,
    warned: Vec<String>,
    /// Those that any run has had.
    orders: HashSet<u64>,
    /// The course of an undisturbed run, which shows what differs from run to run.
    pub usual: Option<Course>,
    pub summary: Summary,
}

impl<'a> Ledger<'a> {
    pub fn open(
        Records { store, shard, captures }: &'a Records,
        scenario: &Scenario,
        policy: Choice,
        seed: u64,
        observer: &'a dyn Observer,
    ) -> Result<Self> {
        ensure!(!captures || scenario.inspects(Layer::Net), "--pcap needs packets to be inspected");
        let mut campaign = Campaign::new(seed);
        (campaign.scenario, campaign.subject) = (scenario.to_toml()?, scenario.subject()?);
        (campaign.title, campaign.policy, campaign.shard) =
            (scenario.title(), policy.name().to_owned(), shard.clone());
        store.add_campaign(&campaign)?;
        let summary = Summary { idle_rules: scenario.rules.clone(), ..Summary::default() };
        Ok(Self {
            store,
            campaign,
            observer,
            started: Instant::now(),
            warned: Vec::new(),
            orders: HashSet::new(),
            usual: None,
            summary,
        })
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn close(self) -> Summary {
        Summary { elapsed: self.elapsed(), ..self.summary }
    }

    /// As TOML.
    pub fn scenario(&self) -> &str {
        &self.campaign.scenario
    }

    pub fn recall(&self) -> Memory {
        let complain =
            |error: &_| self.observer.notice(&format!("the search starts afresh: {error:#}"), None);
        Memory::recall(self.store, self.scenario())
            .inspect_err(complain)
            .unwrap_or_default()
            .unwrap_or_default()
    }

    /// What did not build on the stored memory does not replace it.
    pub fn remember(&self, memory: &Memory, has_recalled: bool) -> Result<()> {
        if !has_recalled && self.store.recall(self.scenario())?.is_some() {
            return Ok(());
        }
        memory.remember(self.store, self.scenario())
    }

    fn failure_file(&self, job: &Job, outcome: &Outcome, reason: &str) -> Result<String> {
        let mut plan = outcome.plan(job.seed, 0);
        // Among nodes, the order of functions follows from much else.
        let trail =
            outcome.trail.as_ref().filter(|_| job.scenario.is_bare() && job.origin != history::REPLAY);
        if let Some(order) = trail.and_then(|trail| interleaving::as_rules(trail, &plan.rules)) {
            plan.rules = order;
        } else if let Some(usual) = &self.usual {
            loosen(&mut plan.rules, Some(&outcome.report.course), usual);
        }
        let mut scenario = job.scenario.following(plan);
        scenario.signature = outcome.signature();
        scenario.to_failure_file(reason)
    }

    /// A cancelled run is not recorded.
    pub fn record<'b>(&mut self, job: &Job, disturbed: bool, outcome: &'b Outcome) -> Result<()> {
        let Some(verdict) = &outcome.verdict else { return Ok(()) };
        let (attempt, fired) = (self.summary.runs() + 1, outcome.fired(0));
        let reason = verdict.reason().filter(|_| outcome.failed());
        let failure_file = reason.map(|reason| self.failure_file(job, outcome, reason)).transpose()?;
        let is_brief = *verdict == Verdict::Passed && job.keeping == Keeping::Brief;
        let file = |log: &'b Log| {
            let text = if is_brief { log.end(BRIEF_LOG) } else { (&log.text).into() };
            (format!("{}.log", log.name), Content::Text(text))
        };
        let mut files = Vec::from_iter(outcome.logs.iter().map(file));
        files.extend(failure_file.map(|text| (FAILURE_FILE.to_owned(), Content::Text(text.into()))));
        // The file has no other name.
        let capture = outcome.capture.as_ref().map(|file| format!("/proc/self/fd/{}", file.as_raw_fd()));
        files.extend(capture.map(|path| (CAPTURE_FILE.to_owned(), Content::File(path.into()))));
        // The policy's decisions follow from the seed, and only a failure makes them worth their space.
        let given = Vec::from_iter(outcome.report.rules.iter().filter(|given| given.times > 0).cloned());
        let rules = if outcome.failed() { &fired } else { &given };
        let Outcome { length, cpu, .. } = *outcome;
        let tally = outcome.report.tally;
        self.orders.extend(orders(&outcome.report.course).take(MOST_ORDERS - self.orders.len()));
        let record = history::Run {
            attempt,
            seed: job.seed,
            disturbed,
            origin: &job.origin,
            verdict,
            signature: outcome.signature(),
            witness: outcome.witness.as_deref(),
            length,
            cpu,
            tally,
            orders: self.orders.len(),
            rules,
            trail: outcome.trail.as_ref(),
            files,
        };
        let Receipt { run, folder } = self.store.add_run(&self.campaign, record)?;

        let summary = &mut self.summary;
        summary.elapsed = self.started.elapsed();
        summary.cpu += cpu;
        summary.tally += tally;
        summary.disturbed_runs += u64::from(disturbed);
        // The scenario's rules come first in each report, and keep their order.
        let mut given = job.scenario.rules.iter().zip(&outcome.report.rules);
        summary
            .idle_rules
            .retain(|idle| given.find(|(rule, _)| *rule == idle).is_none_or(|(_, fired)| fired.times == 0));
        let finding = |reason: &String| Finding {
            run,
            attempt,
            after: summary.elapsed,
            reason: reason.clone(),
            signature: outcome.signature(),
            folder,
            rules: (fired.iter().take(SHOWN_RULES).map(|fired| fired.rule.clone()).collect(), fired.len()),
            faults: outcome
                .log(FAULTS_LOG)
                .iter()
                .flat_map(|log| log.text.lines().take(SHOWN_LINES))
                .map(str::to_owned)
                .collect(),
            witness: outcome.witness().map(Log::tail),
            crashes: outcome.crashes.iter().map(abridged).collect(),
        };
        match verdict {
            Verdict::Passed => summary.passed += 1,
            Verdict::Failed(reason) => summary.failures.push(finding(reason)),
            Verdict::Error(reason) => summary.errors.push(finding(reason)),
        }
        self.warn(&outcome.warnings);
        self.observer.progress(self.summary.runs(), &format!("{} failed", self.summary.failures.len()));
        Ok(())
    }

    /// Each kind once. Warnings of a kind differ only in their numbers.
    fn warn(&mut self, warnings: &[String]) {
        for warning in warnings {
            let kind = warning.replace(|c: char| c.is_ascii_digit() || c == 's', "");
            if !self.warned.contains(&kind) {
                self.warned.push(kind);
                self.observer.notice(warning, None);
            }
        }
    }
}

impl Log {
    /// Its last lines, after those that name the cause if a backtrace has pushed them out.
    pub fn tail(self) -> Self {
        let mut lines = Vec::from_iter(self.text.lines().rev().take(SHOWN_LINES));
        if let Some(after) = lines_after_cause(&self.text).filter(|after| *after >= SHOWN_LINES) {
            lines.truncate(SHOWN_LINES - SHOWN_OF_CAUSE - 1);
            lines.push("[...]");
            lines.extend(self.text.lines().rev().skip(after + 1 - SHOWN_OF_CAUSE).take(SHOWN_OF_CAUSE));
        }
        let shorten = |line: &&str| String::from_iter(line.chars().take(SHOWN_LINE_LENGTH));
        Self { text: Vec::from_iter(lines.iter().rev().map(shorten)).join("\n"), ..self }
    }
}

fn abridged(crash: &Account) -> Account {
    let mut crash = crash.clone();
    let losses = &mut crash.losses;
    losses.unlisted += losses.listed.split_off(losses.listed.len().min(SHOWN_LOSSES)).len() as u64;
    losses.listed.shrink_to_fit();
    crash
}
