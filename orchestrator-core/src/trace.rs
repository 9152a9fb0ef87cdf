//! What a study saw threads do, in order.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Asks a run to note what its threads touch. That slows them, so it is bounded.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Study {
    /// Counted from the start of the workload.
    pub after: Duration,
    /// The most time that threads may be stopped for it.
    pub budget: Duration,
}

#[derive(Default)]
pub struct Trace {
    /// Each as the target of a `reach`.
    pub places: Vec<String>,
    pub actors: Vec<Actor>,
    pub steps: Vec<Step>,
    /// The budget ran out before the run did.
    pub is_partial: bool,
}

/// A thread or a goroutine. Times are indices of steps.
pub struct Actor {
    pub node: String,
    /// A goroutine has none that lasts from run to run.
    pub name: Option<String>,
    pub parent: Option<usize>,
    pub born: usize,
}

pub struct Step {
    pub actor: usize,
    pub place: usize,
    /// Which arrival of the thread this is, or for goroutines of any.
    pub nth: u64,
    /// Later arrivals went unseen.
    pub is_last_seen: bool,
    pub touch: Touch,
    /// What it touches, in units of four bytes. They are numbered across all processes.
    pub cells: Range<u64>,
    /// The cells are in the actor's own stack or thread-local storage, which a later thread may reuse.
    pub is_own: bool,
    /// The place is in the language's own code, such as a C library that is linked in.
    pub is_runtime: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Touch {
    Read,
    Write,
    /// A lock call or compare-and-swap.
    Claim,
    /// An unlock call, or an atomic exchange for zero.
    Release,
    /// Any other exchange, or a use of a condition variable or channel.
    Swap,
    /// Atomic arithmetic.
    Count,
    /// A library call, which may change what it is given.
    Call,
    Free,
    /// A system call that other processes can notice. All touch the same cell.
    System,
    /// A wait that may be for a thread's end.
    Join,
}
