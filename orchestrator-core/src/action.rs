//! What a rule or policy wants done with an event, and what the inspector finally does.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::words::named_enum;
use crate::{Layer, Scheduling, ThreadPolicy, duration};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    /// Lets the event happen now.
    Accept,
    Hold(#[serde(with = "duration")] Duration),
    IoError,
    Drop,
    Schedule(ThreadPolicy),
    /// Starts `sh -c` without waiting for it, and leaves the event to later rules and the policy.
    Shell(String),
    /// Only counts the event, and leaves it to later rules and the policy.
    Nothing,
}

impl Action {
    pub fn fault(&self) -> Option<Fault> {
        match self {
            Self::IoError => Some(Fault::IoError),
            Self::Drop => Some(Fault::Drop),
            _ => None,
        }
    }

    pub fn applies_to(&self, layer: Layer) -> bool {
        match self {
            Self::Accept | Self::Shell(_) | Self::Nothing => true,
            Self::Hold(_) => matches!(layer, Layer::Fs | Layer::Net | Layer::App),
            Self::IoError => layer == Layer::Fs,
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
    }
}

impl Fault {
    pub fn action(self) -> Action {
        match self {
            Self::Drop => Action::Drop,
            Self::IoError => Action::IoError,
        }
    }

    /// The first of `allowed` that can strike an event of `layer`.
    pub(crate) fn fitting(allowed: &[Self], layer: Layer) -> Option<Action> {
        allowed.iter().map(|fault| fault.action()).find(|action| action.applies_to(layer))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    /// The event happens. A thread set goes back to its own scheduling.
    Proceed,
    /// A file operation returns EIO; a packet is dropped.
    Fail,
    /// One entry for each thread of the set. It lasts until the set's next event.
    Schedule(Vec<Scheduling>),
}
