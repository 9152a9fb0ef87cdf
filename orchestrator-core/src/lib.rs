//! Decides the order of events. Inspectors describe what a program is about to do as an [`Event`];
//! [`Rule`]s and a [`Policy`] choose an [`Action`]; the [`Scheduler`] turns that into an [`Outcome`],
//! now or at a deadline.
//!
//! The scheduler has no clock and does no I/O. [`Local`] gives it both in this process and
//! [`Remote`] reaches it in another; an inspector sees either as an [`Orchestrator`].

mod action;
mod casting;
mod census;
mod course;
mod crash;
mod decisions;
mod dice;
pub mod duration;
mod event;
mod freeze;
mod holds;
mod inquiries;
mod local;
pub mod message;
mod orchestrator;
mod order;
mod pattern;
pub mod policy;
mod recorder;
mod report;
mod rule;
mod rulebook;
mod scheduler;
mod sentence;
mod socket;
mod spin;
mod stable_path;
mod strike;
mod threads;
pub mod trace;
mod trail;
mod trigger;
pub mod words;

pub use action::{Action, Fault, FileError, Outcome};
pub use casting::Leader;
pub use course::{Beat, Course, Kind};
pub use crash::{Crash, Keep, Shape};
pub use dice::Dice;
pub use event::{Class, Detail, Event, Key, Layer, Op, Protocol};
pub use holds::Ticket;
pub use inquiries::Inquiries;
pub use local::Local;
pub use orchestrator::{Answer, Orchestrator, Slot};
pub use order::Order;
pub use pattern::{Glob, Pattern};
pub use policy::{Moment, Policy, Watcher};
pub use report::{Fired, Report, Seen, Tally};
pub use rule::Rule;
pub use scheduler::{Decision, Phase, Scheduler};
pub use socket::{Remote, Server, listen_privately};
pub use spin::Spinner;
pub use stable_path::stable_path;
pub use strike::{Blow, Group, Names, Partition, Span, Strike, Way};
pub use threads::{Ranking, Scheduling, ThreadPolicy, Tuning};
pub use trail::{Band, Fate, Step, Trail};
pub use trigger::Trigger;
