//! How stored runs read.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use campaign::{FAILURE_FILE, Log};
use history::{Clue, Comparison, Entry, Store, Suspect};
use orchestrator_core::duration::brief;
use orchestrator_core::words::count;
use orchestrator_core::{Fired, Op, Step, Trail};
use serde_json::{Value, json};

use super::{command, harmless, quote};

const SHOWN_RULES: usize = 50;
const FEW_FAILURES: usize = 3;

fn shares([a, failed]: [usize; 2], [b, passed]: [usize; 2]) -> String {
    format!("{a} of {failed} failed runs, {b} of {passed} passed")
}

fn length(entry: &Entry) -> String {
    brief(Duration::from_secs_f64(entry.seconds))
}

/// To the second.
fn finished(entry: &Entry) -> String {
    entry.finished.split('.').next().unwrap_or_default().replace('T', " ")
}

pub fn list(out: &mut dyn Write, entries: &[Entry], [passed, failed, errors]: [u64; 3]) -> io::Result<()> {
    let mut subject = "";
    for entry in entries {
        if std::mem::replace(&mut subject, &entry.subject) != entry.subject {
            writeln!(out, "{}", harmless(&entry.title))?;
        }
        let Entry { run, origin, verdict, reason, .. } = entry;
        let reason = reason.as_ref().map(|reason| format!(": {}", harmless(reason))).unwrap_or_default();
        let shard = entry.shard.as_ref().map(|shard| format!("shard {:<4}", shard.index)).unwrap_or_default();
        writeln!(
            out,
            "{run:7}  {}Z {:>9}  {shard}{origin:15}  {verdict}{reason}",
            finished(entry),
            length(entry)
        )?;
    }
    let all = count(passed + failed + errors, "run");
    writeln!(out, "{} of {all}: {passed} passed, {failed} failed, {}", entries.len(), count(errors, "error"))
}

pub fn list_json(
    out: &mut dyn Write,
    entries: &[Entry],
    [passed, failed, errors]: [u64; 3],
) -> io::Result<()> {
    write!(out, r#"{{"passed":{passed},"failed":{failed},"errors":{errors},"runs":"#)?;
    serde_json::to_writer(&mut *out, entries)?;
    writeln!(out, "}}")
}

pub struct Portrait<'a> {
    entry: Entry,
    rules: Vec<Fired>,
    log: Option<Log>,
    comparison: Comparison,
    folder: PathBuf,
    trail: &'a Trail,
}

impl<'a> Portrait<'a> {
    pub fn of(store: &Store, entry: Entry, trail: &'a Trail) -> Result<Self> {
        let name = entry.witness.clone().unwrap_or_else(|| "workload".to_owned());
        let log =
            Some(Log { text: store.log(entry.run, &name)?, name }.tail()).filter(|log| !log.text.is_empty());
        let (rules, comparison, folder) =
            (store.rules(entry.run)?, store.compare(&entry, trail)?, store.folder_of(entry.run)?);
        Ok(Self { entry, rules, log, comparison, folder, trail })
    }

    fn failure_file(&self) -> Option<PathBuf> {
        self.entry.signature.as_ref().map(|_| self.folder.join(FAILURE_FILE))
    }

    pub fn write(&self, out: &mut dyn Write, steps: Option<&[&Step]>) -> io::Result<()> {
        let Self { entry, rules, trail, .. } = self;
        let verdict = if entry.verdict == "error" { "could not be judged" } else { &entry.verdict };
        let reason =
            entry.reason.as_ref().map(|reason| format!(": {}", harmless(reason))).unwrap_or_default();
        writeln!(out, "run {} {verdict} after {}{reason}", entry.run, length(entry))?;
        writeln!(out, "  {} ({}, {}Z)", harmless(&entry.title), entry.origin, finished(entry))?;
        if !rules.is_empty() {
            writeln!(out, "  what nmz did:")?;
        }
        for (number, Fired { rule, at, .. }) in (1..).zip(rules).take(SHOWN_RULES) {
            let time = if trail.steps.is_empty() {
                String::new()
            } else {
                format!(" (at {:.3} s)", trail.seconds(*at))
            };
            writeln!(out, "    {number}. {}{time}", harmless(&rule.to_string()))?;
        }
        if rules.len() > SHOWN_RULES {
            writeln!(out, "    and {} more", rules.len() - SHOWN_RULES)?;
        }
        write!(out, "{}", self.log.as_ref().map(quote).unwrap_or_default())?;
        self.write_suspects(out)?;
        self.write_clues(out)?;
        if let Some(file) = self.failure_file() {
            writeln!(out, "  logs:   {}\n  replay: {}", self.folder.display(), command("replay", &file))?;
        }
        steps.into_iter().flatten().try_for_each(|step| self.write_step(out, step))?;
        let left_out = if trail.left_out > 0 {
            format!(", and {} more were not kept", trail.left_out)
        } else {
            String::new()
        };
        let all = count(trail.steps.len() as u64, "event");
        match steps {
            Some(steps) => writeln!(out, "{} of {all}{left_out}", steps.len()),
            None => writeln!(out, "  --events lists its {all}{left_out}"),
        }
    }

    fn write_suspects(&self, out: &mut dyn Write) -> io::Result<()> {
        if !self.comparison.suspects.is_empty() {
            writeln!(out, "  code that goes with it:")?;
        }
        self.comparison.suspects.iter().try_for_each(|Suspect { code, failed, passed }| {
            writeln!(out, "    {}: {}", harmless(code), shares(*failed, *passed))
        })
    }

    fn write_clues(&self, out: &mut dyn Write) -> io::Result<()> {
        let Some(best) = self.comparison.orders.first() else { return Ok(()) };
        let caveat =
            if best.failed[1] < FEW_FAILURES { ", perhaps by chance with so few failures" } else { "" };
        writeln!(out, "  orders that go with it{caveat}:")?;
        self.comparison.orders.iter().try_for_each(|Clue { first, second, failed, passed, .. }| {
            let order = harmless(&format!("{first} before {second}"));
            writeln!(out, "    {order}: {}", shares(*failed, *passed))
        })
    }

    fn write_step(&self, out: &mut dyn Write, step: &Step) -> io::Result<()> {
        let (trail, class) = (self.trail, &self.trail.kind(step).class);
        let mut line = trail.words(step);
        line.extend(
            Some(trail.name(step.actor))
                .filter(|actor| !actor.is_empty() && *actor != class.node)
                .map(|actor| format!(", by {actor}")),
        );
        line.extend((!step.text.is_empty() || class.op == Op::Log).then(|| format!(": {}", step.text)));
        let held = if step.held > 0 {
            format!(" {}", brief(Duration::from_micros(step.held)))
        } else {
            String::new()
        };
        let fate = step.fate.map(|fate| format!("[{fate}{held}] ")).unwrap_or_default();
        writeln!(out, "{:12.6}  {:4}  {fate}{}", trail.seconds(step.at), class.op.layer(), harmless(&line))
    }

    pub fn write_json(&self, out: &mut dyn Write, steps: &[&Step]) -> io::Result<()> {
        let trail = self.trail;
        let mut object = json!(self.entry);
        object["rules"] = self.rules.iter().map(|fired| fired.rule.to_string()).collect();
        object["log"] = json!(self.log);
        object["orders"] = json!(self.comparison.orders);
        object["suspects"] = json!(self.comparison.suspects);
        object["covered"] = json!(trail.covered);
        object["file"] = json!(self.failure_file().map(|file| file.display().to_string()));
        let fault = |band: &orchestrator_core::Band| json!({"from": trail.seconds(band.from), "to": band.to.map(|to| trail.seconds(to)), "nodes": band.nodes, "text": band.text});
        object["faults"] = trail.bands.iter().map(fault).collect();
        object["events_left_out"] = trail.left_out.into();
        // One at a time, since together as values they would fill the memory.
        write!(out, r#"{},"events":["#, object.to_string().strip_suffix('}').unwrap_or_default())?;
        for (index, step) in steps.iter().enumerate() {
            write!(out, "{}{}", if index > 0 { "," } else { "" }, self.step_json(step))?;
        }
        writeln!(out, "]}}")
    }

    fn step_json(&self, step: &Step) -> Value {
        let (trail, kind) = (self.trail, self.trail.kind(step));
        json!({
            "seconds": trail.seconds(step.at), "node": kind.class.node, "layer": kind.class.op.layer(), "op": kind.class.op,
            "target": kind.class.target, "message": kind.message, "nth": step.nth, "by": trail.name(step.actor),
            "to": trail.name(step.receiver), "length": step.length, "text": step.text, "fate": step.fate,
            "held_seconds": step.held as f64 / 1e6,
        })
    }
}
