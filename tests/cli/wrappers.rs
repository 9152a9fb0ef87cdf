//! What `nmz-fs run`, `nmz-net run` and `nmz-proc run` have in common.

use nix::sys::signal::Signal;

use crate::support::{Lab, NOBODY, RESERVING};

const WRAPPERS: [&str; 3] = ["nmz-fs run --dir .", "nmz-net run", "nmz-proc run"];

#[test]
fn streams_and_the_exit_status_are_passed_on() {
    let lab = Lab::new();
    for wrapper in WRAPPERS {
        let ended =
            lab.sh(&format!("echo in | {wrapper} --seed 9 -- sh -c 'cat; echo err >&2; exit 7'")).exits(7);
        assert_eq!(ended.out, "in\n");
        assert!(ended.err.starts_with("err\n") && ended.err.ends_with("; seed 9\n"), "{}", ended.err);
        lab.sh(&format!("{wrapper} -- sh -c 'kill -SEGV $$'")).exits(139);
        lab.sh(&format!("{wrapper} -- no-such-program")).exits(2).says("cannot run `no-such-program`");
    }
}

#[test]
fn signals_are_passed_on() {
    let lab = Lab::new();
    for wrapper in WRAPPERS {
        let script =
            "trap \"echo got\" USR1; trap \"exit 5\" TERM; sleep 600 & echo up; while :; do wait; done";
        let command = lab.start(&format!("{wrapper} -- sh -c '{script}'")).once_it_says("up");
        command.signal(Signal::SIGUSR1);
        command.once_it_says("got").stop(Signal::SIGTERM).exits(5);
    }
}

#[test]
fn the_command_inherits_nothing_of_the_inspector() {
    let lab = Lab::new();
    let probe = "sh -c 'ls /proc/$$/fd; ulimit -n; umask; exec grep SigBlk /proc/self/status'";
    let plain = lab.sh(&format!("ulimit -Sn 500; {probe}")).succeeds().out;
    for wrapper in WRAPPERS {
        assert_eq!(lab.sh(&format!("ulimit -Sn 500; {wrapper} -- {probe}")).succeeds().out, plain);
    }
}

#[test]
fn under_sudo_the_command_runs_as_the_invoking_user() {
    let lab = Lab::new();
    for wrapper in WRAPPERS {
        let ended = lab
            .sh(&format!("SUDO_UID={NOBODY} SUDO_GID={NOBODY} {wrapper} -- sh -c 'id -u; id -G'"))
            .succeeds();
        assert_eq!(ended.out, format!("{NOBODY}\n{NOBODY}\n"));
    }
}

#[test]
fn a_private_network_allows_users_what_the_machine_allows() {
    let lab = Lab::new();
    let setting = "/proc/sys/net/ipv4/ping_group_range";
    assert_eq!(
        lab.sh(&format!("echo 5 70 >{setting}; nmz-net run -- cat {setting}")).succeeds().out,
        "5\t70\n"
    );
}

#[test]
fn when_the_orchestrator_dies_what_it_held_is_released() {
    let lab = Lab::new();
    lab.rules(&["when = {}; do = { shell = 'echo holding' }"]);
    for command in ["nmz-fs run --dir . $O -- mkdir made", "nmz-net run $O -- ping -c 1 -W 600 127.0.0.1"] {
        let server = lab.start("nmz serve --delay 1h --rules rules.toml").once_it_says("listening");
        let client = lab.start(&command.replace("$O", "--orchestrator nmz.sock"));
        server.once_it_says("holding").stop(Signal::SIGKILL);
        client.wait().succeeds().says("is gone: released 1 held event");
    }
    assert!(lab.path("made").is_dir());
}

#[test]
fn doctor_tells_what_works_from_what_does_not() {
    let _turn = RESERVING.lock();
    let lab = Lab::new();
    assert!(lab.sh("nmz doctor").succeeds().out.lines().all(|line| line.starts_with("ok")));
    lab.sh("setpriv --bounding-set -sys_nice nmz doctor")
        .exits(1)
        .says("ok       files")
        .says("--cap-add SYS_NICE");
    lab.sh("mount -t tmpfs none /dev && nmz doctor").exits(1).says("--device /dev/fuse");
}
