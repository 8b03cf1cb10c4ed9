//! Making and removing the hosts.
//!
//! Namespaces are nameless. Each is held open by a process, its holder, that ends when its standard
//! input does, so nothing can be left behind.

use std::io::{self, BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::link::Link;
use super::router::RouterThread;
use super::tun::Tun;
use super::{ROUTER, address, shell};

pub(crate) struct Hosts {
    holders: Vec<Child>,
    router: Option<RouterThread>,
    /// Any user but root first becomes root of a user namespace.
    is_root: bool,
}

impl Hosts {
    pub(crate) fn new(count: usize, link: Link) -> io::Result<Self> {
        assert!(count <= ROUTER, "a job has at most {ROUTER} hosts");
        let is_root = std::fs::metadata("/proc/self")?.uid() == 0;
        let mut hosts = Self { holders: Vec::new(), router: None, is_root };
        let mut devices = Vec::new();
        for host in 0..count {
            devices.push(Tun::new(hosts.start_holder()?, c"eth0")?);
            // The device's own queue is long, so that only the link's drops packets.
            let script = format!(
                "ip link set lo up && ip addr add {}/24 dev eth0 && ip link set eth0 txqueuelen 30000 up",
                address(host)
            );
            shell::run(&hosts.enter(host), &script)?;
        }
        hosts.router = Some(RouterThread::start(devices, link)?);
        Ok(hosts)
    }

    /// The words that run a command on a host.
    pub(crate) fn enter(&self, host: usize) -> Vec<String> {
        let mut words = Vec::from(["nsenter", "-n"].map(String::from));
        if !self.is_root {
            words.extend(["-U", "--preserve-credentials"].map(String::from));
        }
        words.push(format!("--target={}", self.holders[host].id()));
        words
    }

    /// Starts a holder in a new namespace, and returns `/dev/net/tun` as opened there. A device
    /// belongs to the namespace of the process that opened that file.
    fn start_holder(&mut self) -> io::Result<OwnedFd> {
        let flags = if self.is_root { "-n" } else { "-Urn" };
        let script = "exec 3<>/dev/net/tun && echo ready && exec cat";
        let mut holder = Command::new("unshare")
            .args([flags, "sh", "-c", script])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let pid = Pid::from_child(&holder);
        let output = holder.stdout.take();
        self.holders.push(holder);
        if output.and_then(|output| BufReader::new(output).lines().next()).is_none() {
            return Err(io::Error::other(format!("`unshare {flags} sh -c '{script}'` failed")));
        }
        Ok(pidfd_getfd(pidfd_open(pid, PidfdFlags::empty())?, 3, PidfdGetfdFlags::empty())?)
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        // Removing a device is slow. With the router gone first, the holders do it side by side.
        self.router = None;
        for holder in &mut self.holders {
            let _ = holder.kill();
        }
        for holder in &mut self.holders {
            let _ = holder.wait();
        }
    }
}
