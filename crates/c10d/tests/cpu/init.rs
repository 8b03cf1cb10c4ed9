//! Meeting the other ranks, and bad settings.

use c10d::store::{MemoryStore, Store};
use c10d::{Error, ReduceOp};
use c10d_testkit::Job;

use crate::support::*;

#[test]
fn with_no_launcher_there_is_a_group_of_one() {
    Job::new(1).env("RANK", "").env("WORLD_SIZE", " ").run(|_| {
        let pg = c10d::init().unwrap();
        let mut buffer = [3u8];
        pg.all_reduce(&mut buffer, ReduceOp::Avg).unwrap();
        assert_eq!(
            (pg.rank(), pg.world_size(), pg.local_rank(), pg.backend(), buffer),
            (0, 1, 0, "gloo", [3])
        );
    });
}

#[test]
fn a_bad_setting_is_named_with_what_it_accepts() {
    let cases = [
        ("RANK", "-1", "counted from 0"),
        ("RANK", "1", "less than WORLD_SIZE"),
        ("WORLD_SIZE", "65537", "65536"),
        ("C10D_BACKEND", "glue", "gloo"),
        ("C10D_TIMEOUT", "soon", "500ms"),
        ("C10D_TRANSPORT", "udp", "auto, shm or tcp"),
        ("C10D_ALGORITHM", "all_reduce=magic", "ring"),
        ("C10D_REPRODUCIBLE", "maybe", "true"),
        ("C10D_DEBUG", "loud", "detail"),
        ("C10D_INIT_METHOD", "node:1", "file://path"),
        ("C10D_SOCKETS", "0", "from 1 to 64"),
        ("C10D_SOCKETS", "many", "from 1 to 64"),
        ("C10D_SOCKET_IFNAME", "nope0", "lo (127.0.0.1)"),
    ];
    for (name, value, accepts) in cases {
        Job::new(1).env(name, value).run(|_| {
            let error = failure(c10d::init);
            assert!(matches!(error, Error::Config { .. }), "{error}");
            for part in [name, value, accepts] {
                assert_says(&error, part);
            }
        });
    }
    Job::new(1)
        .env("C10D_TLS_CERT", "rank.pem")
        .run(|_| assert_says(&failure(c10d::init), "TLS also needs C10D_TLS_CA and C10D_TLS_KEY"));
    Job::new(1)
        .env("WORLD_SIZE", 2)
        .run(|_| assert_says(&failure(c10d::init), "MASTER_ADDR is not set"));
    let pair =
        Job::new(1).env("WORLD_SIZE", 2).env("MASTER_ADDR", "localhost").env("MASTER_PORT", 1);
    let master_cases =
        [("MASTER_ADDR", "localhost:1", "without a port"), ("MASTER_PORT", "0", "1 to 65535")];
    for (name, value, accepts) in master_cases {
        pair.clone().env(name, value).run(|_| assert_says(&failure(c10d::init), accepts));
    }
    // The builder wins, and keywords may be typed loosely.
    Job::new(1)
        .env("C10D_TIMEOUT", "soon")
        .env("C10D_TRANSPORT", " TCP\r")
        .env("RANK", "0\r")
        .env("C10D_BACKEND", "Gloo ")
        .env("C10D_REPRODUCIBLE", "Off")
        .env("C10D_DEBUG", "DETAIL\r")
        .env("C10D_SOCKET_IFNAME", "nope0, lo\r")
        .run(|_| assert!(c10d::builder().timeout(PROMPTLY).init().is_ok()));
}

#[test]
fn ranks_that_do_not_fit_together_all_say_why() {
    let cases = [
        ("WORLD_SIZE", "4", "rank 2 has world size 4"),
        ("RANK", "1", "two processes claim rank 1"),
        ("C10D_REPRODUCIBLE", "1", "C10D_REPRODUCIBLE=1 but rank 0 has"),
        ("C10D_ALGORITHM", "reduce=tree", "rank 2 has C10D_ALGORITHM=reduce=tree"),
        ("C10D_DEBUG", "detail", "rank 2 has C10D_BACKEND=gloo C10D_DEBUG=detail"),
    ];
    for (name, value, message) in cases {
        // Rank 0 serves the store, and must keep it up until the others have learnt the reason.
        job_on_hosts(&[0, 0, 0]).rank_env(2, name, value).run(|rank| {
            sleep_ms(if rank.rank == 2 { 1000 } else { 0 });
            assert_says(&failure(c10d::init), message);
        });
    }
}

#[test]
fn a_rank_that_never_starts_is_named() {
    for absent in [0, 2] {
        plain_job(3).env("C10D_TIMEOUT", "1s").run(|rank| {
            rank.meet("started", 0..3);
            if rank.rank != absent {
                let error = failure(c10d::init);
                assert_late(&error, &[absent], &format!("waiting for rank {absent};"));
            }
        });
    }
}

#[test]
fn rank_zero_serves_one_init_after_another_on_the_same_port() {
    job_on_hosts(&[0, 1, 1]).run(|rank| {
        for cycle in 0..30 {
            sleep_ms(((cycle * 7 + rank.rank * 3) % 5) as u64);
            let pg = c10d::builder()
                .init_method(format!("tcp://{}:29501", Job::address(0)))
                .init()
                .unwrap();
            assert_eq!(pg.all_gather_object(&cycle).unwrap(), [cycle; 3]);
        }
    });
}

#[test]
fn under_a_launcher_rank_zero_serves_a_url_with_another_port() {
    job_on_hosts(&[0, 1]).env("TORCHELASTIC_USE_AGENT_STORE", "True").run(|_| {
        let url = format!("tcp://{}:29501", Job::address(0));
        let pg = c10d::builder().init_method(url).timeout(PROMPTLY).init().unwrap();
        assert_eq!(pg.all_gather_object(&pg.rank()).unwrap(), [0, 1]);
    });
}

#[test]
fn leftovers_of_a_crashed_init_are_ignored() {
    let store = MemoryStore::new();
    let join = |rank: usize| {
        c10d::builder().store(store.clone()).rank(rank).world_size(2).timeout(PROMPTLY)
    };
    let stale = 7u128;
    store.set("c10d/generation", &stale.to_le_bytes()).unwrap();
    store.set(&format!("c10d/{stale:032x}/entries"), b"\xff\xff garbage").unwrap();
    store.set(&format!("c10d/{stale:032x}/verdict"), &[2]).unwrap();
    std::thread::scope(|threads| {
        threads.spawn(|| join(1).init().unwrap().barrier().unwrap());
        sleep_ms(100);
        join(0).init().unwrap().barrier().unwrap();
    });
}

#[test]
fn ranks_on_threads_give_the_first_error_or_panic() {
    Job::new(1).run(|_| {
        let one_fails = |pg: &c10d::ProcessGroup| match pg.rank() {
            1 => Err(Error::unavailable("no data")),
            _ => pg.barrier(),
        };
        assert_eq!(c10d::run_on_threads(3, one_fails).unwrap_err().to_string(), "no data");
        assert_says(&c10d::run_on_threads(0, one_fails).unwrap_err(), "world size is 0");

        let one_panics = |pg: &c10d::ProcessGroup| match pg.rank() {
            2 => std::panic::panic_any(7u8),
            _ => pg.barrier(),
        };
        let payload = std::panic::catch_unwind(|| c10d::run_on_threads(3, one_panics));
        assert_eq!(payload.unwrap_err().downcast_ref(), Some(&7u8));
    });
}
