use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::thread;

use nix::sys::signal::Signal;
use orchestrator_core::Dice;

use crate::support::{Lab, NOBODY, Running, children, eventually};

/// Shows `backing` at `mount`.
pub fn mount(lab: &Lab, options: &str) -> Running {
    lab.sh("mkdir -p backing mount").succeeds();
    lab.start(&format!("nmz-fs mount {options} backing mount")).once_it_says("mounted")
}

/// Does a random operation below `root`, and describes its result.
fn random_operation(root: &Path, dice: &mut Dice, open: &mut Vec<File>) -> String {
    let mut path = || root.join(["a", "b", "c", "a/x", "b/x", "a/x/y"][dice.below(6) as usize]);
    let (one, other) = (path(), path());
    let (number, choice) = (dice.below(9000), dice.below(16));
    let file = open.get(number as usize % open.len().max(1));
    let describe = |meta: fs::Metadata| {
        format!("{:o} {:?}", meta.mode(), (!meta.is_dir()).then(|| (meta.len(), meta.nlink())))
    };
    let done = |()| String::new();
    let result = match (choice, file) {
        (0 | 1, _) => {
            let flags = [0, libc::O_APPEND, libc::O_TRUNC, libc::O_EXCL, libc::O_SYNC][number as usize % 5];
            let opened = File::options().read(true).write(true).custom_flags(libc::O_CREAT | flags).open(one);
            opened.map(|file| open.push(file)).map(done)
        }
        (2, _) => fs::create_dir(one).map(done),
        (3, _) => fs::remove_file(one).map(done),
        (4, _) => fs::remove_dir(one).map(done),
        (5, _) => fs::rename(one, other).map(done),
        (6, _) => fs::hard_link(one, other).map(done),
        (7, _) => std::os::unix::fs::symlink("c", one).map(done),
        (8, _) => fs::symlink_metadata(one).map(describe),
        (9, _) => fs::set_permissions(one, PermissionsExt::from_mode(number as u32 % 0o1000)).map(done),
        (10, _) => fs::read_dir(one).map(|entries| {
            let names: std::collections::BTreeSet<_> =
                entries.map(|entry| entry.unwrap().file_name()).collect();
            format!("{names:?}")
        }),
        (11, Some(file)) => file.write_all_at(&vec![number as u8; number as usize], number * 3).map(done),
        (12, Some(file)) => file.set_len(number).map(done),
        (13, Some(file)) => file.metadata().map(describe),
        (14, Some(file)) => {
            let mut data = vec![0; 5000];
            file.read_at(&mut data, number).map(|length| format!("{:?}", &data[..length]))
        }
        _ => fs::read(one).map(|data| format!("{data:?}")),
    };
    if open.len() > 5 {
        open.remove(0);
    }
    format!("{choice}: {:?}", result.map_err(|error| error.raw_os_error()))
}

#[test]
fn random_operations_give_the_same_results_as_on_a_plain_folder() {
    // The second makes every operation take the path of a held one.
    for (options, seeds) in [("--policy dumb", 0..8), ("--delay 1us", 8..12)] {
        let lab = Lab::new();
        let _mount = mount(&lab, options);
        for seed in seeds {
            let [plain, inspected] = ["plain", "mount/"].map(|prefix| {
                let (root, mut dice, mut open) =
                    (lab.path(&format!("{prefix}{seed}")), Dice::new(seed), Vec::new());
                fs::create_dir(&root).unwrap();
                (0..600).map(|_| random_operation(&root, &mut dice, &mut open)).collect::<Vec<_>>()
            });
            for (step, (plain, inspected)) in plain.iter().zip(&inspected).enumerate() {
                assert_eq!(plain, inspected, "seed {seed}, step {step}");
            }
        }
    }
}

#[test]
fn a_populated_folder_is_inspected_in_place_even_as_the_working_directory() {
    let lab = Lab::new();
    lab.sh("mkdir data && cd data && echo old >a && nmz-fs run --dir . -- sh -c 'cat a >b; echo new >>b; stat -fc %T .'")
        .succeeds()
        .says("fuse")
        .says("file operations; held");
    assert_eq!(lab.read("data/b"), "old\nnew\n");
}

#[test]
fn users_keep_their_permissions_ownership_and_umask() {
    let lab = Lab::new();
    let _mount = mount(&lab, "--policy dumb");
    lab.sh("cd backing && chgrp 77 . && chmod 775 . && echo x >secret && chmod 600 secret && touch suid && chmod 4777 suid")
        .succeeds();
    let as_nobody = |script| {
        lab.sh(&format!("setpriv --reuid {NOBODY} --regid {NOBODY} --groups 77 sh -c 'cd mount; {script}'"))
    };
    as_nobody("cat secret").exits(1).says("Permission denied");
    as_nobody("umask 002; touch file; mkdir folder; ln -s file link; mkfifo fifo; echo x >>suid").succeeds();
    for (name, mode) in [("file", 0o664), ("folder", 0o775), ("link", 0o777), ("fifo", 0o664)] {
        let meta = fs::symlink_metadata(lab.path("backing").join(name)).unwrap();
        assert_eq!((meta.uid(), meta.gid(), meta.mode() & 0o7777), (NOBODY, NOBODY, mode), "{name}");
    }
    assert_eq!(fs::metadata(lab.path("backing/suid")).unwrap().mode() & 0o7777, 0o777);
}

#[test]
fn what_databases_do_works() {
    let lab = Lab::new();
    let _mount = mount(&lab, "--policy dumb");
    let script = "set -e; cd mount
        sqlite3 db 'PRAGMA journal_mode=WAL; PRAGMA mmap_size=1000000; CREATE TABLE t(x)' >/dev/null
        for writer in 1 2 3; do seq 30 | sed 's/.*/INSERT INTO t VALUES (&);/' | sqlite3 -cmd '.timeout 60000' db & done; wait
        sqlite3 db 'SELECT count(*) FROM t; PRAGMA integrity_check'
        dd if=/dev/zero of=direct bs=4096 count=2 oflag=direct,dsync status=none; sync . direct
        fallocate -l 1M direct; stat -c %s direct
        touch -d @-5.25 direct; ln -s direct link; touch -hd @7 link; stat -c %.2Y ../backing/direct link
        cp /bin/echo .; ./echo executed
        mkdir many; (cd many; seq 3000 | xargs touch; ls | wc -l); rm -r many";
    assert_eq!(lab.sh(script).succeeds().out, "90\nok\n1048576\n-5.25\n7.00\nexecuted\n3000\n");

    let mut unnamed =
        File::options().read(true).write(true).custom_flags(libc::O_TMPFILE).open(lab.path("mount")).unwrap();
    unnamed.write_all(b"abc").unwrap();
    assert_eq!(unnamed.metadata().map(|meta| (meta.len(), meta.nlink())).unwrap(), (3, 0));
}

#[test]
fn a_failed_write_returns_eio_and_changes_nothing() {
    let lab = Lab::new();
    lab.rules(&[
        "when = { op = 'write', path = 'new/log', nth = 2 }; do = 'io-error'",
        "when = { op = 'rmdir' }; do = 'io-error'",
    ]);
    let inspector = mount(&lab, "--policy dumb --rules rules.toml");
    fs::create_dir(lab.path("mount/old")).unwrap();
    let mut file = File::create(lab.path("mount/old/log")).unwrap();
    fs::rename(lab.path("mount/old"), lab.path("mount/new")).unwrap();

    let errors = [b"1", b"2", b"3"].map(|byte| file.write(byte).err().and_then(|error| error.raw_os_error()));
    assert_eq!(errors, [None, Some(libc::EIO), None]);
    assert_eq!(lab.read("backing/new/log"), "13");
    drop(file);
    inspector.stop(Signal::SIGINT).succeeds().says("failed 1").says("never fired: fail every rmdir");
}

#[test]
fn a_held_write_has_not_happened_and_stalls_no_other_file() {
    let lab = Lab::new();
    lab.rules(&[
        "when = { op = 'write', path = 'slow' }; do = { hold = '1h' }; until = { op = 'mkdir' }",
        "when = { op = 'write', path = 'slow' }; do = { shell = 'echo holding' }",
    ]);
    let inspector = mount(&lab, "--policy dumb --rules rules.toml");
    let slow = lab.path("mount/slow");
    let writer = thread::spawn(move || fs::write(slow, "late"));
    let _inspector = inspector.once_it_says("holding");

    lab.write("mount/quick", "early");
    let mut seen = String::new();
    File::open(lab.path("mount/slow")).unwrap().read_to_string(&mut seen).unwrap();
    assert_eq!((seen, lab.read("backing/quick")), (String::new(), "early".to_owned()));
    fs::create_dir(lab.path("mount/go")).unwrap();
    writer.join().unwrap().unwrap();
    assert_eq!(lab.read("backing/slow"), "late");
}

#[test]
fn a_kill_abandons_a_held_write_and_a_harmless_signal_does_not() {
    let lab = Lab::new();
    lab.rules(&[
        "when = { op = 'write' }; do = { hold = '1h' }",
        "when = { op = 'write' }; do = { shell = 'echo holding' }",
    ]);
    let inspector = mount(&lab, "--policy dumb --rules rules.toml");
    let [killed, signalled] =
        ["killed", "signalled"].map(|name| format!("sh -c 'trap : USR1; echo x >mount/{name}'"));
    let (killed, inspector) = (lab.start(&killed), inspector.once_it_says("holding"));
    let (signalled, inspector) = (lab.start(&signalled), inspector.once_it_says("holding"));

    signalled.signal(Signal::SIGUSR1);
    killed.signal(Signal::SIGUSR1);
    killed.stop(Signal::SIGKILL).exits(-1);
    assert_eq!(lab.read("backing/signalled"), "");
    inspector.stop(Signal::SIGTERM).succeeds();
    signalled.wait().succeeds();
    assert_eq!([lab.read("backing/killed"), lab.read("backing/signalled")], ["", "x\n"]);
}

#[test]
fn descriptors_are_given_back() {
    let lab = Lab::new();
    let inspector = mount(&lab, "--policy dumb");
    let worker = children(inspector.pid())[0];
    let descriptors = || fs::read_dir(format!("/proc/{worker}/fd")).unwrap().count();
    let before = descriptors();
    lab.sh("cd mount; mkdir d; seq 500 | (cd d; xargs touch); cat d/*; rm -r d; sync .").succeeds();
    // The names of the last few callers stay open.
    eventually("all descriptors are closed", || descriptors() <= before + 32);
}

#[test]
fn more_files_than_the_descriptor_limit_can_be_used_and_open() {
    let lab = Lab::new();
    let script = "set -e; cd $TMPDIR; mkdir a; seq 2000 | (cd a; xargs touch); cp -al a b; rm -r b; mv a c; cat c/*
        for first in 1 151 301; do (for n in $(seq $first $((first + 149))); do exec {fd}>>c/$n; done
            touch ready$first; until [ -e ready1 -a -e ready151 -a -e ready301 ]; do :; done; echo x >&$fd) & done
        wait; cat c/* | wc -l; rm -r c";
    lab.write("many.sh", script);
    lab.sh("ulimit -n 200; TMPDIR=tmp nmz-fs run --policy dumb --dir tmp -- bash many.sh")
        .succeeds()
        .says("3\n");
}

#[test]
fn running_out_of_descriptors_is_not_blamed_on_the_program() {
    let lab = Lab::new();
    lab.write("deleted.sh", "set -e; cd $TMPDIR; for n in $(seq 180); do exec {fd}>$n; rm $n; done");
    lab.sh("ulimit -n 200; nmz run --only fs -- bash deleted.sh")
        .exits(2)
        .says("could not be judged")
        .says("ran out of descriptors");
}

#[test]
fn unmounting_ends_the_inspector() {
    let lab = Lab::new();
    let inspector = mount(&lab, "--seed 5");
    lab.sh("umount mount").succeeds();
    inspector.wait().succeeds().says("saw no events; seed 5");
}

#[test]
fn the_inspector_joins_a_busy_caller_and_leaves_again() {
    let lab = Lab::new();
    let inspector = mount(&lab, "--policy dumb");
    let worker = procfs::process::Process::new(children(inspector.pid())[0]).unwrap();
    let is_visiting = || {
        worker
            .tasks()
            .unwrap()
            .flatten()
            .any(|task| task.stat().is_ok_and(|stat| stat.policy == Some(libc::SCHED_IDLE as u32)))
    };
    let writer = lab.start("dd if=/dev/zero of=mount/f bs=1 status=none");
    eventually("it joins the caller", is_visiting);
    writer.stop(Signal::SIGKILL);
    let cores = worker.status().unwrap().cpus_allowed;
    eventually("it is as it was", || {
        !is_visiting()
            && worker
                .tasks()
                .unwrap()
                .flatten()
                .all(|task| task.status().is_ok_and(|status| status.cpus_allowed == cores))
    });
}
