//! Ranks that disagree.

use c10d::{Error, Field, ProcessGroup, ReduceOp, Result};
use c10d_testkit::conformance::{Check, Form};

use crate::support::*;

/// The rank whose call differs from the others'.
const ODD: usize = 2;

/// Checks who is said to have which value. If no third rank showed which value is the usual
/// one, the two ranks may come in either order.
#[track_caller]
fn assert_mismatch(error: &Error, culprit: usize, expected: Field, odd: &str, usual: &str) {
    let Error::Mismatch { rank, other, field, value, other_value, .. } = error else {
        panic!("{error}")
    };
    let values =
        if *rank == culprit { (&**value, &**other_value) } else { (&**other_value, &**value) };
    assert!(
        [*rank, *other].contains(&culprit) && *field == expected && values == (odd, usual),
        "{error}"
    );
    assert_says(error, &format!("rank {culprit} "));
    assert_says(error, &format!("has {odd}"));
}

/// Makes a call in which one of four ranks differs. A rank that only sent learns in the barrier.
fn diverge(
    world: &ProcessGroup,
    call: impl Fn(&ProcessGroup, bool) -> Result<()>,
    field: Field,
    odd: &str,
    usual: &str,
) {
    let pg = world.split(Some(0), 0).unwrap().unwrap();
    // A slow rank may learn of the mismatch while it is still in the first barrier.
    let error = failure(|| {
        pg.barrier().and_then(|()| call(&pg, pg.rank() == ODD)).and_then(|()| pg.barrier())
    });
    assert_mismatch(&error, ODD, field, odd, usual);
    assert_says(&error, "of call 2");
    assert_mismatch(&failure(|| pg.send(&[0u8], 0, 0)), ODD, field, odd, usual);
}

#[test]
fn a_different_length_is_named() {
    on_every_layout(4, |pg, _| {
        for (usual, odd) in [(409_600, 409_598), (0, 8), (8, 0), (16, 4 << 20), (4 << 20, 16)] {
            let call = |pg: &ProcessGroup, is_odd| {
                pg.all_reduce(&mut vec![1f32; if is_odd { odd } else { usual }], ReduceOp::Sum)
            };
            diverge(&pg, call, Field::Length, &odd.to_string(), &usual.to_string());
        }
    });
}

#[test]
fn a_different_type_operator_collective_root_or_counts_is_named() {
    on_every_layout(4, |pg, _| {
        let sum = |pg: &ProcessGroup| pg.all_reduce(&mut [1f32; 64], ReduceOp::Sum);
        let other_type = |pg: &ProcessGroup, odd| {
            if odd { pg.all_reduce(&mut [1i32; 64], ReduceOp::Sum) } else { sum(pg) }
        };
        diverge(&pg, other_type, Field::DType, "i32", "f32");
        let other_op = |pg: &ProcessGroup, odd| {
            if odd { pg.all_reduce(&mut [1f32; 64], ReduceOp::Max) } else { sum(pg) }
        };
        diverge(&pg, other_op, Field::ReduceOp, "Max", "Sum");
        for root in [0, ODD] {
            let other_collective = |pg: &ProcessGroup, odd| {
                if odd { pg.broadcast(&mut [1f32; 64], root) } else { sum(pg) }
            };
            diverge(&pg, other_collective, Field::Operation, "broadcast", "all_reduce");
        }
        for (odd_root, root) in [(1, 0), (ODD, 0), (0, ODD)] {
            let call = |pg: &ProcessGroup, odd| {
                pg.broadcast(&mut [1u8], if odd { odd_root } else { root })
            };
            diverge(&pg, call, Field::Root, &odd_root.to_string(), &root.to_string());
        }
        let gather = |pg: &ProcessGroup, odd| {
            let counts = if odd { [2, 1, 1, 1] } else { [1, 2, 1, 1] };
            pg.all_gather_v(&vec![0u8; counts[pg.rank()]], &mut [0; 5], &counts)
        };
        diverge(&pg, gather, Field::Counts, "[2, 1, 1, 1]", "[1, 2, 1, 1]");
    });
}

#[test]
fn every_collective_is_told_apart_from_every_other() {
    on_every_layout(4, |world, _| {
        use Form::*;
        let forms = [
            Barrier,
            Broadcast,
            AllReduce,
            Reduce,
            AllGather,
            Gather,
            Scatter,
            ReduceScatter,
            AllToAll,
            AllToAllV,
        ];
        let pairs = forms
            .iter()
            .flat_map(|usual| forms.iter().map(move |odd| (*usual, *odd)))
            .filter(|(a, b)| a != b);
        for (index, (usual, odd)) in pairs.enumerate() {
            let pg = world.split(Some(0), 0).unwrap().unwrap();
            let culprit = index % 4;
            let form = if pg.rank() == culprit { odd } else { usual };
            // `Check` panics if a call that returns `Ok` has a wrong result.
            let error = failure(|| {
                Check::new(&pg, 5)
                    .root(index / 4 % 4)
                    .try_run::<f32>(form, ReduceOp::Sum)
                    .and_then(|()| pg.barrier())
            });
            assert!(
                matches!(error, Error::Mismatch { rank, other, field: Field::Operation, .. } if rank == culprit || other == culprit),
                "{error}"
            );
        }
    });
}

#[test]
fn ranks_that_all_wait_and_send_nothing_still_find_out() {
    on_every_layout(2, |pg, _| {
        let error = failure(|| pg.broadcast(&mut [0u8], 1 - pg.rank()));
        assert_mismatch(&error, 1, Field::Root, "0", "1");
    });
}

#[test]
fn the_majority_is_not_blamed() {
    on_every_layout(4, |world, rank| {
        for culprit in 0..4 {
            let pg = world.split(Some(0), 0).unwrap().unwrap();
            // The others are in the call by the time the odd one comes.
            rank.meet(&format!("round-{culprit}"), 0..4);
            sleep_ms(if pg.rank() == culprit { 300 } else { 0 });
            let error = failure(|| {
                pg.all_reduce(&mut vec![0u8; 1 + usize::from(pg.rank() == culprit)], ReduceOp::Sum)
            });
            assert!(matches!(error, Error::Mismatch { rank, .. } if rank == culprit), "{error}");
        }
    });
}

#[test]
fn a_message_of_the_wrong_size_or_type_is_a_mismatch() {
    on_every_layout(2, |world, _| {
        for (sent, expected) in [(1000, 500), (1000, 2000), (20 << 20, 500)] {
            let pg = world.split(Some(0), 0).unwrap().unwrap();
            let mut buffer = vec![7u32; 3000];
            let error = failure(|| match pg.rank() {
                0 => pg.send(&vec![1u32; sent], 1, 0).and_then(|()| pg.barrier()),
                _ => pg.recv(&mut buffer[..expected], 0, 0).map(drop),
            });
            assert_mismatch(&error, 0, Field::Length, &sent.to_string(), &expected.to_string());
            assert!(buffer[expected..].iter().all(|&untouched| untouched == 7));
        }
        let error = failure(|| match world.rank() {
            0 => world.send(&[2u8], 1, 0).and_then(|()| world.barrier()),
            _ => world.irecv([false], 0, 0).wait().map(drop).map_err(Error::from),
        });
        assert_mismatch(&error, 0, Field::DType, "u8", "bool");
    });
}

#[test]
fn all_to_all_counts_that_do_not_pair_up_are_a_mismatch() {
    on_every_layout(3, |pg, _| {
        let send = if pg.rank() == 2 { [1, 9, 1] } else { [1; 3] };
        let mut output = [7u16; 20];
        let error = failure(|| {
            pg.all_to_all_v(&vec![1u16; send.iter().sum()], &mut output[..3], &send, &[1; 3])
                .and_then(|()| pg.barrier())
        });
        assert_mismatch(&error, 2, Field::Length, "9", "1");
        assert_eq!(output[3..], [7; 17]);
    });
}

/// Over TCP, two ranks that each take themselves for the root only send, and both succeed.
#[test]
fn ranks_that_only_sent_learn_at_close_or_with_the_checked_wrapper_at_once() {
    job(2, Layout::Tcp).run(|rank| {
        let pg = c10d::init().unwrap();
        pg.broadcast(&mut [0u8], pg.rank()).unwrap();
        rank.meet("sent", 0..2);
        assert_mismatch(&failure(|| pg.close()), 1, Field::Root, "1", "0");

        let pg = c10d::builder().checked(true).init().unwrap();
        let sub = pg.split(Some(0), 0).unwrap().unwrap();
        for pg in [sub, pg] {
            let error = failure(|| pg.broadcast(&mut [0u8], pg.rank()));
            assert_mismatch(&error, 1, Field::Root, "1", "0");
        }
    });
}
