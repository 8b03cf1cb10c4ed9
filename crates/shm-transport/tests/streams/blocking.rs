//! The blocking stream with a peer that keeps to the protocol.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::Shutdown;
use std::thread;
use std::time::{Duration, Instant};

use c10d_testkit::Job;
use c10d_testkit::process::{cpu_time, die};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use shm_transport::{Listener, Stream};

use crate::{LONG, MOMENT, across, kind, noise, pair, rest};

#[test]
fn both_directions_run_at_once_in_pieces_of_any_size() {
    Job::new(2).run(|rank| {
        let (reader, mut writer) = across(&rank).into_split();
        let seed = rank.rank as u64;
        let writing = thread::spawn(move || {
            let bytes = noise(seed, LONG);
            let mut random = SmallRng::seed_from_u64(seed);
            let mut left = &bytes[..];
            while !left.is_empty() {
                let longest = 1usize << random.random_range(0..18);
                let piece = left.split_off(..random.random_range(0..longest).min(left.len()));
                writer.write_all(piece.unwrap()).unwrap();
                // Long enough for the reader to fall asleep.
                if random.random_ratio(1, 10) {
                    thread::sleep(Duration::from_micros(random.random_range(0..400)));
                }
            }
        });
        assert!(rest(reader) == noise(1 - seed, LONG));
        writing.join().unwrap();
    });
}

#[test]
fn empty_and_vectored_calls_do_as_a_socket_does() {
    let (mut near, mut far) = pair();
    assert_eq!((near.write(&[]).unwrap(), far.read(&mut []).unwrap()), (0, 0));
    let slices = [&b""[..], b"one", b"", b"two"].map(IoSlice::new);
    assert_eq!(near.write_vectored(&slices).unwrap(), 6);
    drop(near);
    assert_eq!(rest(far), b"onetwo");
}

#[test]
fn a_half_closed_stream_still_carries_the_answer() {
    let (mut client, mut server) = pair();
    client.write_all(b"question").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(kind(client.write(b"?")), ErrorKind::BrokenPipe);
    assert_eq!(rest(&mut server), b"question");
    server.write_all(b"answer").unwrap();
    drop(server);
    assert_eq!(rest(client), b"answer");
}

#[test]
fn a_reader_that_goes_wakes_a_blocked_writer() {
    let (mut near, far) = pair();
    let (reader, mut writer) = far.into_split();
    thread::spawn(move || {
        thread::sleep(MOMENT);
        drop(reader);
    });
    assert_eq!(kind(near.write_all(&noise(0, LONG))), ErrorKind::BrokenPipe);
    writer.write_all(b"still here").unwrap();
    drop(writer);
    assert_eq!(rest(near), b"still here");
}

#[test]
fn timeouts_lose_nothing() {
    let (mut near, mut far) = pair();
    assert_eq!(kind(near.set_read_timeout(Some(Duration::ZERO))), ErrorKind::InvalidInput);
    near.set_read_timeout(Some(MOMENT)).unwrap();
    near.set_write_timeout(Some(MOMENT)).unwrap();
    let started = Instant::now();
    assert_eq!(kind(near.read(&mut [0])), ErrorKind::TimedOut);
    assert!(started.elapsed() >= MOMENT);

    let bytes = noise(0, LONG);
    let written = near.write(&bytes).unwrap();
    assert_eq!(kind(near.write(&bytes[written..])), ErrorKind::TimedOut);
    near.set_write_timeout(None).unwrap();
    let reading = thread::spawn(move || rest(&mut far));
    near.write_all(&bytes[written..]).unwrap();
    drop(near);
    assert!(reading.join().unwrap() == bytes);

    assert_eq!(kind(Listener::bind().unwrap().accept_timeout(MOMENT)), ErrorKind::TimedOut);
}

#[test]
fn a_death_comes_after_the_bytes_before_it() {
    for victim in 0..2 {
        Job::new(2).expendable(victim).run(|rank| {
            let mut stream = across(&rank);
            let last_bytes = noise(0, 100_000);
            if rank.rank == victim {
                stream.write_all(&last_bytes).unwrap();
                die();
            }
            assert_eq!(kind(io::copy(&mut io::repeat(0), &mut stream)), ErrorKind::BrokenPipe);
            assert!(rest(stream) == last_bytes);
        });
    }
}

#[test]
fn a_listener_that_closes_ends_the_streams_it_did_not_accept() {
    // In a process of its own, since a child that another test is starting would keep the
    // listener open.
    Job::new(1).run(|_| {
        let listener = Listener::bind().unwrap();
        let mut stream = Stream::connect(listener.local_addr()).unwrap();
        drop(listener);
        assert_eq!(rest(&mut stream), b"");
        assert_eq!(kind(stream.write(b"?")), ErrorKind::BrokenPipe);
    });
}

#[test]
fn many_threads_accept_many_callers() {
    let listener = Listener::bind().unwrap();
    let serve = || (0..25).map(|_| rest(listener.accept().unwrap())[0]).collect::<Vec<_>>();
    let mut heard: Vec<u8> = thread::scope(|scope| {
        let servers: Vec<_> = (0..4).map(|_| scope.spawn(serve)).collect();
        for caller in 0..100 {
            Stream::connect(listener.local_addr()).unwrap().write_all(&[caller]).unwrap();
        }
        servers.into_iter().flat_map(|server| server.join().unwrap()).collect()
    });
    heard.sort_unstable();
    assert_eq!(heard, Vec::from_iter(0..100));
}

#[test]
fn waiting_uses_no_cpu() {
    Job::new(1).run(|_| {
        let (mut reader, _never_writes) = pair();
        let (mut writer, _never_reads) = pair();
        let listener = Listener::bind().unwrap();
        let waiters = [
            thread::spawn(move || reader.read(&mut [0]).map(drop)),
            thread::spawn(move || writer.write_all(&vec![0; LONG])),
            thread::spawn(move || listener.accept().map(drop)),
        ];
        thread::sleep(Duration::from_millis(200));
        let before = cpu_time();
        thread::sleep(Duration::from_secs(1));
        let used = cpu_time() - before;
        println!("{used:?} in a second");
        assert!(used < MOMENT && !waiters.iter().any(|waiter| waiter.is_finished()));
    });
}
