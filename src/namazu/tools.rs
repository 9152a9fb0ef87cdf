//! `nmz tools`

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use clap::Subcommand;
use jiff::ZonedDateTime;
use serde_json::Value;

use super::workspace::{Step, Verdict, Workspace};

#[derive(Subcommand)]
pub enum Tool {
    /// Lists the runs that failed
    Summary {
        /// Lists those that took longer than the mean instead
        #[arg(long)]
        list_up_over_average: bool,
        workspace: PathBuf,
    },
    /// Prints a run's actions and events
    DumpTrace {
        /// WORKSPACE/RUN/history
        #[arg(long)]
        trace_path: PathBuf,
    },
    /// Prints how many distinct traces there were after each run
    Visualize {
        #[arg(long, value_parser = ["gnuplot"])]
        mode: Option<String>,
        /// Compares only each entity's own order of events
        #[arg(long, default_value = "true")]
        po_reduction: bool,
        workspace: PathBuf,
    },
}

pub fn execute(tool: Tool) -> Result<u8> {
    let lines = match tool {
        Tool::Summary { list_up_over_average: false, workspace } => failures(&Workspace::open(&workspace)?),
        Tool::Summary { workspace, .. } => slow_runs(&Workspace::open(&workspace)?),
        Tool::DumpTrace { trace_path } => dump(&trace_path),
        Tool::Visualize { po_reduction, workspace, .. } => {
            growth(&Workspace::open(&workspace)?, po_reduction)
        }
    };
    match lines?.iter().try_for_each(|line| writeln!(io::stdout(), "{line}")) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(0),
    }
}

fn incomplete(run: u32, error: &anyhow::Error) -> String {
    format!("failed to open history {run:08x}, {error:#}")
}

fn failures(workspace: &Workspace<'_>) -> Result<Vec<String>> {
    let line = |run| match Verdict::load(&workspace.folder(run)) {
        Ok(verdict) => (!verdict.successful).then(|| format!("{run:08x} caused failure")),
        Err(error) => Some(incomplete(run, &error)),
    };
    Ok(workspace.runs()?.into_iter().filter_map(line).collect())
}

fn slow_runs(workspace: &Workspace<'_>) -> Result<Vec<String>> {
    let time =
        |run| Verdict::load(&workspace.folder(run)).map_or(0, |verdict| u128::from(verdict.required_time));
    let times: Vec<_> = workspace.runs()?.into_iter().map(|run| (run, time(run))).collect();
    let total: u128 = times.iter().map(|(_, time)| time).sum();
    let slow = times.iter().filter(|(_, time)| time * times.len() as u128 > total);
    Ok(slow.map(|(run, _)| format!("{run:08x}")).collect())
}

fn dump(history: &Path) -> Result<Vec<String>> {
    let title = |signal: &Value, time: Option<SystemTime>| {
        let time = time.and_then(|time| ZonedDateTime::try_from(time).ok());
        let time = time.map_or("?".into(), |time| time.strftime("%b %e %H:%M:%S%.6f").to_string());
        let [class, entity] = ["class", "entity"].map(|key| signal[key].as_str().unwrap_or_default());
        format!("{class}[{entity}@{time}]")
    };
    let mut lines = Vec::new();
    for (index, Step { action, decided, event, arrived }) in Step::load_history(history)?.iter().enumerate() {
        let cause =
            event.as_ref().map(|event| format!(" for {}", title(event, *arrived))).unwrap_or_default();
        lines.push(format!("{index}: {}{cause}", title(action, *decided)));
        for (name, signal) in [("Action", Some(action)), ("Event", event.as_ref())] {
            if let Some(options) =
                signal.and_then(|signal| signal["option"].as_object()).filter(|options| !options.is_empty())
            {
                lines.push(format!(" - {name} option:"));
                lines.extend(options.iter().map(|(key, value)| format!(" -- {key}: {}", in_go(value))));
            }
        }
    }
    Ok(lines)
}

fn in_go(value: &Value) -> String {
    match value {
        Value::Null => "<nil>".into(),
        Value::Array(items) => {
            format!("[]interface {{}}{{{}}}", Vec::from_iter(items.iter().map(in_go)).join(", "))
        }
        Value::Object(entries) => {
            let entries = entries.iter().map(|(key, value)| format!("{key:?}:{}", in_go(value)));
            format!("map[string]interface {{}}{{{}}}", Vec::from_iter(entries).join(", "))
        }
        plain => plain.to_string(),
    }
}

fn growth(workspace: &Workspace<'_>, by_entity: bool) -> Result<Vec<String>> {
    let (mut lines, mut distinct, hasher) = (Vec::new(), HashSet::new(), RandomState::new());
    for run in workspace.runs()? {
        match Step::load_all(&workspace.folder(run)) {
            Ok(steps) => distinct.insert(hasher.hash_one(essence(&steps, by_entity))),
            Err(error) => {
                log::warn!("{}", incomplete(run, &error));
                break;
            }
        };
        lines.push(format!("{} {}", lines.len() + 1, distinct.len()));
    }
    Ok(lines)
}

/// What two traces must share to count as one: each entity's events, or all actions and events in one order.
fn essence(steps: &[Step], by_entity: bool) -> BTreeMap<Option<&str>, Vec<[&Value; 3]>> {
    let mut orders = BTreeMap::<_, Vec<_>>::new();
    for Step { action, event, .. } in steps {
        for signal in event.iter().chain((!by_entity).then_some(action)) {
            let order = orders.entry(signal["entity"].as_str().filter(|_| by_entity)).or_default();
            order.push(["class", "entity", "option"].map(|key| &signal[key]));
        }
    }
    orders
}
