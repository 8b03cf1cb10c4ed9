//! Mutual TLS: what it hides, and whom it turns away.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, io, thread};

use c10d::store::{MemoryStore, Store, TcpStore, TcpStoreOptions, TcpStoreServer};
use c10d::{Builder, Error};
use c10d_testkit::{Authority, Variables};
use tempfile::TempDir;

use crate::network::bed::*;
use crate::support::*;

fn builder(files: &Variables) -> Builder {
    c10d::builder().tls(&files[0].1, &files[1].1, &files[2].1).timeout(PROMPTLY)
}

fn options(files: &Variables) -> TcpStoreOptions {
    TcpStoreOptions::default().tls(&files[0].1, &files[1].1, &files[2].1).timeout(PROMPTLY)
}

fn serve(options: &TcpStoreOptions) -> TcpStoreServer {
    TcpStoreServer::bind((Ipv4Addr::LOCALHOST, 0).into(), options).unwrap()
}

/// A certificate of one authority; and another's, with both authorities trusted.
fn insider_and_outsider(directory: &TempDir) -> [Variables; 2] {
    let [ours, mut theirs] = ["ours", "theirs"]
        .map(|name| Authority::new(directory.path(), name, 1).issue(&format!("{name}-rank"), 1));
    let both = [&ours, &theirs].map(|files| fs::read(&files[0].1).unwrap()).concat();
    theirs[0].1 += ".both";
    fs::write(&theirs[0].1, both).unwrap();
    [ours, theirs]
}

#[test]
fn a_file_that_will_not_do_is_named_at_init() {
    let directory = TempDir::new().unwrap();
    let authority = Authority::new(directory.path(), "authority", 1);
    let good = authority.issue("good", 1);
    let other = Authority::new(directory.path(), "other", 1).issue("foreign", 1);
    let with = |index: usize, path: &str| {
        let mut files = good.clone();
        files[index].1 = path.into();
        files
    };
    let cases = [
        (with(0, "/nowhere/ca.pem"), 0, "cannot be read: No such file"),
        (with(1, "/nowhere/rank.pem"), 1, "cannot be read: No such file"),
        (with(2, "/nowhere/rank.key"), 2, "cannot be read: No such file"),
        (with(1, &good[2].1), 1, "holds no certificate"),
        (with(2, &good[1].1), 2, "holds no unencrypted private key"),
        (with(2, &other[2].1), 2, "is not the key of C10D_TLS_CERT"),
        (with(0, &other[0].1), 1, "was not issued by the authority"),
        (authority.issue("old", -1), 1, "has expired"),
        (Authority::new(directory.path(), "lapsed", -1).issue("young", 1), 0, "has expired"),
    ];
    for (files, index, problem) in cases {
        let error = builder(&files).rank(0).world_size(1).init().unwrap_err();
        assert!(matches!(error, Error::Config { .. }), "{error}");
        let (variable, path) = &files[index];
        assert_says(&error, &format!("{path} ({variable}) {problem}"));
    }
    builder(&good).rank(0).world_size(1).init().unwrap();
}

#[test]
fn the_store_turns_away_clients_without_a_certificate_of_its_authority() {
    let directory = TempDir::new().unwrap();
    let [ours, theirs] = insider_and_outsider(&directory);
    let refusal = |server: &TcpStoreServer, options: &TcpStoreOptions| {
        failure(|| TcpStore::connect(server.local_addr(), options))
    };
    let server = serve(&options(&ours));
    assert_says(
        &refusal(&server, &TcpStoreOptions::default()),
        "it demands TLS, with a certificate",
    );
    assert_says(&refusal(&server, &options(&theirs)), "C10D_TLS_CERT is not of its authority");
    TcpStore::connect(server.local_addr(), &options(&ours)).unwrap().set("key", b"").unwrap();

    // Nor does a client take a server of ours that cannot prove itself.
    assert_says(
        &refusal(&serve(&options(&theirs)), &options(&ours)),
        "certificate was not issued by the authority",
    );
    for plain in [TcpStoreOptions::default(), TcpStoreOptions::default().secret("s")] {
        assert_says(&refusal(&serve(&plain), &options(&ours).secret("s")), "it has no TLS");
    }
}

#[test]
fn ranks_that_met_in_the_clear_turn_away_one_without_a_certificate_of_their_authority() {
    let directory = TempDir::new().unwrap();
    let [ours, theirs] = insider_and_outsider(&directory);
    let cases = [(builder(&theirs), "authority"), (c10d::builder(), "has no certificate")];
    for ((outsider, problem), place) in cases.iter().flat_map(|case| [(case, 0), (case, 1)]) {
        let store = MemoryStore::new();
        let errors = thread::scope(|threads| {
            let start = |rank| {
                let builder = if rank == place { outsider.clone() } else { builder(&ours) };
                let builder = builder.store(store.clone()).rank(rank).world_size(2);
                threads.spawn(|| builder.timeout(Duration::from_secs(2)).init().unwrap_err())
            };
            [0, 1].map(start).map(|rank| rank.join().unwrap())
        });
        // Rank 0 is the one that calls.
        assert_says(&errors[0], problem);
    }
}

/// Relays one connection to `server`, and returns all that passed in each direction.
fn eavesdrop(server: SocketAddr, client: impl FnOnce(SocketAddr)) -> [Vec<u8>; 2] {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let copy = |mut from: &TcpStream, mut to: &TcpStream| {
        let (mut seen, mut buffer) = (Vec::new(), [0; 4096]);
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            seen.extend(&buffer[..len]);
            let _ = to.write_all(&buffer[..len]);
        }
        let _ = to.shutdown(std::net::Shutdown::Write);
        seen
    };
    thread::scope(|threads| {
        let relay = threads.spawn(|| {
            let (near, far) = (listener.accept()?.0, TcpStream::connect(server)?);
            thread::scope(|threads| {
                let requests = threads.spawn(|| copy(&near, &far));
                let replies = copy(&far, &near);
                io::Result::Ok([requests.join().unwrap(), replies])
            })
        });
        client(listener.local_addr().unwrap());
        relay.join().unwrap().unwrap()
    })
}

#[test]
fn the_store_is_encrypted_from_the_first_byte() {
    let directory = TempDir::new().unwrap();
    let files = Authority::new(directory.path(), "authority", 1).issue("rank", 1);
    let value = b"weights ".repeat(100_000);
    for (options, is_encrypted) in
        [(TcpStoreOptions::default(), false), (options(&files).secret("s"), true)]
    {
        let server = serve(&options);
        let seen = eavesdrop(server.local_addr(), |address| {
            let store = TcpStore::connect(address, &options).unwrap();
            store.set("key", &value).unwrap();
            assert!(store.get("key").unwrap().unwrap() == value);
        });
        for bytes in seen {
            assert_eq!(bytes[0] == 0x16, is_encrypted);
            assert_eq!(bytes.windows(7).any(|it| it == b"weights"), !is_encrypted);
        }
    }
}

/// Control and data connections come in through one listener, so what it refuses neither can be.
#[test]
fn every_listener_of_a_job_demands_a_certificate_and_the_job_goes_on() {
    job_on_hosts(&[0, 1]).with_tls().run(|rank| {
        let pg = start(&rank);
        let listing = Command::new("ss").arg("-Hltn").output().unwrap().stdout;
        let listing = String::from_utf8(listing).unwrap();
        let ports =
            listing.lines().filter_map(|line| line.split_whitespace().nth(3)?.rsplit(':').next());
        let addresses: Vec<_> =
            ports.map(|port| format!("{}:{port}", c10d_testkit::Job::address(rank.rank))).collect();
        assert_eq!(addresses.len(), 2 - rank.rank, "{listing}");
        for address in addresses {
            let mut openssl = Command::new("openssl");
            let output = openssl
                .args(["s_client", "-quiet", "-connect", &address])
                .stdin(Stdio::null())
                .output()
                .unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            assert!(said.contains("certificate required"), "{said}");

            let mut plain = TcpStream::connect(&address).unwrap();
            plain.write_all(&[b"c10d\x03", &[0; 80][..]].concat()).unwrap();
            let mut answer = Vec::new();
            let _ = plain.read_to_end(&mut answer);
            assert!(!answer.starts_with(b"c10d"), "{answer:?}");
        }
        exchange(&pg, 1 << 20).unwrap();
        pg.close().unwrap();
    });
}

#[test]
fn a_rank_takes_no_pytorch_store_for_that_of_rank_zero() {
    let Some(python) = c10d_testkit::python() else { return };
    c10d_testkit::Job::new(1).on_hosts(&[0]).with_tls().run(|_| {
        let script = "import sys, torch.distributed as dist; \
            store = dist.TCPStore('127.0.0.1', 29500, is_master=True); sys.stdin.read()";
        let mut server =
            Command::new(python).args(["-c", script]).stdin(Stdio::piped()).spawn().unwrap();
        let builder = c10d::builder().init_method("tcp://127.0.0.1:29500").rank(1).world_size(2);
        assert_says(&builder.init().unwrap_err(), "has no TLS, so it is not rank 0's");
        server.wait().unwrap();
    });
}
