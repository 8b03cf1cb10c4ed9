//! Several hosts on one machine: network namespaces joined by a bridge.
//!
//! The bridge has a namespace of its own, so the machine's network is never touched. Namespaces
//! are nameless, each kept by a process that ends with its input, so nothing can be left behind.

use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Command, Stdio};

use crate::Job;

pub(crate) struct Network {
    /// The bridge's keeper, then each host's.
    keepers: Vec<Child>,
    /// Any user but root first becomes root of a user namespace.
    is_root: bool,
}

impl Network {
    /// Makes every host that `hosts` mentions.
    pub(crate) fn new(hosts: &[usize]) -> io::Result<Self> {
        let mut network =
            Self { keepers: Vec::new(), is_root: std::fs::metadata("/proc/self")?.uid() == 0 };
        network.keep(Vec::new(), if network.is_root { "-n" } else { "-Urn" })?;
        let mut bridge = String::from("ip link add br0 type bridge && ip link set br0 up");
        let count = hosts.iter().max().map_or(0, |last| last + 1);
        for host in 0..count {
            let pid = network.keep(network.enter_keeper(0), "-n")?;
            bridge += &format!(
                " && ip link add port{host} type veth peer name eth0 netns {pid} && ip link set port{host} master br0 up"
            );
        }
        network.run(0, &bridge)?;
        for host in 0..count {
            network.run(
                host + 1,
                &format!(
                    "ip link set lo up && ip addr add {}/24 dev eth0 && ip link set eth0 up",
                    Job::address(host)
                ),
            )?;
        }
        Ok(network)
    }

    /// The words that run a command on a host.
    pub(crate) fn enter(&self, host: usize) -> Vec<String> {
        self.enter_keeper(host + 1)
    }

    fn enter_keeper(&self, keeper: usize) -> Vec<String> {
        let user = ["-U", "--preserve-credentials"].into_iter().filter(|_| !self.is_root);
        ["nsenter", "-n"]
            .into_iter()
            .chain(user)
            .map(Into::into)
            .chain([format!("--target={}", self.keepers[keeper].id())])
            .collect()
    }

    /// Starts a keeper in a new namespace, and waits until it is there.
    fn keep(&mut self, mut words: Vec<String>, flags: &str) -> io::Result<u32> {
        words.extend(["unshare", flags, "sh", "-c", "echo ready && exec cat"].map(Into::into));
        let mut keeper = Command::new(&words[0])
            .args(&words[1..])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (pid, output) = (keeper.id(), keeper.stdout.take());
        self.keepers.push(keeper);
        match output.and_then(|output| BufReader::new(output).lines().next()) {
            Some(line) => line.map(|_| pid),
            None => Err(io::Error::other(format!("`{}` failed", words.join(" ")))),
        }
    }

    fn run(&self, keeper: usize, script: &str) -> io::Result<()> {
        let words = self.enter_keeper(keeper);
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
        for keeper in &mut self.keepers {
            let _ = keeper.kill().and_then(|()| keeper.wait());
        }
    }
}
