//! Point-to-point calls and objects.

use std::collections::BTreeMap;

use c10d_core::{Error, ProcessGroup, Transfer};
use serde::{Deserialize, Serialize};

use super::model::noise;

pub(super) fn payload(from: usize, tag: u32, len: usize) -> Vec<u32> {
    (0..len).map(|index| noise(tag.into(), from, index) as u32).collect()
}

pub(super) fn neighbours(pg: &ProcessGroup) -> (usize, usize) {
    let (rank, size) = (pg.rank(), pg.world_size());
    ((rank + size - 1) % size, (rank + 1) % size)
}

/// Every rank posts a send to the next and a receive from the previous.
pub(super) fn ring(pg: &ProcessGroup, len: usize) {
    let (previous, next) = neighbours(pg);
    let receive = pg.irecv(vec![0u32; len], previous, 1);
    let send = pg.isend(payload(pg.rank(), 1, len), next, 1);
    let (received, status) = receive.wait().unwrap();
    assert_eq!((status.source, status.tag, status.len), (previous, 1, len));
    assert!(received == payload(previous, 1, len));
    assert!(send.wait().unwrap() == payload(pg.rank(), 1, len));
}

pub(super) fn check(pg: &ProcessGroup) {
    for len in [0, 1, 1000, 700_001] {
        ring(pg, len);
    }
    tags_and_order(pg);
    from_anyone(pg);
    along_a_line(pg);
    cancellation(pg);
    objects(pg);
}

fn tags_and_order(pg: &ProcessGroup) {
    let (previous, next) = neighbours(pg);
    let sends: Vec<_> = [(u32::MAX, 3), (2, 4), (u32::MAX, 5), (2, 0)]
        .map(|(tag, len)| pg.isend(payload(pg.rank(), tag, len), next, tag))
        .into();
    for (tag, len) in [(2, 4), (2, 0), (u32::MAX, 3), (u32::MAX, 5)] {
        let mut buffer = [9; 5];
        assert_eq!(pg.recv_up_to(&mut buffer, previous, tag).unwrap().len, len);
        assert_eq!(
            (&buffer[..len], &buffer[len..]),
            (&payload(previous, tag, len)[..], &[9; 5][len..])
        );
    }
    for send in sends {
        send.wait().unwrap();
    }
}

fn from_anyone(pg: &ProcessGroup) {
    let sends = [0, 1].map(|round| pg.isend([pg.rank(), round], 0, 3));
    if pg.rank() == 0 {
        let mut rounds = vec![0; pg.world_size()];
        for turn in 0..2 * pg.world_size() {
            let (message, status) = if turn % 2 == 0 {
                pg.irecv_any([0usize; 2], 3).wait().unwrap()
            } else {
                let mut message = [0; 2];
                let status = pg.recv_any(&mut message, 3).unwrap();
                (message, status)
            };
            let source = status.source;
            assert_eq!(message, [source, rounds[source]]);
            rounds[source] += 1;
        }
    }
    assert!(sends.into_iter().all(|send| send.wait().is_ok()));
}

/// A halo exchange, with `None` beyond both ends.
fn along_a_line(pg: &ProcessGroup) {
    let rank = pg.rank();
    let own = payload(pg.rank(), 4, 300);
    let left = rank.checked_sub(1);
    let right = Some(rank + 1).filter(|&right| right < pg.world_size());
    let halo = |peer: Option<usize>| peer.map_or(vec![0; 300], |peer| payload(peer, 4, 300));

    let (mut from_left, mut from_right) = (halo(None), halo(None));
    let transfers = [
        Transfer::recv(&mut from_left, left, 4),
        Transfer::send(&own, right, 4),
        Transfer::send(&own, left, 4),
        Transfer::recv(&mut from_right, right, 4),
    ];
    let statuses = pg.batch(transfers).unwrap();
    let sources: Vec<_> =
        statuses.iter().map(|status| status.map(|status| status.source)).collect();
    assert_eq!(sources, [left, None, None, right]);
    assert_eq!((from_left, from_right), (halo(left), halo(right)));

    let mut shifted = halo(None);
    let status = pg.send_recv(&own, right, &mut shifted, left, 4).unwrap();
    assert_eq!(status.map(|status| status.source), left);
    assert_eq!(shifted, halo(left));

    // A pipeline, which needs no buffering.
    let mut token = [0];
    if let Some(left) = left {
        assert_eq!(pg.recv(&mut token, left, 5).unwrap().len, 1);
    }
    assert_eq!(token, [rank]);
    if let Some(right) = right {
        pg.send(&[right], right, 5).unwrap();
    }
}

fn cancellation(pg: &ProcessGroup) {
    let (previous, next) = neighbours(pg);
    for unmatched in [pg.irecv(vec![7u32], previous, 6), pg.irecv_any(vec![7u32], 6)] {
        assert!(unmatched.cancel());
        let (error, buffer) = unmatched.wait().unwrap_err().into_parts();
        assert!(matches!(error, Error::Cancelled { .. }) && buffer == [7]);
    }
    pg.barrier().unwrap();

    // The cancelled receive does not take the next message.
    let send = pg.isend([8u32], next, 6);
    let matched = pg.irecv([0u32], previous, 6);
    assert!(matched.wait_timeout(pg.timeout()) && !matched.cancel() && !send.cancel());
    assert_eq!((matched.wait().unwrap().0, send.wait().unwrap()), ([8], [8]));
}

/// A type that only a self-describing format can carry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Object {
    Text(String),
    Table {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        note: Option<char>,
        rows: BTreeMap<String, Vec<f64>>,
    },
}

fn objects(pg: &ProcessGroup) {
    let rank = pg.rank();
    let last = pg.world_size() - 1;
    let (previous, next) = neighbours(pg);
    let object = |rank: usize| match rank % 2 {
        0 => Object::Table { note: None, rows: [("é".into(), vec![0.1; 1000 * rank])].into() },
        _ => Object::Text("x".repeat(rank)),
    };
    let all: Vec<Object> = (0..=last).map(object).collect();
    assert_eq!(
        pg.broadcast_object((rank == last).then(|| object(last)), last).unwrap(),
        object(last)
    );
    assert_eq!(pg.all_gather_object(&object(rank)).unwrap(), all);
    assert_eq!(pg.gather_object(&object(rank), last).unwrap(), (rank == last).then_some(all));

    pg.send_object(&object(rank), next, 8).unwrap();
    pg.send_object("not a number", next, 8).unwrap();
    assert_eq!(pg.recv_object::<Object>(previous, 8).unwrap(), object(previous));
    assert!(matches!(pg.recv_object::<u32>(previous, 8), Err(Error::InvalidData { .. })));
}
