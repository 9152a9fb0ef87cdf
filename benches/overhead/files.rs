//! The file inspector, with events counted and durability tracked.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use procfs::process::Process;

use crate::{NMZ, beside_native, judge, measure, medians};

const NMZ_FS: &str = env!("CARGO_BIN_EXE_nmz-fs");
const IN_PLACE: [&str; 7] = [NMZ_FS, "run", "--policy", "dumb", "--dir", ".", "--"];
const UNSYNCED: u64 = 10 << 30;

pub fn beside_bindfs(scratch: &Path) -> bool {
    let (backing, bound) = (scratch.join("backing"), scratch.join("bindfs"));
    [&backing, &bound].iter().for_each(|folder| fs::create_dir(folder).unwrap());
    assert!(
        Command::new("bindfs").args([&backing, &bound]).status().expect("bindfs is not installed").success()
    );

    let loads = [
        ("4 KiB write", Some(3.0)),
        ("4 KiB write + fsync", Some(3.0)),
        ("4 KiB warm read", Some(2.0)),
        ("4 KiB read, kept open", None),
        ("4 KiB read, O_RDWR", None),
        ("create, stat, unlink", Some(2.0)),
        ("1 MiB write", Some(1.0)),
        ("1 MiB read", Some(1.0)),
    ];
    let mut met = true;
    for (title, clients) in [("files on tmpfs, per second", ""), ("the same, 8 clients", ", 8 clients")] {
        println!(
            "\n{title:28}{:>10}{:>10}{:>10}{:>10}{:>10}",
            "native", "bindfs", "nmz-fs", "/ native", "/ bindfs"
        );
        for (name, goal) in loads {
            let load = &format!("{name}{clients}");
            let [native, bindfs, nmz] =
                medians([&|| measure(&[], &backing, load), &|| measure(&[], &bound, load), &|| {
                    measure(&IN_PLACE, &backing, load)
                }]);
            print!("{name:28}{native:10.0}{bindfs:10.0}{nmz:10.0}{:10.2}{:10.2}", nmz / native, nmz / bindfs);
            met &= judge(nmz / bindfs, goal);
        }
    }
    inspector_fs::unmount(&bound).unwrap();
    met
}

pub fn databases(scratch: &Path) -> bool {
    let (disk, loads) =
        (tempfile::tempdir_in("/var/tmp").unwrap(), [("SQLite commit", None), ("etcd put", None)]);
    beside_native("on tmpfs, per second", &IN_PLACE, scratch, &loads)
        & beside_native("on disk, per second", &IN_PLACE, disk.path(), &loads)
}

/// Overwrites are the costly case, since what they replace has to be kept. It needs 60 GiB free.
pub fn memory(_: &Path) -> bool {
    let disk = tempfile::tempdir_in("/var/tmp").unwrap();
    let (folder, old) = (disk.path(), vec![1; 1 << 20]);
    let mut file = File::create(folder.join("data")).unwrap();
    (0..UNSYNCED >> 20).for_each(|_| file.write_all(&old).unwrap());
    let mut front = Command::new(NMZ_FS);
    let mut front = front
        .args(["mount", "--policy", "dumb"])
        .args([folder, folder])
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut said = BufReader::new(front.stderr.take().unwrap()).lines();
    assert!(said.next().unwrap().unwrap().contains("mounted"));
    let children = Process::new(front.id() as i32).and_then(|front| front.task_main_thread()?.children());
    let inspector = Process::new(children.unwrap()[0] as i32).unwrap();

    let file = File::options().write(true).open(folder.join("data")).unwrap();
    (0..UNSYNCED).step_by(4096).for_each(|offset| file.write_all_at(&[2; 4096], offset).unwrap());
    drop(file);
    let started = Instant::now();
    assert!(Command::new(NMZ).args(["ctl", "power-loss"]).arg(folder).output().unwrap().status.success());
    let cut = started.elapsed();
    let (mut file, mut found) = (File::open(folder.join("data")).unwrap(), old.clone());
    let undone = (0..UNSYNCED >> 20).all(|_| file.read_exact(&mut found).is_ok() && found == old);
    drop(file);

    let peak = inspector.status().unwrap().vmhwm.unwrap() as f64 / 1024.0;
    let cpu = || {
        inspector
            .tasks()
            .unwrap()
            .flatten()
            .map(|task| task.schedstat().unwrap().sum_exec_runtime)
            .sum::<u64>()
    };
    let busy = cpu();
    thread::sleep(Duration::from_secs(5));
    let idle = Duration::from_nanos(cpu() - busy);
    inspector_fs::unmount(folder).and_then(|()| front.wait()).unwrap();

    println!("\n10 GiB of unsynced 4 KiB overwrites: at most {peak:.0} MiB of memory (goal: under 256)");
    println!(
        "undoing them took {cut:.1?}, and {}",
        if undone { "restored the file" } else { "DID NOT restore the file" }
    );
    println!("CPU time in five idle seconds: {idle:?}");
    peak < 256.0 && undone && idle < Duration::from_millis(5)
}
