//! How much of a link each collective fills, beside a bare socket, Gloo and Open MPI.
//!
//! Each rank of the job only stands for a place. It starts every contestant's own program there, and
//! `xtask` names those in `BENCH_C10D`, `BENCH_GLOO` and `BENCH_MPI`.

use std::io::{self, Read};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, fs};

use c10d_testkit::{Job, Rank};

use crate::support::job_on_hosts;
use crate::{DELAYS_MS, gigabit, row, run};

const BYTES: usize = 32 << 20;
const COLLECTIVES: [&str; 5] =
    ["all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"];

/// `hosts` with `each` ranks.
#[derive(Clone, Copy)]
struct Layout {
    hosts: usize,
    each: usize,
}

impl Layout {
    /// The fewest bytes that must cross the busiest link, in one direction.
    fn least_bytes(self, collective: &str) -> f64 {
        let abroad = 1.0 - 1.0 / self.hosts as f64;
        let factor = match collective {
            "all_reduce" => 2.0 * abroad,
            "broadcast" => 1.0,
            "all_to_all" => self.each as f64 * abroad,
            _ => abroad,
        };
        factor * BYTES as f64
    }
}

/// The bytes a second of one connection, once it is up to speed. Only rank 0 gets it.
fn bare_socket(rank: &Rank) -> Option<f64> {
    const LEN: u64 = 128 << 20;
    let address = format!("{}:7000", Job::address(0));
    if rank.rank + 1 == rank.size {
        rank.fetch::<bool>("listening");
        let mut stream =
            io::BufWriter::with_capacity(1 << 20, TcpStream::connect(&address).unwrap());
        io::copy(&mut io::repeat(0).take(2 * LEN), &mut stream).unwrap();
    }
    (rank.rank == 0).then(|| {
        let listener = TcpListener::bind(&address).unwrap();
        rank.post("listening", true);
        let mut stream = io::BufReader::with_capacity(1 << 20, listener.accept().unwrap().0);
        let [_, seconds] = [(); 2].map(|()| {
            let started = Instant::now();
            assert_eq!(io::copy(&mut stream.by_ref().take(LEN), &mut io::sink()).unwrap(), LEN);
            started.elapsed().as_secs_f64()
        });
        LEN as f64 / seconds
    })
}

/// The command in a variable, followed by `words`.
fn command(variable: &str, words: &str) -> Option<Command> {
    let line = format!("{} {words}", env::var(variable).ok()?);
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next()?);
    command.args(words);
    Some(command)
}

fn output(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{command:?} failed");
    String::from_utf8(output.stdout).unwrap()
}

/// Like the others, it gives microseconds on rank 0 if its program is named.
fn ours(collective: &str) -> Option<f64> {
    let form = if matches!(collective, "reduce_scatter" | "all_to_all") {
        "out-of-place"
    } else {
        "in-place"
    };
    let words = format!("bench {collective} --json --iters 2 -b {BYTES} -e {BYTES} --only {form}");
    let report: serde_json::Value =
        serde_json::from_str(&output(&mut command("BENCH_C10D", &words)?)).ok()?;
    report["results"][0][form.replace('-', "_")]["time_us"].as_f64()
}

fn gloo(collective: &str) -> Option<f64> {
    let mut script = command("BENCH_GLOO", &format!("gloo {collective}:{BYTES}"))?;
    output(script.env("GLOO_SOCKET_IFNAME", "eth0")).trim().parse().ok()
}

fn open_mpi(rank: &Rank, layout: Layout, collective: &str) -> Option<f64> {
    let program = env::var("BENCH_MPI").ok().filter(|_| rank.rank == 0)?;
    // In place of ssh, this enters the host's network, under a host name of its own.
    let mut agent = "#!/bin/sh\ncase $1 in\n".to_owned();
    for host in 0..layout.hosts {
        let pid: u32 = rank.fetch(&format!("pid-{}", host * layout.each));
        agent += &format!("{}) pid={pid};;\n", Job::address(host));
    }
    agent += "esac\nshift\nexec nsenter -n -t $pid unshare -u sh -c \"hostname host$pid; $*\"\n";
    let path = rank.directory().join("agent");
    fs::write(&path, agent).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    let hosts: Vec<_> =
        (0..layout.hosts).map(|host| format!("{}:{}", Job::address(host), layout.each)).collect();
    let words = format!(
        "--allow-run-as-root --host {} --bind-to none --mca plm_rsh_agent {} --mca pml ob1 \
         --mca btl self,vader,tcp --mca btl_tcp_if_include eth0 --mca oob_tcp_if_include eth0 \
         --mca mpi_yield_when_idle 1 --mca rtc ^hwloc {program} {collective} {BYTES}",
        hosts.join(","),
        path.display()
    );
    let mut mpirun = Command::new("mpirun.openmpi");
    output(mpirun.args(words.split_whitespace()).env("TMPDIR", rank.directory()))
        .trim()
        .parse()
        .ok()
}

#[test]
fn beside_peers() {
    let layouts = [(2, 1), (2, 2), (4, 1)].map(|(hosts, each)| Layout { hosts, each });
    for (layout, delay) in
        layouts.into_iter().flat_map(|layout| DELAYS_MS.map(|delay| (layout, delay)))
    {
        let Layout { hosts, each } = layout;
        let places: Vec<_> = (0..hosts * each).map(|rank| rank / each).collect();
        run(job_on_hosts(&places).link(gigabit(delay)), |rank| {
            let bare = bare_socket(&rank).unwrap_or(0.0);
            let mut cells = vec![
                format!("{hosts} x {each}"),
                format!("{delay} ms"),
                format!("{:.0}", bare * 8e-6),
            ];
            for collective in COLLECTIVES {
                let contestants: [&dyn Fn() -> Option<f64>; 3] =
                    [&|| ours(collective), &|| gloo(collective), &|| {
                        open_mpi(&rank, layout, collective)
                    }];
                let [ours, gloo, mpi] = [0, 1, 2].map(|index| {
                    rank.meet(&format!("{collective}-{index}"), 0..rank.size);
                    let share =
                        |micros: f64| layout.least_bytes(collective) / (micros * 1e-6) / bare;
                    contestants[index]()
                        .map_or("-".into(), |micros| format!("{:.0}", 100.0 * share(micros)))
                });
                cells.push(format!("**{ours}** / {gloo} / {mpi}"));
            }
            rank.meet("over", 0..rank.size);
            row(&rank, &cells);
        });
    }
}
