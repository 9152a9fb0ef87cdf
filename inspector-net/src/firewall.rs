//! The iptables rules that feed the queue, for network namespaces that nmz made. They vanish with
//! the namespace.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

#[derive(Clone, Copy)]
pub enum Traffic {
    /// IPv4 and IPv6 packets to this namespace's own sockets.
    Local,
    /// IPv4 packets that this namespace routes between others.
    Routed,
}

/// Queues the calling thread's network namespace. Start the [`Inspector`](crate::Inspector) first.
pub fn divert(traffic: Traffic, queue: u16) -> Result<()> {
    // Never OUTPUT: a packet held there counts against its sender's buffer, which then fills.
    let (chain, tools): (_, &[_]) = match traffic {
        Traffic::Local if Path::new("/proc/sys/net/ipv6").exists() => ("INPUT", &["iptables", "ip6tables"]),
        Traffic::Local => ("INPUT", &["iptables"]),
        Traffic::Routed => ("FORWARD", &["iptables"]),
    };
    let start = |tool: &&str| {
        let mut command = Command::new(tool);
        command.args(["--wait", "-A", chain, "-j", "NFQUEUE", "--queue-num", &queue.to_string()]);
        // The caller's PATH is the program's, and may lack the system's tools.
        command.env("PATH", "/usr/local/sbin:/usr/sbin:/sbin:/usr/bin:/bin:/run/current-system/sw/bin");
        let child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        child.with_context(|| format!("cannot run {tool}; install the package iptables"))
    };
    for (tool, child) in tools.iter().zip(tools.iter().map(start).collect::<Vec<_>>()) {
        let output = child?.wait_with_output()?;
        ensure!(
            output.status.success(),
            "{tool} refused the NFQUEUE rule (the kernel needs the module xt_NFQUEUE): {}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
    }
    Ok(())
}
