//! Writes the [`Trail`] of a run, in bounded memory.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::event::class_hash;
use crate::{Decision, Detail, Event, Fate, Kind, Op, Outcome, Step, Ticket, Trail, message};

/// The latest steps are kept, and besides them the first that are notable or closely follow a disturbance.
const MOST_RECENT: usize = 150_000;
const MOST_NOTABLE: usize = 50_000;
const WAKE: u32 = 100;
const MOST_NAMES: usize = 100_000;
const LONGEST_TEXT: usize = 200;

#[derive(Default)]
pub(crate) struct Recorder {
    /// Its steps are the notable ones.
    trail: Trail,
    recent: VecDeque<Step>,
    /// Those that are held, or whose reply may be.
    open: FxHashMap<Ticket, Step>,
    /// Indices of the trail's tables.
    kinds: FxHashMap<u64, u32>,
    names: FxHashMap<u64, u32>,
    /// How many more steps are in the wake of a disturbance.
    wake: u32,
    /// The time of the last step.
    latest: u64,
}

impl Recorder {
    pub fn new() -> Self {
        Self { trail: Trail { names: vec![String::new()], ..Trail::default() }, ..Self::default() }
    }

    pub fn begin(&mut self, now: Duration) {
        self.trail.zero = now.as_micros() as u64;
    }

    /// `id` is that of the `kind`.
    pub fn note(
        &mut self,
        event: &Event<'_>,
        (id, nth): (u64, u64),
        kind: impl FnOnce() -> Kind,
        decision: &Decision,
        now: Duration,
    ) {
        let (fate, ticket) = match decision {
            Decision::Held(ticket) => (Some(Fate::Held), Some(*ticket)),
            Decision::Now(Outcome::ReportDone(ticket)) => (None, Some(*ticket)),
            Decision::Now(outcome) => (Fate::of(outcome), None),
        };
        if (event.op.is_look() || event.op.is_minor()) && fate.is_none() && ticket.is_none() {
            return;
        }
        let kinds = &mut self.trail.kinds;
        let kind = *self.kinds.entry(id).or_insert_with(|| {
            kinds.push(kind());
            kinds.len() as u32 - 1
        });
        kinds[kind as usize].count += 1;
        // Lines can come faster than one a microsecond, and their order must hold.
        self.latest = (now.as_micros() as u64).max(self.latest + 1);
        let mut step = Step { at: self.latest, fate, kind, nth, ..Step::default() };
        self.describe(&mut step, event);
        match ticket {
            Some(ticket) => drop(self.open.insert(ticket, step)),
            None => self.file(step),
        }
    }

    /// For what comes while nothing is counted. A check's last words belong in the picture.
    pub fn note_line(&mut self, event: &Event<'_>, now: Duration) {
        if event.op == Op::Log {
            let kind = || Kind { class: event.class(false), message: None, count: 0 };
            let id = class_hash(false, event.node, event.op, event.target);
            self.note(event, (id, 0), kind, &Decision::Now(Outcome::Proceed), now);
        }
    }

    fn describe(&mut self, step: &mut Step, event: &Event<'_>) {
        let start = |text: &str| text[..text.floor_char_boundary(LONGEST_TEXT)].to_owned();
        match event.detail {
            Detail::File { path, length, caller, thread, .. } => {
                (step.actor, step.length) = (self.name(caller, thread), length);
                step.text = if path == event.target { String::new() } else { start(path) };
            }
            Detail::Packet { length, sender, receiver, opening, .. } => {
                (step.actor, step.receiver) = (self.name(sender, 0), self.name(receiver, 0));
                step.length = length.into();
                if message::is_text(opening) {
                    step.text = String::from_utf8_lossy(&opening[..opening.len().min(message::OPENING)])
                        .trim_end()
                        .to_owned();
                }
            }
            Detail::Log { line } => step.text = start(line),
            Detail::Thread { name } => step.actor = self.name(name, 0),
            Detail::Function { thread, text, .. } => {
                (step.actor, step.text) = (self.name(thread, 0), start(text))
            }
            _ => {}
        }
    }

    fn name(&mut self, name: &str, thread: u32) -> u32 {
        let (id, names) = (xxh3_64_with_seed(name.as_bytes(), thread.into()), &mut self.trail.names);
        if name.is_empty() || names.len() >= MOST_NAMES {
            return self.names.get(&id).copied().unwrap_or(0);
        }
        *self.names.entry(id).or_insert_with(|| {
            names.push(if thread == 0 { name.to_owned() } else { format!("{name} ({thread})") });
            names.len() as u32 - 1
        })
    }

    /// `decision` is about the reply to an operation.
    pub fn note_done(&mut self, ticket: Ticket, decision: &Decision) {
        let Some(step) = self.open.remove(&ticket) else { return };
        match decision {
            Decision::Held(ticket) => {
                drop(self.open.insert(*ticket, Step { fate: Some(Fate::ReplyHeld), ..step }))
            }
            Decision::Now(outcome) => self.file(Step { fate: Fate::of(outcome), ..step }),
        }
    }

    pub fn note_release(&mut self, ticket: Ticket, now: Duration) {
        if let Some(step) = self.open.remove(&ticket) {
            self.wake = WAKE;
            self.file(Step { held: (now.as_micros() as u64).saturating_sub(step.at), ..step });
        }
    }

    fn file(&mut self, step: Step) {
        self.wake = if step.fate.is_some() { WAKE } else { self.wake.saturating_sub(1) };
        if (step.is_notable() || self.wake > 0) && self.trail.steps.len() < MOST_NOTABLE {
            return self.trail.steps.push(step);
        }
        if self.recent.len() == MOST_RECENT {
            self.recent.pop_front();
            self.trail.left_out += 1;
        }
        self.recent.push_back(step);
    }

    pub fn finish(self) -> Trail {
        let mut trail = self.trail;
        trail.steps.extend(self.recent.into_iter().chain(self.open.into_values()));
        trail.steps.sort_unstable_by_key(|step| step.at);
        trail.forget_unused();
        trail
    }
}
