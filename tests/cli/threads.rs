use std::fs;

use nix::sched::sched_getaffinity;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use procfs::process::Process;

use crate::support::{Lab, RESERVING, Running, children, eventually};

/// Policy and nice value.
type Scheduling = (i32, i64);

fn scheduling(thread: i32) -> Scheduling {
    let stat = Process::new(thread).unwrap().stat().unwrap();
    (stat.policy.unwrap() as i32, stat.nice)
}

fn cores(thread: i32) -> nix::sched::CpuSet {
    sched_getaffinity(Pid::from_raw(thread)).unwrap()
}

/// A shell at nice 3 that sleeps, and starts a child at each SIGUSR1. All end with the shell.
fn sleeper(lab: &Lab) -> Running {
    lab.write(
        "sleeper",
        "trap 'setpriv --pdeathsig KILL sleep 600 &' USR1\nkill -USR1 $$; echo up; while :; do wait; done",
    );
    lab.start("nice -n 3 sh sleeper").once_it_says("up")
}

fn family(root: &Running) -> Vec<i32> {
    [vec![root.pid()], children(root.pid())].concat()
}

#[test]
fn each_policy_takes_effect_and_is_undone_even_after_kill_9() {
    let _turn = RESERVING.lock();
    let policies =
        [("mild", libc::SCHED_BATCH), ("extreme", libc::SCHED_RR), ("dirichlet", libc::SCHED_DEADLINE)];
    for ((policy, class), signal) in
        policies.into_iter().flat_map(|pair| [(pair, Signal::SIGINT), (pair, Signal::SIGKILL)])
    {
        let lab = Lab::new();
        let target = sleeper(&lab);
        let own = (scheduling(target.pid()), cores(target.pid()));
        let inspector = lab
            .start(&format!("nmz-proc attach --policy {policy} {}", target.pid()))
            .once_it_says("attached");
        eventually(policy, || scheduling(target.pid()).0 == class);
        if class == libc::SCHED_RR {
            eventually("a core is spared", || cores(target.pid()) != own.1);
        }

        // This one is born with what nmz gave its parent.
        target.signal(Signal::SIGUSR1);
        eventually("a second child", || family(&target).len() == 3);
        eventually("it is found", || scheduling(family(&target)[2]).0 == class);

        let ended = inspector.stop(signal).says("rescheduled");
        assert!(!ended.err.contains("refused"), "{}", ended.err);
        for process in family(&target) {
            assert_eq!((scheduling(process), cores(process)), own, "{policy} after {signal}");
        }
    }
}

#[test]
fn dirichlet_gives_back_the_cpu_time_that_it_reserved() {
    let lab = Lab::new();
    lab.rules(&["when = { op = 'threads', nth = 12 }; do = { shell = 'echo enough' }"]);
    let read = "mount -t debugfs none /sys/kernel/debug && grep total_bw /sys/kernel/debug/sched/debug";
    let reserved = || lab.sh(&format!("unshare --mount sh -c '{read}'")).succeeds().out;
    let _turn = RESERVING.lock();
    let before = reserved();
    let target = sleeper(&lab);
    let attach = format!("nmz-proc attach --policy dirichlet --rules rules.toml {}", target.pid());
    lab.start(&attach).once_it_says("enough").stop(Signal::SIGINT).succeeds().says("rescheduled 1");
    eventually("nothing stays reserved", || reserved() == before);
}

#[test]
fn a_change_that_the_program_makes_meanwhile_is_kept() {
    let lab = Lab::new();
    lab.rules(&[
        "when = { op = 'threads', nth = 1 }; do = { schedule = 'mild' }",
        "when = { op = 'threads', nth = 3 }; do = { shell = 'echo back' }",
    ]);
    let target = sleeper(&lab);
    let attach = format!("nmz-proc attach --policy dumb --rules rules.toml {}", target.pid());
    let inspector = lab.start(&attach).once_it_says("back");
    lab.sh(&format!("renice 7 {}", target.pid())).succeeds();
    inspector.stop(Signal::SIGINT).succeeds();
    assert_eq!(scheduling(target.pid()), (libc::SCHED_OTHER, 7));
}

#[test]
fn all_threads_and_the_children_of_each_are_found() {
    let lab = Lab::new();
    // `nmz serve` has several threads, and a keeper of `nmz run` forks each run from a thread of its own.
    let server = lab.start("nmz serve").once_it_says("listening");
    let campaign = lab.start("nmz run -j 1 --only fs -- sh -c 'touch started; exec sleep 600'");
    eventually("the run has started", || lab.path("started").exists());

    let _inspectors = [&server, &campaign]
        .map(|target| lab.start(&format!("nmz-proc attach --policy mild {}", target.pid())));
    let threads: Vec<i32> =
        Process::new(server.pid()).unwrap().tasks().unwrap().map(|task| task.unwrap().tid).collect();
    assert!(threads.len() > 2);
    for thread in threads.into_iter().chain(children(campaign.pid()).into_iter().flat_map(children)) {
        eventually("it is rescheduled", || scheduling(thread).0 == libc::SCHED_BATCH);
    }
    campaign.stop(Signal::SIGTERM);
}

#[test]
fn a_command_and_its_orphans_are_rescheduled() {
    let lab = Lab::new();
    lab.write("orphan", "until chrt -p $$ | grep -q BATCH; do :; done; echo found");
    lab.sh("nmz-proc run -- sh -c '(sh orphan &) | cat'").succeeds().says("found").says("thread event");
}

#[test]
fn attach_ends_with_its_target_and_says_what_was_refused() {
    let lab = Lab::new();
    let target = sleeper(&lab);
    // With one core there is none to spare.
    let core = fs::read_to_string("/proc/self/status").unwrap();
    let core = core.split("Cpus_allowed_list:\t").nth(1).unwrap().split(['-', ',', '\n']).next().unwrap();
    let inspector =
        lab.start(&format!("taskset -c {core} nmz-proc attach --policy extreme {}", target.pid()));
    eventually("a first change", || {
        family(&target).into_iter().any(|process| scheduling(process).0 == libc::SCHED_BATCH)
    });
    assert!(family(&target).into_iter().all(|process| scheduling(process).0 != libc::SCHED_RR));
    drop(target);
    inspector.wait().succeeds().says("refused with EBUSY");
}
