//! The priority of the receiving thread, which shares its cores with the program.
//!
//! Among small messages it must go first, or each receiver that a verdict wakes takes its core while
//! all other packets wait. In a bulk transfer the program's copying is the bottleneck, and TCP's window
//! lets packets wait, so there it steps back.

const AMONG_MESSAGES: i32 = -20;
const IN_BULK: i32 = 5;
/// A transfer is bulk if this many packets in a row average this many bytes.
const PACKETS: usize = 64;
const BULK: usize = 16 << 10;

pub struct Priority {
    /// `None` without CAP_SYS_NICE, for then a step back could not be undone.
    nice: Option<i32>,
    packets: usize,
    bytes: usize,
}

impl Priority {
    /// Of the calling thread.
    pub fn take_over() -> Self {
        Self { nice: set_nice(AMONG_MESSAGES), packets: 0, bytes: 0 }
    }

    pub fn count(&mut self, length: usize) {
        (self.packets, self.bytes) = (self.packets + 1, self.bytes + length);
        if self.packets == PACKETS {
            let wanted = if self.bytes >= PACKETS * BULK { IN_BULK } else { AMONG_MESSAGES };
            let nice = self.nice.and_then(|nice| if nice == wanted { Some(nice) } else { set_nice(wanted) });
            *self = Self { nice, packets: 0, bytes: 0 };
        }
    }
}

fn set_nice(nice: i32) -> Option<i32> {
    // SAFETY: plain values only. On Linux it applies to the calling thread.
    (unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, nice) } == 0).then_some(nice)
}
