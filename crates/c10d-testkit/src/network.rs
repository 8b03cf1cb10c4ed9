//! Several hosts on one machine: network namespaces joined by a bridge.
//!
//! The bridge has a namespace of its own, so the machine's network is never touched. Namespaces
//! are nameless. Each is held open by a process, its holder, that ends when its standard input
//! does, so nothing can be left behind.

use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Command, Stdio};

pub(crate) struct Network {
    /// The holder of the bridge's namespace, then that of each host's.
    holders: Vec<Child>,
    /// Any user but root first becomes root of a user namespace.
    is_root: bool,
}

impl Network {
    /// Makes every host that `hosts` mentions.
    pub(crate) fn new(hosts: &[usize]) -> io::Result<Self> {
        let is_root = std::fs::metadata("/proc/self")?.uid() == 0;
        let mut network = Self { holders: Vec::new(), is_root };
        network.start_holder(Vec::new(), if is_root { "-n" } else { "-Urn" })?;
        let mut bridge = String::from("ip link add br0 type bridge && ip link set br0 up");
        let count = hosts.iter().max().map_or(0, |last| last + 1);
        for host in 0..count {
            let pid = network.start_holder(network.enter_namespace(0), "-n")?;
            bridge += &format!(
                " && ip link add port{host} type veth peer name eth0 netns {pid} && ip link set port{host} master br0 up"
            );
        }
        network.run(0, &bridge)?;
        for host in 0..count {
            let address = address(host);
            let script = format!(
                "ip link set lo up && ip addr add {address}/24 dev eth0 && ip link set eth0 up"
            );
            network.run(host + 1, &script)?;
        }
        Ok(network)
    }

    /// The words that run a command on a host.
    pub(crate) fn enter(&self, host: usize) -> Vec<String> {
        self.enter_namespace(host + 1)
    }

    fn enter_namespace(&self, holder: usize) -> Vec<String> {
        let mut words = Vec::from(["nsenter", "-n"].map(String::from));
        if !self.is_root {
            words.extend(["-U", "--preserve-credentials"].map(String::from));
        }
        words.push(format!("--target={}", self.holders[holder].id()));
        words
    }

    /// Starts a holder in a new namespace, waits until it has entered, and returns its id.
    fn start_holder(&mut self, mut words: Vec<String>, flags: &str) -> io::Result<u32> {
        words.extend(["unshare", flags, "sh", "-c", "echo ready && exec cat"].map(Into::into));
        let mut holder = Command::new(&words[0])
            .args(&words[1..])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let pid = holder.id();
        let output = holder.stdout.take();
        self.holders.push(holder);
        match output.and_then(|output| BufReader::new(output).lines().next()) {
            Some(line) => line.map(|_| pid),
            None => Err(io::Error::other(format!("`{}` failed", words.join(" ")))),
        }
    }

    fn run(&self, holder: usize, script: &str) -> io::Result<()> {
        let words = self.enter_namespace(holder);
        let output = Command::new(&words[0])
            .args(&words[1..])
            .args(["sh", "-c", &format!("PATH=$PATH:/usr/sbin:/sbin; {script}")])
            .output()?;
        if output.status.success() {
            Ok(())
        } else {
            Err(io::Error::other(String::from_utf8_lossy(&output.stderr)))
        }
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for holder in &mut self.holders {
            let _ = holder.kill().and_then(|()| holder.wait());
        }
    }
}

/// The address of a host's `eth0`.
pub(crate) fn address(host: usize) -> String {
    format!("10.77.0.{}", host + 1)
}
