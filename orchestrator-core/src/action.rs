//! What a rule or policy wants done with an event, and what the inspector finally does.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::words::named_enum;
use crate::{Layer, Op, Scheduling, ThreadPolicy, Ticket, duration};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    /// Lets the event happen now.
    Accept,
    Hold(#[serde(with = "duration")] Duration),
    IoError,
    Fail(FileError),
    /// Only the first half is written, and the program is told so.
    ShortWrite,
    Drop,
    /// The event's node is killed while the event is held.
    Kill,
    PowerLoss,
    Schedule(ThreadPolicy),
    /// Starts `sh -c` without waiting for it, and leaves the event to later rules and the policy.
    Shell(String),
    /// Only counts the event, and leaves it to later rules and the policy.
    Nothing,
}

impl Action {
    pub fn fault(&self) -> Option<Fault> {
        match self {
            Self::IoError | Self::Fail(_) | Self::ShortWrite => Some(Fault::IoError),
            Self::Kill => Some(Fault::Kill),
            Self::PowerLoss => Some(Fault::PowerLoss),
            Self::Drop => Some(Fault::Drop),
            _ => None,
        }
    }

    pub fn applies_to(&self, op: Op) -> bool {
        let layer = op.layer();
        match self {
            Self::Accept | Self::Shell(_) | Self::Nothing | Self::Kill | Self::PowerLoss => true,
            Self::Hold(_) => matches!(layer, Layer::Fs | Layer::Net | Layer::App),
            Self::IoError | Self::Fail(FileError::Io) => {
                layer == Layer::Fs && !matches!(op, Op::Release | Op::Sync)
            }
            Self::Fail(FileError::NoSpace | FileError::Quota) => op.takes_space(),
            Self::Fail(FileError::ReadOnly) => op.changes_disk(),
            Self::ShortWrite => op == Op::Write,
            Self::Drop => layer == Layer::Net,
            Self::Schedule(_) => layer == Layer::Proc,
        }
    }

    pub(crate) fn decides(&self) -> bool {
        !matches!(self, Self::Shell(_) | Self::Nothing)
    }
}

named_enum! {
    /// Damage that a healthy machine does not do, so the user has to allow it.
    Fault {
        Drop = "drop",
        IoError = "io-error",
        Kill = "kill",
        PowerLoss = "power-loss",
    }
}

impl Fault {
    pub fn is_crash(self) -> bool {
        matches!(self, Self::Kill | Self::PowerLoss)
    }

    /// The first of `allowed` that can strike `op` and nothing else.
    pub(crate) fn fitting(allowed: &[Self], op: Op) -> Option<Action> {
        let action = |fault: &Self| match fault {
            Self::Drop => Some(Action::Drop),
            Self::IoError => Some(Action::IoError),
            Self::Kill | Self::PowerLoss => None,
        };
        allowed.iter().filter_map(action).find(|action| action.applies_to(op))
    }
}

named_enum! {
    FileError {
        Io = "EIO",
        NoSpace = "ENOSPC",
        Quota = "EDQUOT",
        ReadOnly = "EROFS",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    /// The event happens. A thread set goes back to its own scheduling.
    Proceed,
    Fail(FileError),
    /// One entry for each thread of the set. It lasts until the set's next event.
    Schedule(Vec<Scheduling>),
    Short,
    Drop,
    /// The file operation happens. Its reply waits for the answer to a [`Detail::Done`](crate::Detail).
    ReportDone(Ticket),
}
