//! An orchestrator in another process. If it dies or freezes, events flow undisturbed.

use std::io::{self, BufReader, ErrorKind};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, bail};
use parking_lot::{Mutex, MutexGuard};

use super::PATIENCE;
use super::codec::{self, Reply, Request};
use crate::orchestrator::Waiting;
use crate::words::count;
use crate::{Answer, Detail, Event, Orchestrator, Outcome, Report, Slot, Tally, Ticket};

pub struct Remote {
    stream: UnixStream,
    state: Arc<Mutex<State>>,
    seed: u64,
}

#[derive(Default)]
struct State {
    waiting: Waiting,
    last_ticket: Ticket,
    tally: Tally,
    calm: bool,
}

impl Remote {
    pub fn connect(path: &Path) -> Result<Self> {
        let place = path.display();
        let mut stream = UnixStream::connect(path).with_context(|| {
            format!("no orchestrator can be reached at {place} (start one with `nmz serve --socket {place}`)")
        })?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        let first = codec::greet(&mut stream).and_then(|()| codec::read(&stream, &mut Vec::new()));
        let Reply::Alive { seed } =
            first.with_context(|| format!("{place} does not answer as `nmz serve`"))?
        else {
            bail!("{place} answered an event that was never sent");
        };

        let state = Arc::new(Mutex::new(State::default()));
        let (reader, shared, place) = (stream.try_clone()?, Arc::clone(&state), place.to_string());
        thread::spawn(move || {
            let Err(error) = receive(&reader, &shared);
            let Some(released) = release_all(&shared) else { return };
            let cause = match error.kind() {
                ErrorKind::WouldBlock => "stopped answering".to_owned(),
                ErrorKind::InvalidData => format!("sent nonsense ({error})"),
                _ => "is gone".to_owned(),
            };
            let released = count(released as u64, "held event");
            log::warn!("the orchestrator at {place} {cause}: released {released}; nothing more is disturbed");
            let _ = reader.shutdown(Shutdown::Both);
        });
        Ok(Self { stream, state, seed })
    }
}

fn receive(stream: &UnixStream, state: &Mutex<State>) -> io::Result<std::convert::Infallible> {
    let (mut reader, mut buffer) = (BufReader::new(stream), Vec::new());
    loop {
        let Reply::Answer { ticket, outcome, held } = codec::read(&mut reader, &mut buffer)? else {
            continue;
        };
        let mut state = state.lock();
        state.tally.held += u64::from(held);
        state.tally.count_outcome(&outcome);
        if let Some(resume) = state.waiting.remove(&ticket) {
            drop(state);
            resume(outcome);
        }
    }
}

/// Returns how many events were waiting, or `None` if this was done before.
fn release_all(state: &Mutex<State>) -> Option<usize> {
    let mut waiting: Vec<_> = {
        let mut state = state.lock();
        if std::mem::replace(&mut state.calm, true) {
            return None;
        }
        state.waiting.drain().collect()
    };
    waiting.sort_by_key(|(ticket, _)| *ticket);
    let released = waiting.len();
    waiting.into_iter().for_each(|(_, resume)| resume(Outcome::Proceed));
    Some(released)
}

impl Orchestrator for Remote {
    fn submit(&self, event: &Event<'_>) -> Answer<'_> {
        let mut state = self.state.lock();
        if state.calm {
            return Answer::Now(Outcome::Proceed);
        }
        if !matches!(event.detail, Detail::Done { .. }) {
            state.tally.count_event(event.op.layer());
        }
        state.last_ticket += 1;
        let ticket = state.last_ticket;
        if codec::write(&self.stream, &Request { ticket, event: *event }).is_err() {
            // The receiving thread then releases this event with the rest, and says why.
            let _ = self.stream.shutdown(Shutdown::Both);
        }
        Answer::Later(Slot { waiting: MutexGuard::map(state, |state| &mut state.waiting), ticket })
    }

    fn calm(&self) {
        release_all(&self.state);
    }

    fn seed(&self) -> u64 {
        self.seed
    }

    fn report(&self) -> Report {
        Report { tally: self.state.lock().tally, ..Report::default() }
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.calm();
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}
