//! Probes and receives of any length, when the message does not come.

use std::time::Duration;

use c10d::{Error, Field, ProcessGroup, Source, Tag};

use crate::support::*;

#[test]
fn a_receives_timeout_names_its_tag_and_those_that_wait() {
    let receives: [fn(&ProcessGroup) -> c10d::Result<()>; 3] = [
        |pg| pg.recv(&mut [0u8], 1, 7).map(drop),
        |pg| Ok(pg.irecv_any([0u8], 7).wait().map(drop)?),
        |pg| pg.recv_vec::<u8>(1, 7).map(drop),
    ];
    for receive in receives {
        on_every_layout(2, |pg, rank| {
            if pg.rank() == 1 {
                [9, 3, 9].into_iter().for_each(|tag| pg.send(&[0u8], 0, tag).unwrap());
                return assert!(rank.fetch::<bool>("done"));
            }
            pg.probe(1, 3, PROMPTLY).unwrap().unwrap();
            let error = failure(|| receive(&pg.with_timeout(Duration::from_millis(50))));
            assert_says(&error, "this receive is for tag 7, but tags 3");
            assert_says(&error, "9 are waiting instead");
            assert_eq!(format!("{error:?}"), error.to_string());
            rank.post("done", true);
        });
    }
}

#[test]
fn a_rank_that_has_left_fails_a_receive_but_no_probe() {
    for source in [Source::Rank(1), Source::Any] {
        on_every_layout(2, |pg, rank| {
            if pg.rank() == 1 {
                pg.send(&[5u8], 0, 0).unwrap();
                pg.close().unwrap();
                return rank.post("closed", true);
            }
            rank.fetch::<bool>("closed");
            assert_eq!(pg.probe(source, 1, Duration::from_millis(300)).unwrap(), None);
            assert_eq!(pg.recv_vec::<u8>(source, Tag::Any).unwrap().0, [5]);
            let error = failure(|| pg.recv_vec::<u8>(source, Tag::Any));
            assert!(matches!(error, Error::PeerLost { rank: 1, .. }), "{error}");
        });
    }
}

#[test]
fn a_death_ends_a_probe_that_has_no_limit() {
    for &layout in LAYOUTS {
        job(2, layout).expendable(1).run(|_| {
            let pg = c10d::init().unwrap();
            pg.barrier().unwrap();
            if pg.rank() == 1 {
                die_soon();
            }
            assert_lost(&failure(|| pg.probe(Source::Any, Tag::Any, Duration::MAX)), 1);
        });
    }
}

#[test]
fn a_vector_of_another_type_is_a_mismatch() {
    on_every_layout(2, |pg, _| {
        let error = match pg.rank() {
            0 => failure(|| pg.recv_vec::<u32>(1, 0)),
            _ => failure(|| pg.send(&[0u8; 7], 0, 0).and_then(|()| pg.barrier())),
        };
        assert!(matches!(error, Error::Mismatch { field: Field::DType, .. }), "{error}");
    });
}

#[test]
fn threads_share_the_messages_out() {
    on_every_layout(2, |pg, _| {
        if pg.rank() == 1 {
            (0..400).for_each(|len| pg.send(&vec![1u8; len], 0, len as u32 % 3).unwrap());
            return pg.barrier().unwrap();
        }
        let receive =
            || Vec::from_iter((0..100).map(|_| pg.recv_vec::<u8>(1, Tag::Any).unwrap().0.len()));
        let mut lens = std::thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(receive)).map(|it| it.join().unwrap())
        })
        .concat();
        lens.sort_unstable();
        assert_eq!(lens, Vec::from_iter(0..400));
        pg.barrier().unwrap();
    });
}
