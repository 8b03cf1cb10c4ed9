//! How messages share a link, and how a link spreads over connections and interfaces.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;

use c10d::{Error, ReduceOp};
use c10d_testkit::{Connection, Job, Link, Rank};

use crate::network::bed::*;
use crate::support::*;

fn pattern(len: usize, salt: usize) -> Vec<u32> {
    (salt as u32..).take(len / 4).collect()
}

#[test]
fn a_long_message_holds_up_no_other_group_or_tag() {
    const LONG: usize = 24 << 20;
    spread_job(2).link(Link::default().mbit_per_s(100.0)).run(|rank| {
        let pg = start(&rank);
        let other = pg.split(Some(0), 0).unwrap().unwrap();
        let receiving = (rank.rank == 1).then(|| pg.irecv(vec![0u32; LONG / 4], 0, 0));
        let sending = (rank.rank == 0).then(|| pg.isend(pattern(LONG, 0), 1, 0));
        other.all_reduce(&mut [1], ReduceOp::Sum).unwrap();
        exchange(&pg, 1000).unwrap();
        if let Some(receiving) = receiving {
            assert!(!receiving.is_completed());
            assert!(receiving.wait().unwrap().0 == pattern(LONG, 0));
        }
        sending.map(|sending| sending.wait().unwrap());
    });
}

#[test]
fn messages_whose_chunks_interleave_arrive_whole_and_in_order_for_each_tag() {
    // Together they are past the credit, so that the later ones are offered.
    let lens = [9 << 20, 4, 3 << 20, 0, 1 << 20, 14 << 20, 4096, 2 << 20];
    let messages =
        || (0..3).flat_map(move |tag| lens.into_iter().map(move |len| (tag, len))).enumerate();
    on_every_layout(2, |pg, rank| {
        if rank.rank == 0 {
            let post = |(salt, (tag, len))| pg.isend(pattern(len, salt), 1, tag);
            for sending in Vec::from_iter(messages().map(post)) {
                sending.wait().unwrap();
            }
            return;
        }
        // The last tag first, so that the others' messages are early.
        for (salt, (tag, len)) in
            (0..3).rev().flat_map(|tag| messages().filter(move |it| it.1.0 == tag))
        {
            let mut received = vec![0u32; len / 4];
            pg.recv(&mut received, 0, tag).unwrap();
            assert!(received == pattern(len, salt), "message {salt}");
        }
    });
}

#[test]
fn a_receive_behind_others_keeps_its_own_deadline() {
    const TIMEOUT: Duration = Duration::from_secs(3);
    job(2, Layout::Tcp).run(|rank| {
        let pg = c10d::init().unwrap();
        if rank.rank == 0 {
            let patient = pg.with_timeout(Duration::MAX).irecv([0u8], 1, 0);
            let [first, second] = [1, 2].map(|tag| pg.with_timeout(TIMEOUT).irecv([0u8], 1, tag));
            let posted = std::time::Instant::now();
            std::thread::sleep(TIMEOUT * 5 / 6);
            assert!(first.cancel());
            assert!(matches!(second.wait().unwrap_err().into(), Error::Timeout { .. }));
            // Had it counted only from the first one's end, it would take nearly twice as long.
            assert!(
                (TIMEOUT * 9 / 10..TIMEOUT * 5 / 3).contains(&posted.elapsed()),
                "{:?}",
                posted.elapsed()
            );
            patient.wait().unwrap_err();
        }
        rank.meet("over", 0..2);
    });
}

/// The connections that have carried a good part of a long exchange.
fn busy_connections(rank: &Rank) -> Vec<Connection> {
    rank.network().connections().into_iter().filter(|it| it.bytes > 1 << 20).collect()
}

/// The sockets that this process has open, by their inodes.
fn open_sockets() -> BTreeSet<String> {
    let open = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let targets =
        open.filter_map(|entry| Some(entry.path().read_link().ok()?.display().to_string()));
    targets.filter(|target| target.starts_with("socket:")).collect()
}

#[test]
fn sockets_share_the_bytes_and_go_to_the_listed_interfaces_in_turn() {
    for (sockets, addresses) in [(1, 1), (4, 2)] {
        let job = job_on_hosts(&[0, 1]).env("C10D_SOCKET_IFNAME", "eth0,nope0,eth0:b");
        job.env("C10D_SOCKETS", sockets).run(|rank| {
            let alias = format!("addr add 10.78.0.{}/24 dev eth0 label eth0:b", rank.rank + 1);
            assert!(Command::new("ip").args(alias.split(' ')).status().unwrap().success());
            let pg = c10d::init().unwrap();
            exchange(&pg, 8 << 20).unwrap();
            let busy = busy_connections(&rank);
            assert_eq!(busy.len(), sockets);
            assert_eq!(BTreeSet::from_iter(busy.iter().map(|it| it.peer.ip())).len(), addresses);
            assert!(busy.iter().any(|it| it.peer.ip().to_string() == Job::address(1 - rank.rank)));
            pg.barrier().unwrap();
        });
    }
}

#[test]
fn a_reset_of_any_one_socket_that_loses_nothing_goes_unnoticed() {
    Wiring { sockets: 3, tls: true }.apply(spread_job(2)).run(|rank| {
        let pg = start(&rank);
        for round in 0..3 {
            exchange(&pg, 6 << 20).unwrap();
            let before = open_sockets();
            rank.meet(&format!("idle-{round}"), 0..2);
            if rank.rank == 0 {
                assert!(busy_connections(&rank)[round].reset());
            }
            rank.meet(&format!("reset-{round}"), 0..2);
            // The kernel ends a connection before the rank sees that. A send in between is lost.
            eventually("this rank has closed the whole link", || {
                before.difference(&open_sockets()).count() >= 3
            });
            assert!(busy_connections(&rank).is_empty());
            rank.meet(&format!("replaced-{round}"), 0..2);
        }
        exchange(&pg, 6 << 20).unwrap();
        pg.close().unwrap();
    });
}

#[test]
fn what_was_sent_over_several_sockets_arrives_after_the_sender_has_gone() {
    let job = spread_job(2).link(Link::default().mbit_per_s(20.0));
    Wiring { sockets: 4, tls: true }.apply(job).run(|rank| {
        let pg = start(&rank);
        if rank.rank == 0 {
            pg.send(&pattern(2 << 20, 0), 1, 0).unwrap();
            pg.close().unwrap();
            rank.network().black_hole(0, 1);
            rank.post("closed", true);
        } else {
            rank.fetch::<bool>("closed");
            let mut received = vec![0u32; 1 << 19];
            pg.recv(&mut received, 0, 0).unwrap();
            assert!(received == pattern(2 << 20, 0));
            rank.network().heal();
        }
    });
}

#[test]
fn many_peers_may_dial_many_sockets_at_once() {
    let link = Link::default().round_trip(Duration::from_millis(20));
    spread_job(6).link(link).env("C10D_SOCKETS", 64).run(|rank| {
        let pg = c10d::init().unwrap();
        let mut ranks = [0; 6];
        pg.all_gather(&[rank.rank as u8], &mut ranks).unwrap();
        assert_eq!(ranks, [0, 1, 2, 3, 4, 5]);
        pg.close().unwrap();
    });
}
