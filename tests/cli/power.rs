//! Power cuts and failing operations on one mount. `disk_model` covers the outcomes at large.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::thread;

use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::sys::signal::Signal;
use orchestrator_core::Dice;

use crate::files::mount;
use crate::support::{Lab, NOBODY, children};

#[test]
fn a_cut_names_what_it_lost_and_touches_nothing_else() {
    let lab = Lab::new();
    let _mount = mount(&lab, "--policy dumb");
    lab.sh("echo bystander >backing/other; cd mount; cat other; printf 0123456789 >f; sync f").succeeds();
    let untouched =
        || fs::metadata(lab.path("backing/other")).map(|file| (file.ino(), file.ctime_nsec())).unwrap();
    let before = untouched();
    lab.sh(
        "cd mount; printf xy | dd of=f bs=1 seek=4 conv=notrunc status=none; ln f g; mv g h; truncate -s 8 f",
    )
    .succeeds();

    let lines =
        |command: &str| lab.sh(&format!("nmz ctl {command} mount | sed 's/ ([0-9]*)$//'")).succeeds().out;
    let changes = "  write h, bytes 4..6, by dd\n  link g, by ln\n  rename g to h, by mv\n  truncate h, bytes 8..10, by truncate\n";
    assert_eq!(lines("status"), format!("fs: 4 changes unsynced:\n{changes}"));
    assert_eq!(lines("power-loss"), format!("fs: 4 changes lost:\n{changes}"));
    assert_eq!(lines("status"), "fs: nothing unsynced\n");
    assert_eq!(lab.sh("cd mount; ls; cat f").out, "f\nother\n0123456789\n");
    assert_eq!(untouched(), before);
}

#[test]
fn deleted_things_come_back_as_they_were() {
    let lab = Lab::new();
    let _mount = mount(&lab, "--policy dumb");
    let make = format!(
        "cd backing; mkdir -m 2750 d; cd d; echo x >f; truncate -s 1G f; ln f g; ln -s f link; mkfifo pipe
        chown -h {NOBODY} . f link; chmod 4711 f; setfattr -n user.a -v 1 f; touch -hd @5 f link"
    );
    lab.sh(&make).succeeds();
    let describe = || {
        lab.sh("cd mount; stat -c '%N %A %u %h' d d/*; stat -c '%s %b %Y' d/f d/link; getfattr -d d/f; head -c2 d/g").succeeds().out
    };
    let before = describe();
    lab.sh("cd mount; setfattr -n user.a -v 2 d/f; setfattr -n user.b d/f; chown 0 d; setfacl -m u:7:rw d/pipe; rm -r d; nmz ctl power-loss .").succeeds();
    assert_eq!(describe(), before);
}

#[test]
fn a_file_replaced_behind_the_mount_is_left_alone() {
    let lab = Lab::new();
    let _mount = mount(&lab, "--policy dumb");
    lab.sh("echo ours >mount/f; echo theirs >backing/t; mv backing/t backing/f; ls mount; nmz ctl power-loss mount")
        .exits(2)
        .says("could not undo: f: changed behind the mount");
    assert_eq!(lab.read("backing/f"), "theirs\n");
}

#[test]
fn mapped_pages_and_unnamed_files_are_lost_unless_synced() {
    let lab = Lab::new();
    let _mount = mount(&lab, "--policy dumb");
    lab.write("backing/mapped", "0000");
    let file = File::options().read(true).write(true).open(lab.path("mount/mapped")).unwrap();
    // SAFETY: the mapping covers the file's four bytes, and is gone before the file is.
    unsafe {
        let page = libc::mmap(
            std::ptr::null_mut(),
            4,
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED,
            file.as_raw_fd(),
            0,
        );
        page.cast::<u8>().write_volatile(b'1');
        assert_eq!(libc::msync(page, 4, libc::MS_SYNC), 0);
        page.cast::<u8>().add(1).write_volatile(b'2');
        lab.sh("nmz ctl power-loss mount").succeeds().says("write mapped, bytes 0..4, by kernel");
        assert_eq!(&page.cast::<[u8; 4]>().read_volatile(), b"1000");
        libc::munmap(page, 4);
    }

    let mut unnamed =
        File::options().write(true).custom_flags(libc::O_TMPFILE).open(lab.path("mount")).unwrap();
    unnamed.write_all(b"abc").unwrap();
    let source = format!("/proc/self/fd/{}", unnamed.as_raw_fd());
    nix::unistd::linkat(AT_FDCWD, &*source, AT_FDCWD, &lab.path("mount/named"), AtFlags::AT_SYMLINK_FOLLOW)
        .unwrap();
    lab.sh("sync mount; nmz ctl power-loss --keep length mount").succeeds();
    assert_eq!([lab.read("backing/mapped"), lab.read("mount/named")], ["1000", "\0\0\0"]);
}

#[test]
fn unsynced_data_beyond_the_memory_for_it_is_still_undone() {
    let lab = Lab::new();
    let inspector = mount(&lab, "--policy dumb");
    lab.sh("head -c 96M /dev/urandom >original; cp original backing/f; split -n 200 original backing/part")
        .succeeds();
    lab.sh("cd mount; dd if=/dev/zero of=f bs=60k count=2000 conv=notrunc; for part in part*; do echo >$part; done").succeeds();
    let memory =
        procfs::process::Process::new(children(inspector.pid())[0]).unwrap().status().unwrap().vmhwm.unwrap();
    assert!(memory < 80 << 10, "{memory} KiB");
    lab.sh("nmz ctl power-loss mount && cmp original mount/f && cat mount/part* | cmp original").succeeds();
}

#[test]
fn the_pipe_takes_what_tests_send_to_lazyfs() {
    let lab = Lab::new();
    let inspector = mount(&lab, "--policy dumb --fifo pipe");
    lab.sh("echo kept >mount/f; echo lazyfs::cache-checkpoint >pipe").succeeds();
    let inspector = inspector.once_it_says("all changes are durable");
    lab.sh("echo lost >>mount/f; printf 'lazyfs::nonsense\\r\\n' >pipe; printf lazyfs::clear-cache >pipe")
        .succeeds();
    let inspector =
        inspector.once_it_says("ignored \"lazyfs::nonsense\"").once_it_says("write f, bytes 5..10");
    assert_eq!(lab.read("mount/f"), "kept\n");
    inspector.stop(Signal::SIGTERM).succeeds();
    assert!(!lab.path("pipe").exists());
    lab.sh("touch plain; nmz-fs mount --fifo plain backing mount").exits(2).says("not a named pipe");
}

#[test]
fn strangers_cannot_cut_the_power() {
    let lab = Lab::new();
    let _mount = mount(&lab, "--policy dumb");
    lab.sh(&format!(
        "cp $(which nmz) .; echo x >mount/f; setpriv --reuid {NOBODY} ./nmz ctl power-loss mount"
    ))
    .exits(2)
    .says("only root and");
    assert_eq!(lab.read("mount/f"), "x\n");
}

#[test]
fn a_rule_cuts_a_command_off_before_or_after_an_operation() {
    let lab = Lab::new();
    let left = |rule: &str| {
        lab.rules(&[rule]);
        let script = "echo a >f; sync; echo b >>f; /bin/echo c >>f; touch ../survived";
        lab.sh(&format!(
            "mkdir -p d; cd d; nmz-fs run --policy dumb --rules ../rules.toml --dir . -- sh -c '{script}'"
        ))
        .exits(137);
        assert!(!lab.path("survived").exists());
        lab.read("d/f")
    };
    assert_eq!(left("when = { op = 'write', caller = 'echo' }; do = 'kill'"), "a\nb\n");
    assert_eq!(left("when = { op = 'write', caller = 'echo', done = true }; do = 'kill'"), "a\nb\nc\n");
    assert_eq!(left("when = { op = 'write', nth = 3, done = true }; do = 'power-loss'"), "a\n");
    assert_eq!(
        left("when = { op = 'write', nth = 3, done = true }; do = 'power-loss'; keep = 'prefix'"),
        "a\nb\n"
    );
}

#[test]
fn a_held_reply_comes_after_its_operation_has_happened() {
    let lab = Lab::new();
    lab.rules(&["when = { op = 'write', done = true }; do = { hold = '1h' }; until = { op = 'mkdir' }"]);
    let _mount = mount(&lab, "--policy dumb --rules rules.toml");
    let path = lab.path("mount/f");
    let writer = thread::spawn(move || fs::write(path, "early"));
    crate::support::eventually("the write happens", || {
        fs::read(lab.path("backing/f")).is_ok_and(|data| data == b"early")
    });
    assert!(!writer.is_finished());
    fs::create_dir(lab.path("mount/go")).unwrap();
    writer.join().unwrap().unwrap();
}

#[test]
fn operations_fail_with_the_error_asked_for_or_are_cut_short() {
    let lab = Lab::new();
    lab.rules(&[
        "when = { path = 'full' }; do = { fail = 'ENOSPC' }",
        "when = { op = 'write', path = 'quota' }; do = { fail = 'EDQUOT' }",
        "when = { op = 'unlink' }; do = { fail = 'EROFS' }",
        "when = { op = 'lookup', path = 'hidden' }; do = 'io-error'",
        "when = { path = 'short' }; do = 'short-write'",
    ]);
    let _mount = mount(&lab, "--policy dumb --rules rules.toml");
    lab.write("backing/full", "readable");
    assert_eq!(lab.read("mount/full"), "readable");
    let errors = [
        File::options().append(true).open(lab.path("mount/full")).unwrap().write_all(b"x"),
        fs::write(lab.path("mount/quota"), "x"),
        fs::remove_file(lab.path("mount/quota")),
        fs::metadata(lab.path("mount/hidden")).map(drop),
    ];
    assert_eq!(
        errors.map(|error| error.unwrap_err().raw_os_error().unwrap()),
        [libc::ENOSPC, libc::EDQUOT, libc::EROFS, libc::EIO]
    );
    assert_eq!(File::create(lab.path("mount/short")).unwrap().write(b"abcdef").unwrap(), 3);
    assert_eq!(lab.read("backing/short"), "abc");
}

#[test]
fn a_failed_fsync_loses_the_dirty_data_and_tells_each_descriptor_once() {
    let lab = Lab::new();
    lab.rules(&["when = { op = 'fsync', nth = 1 }; do = 'io-error'"]);
    let _mount = mount(&lab, "--policy dumb --rules rules.toml");
    lab.write("backing/f", "old");
    let mut reader = File::open(lab.path("mount/f")).unwrap();
    let file = File::options().write(true).open(lab.path("mount/f")).unwrap();
    let other = File::options().write(true).open(lab.path("mount/f")).unwrap();
    other.write_all_at(b"newer", 0).unwrap();
    assert_eq!(std::io::read_to_string(&mut reader).unwrap(), "newer");
    assert_eq!(
        [&file, &file, &other, &other].map(|handle| handle.sync_all().is_ok()),
        [false, true, false, true]
    );
    let mut seen = [1; 5];
    reader.read_exact_at(&mut seen, 0).unwrap();
    assert_eq!(&seen, b"old\0\0");
}

#[test]
fn asynchronous_io_works_and_gets_the_error_asked_for() {
    let lab = Lab::new();
    lab.rules(&["when = { op = 'write', path = 'full' }; do = { fail = 'ENOSPC' }"]);
    let _mount = mount(&lab, "--policy dumb --rules rules.toml");
    for engine in ["libaio --direct=1", "libaio", "io_uring --direct=1", "io_uring", "mmap"] {
        let fio = format!(
            "fio --name=t --ioengine={engine} --iodepth=8 --rw=randwrite --size=1M --verify=crc32c --fallocate=truncate"
        );
        lab.sh(&format!("{fio} --filename=mount/f --fsync=16 && rm mount/f")).succeeds();
        if engine != "mmap" {
            lab.sh(&format!("{fio} --filename=mount/full")).exits(1).says("No space left on device");
        }
    }
}

#[test]
fn a_cached_reader_sees_a_write_that_was_held_while_it_read() {
    let lab = Lab::new();
    lab.rules(&[
        "when = { op = 'write' }; do = { hold = '1h' }; until = { op = 'mkdir' }",
        "when = { op = 'write' }; do = { shell = 'echo holding' }",
    ]);
    let inspector = mount(&lab, "--policy dumb --rules rules.toml");
    lab.write("backing/f", "old");
    let (reader, mut seen) = (File::open(lab.path("mount/f")).unwrap(), [0; 3]);
    let writer = File::options().write(true).open(lab.path("mount/f")).unwrap();
    let writer = thread::spawn(move || writer.write_all_at(b"new", 0));
    let _inspector = inspector.once_it_says("holding");
    reader.read_exact_at(&mut seen, 0).unwrap();
    assert_eq!(&seen, b"old");
    fs::create_dir(lab.path("mount/go")).unwrap();
    writer.join().unwrap().unwrap();
    reader.read_exact_at(&mut seen, 0).unwrap();
    assert_eq!(&seen, b"new");
}

#[test]
fn a_folder_on_overlayfs_can_be_changed_and_cut() {
    let lab = Lab::new();
    lab.sh("mkdir -p lower/d upper work backing; echo old >lower/d/f; echo old >lower/d/g
        mount -t overlay none -o lowerdir=lower,upperdir=upper,workdir=work backing")
        .succeeds();
    let _mount = mount(&lab, "--policy dumb");
    let script = "cd mount/d; cat f; echo new >>f; mv g h; cat f; nmz ctl power-loss . >/dev/null; ls; cat f";
    assert_eq!(lab.sh(script).succeeds().out, "old\nold\nnew\nf\ng\nold\n");
    lab.sh("umount -l backing").succeeds();
}

#[test]
fn deleted_files_that_a_cut_could_bring_back_never_fill_the_disk() {
    let lab = Lab::new();
    lab.sh("mkdir backing; mount -t tmpfs -o size=8M none backing").succeeds();
    let _mount = mount(&lab, "--policy dumb");
    let scratch_files = "for size in 1 1 1 1 1 1 1 1 1 1 1 7; do exec 3>f; rm f; head -c ${size}M /dev/zero >&3; exec 3>&-; done";
    lab.sh(&format!("set -e; cd mount; {scratch_files}; nmz ctl status .")).succeeds().says("written back");
    lab.sh("umount -l backing").succeeds();
}

#[test]
fn past_a_limit_the_latest_deletions_can_still_be_lost() {
    let lab = Lab::new();
    let script = "seq 300 | xargs rm; nmz ctl power-loss | tail -1; ls | sort -n | sed -n '1p;$p'";
    lab.write("script.sh", script);
    let run = "nmz-fs run --policy dumb --dir . -- sh ../script.sh";
    let out = lab.sh(&format!("mkdir d; cd d; seq 300 | xargs touch; ulimit -n 400; {run}")).succeeds().out;
    let [note, first, last] = out.lines().collect::<Vec<_>>()[..] else { panic!("{out}") };
    assert!(
        note.contains("written back") && (150..250).contains(&first.parse().unwrap()) && last == "300",
        "{out}"
    );
}

#[test]
fn a_file_that_is_overwritten_again_and_again_still_goes_back_to_its_synced_state() {
    let lab = Lab::new();
    let _mount = mount(&lab, "--policy dumb");
    let original: Vec<u8> = (0..300_000u32).map(|index| (index % 251) as u8).collect();
    fs::write(lab.path("backing/f"), &original).unwrap();
    let (file, mut dice) = (File::options().write(true).open(lab.path("mount/f")).unwrap(), Dice::new(1));
    for step in 0..3000 {
        file.write_all_at(&vec![step as u8; dice.below(20_000) as usize], dice.below(300_000)).unwrap();
        if step % 1000 == 700 {
            file.set_len(dice.below(300_000)).unwrap();
        }
    }
    let lost = lab.sh("nmz ctl power-loss --json mount").succeeds().json();
    assert!(lost.as_array().unwrap().len() < 1000);
    assert!(fs::read(lab.path("mount/f")).unwrap() == original);
}
