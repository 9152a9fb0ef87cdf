//! Past runs: one SQLite file, and beside it a folder for each run with its logs and failure file.

mod comparison;
mod reading;
mod record;
pub mod report;
mod store;

pub use comparison::{Clue, Comparison, Suspect};
pub use reading::{Entry, Filter};
pub use record::{Campaign, REPLAY, Run, Verdict};
pub use store::{CampaignId, RunId, Store};
