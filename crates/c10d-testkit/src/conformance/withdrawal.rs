//! Receives that are awaited and then dropped, as under a timeout.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::Duration;

use c10d_core::{Error, ProcessGroup, Source, Work};

use super::messages::{neighbours, payload};

const TAG: u32 = 30;

fn poll<T, E>(work: &mut Work<T, E>) -> Poll<Result<T, E>> {
    Pin::new(work).poll(&mut Context::from_waker(Waker::noop()))
}

fn awaited<T, E>(mut work: Work<T, E>) -> Work<T, E> {
    assert!(poll(&mut work).is_pending());
    work
}

pub(super) fn check(pg: &ProcessGroup) {
    for len in [0, 2, 100_000] {
        after_its_message_has_come(pg, len);
    }
    beside_another_receive(pg);
    at_any_moment(pg);
    between_the_pieces_of_an_object(pg);
    never_awaited(pg);
}

fn after_its_message_has_come(pg: &ProcessGroup, len: usize) {
    let (previous, next) = neighbours(pg);
    let buffer = awaited(pg.irecv_any(vec![0u32; len], TAG));
    let object = awaited(pg.irecv_object::<String>(Source::Any, TAG + 1));
    pg.barrier().unwrap();
    let buffers = [1, 2].map(|seed| pg.isend(payload(pg.rank(), seed, len), next, TAG));
    let objects = ["a", "b"].map(|letter| pg.isend_object(&letter.repeat(len + 1), next, TAG + 1));
    assert!(buffer.wait_timeout(pg.timeout()) && object.wait_timeout(pg.timeout()));
    // The second messages are there too, and must stay behind the first.
    assert!(
        [TAG, TAG + 1].iter().all(|&tag| pg.probe(previous, tag, pg.timeout()).unwrap().is_some())
    );
    drop((buffer, object));
    for (seed, letter) in [(1, "a"), (2, "b")] {
        assert!(pg.recv_vec::<u32>(previous, TAG).unwrap().0 == payload(previous, seed, len));
        assert!(pg.recv_object::<String>(previous, TAG + 1).unwrap() == letter.repeat(len + 1));
    }
    assert!(
        buffers.into_iter().all(|it| it.wait().is_ok())
            && objects.into_iter().all(|it| it.wait().is_ok())
    );
}

fn beside_another_receive(pg: &ProcessGroup) {
    let (previous, next) = neighbours(pg);
    let [first, second] = [(); 2].map(|()| awaited(pg.irecv([0usize], previous, TAG)));
    pg.barrier().unwrap();
    pg.send(&[pg.rank()], next, TAG).unwrap();
    assert!(first.wait_timeout(pg.timeout()));
    drop(first);
    assert_eq!(second.wait().unwrap().0, [previous]);
    pg.barrier().unwrap();
}

/// Starts receives, and drops each after a little longer, until one has its result when it is polled.
fn impatiently<T, E>(pg: &ProcessGroup, receive: impl Fn() -> Work<T, E>) -> T {
    for attempt in 0.. {
        let mut work = receive();
        if let Poll::Ready(outcome) = poll(&mut work) {
            return outcome.ok().expect("the group is healthy");
        }
        thread::sleep(Duration::from_micros(50 << attempt.min(10)));
        if attempt % 4 == 3
            && let Poll::Ready(outcome) = poll(&mut work)
        {
            return outcome.ok().expect("the group is healthy");
        }
        assert!(attempt < 20 * pg.timeout().as_secs().min(3600), "a message was lost");
    }
    unreachable!("the attempts have a limit")
}

/// The long messages are dropped halfway, some of them more than once.
fn at_any_moment(pg: &ProcessGroup) {
    let (previous, next) = neighbours(pg);
    let lens = [1, 1 << 20, 3, 40_000, 1 << 19];
    let text = |len| "x".repeat(len);
    let buffers = lens.map(|len| pg.isend(payload(pg.rank(), 3, len), next, TAG));
    let objects = lens.map(|len| pg.isend_object(&text(len), next, TAG + 1));
    for len in lens {
        let (received, _) = impatiently(pg, || pg.irecv_any(vec![0u32; len], TAG));
        assert!(received == payload(previous, 3, len));
        assert!(impatiently(pg, || pg.irecv_object::<String>(previous, TAG + 1)).0 == text(len));
    }
    assert!(
        buffers.into_iter().all(|it| it.wait().is_ok())
            && objects.into_iter().all(|it| it.wait().is_ok())
    );
}

/// A blocking send cuts a long object into pieces.
fn between_the_pieces_of_an_object(pg: &ProcessGroup) {
    let (previous, next) = neighbours(pg);
    let text = |len: usize| String::from_iter((0..len / 8).map(|word| format!("{word:8}")));
    let (long, short) = (text(1_300_000), text(262_144));
    thread::scope(|scope| {
        scope.spawn(|| {
            for text in [&long, &long, &short, &long, &short] {
                pg.send_object(text, next, TAG).unwrap();
            }
        });
        assert!(impatiently(pg, || pg.irecv_object::<String>(previous, TAG)).0 == long);
        // A value of the wrong type is taken whole, though its first bytes show that.
        let wrong = pg.recv_object::<u8>(previous, TAG);
        assert!(matches!(wrong, Err(Error::InvalidData { .. })));
        assert!(pg.recv_object::<String>(previous, TAG).unwrap() == short);
        let whole = pg.irecv_object::<String>(previous, TAG);
        assert!(whole.wait_timeout(pg.timeout()));
        drop(whole);
        assert!(pg.recv_object::<String>(previous, TAG).unwrap() == long);
        assert!(pg.irecv_object::<String>(previous, TAG).wait().unwrap().0 == short);
    });
}

fn never_awaited(pg: &ProcessGroup) {
    let (previous, next) = neighbours(pg);
    drop(pg.irecv([0u8], previous, TAG));
    let sends = [1u8, 2].map(|value| pg.isend([value], next, TAG));
    assert_eq!(pg.recv_vec::<u8>(previous, TAG).unwrap().0, [2]);
    assert!(sends.into_iter().all(|send| send.wait().is_ok()));
}
