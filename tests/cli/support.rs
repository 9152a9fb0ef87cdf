use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);
pub const NOBODY: u32 = 65534;
/// Held by tests that use SCHED_DEADLINE, whose reservations are machine-wide.
pub static RESERVING: std::sync::Mutex<()> = std::sync::Mutex::new(());

/// A folder to work in. The test's thread is also given mount and network namespaces of its own.
pub struct Lab(TempDir);

pub struct Ended {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Lab {
    pub fn new() -> Self {
        unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET)
            .expect("these tests need root: use scripts/test");
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>).unwrap();
        let lab = Self(TempDir::new().unwrap());
        fs::set_permissions(&lab.0, PermissionsExt::from_mode(0o777)).unwrap();
        lab.sh("ip link set lo up && mkdir tmp").succeeds();
        lab
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// Builds `./name` from C, with the usual headers.
    pub fn compile(&self, name: &str, flags: &str, source: &str) {
        let headers =
            "pthread semaphore signal stdatomic stdio stdlib sys/epoll sys/ptrace sys/wait time unistd dlfcn";
        let headers: String = headers.split(' ').map(|header| format!(" -include {header}.h")).collect();
        self.write(&format!("{name}.c"), source);
        self.sh(&format!("cc -D_GNU_SOURCE -g -pthread{headers} {flags} -o {name} {name}.c")).succeeds();
    }

    /// Writes rules.toml, each rule given as its lines joined by "; ".
    pub fn rules(&self, rules: &[&str]) {
        self.write(
            "rules.toml",
            &rules.iter().map(|rule| format!("[[rule]]\n{}\n", rule.replace("; ", "\n"))).collect::<String>(),
        );
    }

    /// nmz's programs and examples are on the script's PATH, $EXAMPLES names their sources, and
    /// $ZOO the racy programs that scripts/test builds.
    fn command(&self, script: &str) -> Command {
        let built = Path::new(env!("CARGO_BIN_EXE_nmz")).parent().unwrap().display();
        let mut command = Command::new("sh");
        command.args(["-c", script]).current_dir(&self.0).stdin(Stdio::null());
        command.env("PATH", format!("{built}:{built}/examples:{}", std::env::var("PATH").unwrap()));
        command.env("EXAMPLES", concat!(env!("CARGO_MANIFEST_DIR"), "/examples"));
        command.env("ZOO", format!("{built}/../zoo"));
        command.env("TMPDIR", self.path("tmp")).env("ETCDCTL_API", "3").env_remove("SUDO_UID");
        command
    }

    pub fn sh(&self, script: &str) -> Ended {
        self.launch(script).wait()
    }

    /// Starts one program in the background.
    pub fn start(&self, line: &str) -> Running {
        self.launch(&format!("exec {line}"))
    }

    fn launch(&self, script: &str) -> Running {
        let mut child = self.command(script).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (post, lines) = crossbeam_channel::unbounded();
        let streams: [Box<dyn std::io::Read + Send>; 2] =
            [Box::new(child.stdout.take().unwrap()), Box::new(child.stderr.take().unwrap())];
        for (index, stream) in streams.into_iter().enumerate() {
            let post = post.clone();
            thread::spawn(move || {
                BufReader::new(stream)
                    .lines()
                    .map_while(Result::ok)
                    .try_for_each(|line| post.send((index, line)))
            });
        }
        Running { child, lines, text: Default::default() }
    }
}

pub struct Running {
    child: Child,
    lines: Receiver<(usize, String)>,
    /// Standard output and standard error so far.
    text: [String; 2],
}

impl Running {
    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    /// `None` once every process that could print has ended.
    fn next_line(&mut self, deadline: Instant) -> Option<String> {
        let received = self.lines.recv_deadline(deadline);
        assert!(
            !received.as_ref().is_err_and(|error| error.is_timeout()),
            "timed out after {:#?}",
            self.text
        );
        let (index, line) = received.ok()?;
        self.text[index] += &format!("{line}\n");
        Some(line)
    }

    pub fn once_it_says(mut self, words: &str) -> Self {
        let deadline = Instant::now() + PATIENCE;
        while !self
            .next_line(deadline)
            .unwrap_or_else(|| panic!("no `{words}` in {:#?}", self.text))
            .contains(words)
        {}
        self
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid()), signal).unwrap();
    }

    pub fn stop(self, signal: Signal) -> Ended {
        self.signal(signal);
        self.wait()
    }

    pub fn wait(mut self) -> Ended {
        let deadline = Instant::now() + PATIENCE * 3;
        while self.next_line(deadline).is_some() {}
        let [out, err] = self.text.clone();
        Ended { code: self.child.wait().unwrap().code().unwrap_or(-1), out, err }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ended {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "\n{}{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.exits(0)
    }

    /// On either stream.
    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(
            self.out.contains(words) || self.err.contains(words),
            "no `{words}` in:\n{}{}",
            self.out,
            self.err
        );
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap()
    }
}

/// For changes of state that the kernel does not announce.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

pub fn children(process: i32) -> Vec<i32> {
    let threads = procfs::process::Process::new(process)
        .and_then(|process| process.tasks())
        .into_iter()
        .flatten()
        .flatten();
    threads.flat_map(|thread| thread.children().unwrap_or_default()).map(|child| child as i32).collect()
}
