//! An orchestrator in another process. If it dies or freezes, events flow undisturbed.

use std::io::{self, BufReader, ErrorKind};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, bail};

use super::PATIENCE;
use super::codec::{self, Reply, Request};
use crate::{Answer, Event, Inquiries, Orchestrator, Report};

pub struct Remote {
    stream: UnixStream,
    inquiries: Arc<Inquiries>,
    seed: u64,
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

        let inquiries = Arc::new(Inquiries::default());
        let (reader, shared, place) = (stream.try_clone()?, Arc::clone(&inquiries), place.to_string());
        thread::spawn(move || {
            let Err(error) = receive(&reader, &shared);
            let cause = match error.kind() {
                ErrorKind::WouldBlock => "stopped answering".to_owned(),
                ErrorKind::InvalidData => format!("sent nonsense ({error})"),
                _ => "is gone".to_owned(),
            };
            // First, since a blocked write keeps the inquiries locked.
            let _ = reader.shutdown(Shutdown::Both);
            shared.give_up(&place, &cause);
        });
        Ok(Self { stream, inquiries, seed })
    }
}

fn receive(stream: &UnixStream, inquiries: &Inquiries) -> io::Result<std::convert::Infallible> {
    let (mut reader, mut buffer) = (BufReader::new(stream), Vec::new());
    loop {
        if let Reply::Answer { ticket, outcome, held } = codec::read(&mut reader, &mut buffer)? {
            inquiries.answer(ticket, outcome, held);
        }
    }
}

impl Orchestrator for Remote {
    fn submit(&self, event: &Event<'_>) -> Answer<'_> {
        self.inquiries.ask(event, |ticket| {
            if codec::write(&self.stream, &Request { ticket, event: *event }).is_err() {
                // The receiving thread then releases this event with the rest, and says why.
                let _ = self.stream.shutdown(Shutdown::Both);
            }
        })
    }

    fn calm(&self) {
        self.inquiries.calm();
    }

    fn seed(&self) -> u64 {
        self.seed
    }

    fn report(&self) -> Report {
        self.inquiries.report()
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.calm();
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}
