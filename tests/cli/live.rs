//! A run that stays in its workload, so that a test can use its hosts and call `nmz ctl`.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;

use nix::sched::{CloneFlags, setns};
use procfs::process::{Process, all_processes};

use crate::support::{Ended, Lab, PATIENCE, Running, eventually};

pub const IDLE_NODES: &str = "[[node]]\nname = 'n'\ncount = 3\ncommand = 'exec sleep 600'\n";

pub struct Live {
    pub lab: Lab,
    nmz: Running,
    control: String,
}

impl Live {
    /// `scenario` has no workload. Its rules apply.
    pub fn start(options: &str, scenario: &str) -> Self {
        let lab = Lab::new();
        let workload = "cp /etc/hosts .; printf %s $NMZ_CONTROL >c; mv c control; exec cat finish";
        lab.write("nmz.toml", &format!("workload = '{workload}'\n{scenario}"));
        lab.sh("mkfifo finish").succeeds();
        let nmz = lab.start(&format!("nmz replay --runs 1 {options} nmz.toml"));
        eventually("the workload starts", || lab.path("control").exists());
        Self { control: lab.read("control"), lab, nmz }
    }

    pub fn ctl(&self, arguments: &str) -> Ended {
        self.lab.sh(&format!("export NMZ_CONTROL={}; nmz ctl {arguments}", self.control))
    }

    pub fn finish(self) -> (Ended, Lab) {
        fs::write(self.lab.path("finish"), "").unwrap();
        (self.nmz.wait(), self.lab)
    }

    /// One on that host. The client's have no NMZ_NODE.
    pub fn process(&self, host: &str) -> Option<Process> {
        all_processes().unwrap().flatten().find(|process| {
            let all = process.environ().unwrap_or_default();
            let get = |name: &str| all.get(OsStr::new(name)).and_then(|value| value.to_str());
            get("NMZ_CONTROL") == Some(&self.control)
                && get("NMZ_NODES").is_some()
                && get("NMZ_NODE").unwrap_or("client") == host
        })
    }

    pub fn address(&self, host: &str) -> IpAddr {
        let hosts = self.lab.read("hosts");
        hosts.lines().find_map(|line| line.strip_suffix(&format!(" {host}"))).unwrap().parse().unwrap()
    }

    pub fn on<T: Send>(&self, host: &str, work: impl FnOnce() -> T + Send) -> T {
        let mut network = None;
        eventually("the host has a process", || {
            network =
                self.process(host).and_then(|found| File::open(format!("/proc/{}/ns/net", found.pid)).ok());
            network.is_some()
        });
        let enter = || setns(network.unwrap(), CloneFlags::CLONE_NEWNET).map(|()| work()).unwrap();
        thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }

    pub fn udp(&self, host: &str, port: u16) -> UdpSocket {
        let address = self.address(host);
        let socket = self.on(host, || UdpSocket::bind((address, port))).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    }

    pub fn connect(&self, from: &str, to: &str, port: u16) -> std::io::Result<TcpStream> {
        let address = SocketAddr::new(self.address(to), port);
        let stream = self.on(from, || TcpStream::connect_timeout(&address, PATIENCE))?;
        stream.set_nodelay(true).and(stream.set_read_timeout(Some(PATIENCE))).map(|()| stream)
    }

    /// Both ends of a new connection.
    pub fn tcp(&self, from: &str, to: &str, port: u16) -> (TcpStream, TcpStream) {
        let listener = self.on(to, || TcpListener::bind(("0.0.0.0", port))).unwrap();
        let (near, far) = (self.connect(from, to, port).unwrap(), listener.accept().unwrap().0);
        far.set_nodelay(true).and(far.set_read_timeout(Some(PATIENCE))).unwrap();
        (near, far)
    }
}
