//! What calls into libraries and the kernel do to shared state, going by their names and numbers.

use orchestrator_core::trace::Touch;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Callee {
    /// It touches what its first argument points to.
    First(Touch),
    /// The same for the second argument.
    Second(Touch),
    /// It changes what is mapped.
    Loader,
}

/// Each entry is a name, or with `*` the start of one.
const C_FUNCTIONS: &[(Option<Callee>, &str)] = &[
    (
        Some(Callee::First(Touch::Claim)),
        "pthread_mutex_lock pthread_mutex_trylock pthread_mutex_timedlock pthread_mutex_clocklock \
         pthread_rwlock_rdlock pthread_rwlock_wrlock pthread_rwlock_t* pthread_spin_lock pthread_spin_trylock \
         mtx_lock mtx_t* sem_wait sem_t* __cxa_guard_acquire pthread_once",
    ),
    (
        Some(Callee::First(Touch::Release)),
        "pthread_mutex_unlock pthread_rwlock_unlock pthread_spin_unlock mtx_unlock sem_post __cxa_guard_release",
    ),
    (Some(Callee::First(Touch::Swap)), "pthread_cond_* cnd_* _ZNSt18condition_variable* __atomic_*"),
    (
        Some(Callee::First(Touch::Join)),
        "pthread_join pthread_t* thrd_join _ZNSt6thread4joinEv wait waitpid waitid wait4 pthread_barrier_wait",
    ),
    (Some(Callee::First(Touch::Free)), "free realloc _Zdl* _Zda*"),
    (
        Some(Callee::First(Touch::Write)),
        "memcpy memmove memset strcpy strncpy strcat sprintf snprintf __mem*",
    ),
    (Some(Callee::First(Touch::Read)), "strlen strcmp strncmp strchr strdup memcmp bcmp atoi strtol"),
    (Some(Callee::Second(Touch::Join)), "syscall"),
    (
        Some(Callee::First(Touch::System)),
        "open* fopen* creat* close fclose fflush read write pread* pwrite* writev lseek* stat* fstat* lstat* access \
         faccessat unlink* remove rename* link* symlink* mkdir* rmdir ftruncate* flock lockf* fcntl* dup dup2 kill \
         pthread_kill connect accept* bind listen send* recv* shutdown shm_* msgsnd msgrcv semop",
    ),
    (Some(Callee::Loader), "dlopen dlmopen dlclose mmap* shmat"),
    (
        None,
        "malloc calloc posix_memalign _Znw* _Zna* __errno_location __tls_get_addr __stack_chk_fail __cxa_* \
         __asan_* __tsan_* __ubsan_* _Unwind_* pthread_attr_* pthread_self pthread_*specific clock_gettime sig* \
         munmap mprotect getenv __libc_start_main",
    ),
];

/// Go passes its first arguments in rax and rbx.
const GO_FUNCTIONS: &[(Option<Callee>, &str)] = &[
    (
        Some(Callee::First(Touch::Swap)),
        "runtime.chansend* runtime.closechan runtime.selectnb* sync.runtime_notifyList*",
    ),
    (Some(Callee::First(Touch::Join)), "runtime.chanrecv* runtime.selectgo sync.(*WaitGroup).Wait"),
    (Some(Callee::First(Touch::Write)), "runtime.memmove runtime.memclr*"),
    (Some(Callee::Second(Touch::Write)), "runtime.typedmemmove"),
    (Some(Callee::First(Touch::System)), "syscall.Syscall syscall.Syscall6"),
];

impl Callee {
    /// `None` if calling it is no place. An unknown function may change what it is given.
    pub fn in_library(name: &str) -> Option<Self> {
        look_up(C_FUNCTIONS, name).unwrap_or(Some(Self::First(Touch::Call)))
    }

    pub fn in_go(name: &str) -> Option<Self> {
        look_up(GO_FUNCTIONS, name).flatten()
    }

    /// For a `syscall` instruction, as static programs have them.
    pub fn in_kernel(number: u64) -> Option<Self> {
        // In order: read to lstat, lseek, pread to access, dup, sockets, kill, flock, truncate to symlink, *at.
        let is_noticeable =
            matches!(number, 0..=6 | 8 | 17..=21 | 32 | 33 | 42..=50 | 62 | 72 | 73 | 76..=88 | 257..=269);
        let waits = matches!(number, 61 | 202 | 247);
        (is_noticeable || waits).then_some(Self::First(if waits { Touch::Join } else { Touch::System }))
    }
}

fn look_up(table: &[(Option<Callee>, &str)], name: &str) -> Option<Option<Callee>> {
    // Go's own names have a star inside brackets.
    let fits = |entry: &str| match entry.split_once('*').filter(|_| !entry.contains('(')) {
        Some((start, end)) => name.starts_with(start) && name.ends_with(end),
        None => name == entry,
    };
    table.iter().find(|(_, entries)| entries.split_ascii_whitespace().any(fits)).map(|(callee, _)| *callee)
}
