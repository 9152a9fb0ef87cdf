//! `nmz judge`

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Args;
use consistency::{Check, Judgement};
use orchestrator_core::duration;
use orchestrator_core::words::count;

use crate::options::one_of;
use crate::terminal::harmless;

/// Checks a history of operations, as a scenario's `history` does after each run
#[derive(Args)]
#[command(
    after_help = "Exit status: 0 if the check holds, 1 if it is violated, 2 if the history cannot be judged.

Example:
  nmz judge linearizable .nmz/runs/7/operations.log"
)]
pub struct Judge {
    #[arg(value_parser = one_of(Check::ALL, Check::name))]
    check: Check,
    /// JSON lines
    history: PathBuf,
    /// Gives up after this long [default: 60s]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    timeout: Option<Duration>,
}

pub fn execute(Judge { check, history, timeout }: &Judge) -> Result<u8> {
    let judgement = consistency::judge(*check, history, timeout.unwrap_or(campaign::JUDGING_TIME));
    let (text, code) = match judgement.with_context(|| format!("cannot judge {}", history.display()))? {
        Judgement::Holds { operations } => {
            (format!("{}: holds for {}", check.name(), count(operations, "operation")), 0)
        }
        Judgement::Vacuous => bail!("{} holds no successful read to judge", history.display()),
        Judgement::Violated { reason, evidence } => {
            (evidence.iter().fold(harmless(&reason), |text, line| text + "\n  " + harmless(line).as_str()), 1)
        }
    };
    writeln!(io::stdout(), "{text}")?;
    Ok(code)
}
