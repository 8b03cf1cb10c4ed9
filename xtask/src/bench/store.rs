//! Our store's server and PyTorch's, under the same load from one thread.
//!
//! All clients connect and pass a barrier. Then each sends a request before any reply is read, as
//! the ranks of a starting job do, and that is repeated.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::Instant;
use std::{fs, iter};

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::report::{Table, figure};
use super::{Args, median};
use crate::python;
use crate::shell::command;

const CLIENTS: usize = 10_000;
const WAVES: usize = 10;

/// It listens on a socket that is made for it, since by itself it would take every address.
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

fn bytes(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

/// Sends each client's request, and then checks each one's reply.
fn wave(clients: &mut [TcpStream], requests: &[Vec<u8>], reply: &[u8]) -> Result<()> {
    iter::zip(&mut *clients, requests.iter().cycle())
        .try_for_each(|(client, request)| client.write_all(request))?;
    let mut received = vec![0; reply.len()];
    for client in clients {
        client.read_exact(&mut received)?;
        ensure!(received == reply, "a server gave a wrong reply");
    }
    Ok(())
}

/// Requests a second, the server's microseconds for each, its peak memory, and the rise in that.
fn measure(server: &mut Command) -> Result<[f64; 4]> {
    let mut server = Server(server.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
    let line = BufReader::new(server.0.stdout.take().context("no output")?)
        .lines()
        .next()
        .context("no port")??;
    let (port, idle) =
        (line.rsplit(':').next().unwrap_or_default().parse()?, server.mebibytes("VmRSS")?);

    let greeting = [&[0][..], &0x3C85_F7CE_u32.to_ne_bytes(), b"\x0dping"].concat();
    let connect = |_| {
        let mut client = [TcpStream::connect((Ipv4Addr::LOCALHOST, port))?];
        client[0].set_nodelay(true)?;
        wave(&mut client, std::slice::from_ref(&greeting), b"ping").map(|()| client)
    };
    let mut clients: Vec<_> =
        (0..CLIENTS).map(connect).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
    wave(
        &mut clients,
        &[[vec![18], bytes(b"/barrier"), (CLIENTS as i64).to_ne_bytes().into()].concat()],
        &[0],
    )?;

    // A set has no reply, so a get follows it.
    let (value, key) =
        (bytes(&[7; 64]), |client: usize| bytes(format!("/key/{client}").as_bytes()));
    let requests: Vec<_> = (0..CLIENTS)
        .map(|client| [vec![1], key(client), value.clone(), vec![3], key(client)].concat())
        .collect();
    let (started, cpu, count) =
        (Instant::now(), server.cpu_seconds()?, (2 * CLIENTS * WAVES) as f64);
    (0..WAVES).try_for_each(|_| wave(&mut clients, &requests, &value))?;
    let (seconds, cpu, peak) =
        (started.elapsed().as_secs_f64(), server.cpu_seconds()? - cpu, server.mebibytes("VmHWM")?);
    // The side that closes first keeps its port for a minute, and the server has only one.
    drop(server);
    Ok([count / seconds, cpu / count * 1e6, peak, peak - idle])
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
        for (_, server, figures) in &mut servers {
            figures.push(measure(server)?);
        }
    }
    let mut table = Table::new(&[
        "Server",
        "Requests a second",
        "CPU µs a request",
        "Peak MiB",
        "Of those, for the clients",
    ]);
    for (name, _, figures) in servers {
        let [rate, cpu, peak, rise] = [0, 1, 2, 3]
            .map(|column| figure(median(figures.iter().map(|row| row[column]).collect())));
        table.row(&[name, &rate, &cpu, &peak, &rise]);
    }
    Ok(table)
}
