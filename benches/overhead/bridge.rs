//! The section on an Open vSwitch bridge, with and without `nmz-net --openflow`.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::{env, thread};

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SIGTERM, kill};
use nix::unistd::Pid;

use crate::{medians, output_of};

const LOADS: [&str; 3] = ["round trips", "UDP round trips, 100 at once", "128 KiB writes"];

/// A program that is killed when this is dropped.
struct Background(Child);

impl Background {
    fn start(line: &[&str], ready: &str) -> Self {
        let (reader, writer) = std::io::pipe().unwrap();
        let child = Command::new(line[0])
            .args(&line[1..])
            .stdin(Stdio::null())
            .stdout(writer.try_clone().unwrap())
            .stderr(writer)
            .spawn();
        let (program, mut lines) =
            (Self(child.unwrap()), BufReader::new(reader).lines().map_while(Result::ok));
        assert!(lines.any(|said| said.contains(ready)), "{line:?} ended early");
        thread::spawn(|| lines.count());
        program
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.0.kill().and(self.0.wait()).unwrap();
    }
}

pub fn throughput(_: &Path) -> bool {
    // The other sections keep their own /run and network.
    thread::spawn(|| {
        unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET).unwrap();
        output_of(Command::new("sh").args(["-c", "mount --make-rprivate / && mount -t tmpfs none /run"]));
        compare();
    })
    .join()
    .is_ok()
}

fn compare() {
    let program = env::current_exe().unwrap().display().to_string();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/bridge.sh");
    let _bridge = Background::start(&["unshare", "--pid", "--kill-child", script], "ready");
    let _server = Background::start(&["ip", "netns", "exec", "h2", &program, "serve"], "up");
    println!("\n{:32}{:>10}{:>10}{:>10}", "across a bridge, per second", "native", "nmz", "/ native");
    for load in LOADS {
        let measure = || {
            let line = ["netns", "exec", "h1", &program, "traffic", &format!("{load}, MTU 1500"), "10.0.0.2"];
            output_of(Command::new("ip").args(line)).trim().parse::<f64>().unwrap()
        };
        let inspected = || {
            let line = [
                env!("CARGO_BIN_EXE_nmz-net"),
                "--openflow",
                "/run/openvswitch/br0.mgmt",
                "--policy",
                "dumb",
            ];
            let mut inspector = Background::start(&line, "inspecting");
            let rate = measure();
            // It ends once its flows are gone.
            kill(Pid::from_raw(inspector.0.id() as i32), SIGTERM).unwrap();
            inspector.0.wait().map(|_| rate).unwrap()
        };
        let [native, nmz] = medians([&measure, &inspected]);
        println!("{load:32}{native:10.0}{nmz:10.0}{:10.2}", nmz / native);
    }
}
