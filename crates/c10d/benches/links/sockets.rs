//! Several sockets under a cap on each flow, sharing a link, and the cost of TLS.

use std::env;
use std::process::Command;
use std::time::Instant;

use c10d::{ProcessGroup, ReduceOp};
use c10d_testkit::{Authority, Job, Rank};

use crate::support::job_on_hosts;
use crate::{DELAYS_MS, gigabit, row, run, time};

/// The Mbit/s of each group's all-reduce of `bytes`: the median of three alternating rounds.
fn compare(rank: &Rank, scene: &str, groups: [ProcessGroup; 2], bytes: usize) {
    let mut buffer = vec![1f32; bytes / 4];
    let rounds = [(); 3].map(|()| {
        groups
            .each_ref()
            .map(|pg| time(pg, 3, || pg.all_reduce(&mut buffer, ReduceOp::Max).unwrap()))
    });
    let [first, second] = [0, 1].map(|index| {
        let mut times = rounds.map(|times| times[index]);
        bytes as f64 * 8e-6 / *times.select_nth_unstable_by(1, f64::total_cmp).1
    });
    row(
        rank,
        &[
            scene.into(),
            format!("{first:.0} Mbit/s"),
            format!("{second:.0} Mbit/s"),
            format!("{:.2}", second / first),
        ],
    );
}

#[test]
fn capped_flows() {
    for delay in DELAYS_MS {
        run(job_on_hosts(&[0, 1]).link(gigabit(delay).flow_mbit_per_s(200.0)), |rank| {
            let groups = [1, 4].map(|sockets| c10d::builder().sockets(sockets).init().unwrap());
            compare(
                &rank,
                &format!("Flows capped at 200 Mbit/s, {delay} ms: 1 socket, then 4"),
                groups,
                32 << 20,
            );
        });
    }
}

#[test]
fn encryption() {
    let jobs = [
        ("1 Gbit/s, 10 ms", job_on_hosts(&[0, 1]).link(gigabit(10)), 32 << 20),
        ("Loopback", Job::new(2).env("C10D_TRANSPORT", "tcp"), 128 << 20),
    ];
    for (name, job, bytes) in jobs {
        run(job, |rank| {
            let directory = rank.directory();
            if rank.rank == 0 {
                Authority::new(directory, "authority", 1).issue("rank", 1);
            }
            rank.meet("certified", 0..2);
            env::set_current_dir(directory).unwrap();
            let builder = |store| {
                c10d::builder().init_method(format!("file://{}/{store}", directory.display()))
            };
            let builders =
                [builder("plain"), builder("tls").tls("authority.pem", "rank.pem", "rank.key")];
            let interface = if name == "Loopback" { "lo" } else { "eth0" };
            let groups = builders.map(|builder| builder.socket_ifname(interface).init().unwrap());
            compare(&rank, &format!("{name}: in the clear, then TLS"), groups, bytes);
        });
    }
}

/// The sorted milliseconds of the small calls that `other` makes while `pg` carries 1 GiB.
fn calls_meanwhile(pg: &ProcessGroup, other: &ProcessGroup) -> Vec<f64> {
    let buffer = vec![1u8; 1 << 30];
    other.barrier().unwrap();
    let is_completed: Box<dyn Fn() -> bool> = if pg.rank() == 0 {
        let sending = pg.isend(buffer, 1, 0);
        Box::new(move || sending.is_completed())
    } else {
        let receiving = pg.irecv(buffer, 0, 0);
        Box::new(move || receiving.is_completed())
    };
    let (mut times, mut is_over) = (Vec::new(), [false]);
    while is_over == [false] {
        let started = Instant::now();
        is_over = [is_completed()];
        other.all_reduce(&mut is_over, ReduceOp::Min).unwrap();
        times.push(started.elapsed().as_secs_f64() * 1e3);
    }
    other.all_reduce(&mut times, ReduceOp::Max).unwrap();
    times.sort_by(f64::total_cmp);
    times
}

#[test]
fn small_calls_behind_a_long_message() {
    for (control, delay) in [("bbr", 2), ("bbr", 10), ("cubic", 10)] {
        run(job_on_hosts(&[0, 1]).link(gigabit(delay)), |rank| {
            let route =
                format!("route add {} dev eth0 congctl {control}", Job::address(1 - rank.rank));
            assert!(Command::new("ip").args(route.split(' ')).status().unwrap().success());
            rank.meet("routed", 0..2);
            let pg = c10d::init().unwrap();
            let other = pg.split(Some(0), 0).unwrap().unwrap();
            // A new connection's slow start is not the long message's doing.
            pg.all_reduce(&mut vec![0u8; 32 << 20], ReduceOp::Max).unwrap();
            let times = calls_meanwhile(&pg, &other);
            let [high, worst] = [99, 100]
                .map(|percent| format!("{:.0} ms", times[(times.len() - 1) * percent / 100]));
            let scene = format!(
                "Small calls behind another group's 1 GiB `isend`, {delay} ms, `{control}`: 99th percentile, then worst"
            );
            row(&rank, &[scene, high, worst, String::new()]);
        });
    }
}
