//! What `nmz run`, `replay` and `shrink` do around their runs.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use campaign::{Interrupt, Records, Summary};
use clap::Args;
use sandbox::Signals;
use serde_json::Value;

use crate::entry::ERROR;
use crate::terminal::Progress;

/// What a shell reports after Ctrl-C.
pub const INTERRUPTED: u8 = 130;

#[derive(Args)]
pub struct Common {
    /// Where history, logs and failure files are kept
    #[arg(long, value_name = "DIR", default_value = ".nmz")]
    pub store: PathBuf,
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

/// Does `work` with a progress bar, until a signal asks to stop. Also returns whether one did.
pub fn conduct<T>(
    runs: Option<u64>,
    work: impl FnOnce(&Interrupt, &Progress) -> Result<T>,
) -> Result<(T, bool)> {
    let interrupt = Interrupt::default();
    let (on_signal, (signalled, was_signalled)) = (interrupt.clone(), crossbeam_channel::unbounded());
    Signals::take_over()?.watch(move |received| {
        if received.asks_to_stop() {
            let _ = signalled.send(());
            on_signal.raise();
        }
    });
    Ok((work(&interrupt, &Progress::new(runs))?, !was_signalled.is_empty()))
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
    pub fn records(&self) -> Records {
        Records { store: self.common.store.clone(), captures: self.pcap }
    }

    /// Prints the result, and returns the exit status.
    pub fn conclude(&self, summary: &Summary, text: &str, json: Value, is_interrupted: bool) -> Result<u8> {
        self.common.print(text, json, summary.broken)?;
        Ok(if !summary.failures.is_empty() && !summary.broken {
            1
        } else if summary.broken || !summary.errors.is_empty() {
            ERROR
        } else if is_interrupted {
            INTERRUPTED
        } else {
            0
        })
    }
}
