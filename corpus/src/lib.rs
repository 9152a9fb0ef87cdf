//! A corpus is a tree of [`Case`]s. Each is built once, and each of its tests is a campaign.

mod building;
mod case;
mod suite;
mod vector_file;

pub use case::{Case, discover};
pub use suite::{Session, Test};
