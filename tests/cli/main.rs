//! The four programs, as users run them, against the real kernel. These tests need root and fail
//! without it; `scripts/test` provides it.

mod bad_input;
mod campaigns;
mod cleanup;
mod clusters;
mod corpus;
mod crashes;
mod disk_model;
mod endpoints;
mod etcd;
mod examples;
mod extensions;
mod files;
mod functions;
mod history;
mod live;
mod namazu;
mod openflow;
mod oracles;
mod packets;
mod partitions;
mod power;
mod races;
mod replays;
mod search;
#[cfg(feature = "mongodb")]
mod server;
mod shards;
mod support;
mod threads;
mod tracing;
mod wrappers;
