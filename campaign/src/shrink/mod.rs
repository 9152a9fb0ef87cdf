//! Cuts a failure down to the rules that it needs, and makes those dependable.

mod lab;
mod shrinker;
mod variants;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use orchestrator_core::Rule;

use self::lab::Lab;
use self::shrinker::Shrinker;
use crate::conduct::{admit, build};
use crate::trials::Runner;
use crate::{Interrupt, Log, Observer, Rate, Scenario};

pub struct Shrinking {
    /// Where the result is written.
    pub output: PathBuf,
    /// How many runs confirm it, and how many are made without rules.
    pub runs: u64,
    /// After this long, what has been reached is confirmed.
    pub time: Duration,
    pub jobs: Option<usize>,
}

pub struct Shrunk {
    pub rules: Vec<Rule>,
    /// The node that the rules name stands for whichever of its siblings leads.
    pub leader: Option<String>,
    pub with_rules: Rate,
    pub without: Rate,
    /// The time ran out or nmz was interrupted, so fewer rules may do.
    pub is_cut_short: bool,
    pub reason: String,
    pub witness: Option<Log>,
    pub runs: u64,
    pub elapsed: Duration,
}

/// `None` if it was interrupted before it had removed a rule. Nothing is written then.
pub fn shrink(
    scenario: &Scenario,
    options: &Shrinking,
    interrupt: &Interrupt,
    observer: &dyn Observer,
) -> Result<Option<Shrunk>> {
    let (started, admitted, runner) = (Instant::now(), admit(scenario)?, Runner::new(interrupt));
    ensure!(!scenario.rules.is_empty(), "there is nothing to shrink: this has no rules");
    let home = std::path::absolute(&options.output)?.with_file_name("").canonicalize();
    let home = home.with_context(|| format!("cannot write {}", options.output.display()))?;
    ensure!(!options.output.is_dir(), "cannot write {}: it is a folder", options.output.display());
    build(scenario, interrupt)?;

    let mut lab = Lab::new(admitted, &runner, observer, options.jobs, started + options.time);
    let Some(plan) = lab.acquaint(scenario.plan())? else { return Ok(None) };
    let result = Shrinker::run(&mut lab, plan, options.runs)?;
    let is_worthless = interrupt.is_raised() && result.plan.rules.len() == scenario.rules.len();
    let Some((reason, witness)) = lab.last_failure.filter(|_| !is_worthless) else { return Ok(None) };

    let leader = result.plan.leader.as_ref().map(|leader| leader.node.clone());
    let mut shrunk = scenario.following(result.plan);
    (shrunk.signature, shrunk.folder) = (lab.signature, relative(&scenario.folder, &home));
    std::fs::write(&options.output, shrunk.to_failure_file(&reason)?)
        .with_context(|| format!("cannot write {}", options.output.display()))?;
    Ok(Some(Shrunk {
        leader: leader.filter(|node| shrunk.rules.iter().any(|rule| rule.to_string().contains(node))),
        rules: shrunk.rules,
        with_rules: result.with_rules,
        without: result.without,
        is_cut_short: result.is_cut_short,
        reason,
        witness,
        runs: lab.runs,
        elapsed: started.elapsed(),
    }))
}

/// Where one of them holds the other, they are likely to be checked out together.
fn relative(folder: &Path, home: &Path) -> PathBuf {
    match (folder.strip_prefix(home), home.strip_prefix(folder)) {
        (Ok(below), _) => Path::new(".").join(below),
        (_, Ok(above)) => above.iter().map(|_| "..").collect(),
        _ => folder.to_owned(),
    }
}
