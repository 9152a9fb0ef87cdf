//! The loop of runs that looks for a failure.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use history::{Shard, Verdict};
use orchestrator_core::policy::{Choice, Strategy};
use orchestrator_core::{Dice, ThreadPolicy};
use parking_lot::{Mutex, RwLock};

use crate::agenda::{Agenda, Move};
use crate::conduct::{admit, build, jobs_that_fit};
use crate::memory::Memory;
use crate::run::{Failing, Job, Keeping, Log, Outcome};
use crate::shard::alongside;
use crate::summary::Ledger;
use crate::trials::Runner;
use crate::{Interrupt, Observer, Records, Scenario, Summary};

/// Without a timeout, later runs get the slack plus a multiple of the first run's length.
const TIMEOUT_SLACK: Duration = Duration::from_secs(30);
const TIMEOUT_FACTOR: u32 = 10;
/// This many undisturbed failures in a row mean broken. Hangs are costly, so two of those do.
const TRIES_UNDISTURBED: usize = 5;
const TRIES_HANGING: usize = 2;
/// A failure among parallel runs that share a folder gets this many tries to happen again alone.
const TRIES_ALONE: usize = 3;
/// How often shards tell each other what they have learnt.
const SHARING: Duration = Duration::from_secs(5);
/// Seeds stay exact in JSON, TOML and shell arithmetic.
const SEED_BOUND: u64 = 1 << 53;

#[derive(Clone)]
pub struct Options {
    pub policy: Choice,
    /// Those that `auto` may use.
    pub strategies: Vec<Strategy>,
    /// Whether to go on from where the last campaign of the scenario ended.
    pub recalls: bool,
    /// Whether to begin with the failures that it recalls.
    pub retries_failures: bool,
    /// Other shards search the same scenario meanwhile.
    pub is_shared: bool,
    pub runs: u64,
    /// No run starts after this long.
    pub time: Option<Duration>,
    pub keep_going: bool,
    pub jobs: Option<usize>,
    pub seed: u64,
    pub records: Records,
}

impl Options {
    pub(crate) fn shard(&self) -> Option<&Shard> {
        self.records.shard.as_ref().filter(|_| self.is_shared)
    }

    /// Whether runs would compete for the host's ports, or for the CPU time that can be reserved.
    pub fn needs_machine(&self, scenario: &Scenario) -> bool {
        scenario.host_network
            || matches!(self.policy, Choice::Threads(ThreadPolicy::Extreme | ThreadPolicy::Dirichlet))
    }
}

struct Campaign<'a> {
    scenario: Scenario,
    options: &'a Options,
    interrupt: &'a Interrupt,
    runner: Runner<'a>,
    observer: &'a dyn Observer,
    ledger: Mutex<Ledger<'a>>,
    /// How many runs have been started, and what plans the disturbed ones.
    agenda: Mutex<(u64, Option<Agenda>)>,
    /// A run holds it for reading, or for writing to be alone.
    floor: RwLock<()>,
    one_at_a_time: AtomicBool,
}

pub fn search(
    scenario: &Scenario,
    options: &Options,
    interrupt: &Interrupt,
    observer: &dyn Observer,
) -> Result<Summary> {
    let mut campaign = Campaign {
        scenario: admit(scenario)?,
        options,
        interrupt,
        runner: Runner::new(interrupt),
        observer,
        ledger: Mutex::new(Ledger::open(&options.records, scenario, options.policy, options.seed, observer)?),
        agenda: Mutex::new((0, None)),
        floor: RwLock::new(()),
        one_at_a_time: AtomicBool::new(false),
    };
    build(scenario, interrupt)?;
    if let Some(first) = campaign.baseline()? {
        let derived = Duration::from_secs((TIMEOUT_SLACK + first.length * TIMEOUT_FACTOR).as_secs());
        campaign.scenario.set_timeout(scenario.timeout().unwrap_or(derived));
        campaign.explore(&first)?;
    }
    let exhausted = campaign.is_exhausted() && !interrupt.is_raised();
    let (ledger, (_, mut agenda)) = (campaign.ledger.into_inner(), campaign.agenda.into_inner());
    if let Some(memory) = agenda.as_mut().and_then(Agenda::memory)
        && let Err(error) = ledger.remember(&memory, options.recalls)
    {
        observer.notice(&format!("the next campaign will not know what this one learnt: {error:#}"), None);
    }
    Ok(Summary { exhausted, ..ledger.close() })
}

impl Campaign<'_> {
    /// Runs undisturbed until a run passes, and returns that run.
    fn baseline(&mut self) -> Result<Option<Outcome>> {
        let mut tries = self.try_undisturbed();
        if tries.iter().all(|(_, outcome)| outcome.failed()) && self.scenario.traces_python_unasked() {
            (self.scenario.python, self.agenda.get_mut().0) = (None, 0);
            let traced = std::mem::replace(&mut tries, self.try_undisturbed());
            if tries.iter().any(|(_, outcome)| outcome.verdict == Some(Verdict::Passed)) {
                let text = "it fails every time while Python's lines are traced, and passes without that, so they \
                            are left alone. Either it cannot bear a tracer, or slower lines expose a race";
                let witness = traced.last().and_then(|(_, outcome)| outcome.witness());
                self.observer.notice(text, witness.map(Log::tail).as_ref());
            }
        }
        tries.iter().try_for_each(|(job, outcome)| self.ledger.lock().record(job, false, outcome))?;
        let Some((_, last)) = tries.pop() else { return Ok(None) };
        if last.verdict.is_none() {
            let witness = last.witness().map(Log::tail);
            self.observer.notice("stopped before an undisturbed run had passed", witness.as_ref());
        }
        self.ledger.lock().summary.broken = last.failed();
        Ok((last.verdict == Some(Verdict::Passed)).then_some(last))
    }

    /// Goes on until a run does not fail, or it is clear that all would.
    fn try_undisturbed(&self) -> Vec<(Job, Outcome)> {
        let mut tries = Vec::new();
        loop {
            let job = Job { teaches: true, ..self.next_job(Choice::Dumb, false).0 };
            let outcome = self.runner.perform(&job);
            let most = if outcome.failing == Failing::Hung { TRIES_HANGING } else { TRIES_UNDISTURBED };
            let is_last = !outcome.failed() || tries.len() + 1 >= most;
            tries.push((job, outcome));
            if is_last {
                return tries;
            }
        }
    }

    fn explore(&self, first: &Outcome) -> Result<()> {
        let Options { policy, recalls, jobs, .. } = *self.options;
        let mut memory = if recalls { self.ledger.lock().recall() } else { Memory::default() };
        memory.failures.retain(|_| self.options.retries_failures);
        self.agenda.lock().1 = Some(Agenda::new(&self.scenario, self.options, first, memory)?);
        self.ledger.lock().usual = Some(first.report.course.clone());
        let jobs =
            jobs.unwrap_or(if self.options.needs_machine(&self.scenario) { 1 } else { jobs_that_fit(first) });
        if jobs > 1 && self.runs_can_collide() {
            // Two show whether runs get in each other's way, and leave the rest for the search.
            let started = self.agenda.lock().0;
            self.work(Choice::Dumb, 2, started + 2, false)?;
        }
        let work = || self.work(policy, jobs, u64::MAX, true);
        let Some(shard) = self.options.shard() else { return work() };
        let topic = format!("{}\n{}", self.ledger.lock().scenario(), shard.campaign);
        let share = || self.share(&topic).inspect_err(|error| log::debug!("{error:#}")).ok();
        share();
        let (result, _) = alongside(SHARING, || share().and(None::<()>), work);
        share();
        result
    }

    /// Of two shards that write at once one loses, and makes up for it the next time.
    fn share(&self, topic: &str) -> Result<()> {
        let store = &self.options.records.store;
        let shared = Memory::recall(store, topic)?.unwrap_or_default();
        let own = self.agenda.lock().1.as_mut().and_then(|agenda| {
            agenda.absorb(shared);
            agenda.memory()
        });
        own.map_or(Ok(()), |own| own.remember(store, topic))
    }

    /// A bare command was not written to share its working directory with copies of itself.
    fn runs_can_collide(&self) -> bool {
        self.scenario.is_bare()
    }

    /// Runs on `jobs` threads until the campaign is over or `limit` runs have been started.
    fn work(&self, policy: Choice, jobs: usize, limit: u64, disturbed: bool) -> Result<()> {
        let turnstile = Mutex::new(());
        let worker = || -> Result<()> {
            loop {
                let turn = turnstile.lock();
                if self.is_over() || self.agenda.lock().0 >= limit.min(self.options.runs) {
                    return Ok(());
                }
                let (job, made) = self.next_job(policy, disturbed);
                let turn = self.agenda.lock().1.as_ref().is_some_and(Agenda::awaits_study).then_some(turn);
                let outcome = self.perform(&job, jobs > 1 && self.runs_can_collide());
                if let Some((agenda, made)) =
                    self.agenda.lock().1.as_mut().zip(made.filter(|_| outcome.verdict.is_some()))
                {
                    agenda.observe(made, &outcome);
                }
                drop(turn);
                let mut ledger = self.ledger.lock();
                // Only the first failure counts, unless all are wanted.
                if self.options.keep_going || ledger.summary.runs() == ledger.summary.passed {
                    ledger.record(&job, disturbed, &outcome).inspect_err(|_| self.interrupt.raise())?;
                }
                if outcome.verdict != Some(Verdict::Passed) && !self.options.keep_going {
                    self.interrupt.raise();
                }
            }
        };
        thread::scope(|scope| {
            let workers: Vec<_> = (0..jobs).map(|_| scope.spawn(worker)).collect();
            workers.into_iter().try_for_each(|worker| worker.join().expect("a campaign thread panicked"))
        })
    }

    fn is_exhausted(&self) -> bool {
        self.agenda.lock().1.as_ref().is_some_and(Agenda::is_exhausted)
    }

    fn is_over(&self) -> bool {
        let (exhausted, ledger) = (self.is_exhausted(), self.ledger.lock());
        exhausted
            || self.interrupt.is_raised()
            || self.options.time.is_some_and(|time| ledger.elapsed() >= time)
            || (!self.options.keep_going && ledger.summary.runs() > ledger.summary.passed)
    }

    fn next_job(&self, policy: Choice, disturbed: bool) -> (Job, Option<Move>) {
        let (started, agenda) = &mut *self.agenda.lock();
        *started += 1;
        let seed = Dice::new(self.options.seed).fork(*started).below(SEED_BOUND);
        let (captures, is_proven) = (self.options.records.captures, agenda.is_some());
        let keeping = if is_proven { Keeping::Brief } else { Keeping::Whole };
        let origin = "undisturbed".to_owned();
        let mut job =
            Job { policy, captures, is_proven, keeping, origin, ..Job::new(self.scenario.clone(), seed) };
        if !disturbed {
            job.scenario.rules.clear();
        }
        let made = agenda.as_mut().filter(|_| disturbed).map(|agenda| agenda.plan(&mut job));
        (job, made)
    }

    /// A study changes the program's code and pace, so only a run without one can fail.
    fn perform(&self, job: &Job, has_company: bool) -> Outcome {
        let plain = |job: &Job| if has_company { self.perform_warily(job) } else { self.runner.perform(job) };
        if job.study.is_none() {
            return plain(job);
        }
        let studied = self.take_floor(job, self.one_at_a_time.load(Ordering::Relaxed));
        if !studied.failed() {
            return studied;
        }
        Outcome { lesson: studied.lesson, ..plain(&Job { study: None, ..job.clone() }) }
    }

    fn take_floor(&self, job: &Job, alone: bool) -> Outcome {
        let _floor = (alone.then(|| self.floor.write()), (!alone).then(|| self.floor.read()));
        self.runner.perform(job)
    }

    /// Performs a job beside others, but believes a failure only if it also happens alone.
    fn perform_warily(&self, job: &Job) -> Outcome {
        let was_alone = self.one_at_a_time.load(Ordering::Relaxed);
        let in_company = self.take_floor(job, was_alone);
        if was_alone || !in_company.failed() {
            return in_company;
        }

        let _floor = self.floor.write();
        let mut outcome = self.runner.perform(job);
        for _ in 1..TRIES_ALONE {
            if outcome.verdict == Some(Verdict::Passed) {
                outcome = self.runner.perform(job);
            }
        }
        if outcome.verdict == Some(Verdict::Passed) && !self.one_at_a_time.swap(true, Ordering::Relaxed) {
            let reason = in_company.verdict.as_ref().and_then(Verdict::reason).unwrap_or_default();
            let text = format!(
                "a run failed beside others ({reason}) but passed {TRIES_ALONE} times alone. Runs share the working \
                 directory, so it is not counted, and from here they go one at a time"
            );
            self.observer.notice(&text, in_company.witness().map(Log::tail).as_ref());
        }
        outcome
    }
}
