//! Who can reach a job, and what happens when descriptors run out.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use c10d::store::{TcpStore, TcpStoreOptions};
use c10d::{Error, ReduceOp};
use c10d_testkit::conformance::{Check, Form};
use nix::sys::socket::{SockaddrStorage, getsockname};

use crate::support::*;

/// The TCP addresses that this process listens on.
fn listeners() -> BTreeSet<SocketAddr> {
    let tables = ["tcp", "tcp6"]
        .map(|table| fs::read_to_string(format!("/proc/self/net/{table}")).unwrap_or_default())
        .concat();
    let rows = tables.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    let listening: Vec<String> =
        rows.filter(|row| row[3] == "0A").map(|row| format!("socket:[{}]", row[9])).collect();
    let address = |entry: fs::DirEntry| {
        let target = fs::read_link(entry.path()).ok()?.display().to_string();
        if !listening.contains(&target) {
            return None;
        }
        let descriptor = entry.file_name().to_str()?.parse().ok()?;
        getsockname::<SockaddrStorage>(descriptor).ok()?.to_string().parse().ok()
    };
    fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(address).collect()
}

#[test]
fn strangers_at_the_store_and_data_ports_do_no_harm() {
    for &layout in LAYOUTS {
        job(3, layout).run(|rank| {
            let (builder, _server) = store_on_rank_zero(&rank);
            let pg = builder.init().unwrap();
            let ports = listeners();
            let before = memory("RssAnon");
            assert_eq!(ports.len(), if pg.rank() == 0 { 2 } else { 1 });

            let store_opening = [&[0, 0xce, 0xf7, 0x85, 0x3c, 1][..], &[0xff; 64]].concat();
            let noise: [&[u8]; 6] = [
                b"GET / HTTP/1.1\r\nHost: x\r\n\r\n",
                &[0xff; 1024],
                b"c10d\x01\x02",
                &[b"c10d\x01", &[0; 200][..]].concat(),
                &store_opening,
                b"",
            ];
            let idle = std::iter::repeat_n(&b""[..], 150);
            let mut strangers = Vec::new();
            for port in &ports {
                for bytes in noise.into_iter().chain(idle.clone()) {
                    let mut stream = TcpStream::connect(port).unwrap();
                    stream.write_all(bytes).unwrap();
                    strangers.push(stream);
                }
            }

            // New links, a new group and a new job all have to get past the strangers.
            let sub = pg.split(Some(0), 3 - pg.rank()).unwrap().unwrap();
            for form in Form::ALL {
                Check::new(&sub, 100).run::<i32>(form, ReduceOp::Sum);
            }
            let address: SocketAddr = rank.fetch("store");
            let store = TcpStore::connect(address, &TcpStoreOptions::default()).unwrap();
            c10d::builder().store(store).init().unwrap().barrier().unwrap();
            assert!(memory("RssAnon") < before + (8 << 20));
            pg.barrier().unwrap();
        });
    }
}

#[test]
fn a_job_on_one_host_listens_on_loopback_only() {
    // `MASTER_ADDR` is the host's outside address, as under `torchrun --standalone`.
    job_on_hosts(&[0, 0]).env("LOCAL_WORLD_SIZE", 2).run(|_| {
        let pg = c10d::init().unwrap();
        let ports = listeners();
        // The store is on the loopback of IPv4 and on that of IPv6.
        let numbers: BTreeSet<_> = ports.iter().map(|port| port.port()).collect();
        assert!(
            numbers.len() == 2 - pg.rank() && ports.iter().all(|port| port.ip().is_loopback()),
            "{ports:?}"
        );
        pg.barrier().unwrap();
    });
}

#[test]
fn a_group_of_one_rank_from_each_host_is_not_taken_for_one_host() {
    job_on_hosts(&[0, 1]).env("WORLD_SIZE", 4).env("LOCAL_WORLD_SIZE", 2).run(|_| {
        let pg = c10d::builder().world_size(2).init().unwrap();
        assert_eq!(pg.topology().host_count(), 2);
    });
}

#[test]
fn the_secret_guards_the_store_and_the_links() {
    job_on_hosts(&[0, 1]).env("C10D_SECRET", "open sesame").run(|rank| {
        let pg = c10d::init().unwrap();
        Check::new(&pg, 100).run::<i32>(Form::AllReduce, ReduceOp::Sum);
        if rank.rank == 1 {
            for secret in ["", "open barley"] {
                assert_says(&failure(|| c10d::builder().secret(secret).init()), "C10D_SECRET");
            }
        }
        pg.barrier().unwrap();
    });
    // This store asks for no secret, as PyTorch's does not.
    for &layout in LAYOUTS {
        let job = job(2, layout).rank_env(0, "C10D_SECRET", "open sesame").env("C10D_TIMEOUT", "3");
        // Only a rank that dials finds out, and it may be gone before the other has dialled.
        job.run_and_check(
            |_| println!("{}", failure(c10d::init)),
            |outcome| {
                assert!((0..2).all(|rank| outcome.code(rank) == Some(0)), "{outcome}");
                assert!(
                    (0..2).any(|rank| outcome.output(rank).contains("C10D_SECRET")),
                    "{outcome}"
                );
            },
        );
    }
}

/// Opens files until only `spare` descriptors are left.
fn use_up_descriptors(spare: usize) -> Vec<File> {
    limit_descriptors(200);
    let mut files: Vec<File> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    files.truncate(files.len() - spare);
    files
}

#[test]
fn a_rank_that_runs_out_of_descriptors_tells_all_its_limit() {
    // Ranks 0 and 3 of 8 have no link yet. First the caller is short of descriptors, and then the
    // callee.
    for &layout in LAYOUTS.iter().take(2) {
        for short in [0, 3] {
            job(8, layout).run(|rank| {
                let pg = c10d::init().unwrap();
                rank.meet("formed", 0..8);
                sleep_ms(100);
                let files = (pg.rank() == short).then(|| use_up_descriptors(0));
                sleep_ms(if pg.rank() == 0 { 500 } else { 0 });
                let before = cpu_time();
                let error = failure(|| {
                    if pg.rank() == 0 {
                        pg.send(&[0u8], 3, 0)?;
                    }
                    pg.barrier()
                });
                assert_says(&error, "limit of 200 open file descriptors");
                assert!(
                    pg.rank() == short
                        || matches!(error, Error::Aborted { rank, .. } if rank == short),
                    "{error}"
                );
                assert!(cpu_time() - before < Duration::from_millis(200));
                drop(files);
            });
        }
    }
}

#[test]
fn init_works_or_names_the_limit_at_every_number_of_spare_descriptors() {
    for spare in 0..16 {
        plain_job(2).env("C10D_TIMEOUT", "1").run(|rank| {
            let _files = (rank.rank == 1).then(|| use_up_descriptors(spare));
            match c10d::init().and_then(|pg| pg.barrier()) {
                Err(error) if rank.rank == 1 => {
                    assert_says(&error, "limit of 200 open file descriptors")
                }
                Err(error) => assert_says(&error, "rank 1"),
                Ok(()) => assert!(spare > 4),
            }
        });
    }
}

#[test]
fn a_store_that_runs_out_of_descriptors_says_so_and_recovers() {
    plain_job(2).run(|rank| {
        let connect =
            || TcpStore::connect(rank.fetch::<SocketAddr>("store"), &TcpStoreOptions::default());
        if rank.rank == 0 {
            let server = serve_store();
            rank.post("store", server.local_addr());
            connect().unwrap();
            let files = use_up_descriptors(5);
            rank.post("short", true);
            let before = cpu_time();
            while !rank.directory().join("refused").exists() {
                sleep_ms(20);
            }
            sleep_ms(500);
            assert!(cpu_time() - before < Duration::from_millis(200));
            drop(files);
            rank.meet("recovered", 0..2);
            return;
        }
        rank.fetch::<bool>("short");
        let mut clients = Vec::new();
        let error = until_failure(|| {
            clients.push(connect()?);
            Ok(())
        });
        assert_says(&error, "limit of 200 open file descriptors");
        rank.post("refused", true);
        eventually("the store takes clients again", || connect().is_ok());
        rank.meet("recovered", 0..2);
    });
}
