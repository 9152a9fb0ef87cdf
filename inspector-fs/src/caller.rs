//! Who asked for an operation.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use procfs::process::Process;
use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A thread's name changes when it executes a program, which takes longer than this.
const NAME_LIFE: Duration = Duration::from_micros(100);
const MOST_KNOWN: usize = 32;

#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Caller {
    /// 0 when the kernel acts by itself, as when it writes back mapped pages.
    pub thread: u32,
    name: [u8; 16],
}

impl Caller {
    pub fn name(&self) -> &str {
        let text = self.name.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        if self.thread == 0 { "kernel" } else { text.trim_end_matches(['\0', '\n']) }
    }

    /// The kernel turns every fatal signal into a pending SIGKILL for each thread.
    pub fn is_being_killed(&self) -> bool {
        let status = Process::new(self.thread as i32).and_then(|thread| thread.status());
        status.is_ok_and(|status| status.sigpnd & (1 << (libc::SIGKILL - 1)) != 0)
    }
}

struct Known {
    caller: Caller,
    /// Reading it again costs a tenth of opening it.
    comm: Option<File>,
    read_at: Instant,
}

#[derive(Default)]
pub struct Callers(FxHashMap<u32, Known>);

impl Callers {
    pub fn identify(&mut self, thread: u32) -> Caller {
        let mut caller = Caller { thread, name: [0; 16] };
        if thread == 0 {
            return caller;
        }
        let read_at = Instant::now();
        if let Some(known) = self.0.get(&thread).filter(|known| read_at - known.read_at < NAME_LIFE) {
            return known.caller;
        }
        let mut read = |comm: File| comm.read_at(&mut caller.name, 0).is_ok().then_some(comm);
        let comm = self.0.remove(&thread).and_then(|known| read(known.comm?));
        let comm = comm.or_else(|| read(File::open(format!("/proc/{thread}/comm")).ok()?));
        if self.0.len() >= MOST_KNOWN {
            self.0.clear();
        }
        self.0.insert(thread, Known { caller, comm, read_at });
        caller
    }
}
