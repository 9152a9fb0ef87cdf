//! A run in the JSON trace format of Chrome, which Perfetto opens. Each node is a process.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;

use anyhow::Result;
use orchestrator_core::{Op, Step, Trail};
use serde_json::{Value, json};

use super::short;

pub fn write_trace(trail: &Trail, mut out: impl Write) -> Result<()> {
    let nodes = trail.kinds.iter().map(|kind| &*kind.class.node);
    let nodes =
        BTreeSet::from_iter(nodes.chain(trail.bands.iter().flat_map(|band| &band.nodes).map(String::as_str)));
    let mut trace = Trace {
        trail,
        processes: nodes.iter().copied().zip(1..).collect(),
        threads: HashMap::new(),
        events: Vec::new(),
    };
    for node in nodes {
        trace.name(trace.processes[node], 0, "process_name", node)?;
    }
    for (id, step) in trail.steps.iter().enumerate() {
        trace.step(id, step)?;
    }
    let end = trail.end();
    for (id, band) in (trail.steps.len()..).zip(&trail.bands) {
        let struck = Vec::from_iter(band.nodes.iter().map(|node| trace.processes[&**node]));
        for process in if struck.is_empty() { vec![1] } else { struck } {
            trace.span("fault", id, process, &band.text, [band.from, band.to.unwrap_or(end)])?;
        }
    }
    let events = trace.events.strip_suffix(b",\n").unwrap_or_default();
    [b"{\"traceEvents\": [\n", events, b"\n]}\n"].iter().try_for_each(|part| out.write_all(part))?;
    Ok(out.flush()?)
}

struct Trace<'a> {
    trail: &'a Trail,
    processes: HashMap<&'a str, usize>,
    /// By process and actor.
    threads: HashMap<(usize, u32), usize>,
    /// As JSON.
    events: Vec<u8>,
}

impl Trace<'_> {
    fn add(&mut self, event: &Value) -> Result<()> {
        Ok(writeln!(self.events, "{event},")?)
    }

    fn name(&mut self, process: usize, thread: usize, what: &str, name: &str) -> Result<()> {
        self.add(&json!({"ph": "M", "pid": process, "tid": thread, "name": what, "args": {"name": name}}))
    }

    fn thread(&mut self, process: usize, actor: u32) -> Result<usize> {
        let next = self.processes.len() + 1 + self.threads.len();
        let thread = *self.threads.entry((process, actor)).or_insert(next);
        if thread == next {
            self.name(
                process,
                thread,
                "thread_name",
                if actor == 0 { "output" } else { self.trail.name(actor) },
            )?;
        }
        Ok(thread)
    }

    /// Holds overlap, which only asynchronous slices may.
    fn span(&mut self, category: &str, id: usize, process: usize, name: &str, times: [u64; 2]) -> Result<()> {
        let edge = |(phase, time)| json!({"ph": phase, "cat": category, "id2": {"local": id.to_string()}, "pid": process, "name": name, "ts": time});
        ["b", "e"].into_iter().zip(times).map(edge).try_for_each(|edge| self.add(&edge))
    }

    fn step(&mut self, id: usize, step: &Step) -> Result<()> {
        let (trail, kind) = (self.trail, self.trail.kind(step));
        let process = self.processes[&*kind.class.node];
        let name = if kind.class.op == Op::Log { step.text.clone() } else { short(kind) };
        let slice = |process: usize, thread: usize, time: u64, name: &str| {
            json!({"ph": "X", "cat": kind.class.op.layer(), "pid": process, "tid": thread, "ts": time, "dur": 0.5, "name": name,
                   "args": {"event": trail.words(step), "fate": step.fate, "bytes": step.length, "text": step.text}})
        };
        let mut sent = slice(process, self.thread(process, step.actor)?, step.at, &name);
        if step.receiver != 0 && step.fate != Some(orchestrator_core::Fate::Dropped) {
            let other = self.processes.get(trail.name(step.receiver)).copied().unwrap_or(process);
            let mut received =
                slice(other, self.thread(other, step.receiver)?, step.went(), &format!("gets {name}"));
            (sent["bind_id"], sent["flow_out"]) = ((id + 1).into(), true.into());
            (received["bind_id"], received["flow_in"]) = ((id + 1).into(), true.into());
            self.add(&sent)?;
            self.add(&received)?;
        } else {
            self.add(&sent)?;
        }
        if step.held > 0 {
            self.span("hold", id, process, &format!("held: {name}"), [step.at, step.went()])
        } else {
            Ok(())
        }
    }
}
