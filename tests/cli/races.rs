//! The search for races between threads, and the rules that it proposes.

use crate::support::{Ended, Lab};

/// Two threads each add one, the second only once the first has begun. `ADD` is the addition.
const COUNTER: &str = "int total; sem_t begun;
    __attribute__((noinline)) void add(void) {
        ADD;
    }
    void *first(void *_) { sem_post(&begun); add(); return 0; }
    int main(void) {
        pthread_t thread; pthread_create(&thread, 0, first, 0);
        sem_wait(&begun); usleep(20000); add();
        pthread_join(thread, 0); return 2 - total;
    }";

/// Now and then a race shows with no hold at a place, and then the report names none.
fn hunt(lab: &Lab, arguments: &str) -> Ended {
    let attempt =
        |seed| lab.sh(&format!("rm -rf .nmz; nmz run --seed {seed} --runs 500 -j 1 {arguments}")).exits(1);
    (1..=4)
        .map(attempt)
        .find(|ended| ended.out.contains("arrival at"))
        .expect("no hold at a place made it fail")
}

fn replay(lab: &Lab, workload: &str, rules: &[&str]) -> Ended {
    lab.rules(rules);
    lab.write("nmz.toml", &format!("timeout = '20s'\nworkload = '{workload}'\n{}", lab.read("rules.toml")));
    lab.sh("nmz replay nmz.toml")
}

#[test]
fn races_are_found_in_each_language_and_named_by_their_source() {
    let lab = Lab::new();
    let places = [
        ("ledger", "post (ledger.c:"),
        ("listener", "(listener.cpp:"),
        ("stock", "(stock.rs:"),
        ("gather", "(gather.go:"),
    ];
    for (program, place) in places {
        hunt(&lab, &format!("-- $ZOO/{program}")).says(place);
        lab.sh(&format!("nmz run --runs 30 -- $ZOO/{program}-fixed")).succeeds();
    }
}

#[test]
fn races_are_found_stripped_static_in_libraries_and_across_processes() {
    let lab = Lab::new();
    for (program, place) in [
        ("routes", "routes+0x"),
        ("upload", "upload+0x"),
        ("intern", "libintern.so+0x"),
        ("seats", "seats+0x"),
    ] {
        hunt(&lab, &format!("-- sh -c \"true; $ZOO/{program} || exit 9\"")).says(place).says("exited 9");
    }
}

#[test]
fn a_found_race_replays_from_its_file() {
    let lab = Lab::new();
    hunt(&lab, "-- $ZOO/ledger");
    let replayed = lab.sh("nmz replay --json --runs 20 .nmz/runs/*/failure.toml").exits(1).json();
    assert!(replayed["failed"].as_u64().unwrap() >= 15, "{replayed}");
}

#[test]
fn pct_alone_finds_a_lost_update() {
    hunt(&Lab::new(), "--policy pct -- $ZOO/ledger").says("behind all others");
}

#[test]
fn races_are_found_under_cargo_test_and_go_test() {
    let lab = Lab::new();
    lab.sh("mkdir src && printf '[package]\\nname = \"stock\"\\nedition = \"2021\"\\n' >Cargo.toml \
        && { cat $EXAMPLES/zoo/stock.rs; echo '#[test] fn orders() { main() }'; } >src/main.rs \
        && CARGO_TARGET_DIR=built cargo test --offline --no-run")
        .succeeds();
    hunt(&lab, "-- env CARGO_TARGET_DIR=built cargo test --offline").says("(main.rs:");

    lab.write("gather_test.go", "package main\nimport \"testing\"\nfunc TestGather(*testing.T) { main() }");
    lab.sh("cp $EXAMPLES/zoo/gather.go . && go mod init gather && go test -run none").succeeds();
    hunt(&lab, "-- go test -count=1 -vet=off").says("(gather.go:");
}

#[test]
fn a_library_that_is_loaded_later_is_searched() {
    let lab = Lab::new();
    lab.compile(
        "plugin.so",
        "-shared -fPIC",
        "int total; int add(void) { int seen = total; return total = seen + 1; }",
    );
    let host = "void *call(void *_) { return (void *)(long)((int (*)(void))dlsym(dlopen(\"./plugin.so\", RTLD_NOW), \"add\"))(); }
        int main(void) { pthread_t t; void *a; pthread_create(&t, 0, call, 0); usleep(5000); void *b = call(0); pthread_join(t, &a); return a == b; }";
    lab.compile("host", "", host);
    hunt(&lab, "-- ./host").says("plugin.so+0x");
}

#[test]
fn two_programs_race_for_a_lock_file() {
    let lab = Lab::new();
    lab.compile("elect", "", "int main(int _, char **name) { if (access(name[1], F_OK)) { fopen(name[1], \"w\"); puts(\"won\"); } }");
    lab.write("vote", "[ $(./elect $TMPDIR/lock & sleep 0.01; ./elect $TMPDIR/lock; wait) = won ]");
    hunt(&lab, "--only proc -- sh vote").says("main (elect.c:1)");
}

#[test]
fn places_are_found_as_people_name_them_and_a_wrong_one_is_reported() {
    let lab = Lab::new();
    let count = |program: &str, place: &str| {
        let rule = format!("when = {{ op = 'reach', target = '{place}', nth = 1 }}; do = {{ hold = '1ms' }}");
        replay(&lab, &format!("$ZOO/{program} || true"), &[&rule]).succeeds()
    };
    let places = [
        ("transfer-fixed", "main"),
        ("transfer", "transfer.cpp:15"),
        ("stock", "Shelf::reserve"),
        ("shutdown", "Close"),
        ("shutdown", "conn.Close"),
        ("registry", "registry.go:26"),
    ];
    for (program, place) in places {
        let rule = format!("when = {{ op = 'reach', target = '{place}' }}; do = 'nothing'");
        let ended = replay(&lab, &format!("$ZOO/{program} || true"), &[&rule]);
        assert!(ended.code < 2 && !(ended.out + &ended.err).contains("never fired"), "{place}");
    }
    count("ledger-fixed", "psot").says("no program has a function `psot`");
    count("ledger-fixed", "ledger.c:999").says("no program has code at `ledger.c:999`");
}

#[test]
fn a_hold_splits_an_unlocked_addition_but_not_a_locked_one() {
    let lab = Lab::new();
    let hold = "when = { op = 'reach', target = 'counter.c:3', caller = 'counter.1' }; do = { hold = '1m' }; until = { op = 'idle' }";
    for (add, code) in [(r#"asm("incl %0" : "+m"(total))"#, 1), (r#"asm("lock incl %0" : "+m"(total))"#, 0)] {
        lab.compile("counter", "-O2 -fcf-protection=none", &COUNTER.replace("ADD", add));
        replay(&lab, "./counter", &[hold]).exits(code).says("held 1");
    }
}

#[test]
fn a_thread_is_held_on_its_nth_arrival_until_another_arrives_or_writes() {
    let lab = Lab::new();
    let source = "void say(int digit) { printf(\"%d\", digit); }
        void note(void) { chdir(getenv(\"TMPDIR\")); fclose(fopen(\"note\", \"w\")); }
        sem_t twice;
        void *count(void *_) { say(1); say(2); sem_post(&twice); say(3); return 0; }
        int main(void) {
            FILE *out = freopen(\"order\", \"w\", stdout);
            pthread_t t; pthread_create(&t, 0, count, 0); sem_wait(&twice); usleep(20000);
            say(0); note(); pthread_join(t, 0);
        }";
    lab.compile("steps", "", source);
    for until in ["op = 'reach', target = 'note'", "op = 'create', path = 'note'"] {
        let rule = format!(
            "when = {{ op = 'reach', target = 'say', caller = 'steps.1', nth = 3 }}; do = {{ hold = '1m' }}; until = {{ {until} }}"
        );
        replay(&lab, "./steps", &[&rule]).succeeds().says("held 1");
        assert_eq!(lab.read("order"), "1203");
    }
}

#[test]
fn a_place_from_another_build_does_no_harm() {
    let lab = Lab::new();
    let rules = (0x1180..0x1184).map(|address| {
        format!("when = {{ op = 'reach', target = 'ledger-fixed+{address:#x}' }}; do = {{ hold = '1ms' }}")
    });
    let rules: Vec<String> = rules.collect();
    replay(&lab, "$ZOO/ledger-fixed", &Vec::from_iter(rules.iter().map(String::as_str)))
        .succeeds()
        .says("never fired");
    replay(&lab, "true", &["when = { op = 'reach' }; do = 'demote'"]).exits(2).says("needs a place");
}

#[test]
fn an_interpreter_is_stalled() {
    let lab = Lab::new();
    let script = "import time\ngap, last = 0, time.time()\nwhile gap < 0.3: now = time.time(); gap, last = now - last, now";
    lab.write("gap.py", script);
    let stall = "when = { op = 'tick', caller = 'python3*', after = '200ms' }; do = { hold = '300ms' }";
    replay(&lab, "exec /usr/bin/python3 gap.py", &[stall]).succeeds();
}

#[test]
fn a_deadlock_is_reported_at_once_with_where_each_thread_waits() {
    let lab = Lab::new();
    let found = lab
        .sh("nmz run --seed 1 -j 1 --timeout 10m -- sh -c '$ZOO/transfer; true'")
        .exits(1)
        .says("workload deadlocked");
    found
        .says("transfer.1, transfer.2 wait in std::lock_guard")
        .says("at Account::transfer(Account&, long) (transfer.cpp:16)")
        .says("transfer waits in std::thread::join() at main");

    lab.write(
        "stuck_test.go",
        "package stuck\nimport \"testing\"\nfunc TestStuck(*testing.T) { <-make(chan int) }",
    );
    lab.sh("go mod init stuck && go test -c").succeeds();
    replay(&lab, "./stuck.test -test.timeout 10m", &[]).exits(1).says("all goroutines of stuck.test wait");
    lab.sh("grep stuck_test.go:3 .nmz/runs/*/workload.log").succeeds();
}

#[test]
fn a_wait_that_time_or_a_signal_ends_is_no_deadlock() {
    let lab = Lab::new();
    let wakers = [
        "ualarm(300000, 0)",
        "timer_t t; timer_create(CLOCK_MONOTONIC, 0, &t); timer_settime(t, 0, &(struct itimerspec){{0}, {0, 300000000}}, 0)",
        "if (!fork()) { usleep(300000); kill(getppid(), SIGALRM); _exit(0); }",
        "struct timespec t; clock_gettime(CLOCK_REALTIME, &t); t.tv_sec++; sem_timedwait(&s, &t); wake(0)",
    ];
    for waker in wakers {
        let source = format!(
            "sem_t s; void wake(int _) {{ sem_post(&s); }} int main(void) {{ signal(SIGALRM, wake); {waker}; while (sem_wait(&s)); }}"
        );
        lab.compile("waiter", "", &source);
        replay(&lab, "./waiter", &[]).succeeds();
    }
}

#[test]
fn what_a_workload_leaves_waiting_or_waits_for_outside_is_no_deadlock() {
    let lab = Lab::new();
    lab.compile("leftover", "", "sem_t s; int main(void) { if (!fork()) sem_wait(&s); usleep(4300 + getenv(\"NMZ_SEED\")[2] % 10 * 80); }");
    lab.sh("nmz run --runs 300 --policy dumb --only proc -- ./leftover").succeeds();

    let source = "int main(int count, char **_) { sem_t *s = sem_open(\"gate\", 0100, 0600, 0); if (count > 1) return sem_post(s); return sem_wait(s); }";
    lab.compile("gate", "", source);
    let open_later = "until [ -e /dev/shm/sem.gate ]; do sleep 0.01; done; sleep 0.3; ./gate open";
    lab.sh(&format!("mount -t tmpfs none /dev/shm; ({open_later}) & nmz run --runs 1 -- ./gate")).succeeds();
}

#[test]
fn a_failure_file_of_format_3_still_replays() {
    let replay =
        concat!("nmz replay --store .nmz ", env!("CARGO_MANIFEST_DIR"), "/tests/data/failure-format-3.toml");
    Lab::new()
        .sh(replay)
        .exits(1)
        .says("exited 5")
        .says("hold the 1st start in thread *.1 until no other thread can go on");
}
