//! What a rule or policy wants done with an event, and what the inspector finally does.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::words::named_enum;
use crate::{Layer, Op, Protocol, Ranking, Scheduling, ThreadPolicy, Ticket, duration};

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
    Duplicate,
    /// Ends the packet's connection at both ends, or refuses the datagram.
    Reset,
    /// This and the next five are [strikes](crate::Strike), for which the event waits.
    Kill,
    PowerLoss,
    Pause,
    Partition,
    Heal,
    Resume,
    Schedule(ThreadPolicy),
    /// Starts `sh -c` without waiting for it, and leaves the event to later rules and the policy.
    Shell(String),
    /// Only counts the event, and leaves it to later rules and the policy.
    Nothing,
    /// Puts the thread behind all others.
    Demote,
    /// The function throws an exception of this class.
    Raise(String),
}

impl Action {
    pub fn fault(&self) -> Option<Fault> {
        match self {
            Self::IoError | Self::Fail(_) | Self::ShortWrite => Some(Fault::IoError),
            Self::Kill => Some(Fault::Kill),
            Self::PowerLoss => Some(Fault::PowerLoss),
            Self::Pause => Some(Fault::Pause),
            Self::Partition => Some(Fault::Partition),
            Self::Drop => Some(Fault::Drop),
            Self::Duplicate => Some(Fault::Duplicate),
            Self::Reset => Some(Fault::Reset),
            Self::Raise(_) => Some(Fault::Exception),
            _ => None,
        }
    }

    pub fn applies_to(&self, op: Op) -> bool {
        let layer = op.layer();
        match self {
            Self::Accept | Self::Shell(_) | Self::Nothing => true,
            Self::Hold(_) => matches!(layer, Layer::Fs | Layer::Net | Layer::App) || op.stops_thread(),
            Self::IoError | Self::Fail(FileError::Io) => {
                layer == Layer::Fs && !matches!(op, Op::Release | Op::Sync)
            }
            Self::Fail(FileError::NoSpace | FileError::Quota) => op.takes_space(),
            Self::Fail(FileError::ReadOnly) => op.changes_disk(),
            Self::ShortWrite => op == Op::Write,
            Self::Drop | Self::Duplicate | Self::Reset => layer == Layer::Net,
            Self::Schedule(policy) if policy.ranks() => matches!(op, Op::Exec | Op::Tick),
            Self::Schedule(_) => op == Op::Threads,
            Self::Demote => op.stops_thread(),
            Self::Raise(_) => matches!(op, Op::Call | Op::Return),
            strike => strike.strikes(),
        }
    }

    pub fn strikes(&self) -> bool {
        matches!(
            self,
            Self::Kill | Self::PowerLoss | Self::Pause | Self::Partition | Self::Heal | Self::Resume
        )
    }

    pub(crate) fn decides(&self) -> bool {
        !matches!(self, Self::Shell(_) | Self::Nothing)
    }
}

named_enum! {
    /// Damage that a healthy machine does not do, so the user has to allow it.
    Fault {
        Drop = "drop",
        Duplicate = "duplicate",
        Reset = "reset",
        IoError = "io-error",
        Partition = "partition",
        Pause = "pause",
        Kill = "kill",
        PowerLoss = "power-loss",
        Exception = "exception",
    }
}

impl Fault {
    pub fn is_crash(self) -> bool {
        matches!(self, Self::Kill | Self::PowerLoss)
    }

    /// Whether it strikes a single event, and not nodes or links.
    pub fn is_per_event(self) -> bool {
        matches!(self, Self::Drop | Self::Duplicate | Self::Reset | Self::IoError)
    }

    /// What it does to one event of this class, if the program could notice that.
    pub(crate) fn against(self, op: Op, target: &str) -> Option<Action> {
        let action = match (self, Protocol::of(target)) {
            (Self::Drop, _) => Action::Drop,
            (Self::Duplicate, Protocol::Udp) => Action::Duplicate,
            (Self::Reset, Protocol::Tcp) => Action::Reset,
            (Self::IoError, _) => Action::IoError,
            _ => return None,
        };
        action.applies_to(op).then_some(action)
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
    Duplicate,
    Reset,
    /// The threads of the process, and those that it starts, run strictly by priority.
    Rank(Ranking),
    Demote,
    Raise(String),
}
