//! Programs behave under the tracer as they do without it.

use nix::sys::signal::Signal;
use procfs::process::Process;

use crate::support::{Lab, eventually};

fn passes(lab: &Lab, command: &str) {
    lab.sh(&format!("nmz run --runs 12 --timeout 20s -- {command}")).succeeds();
    lab.sh(&format!("nmz-proc run --policy pct -- {command}")).succeeds();
}

#[test]
fn threads_and_processes_have_the_same_names_in_every_run() {
    let lab = Lab::new();
    let source = "void *leaf(void *_) { return 0; }
        void *branch(void *_) { pthread_t t; pthread_create(&t, 0, leaf, 0); pthread_join(t, 0); return 0; }
        int main(void) { pthread_t t[2]; for (int i = 0; i < 2; i++) pthread_create(t + i, 0, branch, 0);
            for (int i = 0; i < 2; i++) pthread_join(t[i], 0); }";
    lab.compile("tree", "", source);
    for _ in 0..5 {
        let log =
            lab.sh("NMZ_LOG=debug nmz-proc run --policy dumb -- sh -c './tree; ./tree; true'").succeeds().err;
        let mut names: Vec<_> =
            log.lines().filter_map(|line| line.split(" exit ").nth(1)?.split(' ').next()).collect();
        names.sort();
        let expected =
            "sh tree tree#2 tree#2.1 tree#2.1.1 tree#2.2 tree#2.2.1 tree.1 tree.1.1 tree.2 tree.2.1";
        assert_eq!(names.join(" ").replace("dash", "sh"), expected);
    }
}

#[test]
fn threads_that_spin_on_each_other_finish_and_leave_a_core_free() {
    let lab = Lab::new();
    let source = "atomic_int turn; cpu_set_t all;
        void *play(void *me) {
            for (int round = 0; round < 20; round++) {
                while (turn % 3 != (long)me);
                cpu_set_t mine; int policy = sched_getscheduler(0) & 255; sched_getaffinity(0, sizeof mine, &mine);
                if (policy == SCHED_FIFO && (sched_getscheduler(0) & 255) == SCHED_FIFO && CPU_EQUAL(&mine, &all)) exit(3);
                turn++;
            }
            return 0;
        }
        int main(void) { sched_getaffinity(0, sizeof all, &all); pthread_t t[3];
            for (long i = 0; i < 3; i++) pthread_create(t + i, 0, play, (void *)i);
            for (int i = 0; i < 3; i++) pthread_join(t[i], 0); }";
    lab.compile("spin", "", source);
    passes(&lab, "./spin");
}

#[test]
fn signals_arrive_and_ignored_ones_interrupt_nothing() {
    let lab = Lab::new();
    let source = "volatile int caught; void note(int signal) { caught += signal; }
        int main(void) {
            signal(SIGTRAP, note); signal(SIGRTMIN + 3, note);
            raise(SIGTRAP); raise(SIGRTMIN + 3); asm(\"int3\");
            if (!fork()) _exit(usleep(5000));
            struct epoll_event event;
            return epoll_wait(epoll_create(1), &event, 1, 30) != 0 || caught != 2 * SIGTRAP + SIGRTMIN + 3;
        }";
    lab.compile("signals", "", source);
    passes(&lab, "./signals");
}

#[test]
fn calls_that_only_tracing_interrupts_end_as_they_would() {
    let lab = Lab::new();
    let source = "char bytes[4 << 20];
        int main(void) {
            int pipes[2], parent = getpid(), pester, total = 0;
            if (!(pester = fork())) for (;;) { kill(parent, SIGWINCH); usleep(500); }
            pipe(pipes);
            if (!fork()) { close(pipes[1]); for (int n; (n = read(pipes[0], bytes, 1 << 16)) > 0; total += n) usleep(200); _exit(total != sizeof bytes); }
            struct epoll_event event; int status;
            if (epoll_wait(epoll_create(1), &event, 1, 20) != 0) return 1;
            if (write(pipes[1], bytes, sizeof bytes) != sizeof bytes) return 2;
            close(pipes[1]); wait(&status); kill(pester, SIGKILL);
            return status ? 3 : 0;
        }";
    lab.compile("calls", "", source);
    passes(&lab, "./calls");
}

#[test]
fn a_program_that_handles_sigtrap_keeps_its_handler() {
    let lab = Lab::new();
    let source = "atomic_int shared; void note(int _) {}
        void *work(void *_) { sigset_t all; sigfillset(&all); pthread_sigmask(SIG_BLOCK, &all, 0); shared++; return 0; }
        int main(void) { signal(SIGTRAP, note); pthread_t t; pthread_create(&t, 0, work, 0); shared++; pthread_join(t, 0); raise(SIGTRAP); }";
    lab.compile("trap", "", source);
    lab.sh("nmz run --runs 30 -- ./trap").succeeds().says("handles SIGTRAP");
}

#[test]
fn job_control_and_an_exec_from_a_thread_work() {
    let lab = Lab::new();
    let source = "void *leave(void *_) { execlp(\"sh\", \"sh\", \"-c\", \"exit 7\", NULL); return 0; }
        int main(void) {
            int child = fork(), stopped, ended;
            if (!child) { pthread_t t; raise(SIGSTOP); pthread_create(&t, 0, leave, 0); for (;;) pause(); }
            waitpid(child, &stopped, WUNTRACED); usleep(5000);
            if (!WIFSTOPPED(stopped) || waitpid(child, &ended, WNOHANG)) return 1;
            kill(child, SIGCONT); waitpid(child, &ended, 0);
            return WEXITSTATUS(ended) != 7;
        }";
    lab.compile("jobs", "", source);
    passes(&lab, "./jobs");
}

#[test]
fn sanitizers_and_debuggers_work() {
    let lab = Lab::new();
    for sanitizer in ["address", "address -static-libasan", "thread", "undefined"] {
        lab.sh(&format!("cc -pthread -DFIXED -fsanitize={sanitizer} -o ledger $EXAMPLES/zoo/ledger.c"))
            .succeeds();
        // Older sanitizers cannot cope with the address randomisation of newer kernels.
        passes(&lab, "setarch -R ./ledger");
    }
    lab.compile(
        "leak",
        "-fsanitize=address",
        "int main(void) { for (int i = 0; i < 9; i++) *(char *)malloc(9) = 0; }",
    );
    lab.sh("nmz-proc run -- setarch -R ./leak").exits(1).says("detected memory leaks");

    lab.compile("traceme", "", "int main(void) { int status; if (!fork()) _exit(ptrace(PTRACE_TRACEME, 0, 0, 0)); wait(&status); return status != 0; }");
    passes(&lab, "./traceme");
    passes(&lab, "strace -f -o /dev/null $ZOO/ledger-fixed");
}

#[test]
fn a_jvm_and_its_signals_work() {
    let lab = Lab::new();
    lab.sh("nmz run --runs 4 -- java -Xshare:off -XX:+UseSerialGC -version").succeeds();
}

#[test]
fn attach_holds_at_a_place_and_takes_all_back_even_after_kill_9() {
    let lab = Lab::new();
    let source = "void step(void) {}
        void *walk(void *_) { struct epoll_event e; int poll = epoll_create(1); for (;;) { step(); if (epoll_wait(poll, &e, 1, 1)) exit(1); } }
        int main(void) { pthread_t t; pthread_create(&t, 0, walk, 0); puts(\"up\"); fflush(stdout); getchar(); pause(); }";
    lab.compile("walker", "", source);
    lab.rules(&[
        "when = { op = 'reach', target = 'step', nth = 3 }; do = { shell = 'echo third' }",
        "when = { op = 'reach', target = 'step' }; do = { hold = '5ms' }",
    ]);
    let target = lab.start("nice -n 3 ./walker").once_it_says("up");
    let state = || -> Vec<_> {
        let describe = |task: procfs::process::Task| {
            let (stat, status) = (task.stat().unwrap(), task.status().unwrap());
            (stat.policy, stat.nice, status.cpus_allowed, status.tracerpid)
        };
        Process::new(target.pid()).unwrap().tasks().unwrap().flatten().map(describe).collect()
    };
    let own = state();
    for signal in [Signal::SIGINT, Signal::SIGKILL].repeat(5) {
        let attach = format!("nmz-proc attach --policy pct --rules rules.toml {}", target.pid());
        let inspector = lab.start(&attach).once_it_says("third");
        assert!(
            state().iter().all(|(policy, .., tracer)| *tracer != 0 && *policy != Some(0)),
            "{:?}",
            state()
        );
        inspector.stop(signal);
        assert_eq!(state(), own);
        // A breakpoint that was left would kill it at its next step.
        let switches = || {
            Process::new(target.pid())
                .unwrap()
                .tasks()
                .unwrap()
                .last()
                .unwrap()
                .unwrap()
                .schedstat()
                .unwrap()
                .pcount
        };
        let before = switches();
        eventually("it walks on", || switches() > before + 5);
    }
}

#[test]
fn without_a_permission_it_does_what_it_can_and_says_so() {
    let lab = Lab::new();
    let hunt =
        "setpriv --bounding-set -sys_nice prlimit --rtprio=0 nmz run --seed 1 -j 1 --runs 300 -- $ZOO/ledger";
    lab.sh(hunt).exits(1).says("without CAP_SYS_NICE");
    // A process has only one tracer.
    lab.sh("strace -f -o /dev/null nmz run --runs 3 -- $ZOO/ledger-fixed")
        .succeeds()
        .says("cannot trace threads");
}
