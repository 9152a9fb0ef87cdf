//! Past runs, in a folder with an SQLite file or on a MongoDB server.

mod backend;
mod case;
mod comparison;
mod entry;
mod location;
mod merge;
mod record;
pub mod report;
#[cfg(feature = "mongodb")]
mod server;
mod sqlite;
mod store;

pub use backend::Receipt;
pub use case::{Case, Status, Test};
pub use comparison::{Clue, Comparison, Suspect};
pub use entry::{CampaignId, Entry, Filter, RunId};
pub use location::Location;
pub use record::{Campaign, Content, REPLAY, Run, Shard, Verdict};
pub use store::Store;
