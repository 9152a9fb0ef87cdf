//! What a program is about to do, and the key that names it alike in every run.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Ticket;
use crate::words::named_enum;

named_enum! {
    /// The source of an event.
    Layer {
        Fs = "fs",
        Net = "net",
        Proc = "proc",
        App = "app",
        Log = "log",
    }
}

named_enum! {
    /// An operation. The names enter keys and failure files, so they never change.
    Op {
        Open = "open",
        Create = "create",
        Read = "read",
        Write = "write",
        Fsync = "fsync",
        Truncate = "truncate",
        Fallocate = "fallocate",
        Setattr = "setattr",
        Rename = "rename",
        Link = "link",
        Symlink = "symlink",
        Unlink = "unlink",
        Mkdir = "mkdir",
        Rmdir = "rmdir",
        Opendir = "opendir",
        Connect = "connect",
        Accept = "accept",
        Send = "send",
        Close = "close",
        Reset = "reset",
        Threads = "threads",
        Call = "call",
        Return = "return",
        Log = "log",
        Lookup = "lookup",
        Getattr = "getattr",
        Readlink = "readlink",
        Readdir = "readdir",
        Lseek = "lseek",
        Statfs = "statfs",
        Getxattr = "getxattr",
        Listxattr = "listxattr",
        Setxattr = "setxattr",
        Removexattr = "removexattr",
        Release = "release",
        /// sync(2) or syncfs(2).
        Sync = "sync",
        /// The workload has ended.
        End = "end",
        /// A process begins a program.
        Exec = "exec",
        /// A thread has made another thread or a process.
        Spawn = "spawn",
        Start = "start",
        Exit = "exit",
        /// A thread arrives at a place in its code.
        Reach = "reach",
        /// A thread or process has run since it was last looked at.
        Tick = "tick",
        /// No thread can go on, except those that are held.
        Idle = "idle",
        /// An interpreter is about to run a line.
        Line = "line",
    }
}

named_enum! {
    Protocol {
        Tcp = "tcp",
        Udp = "udp",
        Icmp = "icmp",
    }
}

impl Protocol {
    /// Ends the target of a packet's event.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Tcp => "",
            Self::Udp => "/udp",
            Self::Icmp => "/icmp",
        }
    }

    pub(crate) fn of(target: &str) -> Self {
        [Self::Udp, Self::Icmp]
            .into_iter()
            .find(|other| target.ends_with(other.suffix()))
            .unwrap_or(Self::Tcp)
    }
}

impl Op {
    pub fn layer(self) -> Layer {
        use Op::*;
        match self {
            Open | Create | Read | Write | Fsync | Truncate | Fallocate | Setattr | Rename | Link
            | Symlink | Unlink | Mkdir | Rmdir | Opendir | Lookup | Getattr | Readlink | Readdir | Lseek
            | Statfs | Getxattr | Listxattr | Setxattr | Removexattr | Release | Sync => Layer::Fs,
            Connect | Accept | Send | Close | Reset => Layer::Net,
            Threads | Exec | Spawn | Start | Exit | Reach | Tick | Idle => Layer::Proc,
            Call | Return | Line => Layer::App,
            Log | End => Layer::Log,
        }
    }

    /// Policies leave these alone, and a trigger matches them only by name. The kernel's caches decide
    /// whether most of them occur, so they would shift the counts of other events.
    pub fn is_minor(self) -> bool {
        use Op::*;
        matches!(
            self,
            Lookup | Getattr | Readlink | Readdir | Lseek | Statfs | Getxattr | Listxattr | Release | End
        )
    }

    /// Whether it comes of nmz's looking, and not of the program's doing.
    pub(crate) fn is_look(self) -> bool {
        matches!(self, Self::Threads | Self::Tick | Self::Idle)
    }

    /// Whether a thread waits for the answer.
    pub fn stops_thread(self) -> bool {
        self.layer() == Layer::Proc && !matches!(self, Self::Threads | Self::Idle)
    }

    pub(crate) fn takes_space(self) -> bool {
        use Op::*;
        matches!(self, Create | Write | Fsync | Fallocate | Rename | Link | Symlink | Mkdir | Setxattr)
    }

    pub(crate) fn changes_disk(self) -> bool {
        use Op::*;
        self.takes_space() || matches!(self, Truncate | Setattr | Unlink | Rmdir | Removexattr)
    }

    /// A crash at any other event leaves a disk that one at the next of these leaves too.
    pub(crate) fn is_crash_point(self) -> bool {
        self.changes_disk() || self.ends_risk()
    }

    /// Whether it is the last moment at which some unsynced changes can be lost.
    pub fn ends_risk(self) -> bool {
        matches!(self, Self::Fsync | Self::Sync | Self::End)
    }
}

/// `node`, `op` and `target` are the event's class. No pid, ephemeral port, random file name or
/// time may enter them; whatever differs between runs belongs in `detail`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event<'a> {
    pub node: &'a str,
    pub op: Op,
    pub target: &'a str,
    #[serde(borrow)]
    pub detail: Detail<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Detail<'a> {
    File {
        path: &'a str,
        offset: u64,
        length: u64,
        /// The name and the id of the thread that asked.
        caller: &'a str,
        thread: u32,
    },
    /// `port` is that of the listening side, whichever way the packet travels. `sender` and `receiver`
    /// are processes on a shared loopback, and elsewhere hosts.
    Packet {
        to: &'a str,
        port: Option<u16>,
        length: u32,
        sender: &'a str,
        receiver: &'a str,
        /// The first bytes of the payload.
        opening: &'a [u8],
    },
    /// `millicores` is how much CPU time these threads may reserve between them.
    ThreadSet {
        threads: u16,
        millicores: u32,
    },
    /// The target is the function's name, or the line. `text` shows the arguments, the result or the exception.
    Function {
        thread: &'a str,
        text: &'a str,
        /// It is a line, and its process has no other thread.
        is_alone: bool,
    },
    Log {
        line: &'a str,
    },
    End,
    /// No new event: an earlier one has happened, as [`Outcome::ReportDone`](crate::Outcome) asked to be told.
    Done {
        ticket: Ticket,
    },
    Thread {
        name: &'a str,
    },
}

impl Event<'_> {
    /// Nothing could overtake such a line, so only rules act on it.
    pub fn is_alone(&self) -> bool {
        matches!(self.detail, Detail::Function { is_alone: true, .. })
    }

    pub(crate) fn class(&self, boot: bool) -> Class {
        Class { boot, node: self.node.to_owned(), op: self.op, target: self.target.to_owned() }
    }
}

/// Events that differ only in when they occur. Start-up has classes of its own, so that its
/// varying length shifts no count in the workload.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Class {
    pub boot: bool,
    pub node: String,
    pub op: Op,
    pub target: String,
}

/// What a node is called together with its siblings, which run the same code.
pub(crate) fn role(node: &str) -> &str {
    node.trim_end_matches(|c: char| c.is_ascii_digit())
}

/// The `nth` event of a class, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub class: u64,
    pub nth: u64,
}

pub(crate) fn class_hash(boot: bool, node: &str, op: Op, target: &str) -> u64 {
    [node, op.name(), target]
        .iter()
        .fold(u64::from(boot), |hash, part| xxh3_64_with_seed(part.as_bytes(), hash))
}

pub(crate) fn kind_hash(class: u64, message: &str) -> u64 {
    xxh3_64_with_seed(message.as_bytes(), class)
}
