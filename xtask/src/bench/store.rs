//! Our store's server and PyTorch's, under the same load from one thread.
//!
//! All clients connect and pass a barrier. Then each sends a request before any reply is read, as
//! the ranks of a starting job do, and that is repeated.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::Instant;
use std::{fs, iter, slice};

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::report::{Table, figure};
use super::{Args, median};
use crate::python;
use crate::shell::command;

const CLIENTS: usize = 10_000;
const WAVES: usize = 10;

/// PyTorch's server. It is given a socket, since by itself it would listen on every address.
const PYTORCH: &str = "
import socket, sys, torch.distributed as dist
listener = socket.create_server(('127.0.0.1', 0), backlog=65535)
port = listener.getsockname()[1]
store = dist.TCPStore('127.0.0.1', port, is_master=True, master_listen_fd=listener.detach())
print(f':{port}', flush=True)
sys.stdin.read()";

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Server {
    fn mebibytes(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let value =
            status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1));
        Ok(value.context("the kernel reports no memory")?.parse::<f64>()? / 1024.0)
    }

    fn cpu_seconds(&self) -> Result<f64> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.0.id()))?;
        let times = threads
            .flatten()
            .filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
        Ok(times.filter_map(|time| time.split(' ').next()?.parse::<f64>().ok()).sum::<f64>() / 1e9)
    }
}

fn length_prefixed(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

/// Sends each client's request, and then checks each one's reply.
fn wave(clients: &mut [TcpStream], requests: &[Vec<u8>], reply: &[u8]) -> Result<()> {
    for (client, request) in iter::zip(&mut *clients, requests.iter().cycle()) {
        client.write_all(request)?;
    }
    let mut received = vec![0; reply.len()];
    for client in clients {
        client.read_exact(&mut received)?;
        ensure!(received == reply, "a server gave a wrong reply");
    }
    Ok(())
}

/// What one run shows of a server.
struct Sample {
    requests_per_second: f64,
    cpu_micros_per_request: f64,
    peak_mebibytes: f64,
    /// How far the peak is above the memory of the idle server.
    client_mebibytes: f64,
}

fn measure(server: &mut Command) -> Result<Sample> {
    let mut server = Server(server.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
    let stdout = server.0.stdout.take().context("no output")?;
    let line = BufReader::new(stdout).lines().next().context("no port")??;
    let port = line.rsplit(':').next().unwrap_or_default().parse()?;
    let idle = server.mebibytes("VmRSS")?;

    let greeting = [[&[0][..], &0x3C85_F7CE_u32.to_ne_bytes(), b"\x0dping"].concat()];
    let mut clients = Vec::new();
    for _ in 0..CLIENTS {
        let mut client = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        client.set_nodelay(true)?;
        wave(slice::from_mut(&mut client), &greeting, b"ping")?;
        clients.push(client);
    }
    let parties = (CLIENTS as i64).to_ne_bytes();
    let barrier = [vec![18], length_prefixed(b"/barrier"), parties.into()].concat();
    wave(&mut clients, &[barrier], &[0])?;

    // A set has no reply, so a get follows it.
    let value = length_prefixed(&[7; 64]);
    let key = |client: usize| length_prefixed(format!("/key/{client}").as_bytes());
    let requests: Vec<_> = (0..CLIENTS)
        .map(|client| [vec![1], key(client), value.clone(), vec![3], key(client)].concat())
        .collect();
    let count = (2 * CLIENTS * WAVES) as f64;
    let started = Instant::now();
    let cpu_before = server.cpu_seconds()?;
    for _ in 0..WAVES {
        wave(&mut clients, &requests, &value)?;
    }
    let seconds = started.elapsed().as_secs_f64();
    let cpu = server.cpu_seconds()? - cpu_before;
    let peak = server.mebibytes("VmHWM")?;
    // The side that closes first keeps its port for a minute, and the server has only one.
    drop(server);
    Ok(Sample {
        requests_per_second: count / seconds,
        cpu_micros_per_request: cpu / count * 1e6,
        peak_mebibytes: peak,
        client_mebibytes: peak - idle,
    })
}

pub(super) fn main(ours: &str, args: &Args) -> Result<Table> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    ensure!(
        hard > CLIENTS as u64 + 100,
        "{CLIENTS} clients need more open files than `ulimit -Hn` allows"
    );
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    let mut pytorch = python::tool("python", "-c");
    pytorch.arg(PYTORCH);
    let mut servers =
        [("c10d", command(ours, "store --port 0"), Vec::new()), ("PyTorch", pytorch, Vec::new())];
    for _ in 0..args.rounds {
        for (_, server, samples) in &mut servers {
            samples.push(measure(server)?);
        }
    }
    let mut table = Table::new(&[
        "Server",
        "Requests a second",
        "CPU µs a request",
        "Peak MiB",
        "Of those, for the clients",
    ]);
    for (name, _, samples) in servers {
        let cell = |field: fn(&Sample) -> f64| figure(median(samples.iter().map(field).collect()));
        table.row(&[
            name,
            &cell(|sample| sample.requests_per_second),
            &cell(|sample| sample.cpu_micros_per_request),
            &cell(|sample| sample.peak_mebibytes),
            &cell(|sample| sample.client_mebibytes),
        ]);
    }
    Ok(table)
}
