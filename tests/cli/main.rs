//! The four programs, as users run them, against the real kernel. These tests need root and fail
//! without it; `scripts/test` provides it.

mod bad_input;
mod campaigns;
mod cleanup;
mod crashes;
mod disk_model;
mod etcd;
mod files;
mod packets;
mod power;
mod support;
mod threads;
mod wrappers;
