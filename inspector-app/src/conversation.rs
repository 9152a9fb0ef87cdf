//! What agents say, and what they are told.
//!
//! An agent sends a line of four fields between tabs: a word, the thread, the subject and a text. It has one
//! connection for each thread that is waiting, and reads a line in answer:
//!
//! | Answer | Meaning |
//! |---|---|
//! | `go` | Go on |
//! | `wait` | The event is held, and another answer follows |
//! | `enough` | Go on, and never say this word of this subject again |
//! | `raise CLASS` | Throw such an exception |

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;

use orchestrator_core::{Answer, Detail, Event, Op, Orchestrator, Outcome};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

const LONGEST_REQUEST: u64 = 64 << 10;
/// Each event costs a round trip, so a hot function or line has only this many, unless a rule waits for more.
const MOST_OCCURRENCES: u32 = 1000;
const MOST_TARGETS: usize = 100_000;
const MOST_WARNINGS: usize = 20;

#[derive(Default)]
pub struct Findings {
    /// The lines and functions that ran, each with its place in the order in which they first did.
    covered: FxHashMap<String, usize>,
    /// The patterns that chose nothing.
    pub unmatched: BTreeSet<String>,
    pub warnings: BTreeSet<String>,
    /// What an agent failed to do, so that the run says nothing about the program.
    pub error: Option<String>,
}

impl Findings {
    pub(crate) fn expecting(unmatched: BTreeSet<String>) -> Self {
        Self { unmatched, ..Self::default() }
    }

    /// The lines and functions that ran, in the order in which they first did.
    pub fn covered(&self) -> Vec<String> {
        let mut covered = Vec::from_iter(self.covered.keys().cloned());
        covered.sort_by_cached_key(|target| self.covered[target]);
        covered
    }

    fn cover(&mut self, target: &str) {
        if !self.covered.contains_key(target) && self.covered.len() < MOST_TARGETS {
            self.covered.insert(target.to_owned(), self.covered.len());
        }
    }

    fn warn(&mut self, warning: String) {
        if self.warnings.len() < MOST_WARNINGS {
            self.warnings.insert(warning);
        }
    }
}

pub(crate) struct Node {
    name: String,
    orchestrator: Arc<dyn Orchestrator>,
    findings: Arc<Mutex<Findings>>,
    /// Of all its processes together, so that the same events count in every run.
    occurrences: Mutex<FxHashMap<(Op, String), u32>>,
}

impl Node {
    pub fn new(name: &str, orchestrator: Arc<dyn Orchestrator>, findings: Arc<Mutex<Findings>>) -> Self {
        Self { name: name.to_owned(), orchestrator, findings, occurrences: Mutex::default() }
    }

    /// An agent whose connection is lost lets the program run on.
    pub fn serve(&self, listener: &UnixListener) {
        thread::scope(|scope| {
            for stream in listener.incoming() {
                let converse =
                    |stream| thread::Builder::new().spawn_scoped(scope, move || self.converse(&stream));
                if let Err(error) = stream.and_then(converse) {
                    return self.findings.lock().warn(format!("cannot serve further agents: {error}"));
                }
            }
        });
    }

    fn converse(&self, mut stream: &UnixStream) -> io::Result<()> {
        let (mut reader, mut line) = (BufReader::new(stream), Vec::new());
        loop {
            line.clear();
            (&mut reader).take(LONGEST_REQUEST).read_until(b'\n', &mut line)?;
            let request = String::from_utf8_lossy(line.strip_suffix(b"\n").unwrap_or_default());
            let [word, thread, subject, text] = Vec::from_iter(request.splitn(4, '\t'))[..] else {
                return Ok(());
            };
            let event = |op, is_alone| {
                let detail = Detail::Function { thread, text, is_alone };
                Event { node: &self.name, op, target: subject, detail }
            };
            let answer = match word {
                "call" => self.decide(&event(Op::Call, false), stream)?,
                "return" => self.decide(&event(Op::Return, false), stream)?,
                "line" => self.decide(&event(Op::Line, false), stream)?,
                "alone" => self.decide(&event(Op::Line, true), stream)?,
                _ => self.note(word, subject),
            };
            stream.write_all(answer.as_bytes())?;
        }
    }

    fn note(&self, word: &str, subject: &str) -> String {
        let mut findings = self.findings.lock();
        match word {
            "matched" => drop(findings.unmatched.remove(subject)),
            "warning" => findings.warn(subject.to_owned()),
            _ => drop(findings.error.get_or_insert(subject.to_owned())),
        }
        "enough\n".to_owned()
    }

    fn decide(&self, event: &Event<'_>, mut stream: &UnixStream) -> io::Result<String> {
        self.findings.lock().cover(event.target);
        if !self.is_wanted(event) && !self.orchestrator.awaits(event) {
            return Ok("enough\n".to_owned());
        }
        let outcome = match self.orchestrator.submit(event) {
            Answer::Now(outcome) => outcome,
            Answer::Later(slot) => {
                let (release, released) = crossbeam_channel::bounded(1);
                slot.fill(move |outcome| drop(release.send(outcome)));
                stream.write_all(b"wait\n")?;
                released.recv().unwrap_or(Outcome::Proceed)
            }
        };
        Ok(match outcome {
            Outcome::Raise(class) => format!("raise {}\n", class.replace('\n', " ")),
            _ => "go\n".to_owned(),
        })
    }

    /// Whether a policy could want it.
    fn is_wanted(&self, event: &Event<'_>) -> bool {
        let mut occurrences = self.occurrences.lock();
        if event.is_alone() || occurrences.len() >= MOST_TARGETS {
            return false;
        }
        let count = occurrences.entry((event.op, event.target.to_owned())).or_default();
        *count = count.saturating_add(1);
        *count <= MOST_OCCURRENCES
    }
}
