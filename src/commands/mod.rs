//! One module for each program. Each `execute` returns the exit code.

mod conduct;
mod ctl;
mod doctor;
pub mod fs;
mod history;
mod judge;
pub mod net;
pub mod nmz;
pub mod proc;
mod replay;
mod run;
mod serve;
mod test;
