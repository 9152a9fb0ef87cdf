//! What `nmz run`, `replay` and `shrink` do around their runs.

use std::io::{self, Write};

use anyhow::Result;
use campaign::{Interrupt, Records, Summary};
use clap::Args;
use history::Shard;
use sandbox::Signals;
use serde_json::Value;

use crate::entry::ERROR;
use crate::options::StoreOption;
use crate::terminal::Progress;

/// What a shell reports after Ctrl-C.
pub const INTERRUPTED: u8 = 130;

#[derive(Args)]
pub struct Common {
    #[command(flatten)]
    pub store: StoreOption,
    /// Prints one JSON object on standard output, and all else on standard error
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct Output {
    #[command(flatten)]
    pub common: Common,
    /// Saves each run's packets beside its logs, with holds and drops as comments
    #[arg(long)]
    pcap: bool,
}

/// Does `work` with a progress bar, until a signal asks to stop. Also returns the exit status for
/// the case that nothing failed.
pub fn conduct<T>(
    Records { store, shard, .. }: &Records,
    runs: Option<u64>,
    work: impl FnOnce(&Interrupt, &Progress) -> Result<T>,
) -> Result<(T, u8)> {
    let interrupt = Interrupt::default();
    let (on_signal, (signalled, was_signalled)) = (interrupt.clone(), crossbeam_channel::unbounded());
    Signals::take_over()?.watch(move |received| {
        if received.asks_to_stop() {
            let _ = signalled.send(());
            on_signal.raise();
        }
    });
    let (result, is_interrupted) = (work(&interrupt, &Progress::new(runs)), !was_signalled.is_empty());
    let flushed = store.flush(|| !was_signalled.is_empty()).inspect_err(|error| log::warn!("{error:#}"));
    // A shard's disk may go with it.
    let codes = [(is_interrupted, INTERRUPTED), (flushed.is_err() && shard.is_some(), ERROR)];
    Ok((result?, codes.into_iter().find_map(|(applies, code)| applies.then_some(code)).unwrap_or(0)))
}

impl Common {
    pub fn print(&self, text: &str, json: Value, is_complaint: bool) -> io::Result<()> {
        if self.json {
            writeln!(io::stdout(), "{json}")?;
        }
        if self.json || is_complaint {
            write!(io::stderr(), "{text}")
        } else {
            write!(io::stdout(), "{text}")
        }
    }
}

impl Output {
    pub fn records(&self, shard: Option<Shard>) -> Result<Records> {
        Ok(Records { captures: self.pcap, ..self.common.store.records(shard)? })
    }

    /// Prints the result, and returns the exit status.
    pub fn conclude(&self, summary: &Summary, text: &str, json: Value, otherwise: u8) -> Result<u8> {
        self.common.print(text, json, summary.broken)?;
        Ok(if !summary.failures.is_empty() && !summary.broken {
            1
        } else if summary.broken || !summary.errors.is_empty() {
            ERROR
        } else {
            otherwise
        })
    }
}
