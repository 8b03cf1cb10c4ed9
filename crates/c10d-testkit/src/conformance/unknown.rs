//! Calls whose receiver does not know the length, the sender or the tag.

use std::time::Duration;

use c10d_core::{ProcessGroup, Source, Tag};

use super::messages::{neighbours, payload};

pub(super) fn check(pg: &ProcessGroup) {
    let own = payload(pg.rank(), 0, 3 * pg.rank());
    let all = Vec::from_iter((0..pg.world_size()).map(|rank| payload(rank, 0, 3 * rank)));
    assert_eq!(pg.all_gather_vec(&own).unwrap(), all);
    let root = pg.world_size() - 1;
    assert_eq!(pg.gather_vec(&own, root).unwrap(), (pg.rank() == root).then_some(all));
    probes(pg);
    from_anyone(pg);
    posted_objects(pg);
}

fn probes(pg: &ProcessGroup) {
    let (previous, next) = neighbours(pg);
    assert_eq!(pg.probe(Source::Any, Tag::Any, Duration::from_millis(1)).unwrap(), None);
    pg.barrier().unwrap();
    let messages = [(u32::MAX, 2), (21, 300_001), (20, 0), (21, 1)];
    let sends = messages.map(|(tag, len)| pg.isend(payload(pg.rank(), tag, len), next, tag));
    assert_eq!(pg.probe(previous, 20, pg.timeout()).unwrap().map(|it| it.len), Some(0));
    assert_eq!(pg.probe(previous, 22, Duration::ZERO).unwrap(), None);
    for (tag, len) in messages {
        let probed = pg.probe(Source::Any, Tag::Any, pg.timeout()).unwrap().unwrap();
        assert_eq!((probed.source, probed.tag, probed.len), (previous, tag, len));
        assert!(pg.recv_vec(previous, Tag::Any).unwrap() == (payload(previous, tag, len), probed));
    }
    assert!(sends.into_iter().all(|send| send.wait().is_ok()));
    pg.barrier().unwrap();
}

fn from_anyone(pg: &ProcessGroup) {
    let send = pg.isend(payload(pg.rank(), 23, pg.rank()), 0, 23);
    if pg.rank() == 0 {
        let receive = |_| {
            pg.recv_vec::<u32>(Source::Any, 23).map(|(it, status)| (status.source, it)).unwrap()
        };
        let mut received = Vec::from_iter((0..pg.world_size()).map(receive));
        received.sort();
        assert!(
            received
                .into_iter()
                .eq((0..pg.world_size()).map(|rank| (rank, payload(rank, 23, rank))))
        );
    }
    send.wait().unwrap();
}

/// The posted and the blocking forms match each other.
fn posted_objects(pg: &ProcessGroup) {
    let (previous, next) = neighbours(pg);
    let text = |rank: usize, len| rank.to_string().repeat(len);
    let first = pg.irecv_object::<String>(Source::Any, 24);
    pg.send_object(&text(pg.rank(), 200_000), next, 24).unwrap();
    let send = pg.isend_object(&text(pg.rank(), 1), next, 24);
    let (received, status) = first.wait().unwrap();
    assert!(received == text(previous, 200_000));
    assert_eq!((status.source, status.tag, status.len), (previous, 24, 1));
    assert_eq!(pg.probe(previous, 24, pg.timeout()).unwrap(), Some(status));
    assert_eq!(pg.recv_object::<String>(previous, 24).unwrap(), text(previous, 1));
    send.wait().unwrap();
}
