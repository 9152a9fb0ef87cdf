//! The registers of a stopped x86-64 thread. On other processors every call fails.

use std::ffi::c_void;
use std::time::Duration;

use iced_x86::Register;
use nix::errno::Errno;

pub const IS_X86_64: bool = cfg!(target_arch = "x86_64");
const USER_CODE_64: u64 = 0x33;
/// Keeps a hardware breakpoint from firing again for the same instruction.
const RESUME_FLAG: u64 = 1 << 16;
/// Where the debug registers lie in the kernel's `struct user`.
const DEBUG_REGISTERS: usize = 848;
/// The kernel's ERESTARTNOHAND.
const RESTART: u64 = -514i64 as u64;

const WRITE: i64 = 1;
const CLOSE: i64 = 3;
const SENDTO: i64 = 44;
const RECVFROM: i64 = 45;
const EPOLL_WAIT: i64 = 232;
const EPOLL_PWAIT: i64 = 281;

/// The kernel's `user_regs_struct`.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C)]
pub struct Registers {
    r15: u64,
    pub r14: u64,
    r13: u64,
    r12: u64,
    pub rbp: u64,
    pub rbx: u64,
    r11: u64,
    r10: u64,
    r9: u64,
    r8: u64,
    pub rax: u64,
    rcx: u64,
    rdx: u64,
    pub rsi: u64,
    pub rdi: u64,
    /// The system call under way, or -1.
    pub call: i64,
    pub rip: u64,
    cs: u64,
    flags: u64,
    pub rsp: u64,
    ss: u64,
    pub fs_base: u64,
    segments: [u64; 5],
}

impl Registers {
    pub const BREAKPOINTS: usize = 4;

    pub fn get(thread: i32) -> nix::Result<Self> {
        let mut registers = Self::default();
        registers.transfer(libc::PTRACE_GETREGSET, thread)?;
        if registers.cs == USER_CODE_64 { Ok(registers) } else { Err(Errno::ENOTSUP) }
    }

    pub fn set(mut self, thread: i32) -> nix::Result<()> {
        self.transfer(libc::PTRACE_SETREGSET, thread)
    }

    fn transfer(&mut self, request: Request, thread: i32) -> nix::Result<()> {
        let mut area = libc::iovec { iov_base: (&raw mut *self).cast(), iov_len: size_of::<Self>() };
        // SAFETY: the kernel touches no more than the area, for which all bytes are valid.
        unsafe { on_x86_64(request, thread, libc::NT_PRSTATUS as usize, (&raw mut area).cast()) }
    }

    /// Stops the thread each time it is about to run the instruction at one of these addresses.
    pub fn set_breakpoints(thread: i32, addresses: &[u64]) -> nix::Result<()> {
        // SAFETY: the data is a value, and no pointer into this process.
        let set = |register: usize, value: u64| unsafe {
            on_x86_64(libc::PTRACE_POKEUSER, thread, DEBUG_REGISTERS + register * 8, value as *mut c_void)
        };
        addresses.iter().enumerate().try_for_each(|(register, address)| set(register, *address))?;
        set(7, (0..addresses.len()).map(|register| 1 << (2 * register)).sum())
    }

    /// Steps back over the `int3` that stopped the thread.
    pub fn rewound(self) -> Self {
        Self { rip: self.rip - 1, flags: self.flags | RESUME_FLAG, ..self }
    }

    fn is_interrupted(&self) -> bool {
        self.call >= 0 && self.call != CLOSE && self.rax as i64 == -i64::from(libc::EINTR)
    }

    /// Whether it was stopped on its way out of a call that failed with EINTR, or moved only some of its bytes.
    pub fn is_cut_short(&self) -> bool {
        let moves_all = matches!(self.call, WRITE | SENDTO)
            || (self.call == RECVFROM && self.r10 == libc::MSG_WAITALL as u64);
        self.is_interrupted() || (moves_all && (1..self.rdx).contains(&self.rax))
    }

    /// Has a call that failed with EINTR start again, unless a signal handler runs.
    pub fn restarted(self) -> Self {
        if self.is_interrupted() { Self { rax: RESTART, ..self } } else { self }
    }

    /// The same for what is left of a call that was cut short, of its bytes or of its time. `None` if that is all of it.
    pub fn rest_of_call(self, waited: Duration) -> Option<Self> {
        if !self.is_interrupted() {
            return Some(Self { rax: RESTART, rsi: self.rsi + self.rax, rdx: self.rdx - self.rax, ..self });
        }
        let millis =
            u64::try_from(self.r10 as i32).ok().filter(|_| matches!(self.call, EPOLL_WAIT | EPOLL_PWAIT))?;
        Some(Self { r10: millis.saturating_sub(waited.as_millis() as u64), ..self.restarted() })
    }

    /// With the result of the whole call, given the registers at the end of its rest.
    pub fn finished_by(self, rest: Self) -> Self {
        Self {
            rax: if self.is_interrupted() { rest.rax } else { self.rax + (rest.rax as i64).max(0) as u64 },
            ..self
        }
    }

    /// Whether it was stopped in a system call that had not ended.
    pub fn will_restart(&self) -> bool {
        self.call >= 0 && (512..=516).contains(&(self.rax as i64).wrapping_neg())
    }

    /// Of a general register, in full.
    pub(super) fn value(&self, register: Register) -> Option<u64> {
        let Self { rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15, .. } = *self;
        let general = [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15];
        match register {
            Register::FS => Some(self.fs_base),
            _ if register.is_segment_register() => Some(0),
            _ => register.is_gpr().then(|| general[register.full_register().number()]),
        }
    }
}

#[cfg(target_env = "gnu")]
pub type Request = libc::c_uint;
#[cfg(not(target_env = "gnu"))]
pub type Request = libc::c_int;

/// # Safety
/// `data` must be what `request` expects.
unsafe fn on_x86_64(request: Request, thread: i32, address: usize, data: *mut c_void) -> nix::Result<()> {
    if !IS_X86_64 {
        return Err(Errno::ENOTSUP);
    }
    // SAFETY: the caller's.
    Errno::result(unsafe { libc::ptrace(request, thread, address, data) }).map(drop)
}
