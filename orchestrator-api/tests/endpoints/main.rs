//! The endpoints over real sockets on loopback.

mod bad_clients;
mod client;
mod functions_and_logs;
mod garbage;
mod rest;
mod support;
