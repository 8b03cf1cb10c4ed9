//! The streams for tokio.

use std::io::{ErrorKind, Write};
use std::time::Duration;
use std::{fs, thread};

use c10d_testkit::Job;
use c10d_testkit::process::{cpu_time, die};
use futures_util::FutureExt;
use shm_transport::raw;
use shm_transport::tokio::{Listener, Stream};
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Builder;
use tokio::time::{sleep, timeout};

use crate::{LONG, MOMENT, across, kind, noise};

async fn pair() -> (Stream, Stream) {
    let listener = Listener::bind().unwrap();
    (Stream::connect(listener.local_addr()).await.unwrap(), listener.accept().await.unwrap())
}

fn block_on(body: impl Future<Output = ()>) {
    Builder::new_current_thread().enable_all().build().unwrap().block_on(body);
}

async fn echoes(len: usize) {
    let (client, server) = pair().await;
    tokio::spawn(async {
        let (mut reader, mut writer) = server.into_split();
        io::copy(&mut reader, &mut writer).await.unwrap();
    });
    let (mut reader, mut writer) = client.into_split();
    let writing = tokio::spawn(async move {
        writer.write_all(&noise(0, len)).await.unwrap();
        writer.shutdown().await.unwrap();
        kind(writer.write(b"?").await)
    });
    let mut echo = Vec::new();
    reader.read_to_end(&mut echo).await.unwrap();
    assert!(echo == noise(0, len));
    assert_eq!(writing.await.unwrap(), ErrorKind::BrokenPipe);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn halves_run_on_many_threads() {
    let streams: Vec<_> = (0..8).map(|index| tokio::spawn(echoes(LONG >> index))).collect();
    for stream in streams {
        stream.await.unwrap();
    }
}

#[test]
fn one_thread_with_no_clock_is_enough() {
    Job::new(1).run(|_| {
        let threads = || fs::read_dir("/proc/self/task").unwrap().count();
        let before = threads();
        Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
            let _open = pair().await;
            echoes(LONG).await;
            assert_eq!(threads(), before);
        });
    });
}

#[tokio::test]
async fn cancelled_calls_lose_and_repeat_nothing() {
    let listener = Listener::bind().unwrap();
    assert!(timeout(MOMENT, listener.accept()).await.is_err());
    let _stalled = raw::connect(listener.local_addr()).unwrap();
    let mut near = Stream::connect(listener.local_addr()).await.unwrap();
    let mut far = loop {
        match listener.accept().now_or_never() {
            Some(stream) => break stream.unwrap(),
            None => sleep(Duration::from_millis(1)).await,
        }
    };

    // Each call is polled once and dropped. The phases fill the ring and then drain it.
    let bytes = noise(0, LONG);
    let mut received = Vec::new();
    let mut sent = 0;
    let mut cancelled = [0, 0];
    while received.len() < LONG {
        while sent < LONG {
            let Some(len) = near.write(&bytes[sent..LONG.min(sent + 50_000)]).now_or_never() else {
                cancelled[0] += 1;
                break;
            };
            sent += len.unwrap();
        }
        while far.read_buf(&mut received).now_or_never().transpose().unwrap().is_some() {}
        cancelled[1] += 1;
        sleep(Duration::from_millis(1)).await;
    }
    assert!(received == bytes && cancelled.iter().all(|&count| count > 5), "{cancelled:?}");
}

#[tokio::test]
async fn a_busy_stream_lets_other_tasks_run() {
    let (mut near, mut far) = pair().await;
    let chatter = async {
        loop {
            near.write_u8(1).await.unwrap();
            far.read_u8().await.unwrap();
        }
    };
    assert!(timeout(MOMENT, chatter).await.is_err());
}

#[test]
fn a_blocking_peers_death_comes_after_its_bytes() {
    Job::new(2).expendable(0).run(|rank| {
        if rank.rank == 0 {
            let mut stream = across(&rank);
            thread::sleep(MOMENT);
            stream.write_all(&noise(0, LONG)).unwrap();
            die();
        }
        block_on(async {
            let mut stream = Stream::connect(&rank.fetch("address")).await.unwrap();
            let mut received = Vec::new();
            stream.read_to_end(&mut received).await.unwrap();
            assert!(received == noise(0, LONG));
            assert_eq!(kind(stream.write_all(&received).await), ErrorKind::BrokenPipe);
        });
    });
}

#[test]
fn waiting_uses_no_cpu() {
    Job::new(1).run(|_| {
        block_on(async {
            let (mut reader, _never_writes) = pair().await;
            let (mut writer, _never_reads) = pair().await;
            let listener = Listener::bind().unwrap();
            let waiters = [
                tokio::spawn(async move { reader.read_u8().await.map(drop) }),
                tokio::spawn(async move { writer.write_all(&vec![0; LONG]).await }),
                tokio::spawn(async move { listener.accept().await.map(drop) }),
            ];
            sleep(Duration::from_millis(200)).await;
            let before = cpu_time();
            sleep(Duration::from_secs(1)).await;
            let used = cpu_time() - before;
            println!("{used:?} in a second");
            assert!(used < MOMENT && !waiters.iter().any(|waiter| waiter.is_finished()));
        });
    });
}
