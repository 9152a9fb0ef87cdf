//! Past runs: one SQLite file, and beside it a folder for each run with its logs and failure file.

mod record;
mod store;

pub use record::{Campaign, Run, Verdict};
pub use store::{CampaignId, RunId, Store};
