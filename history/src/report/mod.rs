//! The store as one HTML page, and a run as a trace. The page's script draws all of it from one JSON value.

mod overview;
mod trace;

use std::io::Write;

use anyhow::Result;
use orchestrator_core::{Fired, Kind, Trail};
use serde::Serialize;
use serde_json::{Value, json};

use self::overview::Subject;
pub use self::trace::write_trace;
use crate::{Clue, Comparison, Entry, RunId, Store, Suspect};

const PAGE: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = concat!(include_str!("timeline.js"), include_str!("page.js"));
/// Unless runs are named.
const MOST_RUNS: usize = 12;
/// Once the page has this many steps, further runs are abridged.
const MOST_STEPS: usize = 400_000;
const FEW_STEPS: usize = 5000;
const MOST_RULES: usize = 1000;
const LOG_LINES: usize = 60;
const LONGEST_LINE: usize = 1000;

#[derive(Serialize)]
struct Page {
    subjects: Vec<Subject>,
    runs: Vec<Portrait>,
}

#[derive(Serialize)]
struct Portrait {
    entry: Entry,
    rules: Vec<Value>,
    rule_count: usize,
    clues: Vec<Value>,
    suspects: Vec<Suspect>,
    logs: Vec<(String, String)>,
    trail: Trail,
    /// For each kind of the trail.
    labels: Vec<Value>,
}

/// Without `runs`, it shows the plainest failure of each group, or else the latest run. `campaign` is a name.
pub fn write_page(store: &Store, campaign: Option<&str>, runs: &[RunId], mut out: impl Write) -> Result<()> {
    let named = runs.iter().map(|run| store.entry(*run)).collect::<Result<Vec<_>>>()?;
    let subjects = overview::subjects(store, campaign, &named)?;
    let examples =
        subjects.iter().flat_map(|subject| &subject.groups).map(|group| group.example).take(MOST_RUNS);
    let mut runs = if runs.is_empty() { examples.collect() } else { runs.to_vec() };
    if runs.is_empty() {
        runs.extend(subjects.first().map(|subject| subject.latest));
    }
    let mut room = MOST_STEPS;
    let runs = runs.into_iter().map(|run| portray(store, run, &mut room)).collect::<Result<_>>()?;

    // `<` occurs only in strings, where `</script>` or `<!--` would end the data.
    let data = serde_json::to_string(&Page { subjects, runs })?.replace('<', "\\u003c");
    let scripts = format!(
        "<script id=\"data\" type=\"application/json\">{data}</script>\n<script>\n{SCRIPT}</script>\n"
    );
    write!(out, "{PAGE}<style>\n{STYLE}</style>\n{scripts}")?;
    Ok(out.flush()?)
}

fn portray(store: &Store, run: RunId, room: &mut usize) -> Result<Portrait> {
    let (entry, mut trail, rules) = (store.entry(run)?, store.trail(run)?, store.rules(run)?);
    trail.abridge(FEW_STEPS.max(*room));
    *room = room.saturating_sub(trail.steps.len());
    let clue = |clue: Clue| json!({"steps": clue.steps, "clue": clue});
    let Comparison { orders, suspects } = store.compare(&entry, &trail)?;
    let clues = orders.into_iter().map(clue).collect();
    trail.covered.clear();
    let rule = |Fired { rule, at, .. }: &Fired| json!({"text": rule.to_string(), "at": at, "is_fault": rule.action.fault().is_some()});
    let log = |name: &str| {
        let text = store.log(run, name)?;
        let lines =
            text.lines().rev().take(LOG_LINES).map(|line| String::from_iter(line.chars().take(LONGEST_LINE)));
        let mut lines = Vec::from_iter(lines);
        lines.reverse();
        anyhow::Ok((!text.is_empty()).then(|| (format!("{name}.log"), lines.join("\n"))))
    };
    let names = entry.witness.as_deref().into_iter().chain(["losses"]);
    let logs = names.filter_map(|name| log(name).transpose()).collect::<Result<_>>()?;
    let labels = trail.kinds.iter().map(label).collect();
    let (rule_count, rules) = (rules.len(), rules.iter().take(MOST_RULES).map(rule).collect());
    Ok(Portrait { entry, rules, rule_count, clues, suspects, logs, trail, labels })
}

/// The script puts each step's ordinal between the `words`.
fn label(kind: &Kind) -> Value {
    let words = kind.every().only(1).to_string();
    json!({"layer": kind.class.op.layer(), "words": Vec::from_iter(words.splitn(2, " 1st ")), "short": short(kind)})
}

fn short(Kind { class, message, .. }: &Kind) -> String {
    message.clone().unwrap_or_else(|| format!("{} {}", class.op, class.target).trim_end().to_owned())
}
