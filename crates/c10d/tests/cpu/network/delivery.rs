//! What a rank has sent arrives although the rank is gone, or else the rank is told.

use std::path::Path;

use c10d::{Error, ProcessGroup, Result};
use c10d_testkit::{Job, Link, Outcome, Rank};

use super::bed::*;
use crate::support::*;

const WARNING: &str = "may not have received";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ending {
    Close,
    Drop,
    Exit,
}

/// Whether the sender broadcasts, and how it then ends.
const CASES: [(bool, Ending); 4] =
    [(false, Ending::Close), (true, Ending::Close), (false, Ending::Drop), (true, Ending::Exit)];

/// The cases wait side by side: ranks `2 * n` and `2 * n + 1` are a job of their own for case `n`.
fn pairs() -> Job {
    let size = 2 * CASES.len();
    (0..size).fold(spread_job(size).env("WORLD_SIZE", 2), |job, rank| {
        job.rank_env(rank, "RANK", rank % 2).rank_env(rank, "C10D_JOB_ID", rank / 2)
    })
}

fn start_pair(rank: &Rank) -> ProcessGroup {
    // With this host's send buffers so large, a send returns long before its bytes have left.
    std::fs::write("/proc/sys/net/ipv4/tcp_wmem", "4096 4194304 4194304").unwrap();
    let pg = c10d::init().unwrap();
    exchange(&pg, 1).unwrap();
    rank.meet("started", 0..rank.size);
    pg
}

fn message(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

/// Returns what `close` did, if the case calls it.
fn send_and_end(pg: ProcessGroup, rank: &Rank, len: usize) -> Result<()> {
    let (broadcasts, ending) = CASES[rank.rank / 2];
    if broadcasts { pg.broadcast(&mut message(len), 0) } else { pg.send(&message(len), 1, 0) }
        .unwrap();
    match ending {
        Ending::Close => return pg.close(),
        Ending::Drop => drop(pg),
        Ending::Exit => std::process::exit(0),
    }
    Ok(())
}

fn receive(pg: &ProcessGroup, rank: &Rank, len: usize) {
    let (broadcasts, _) = CASES[rank.rank / 2];
    let mut buffer = vec![0u8; len];
    if broadcasts { pg.broadcast(&mut buffer, 0) } else { pg.recv(&mut buffer, 0, 0).map(drop) }
        .unwrap();
    assert!(buffer == message(len));
}

fn is_sender_running(receiver: &Rank) -> bool {
    let pid: String = receiver.fetch(&format!("pid-{}", receiver.rank - 1));
    Path::new("/proc").join(pid).exists()
}

fn assert_no_warning(outcome: &Outcome) {
    assert!(!outcome.to_string().contains(WARNING), "{outcome}");
}

#[test]
fn what_was_sent_arrives_over_a_slow_link_after_the_sender_has_ended() {
    /// Over eight seconds' worth.
    const LEN: usize = 1_000_000;
    let body = |rank: Rank| {
        let pg = start_pair(&rank);
        match pg.rank() {
            0 => send_and_end(pg, &rank, LEN).unwrap(),
            _ => receive(&pg, &rank, LEN),
        }
    };
    pairs().link(Link::default().mbit_per_s(1.0)).run_and_check(body, assert_no_warning);
}

#[test]
fn what_was_sent_during_an_outage_arrives_after_the_sender_has_ended() {
    const LEN: usize = 100_000;
    let body = |rank: Rank| {
        let pg = start_pair(&rank);
        rank.network().isolate(rank.rank, &[]);
        rank.meet("cut", 0..rank.size);
        if pg.rank() == 0 {
            return send_and_end(pg, &rank, LEN).unwrap();
        }
        std::thread::scope(|threads| {
            threads.spawn(|| {
                sleep_ms(5500);
                let has_waited = is_sender_running(&rank);
                rank.meet("waited", (1..rank.size).step_by(2));
                rank.network().heal();
                assert!(has_waited, "the sender ended before its bytes could have arrived");
            });
            receive(&pg, &rank, LEN);
        });
    };
    pairs().run_and_check(body, assert_no_warning);
}

#[test]
fn a_sender_that_gives_up_on_delivery_says_so() {
    let body = |rank: Rank| {
        let pg = start_pair(&rank);
        if pg.rank() == 1 {
            return eventually("the sender has given up", || !is_sender_running(&rank));
        }
        rank.network().black_hole(rank.rank, rank.rank + 1);
        let outcome = send_and_end(pg, &rank, 100_000);
        if CASES[rank.rank / 2].1 == Ending::Close {
            let error = outcome.unwrap_err();
            assert!(matches!(&error, Error::Timeout { ranks, .. } if ranks == &[1]), "{error}");
            assert_says(&error, "rank 1");
        }
    };
    pairs().env("C10D_TIMEOUT", "3s").run_and_check(body, |outcome| {
        for (case, (_, ending)) in CASES.into_iter().enumerate() {
            let has_warned = outcome.output(2 * case).contains(WARNING);
            assert!(has_warned || ending == Ending::Close, "no warning on {ending:?}\n{outcome}");
        }
    });
}
