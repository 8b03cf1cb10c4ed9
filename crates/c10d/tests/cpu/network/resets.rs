//! Connections that are reset or refused while all ranks live.

use c10d::{Error, ProcessGroup};
use c10d_testkit::Rank;

use super::bed::*;
use crate::support::*;

/// Kills the last rank, and checks that the others name it and all go on.
fn lose_the_last(pg: &ProcessGroup, rank: &Rank) {
    let last = rank.size - 1;
    rank.meet("unharmed", 0..rank.size);
    if rank.rank == last {
        die();
    }
    assert_lost(&failure(|| pg.barrier()), last);
    assert_all_go_on(pg, rank, &Vec::from_iter(0..last));
}

#[test]
fn nobody_notices_a_reset_control_connection() {
    for size in [2, 4] {
        spread_job(size).run(|rank| {
            let pg = start(&rank);
            if rank.rank == 0 {
                assert!(reset(&rank, Kind::Control, Some(1)) > 0);
                sleep_ms(500);
            }
            pg.barrier().unwrap();
            exchange(&pg, 1000).unwrap();
            rank.meet("unharmed", 0..size);
            assert_all_go_on(&pg, &rank, &Vec::from_iter(0..size));
        });
    }
}

#[test]
fn a_rank_whose_control_connections_were_all_reset_still_hears_of_a_death() {
    for size in [2, 4] {
        spread_job(size).expendable(size - 1).run(|rank| {
            let pg = start(&rank);
            if rank.rank == 0 {
                assert!(reset(&rank, Kind::Control, None) > 0);
            }
            pg.barrier().unwrap();
            lose_the_last(&pg, &rank);
        });
    }
}

/// One rank refuses connections for a second. The others wait for it, and so want to ask it why.
fn refuse_for_a_second(size: usize, refuser: usize, meanwhile: fn(&Rank)) {
    spread_job(size).expendable(size - 1).run(|rank| {
        let pg = start(&rank);
        if rank.rank == refuser {
            rank.network().refuse_connections(refuser);
            meanwhile(&rank);
        }
        rank.meet("refusing", 0..size);
        if rank.rank == refuser {
            sleep_ms(1000);
            rank.network().heal();
        }
        exchange(&pg, 1000).unwrap();
        pg.barrier().unwrap();
        lose_the_last(&pg, &rank);
    });
}

#[test]
fn a_rank_that_refused_connections_stays_when_another_dies() {
    for size in [2, 4] {
        refuse_for_a_second(size, 0, |_| {});
    }
}

#[test]
fn a_rank_that_refused_connections_after_a_reset_stays_when_another_dies() {
    // Of two ranks, the second dials only after a reset.
    for (size, refuser) in [(2, 0), (2, 1), (4, 0)] {
        refuse_for_a_second(size, refuser, |rank| assert!(reset(rank, Kind::Control, None) > 0));
    }
}

#[test]
fn a_reset_store_connection_does_not_harm_shrink() {
    spread_job(3).expendable(2).run(|rank| {
        let pg = start(&rank);
        assert!(reset(&rank, Kind::Store, None) > 0);
        lose_the_last(&pg, &rank);
    });
}

#[test]
fn nobody_notices_resets_of_a_data_connection_that_lose_nothing() {
    spread_job(2).run(|rank| {
        let pg = start(&rank);
        for round in 0..4 {
            // These wait for their receives, and use credit that must be counted across the reset.
            (0..8).for_each(|tag| pg.send(&[round; 1000], 1 - rank.rank, tag).unwrap());
            let waiting = pg.irecv(vec![0usize], 1 - rank.rank, 8);
            pg.barrier().unwrap();
            rank.meet(&format!("idle-{round}"), 0..2);
            if rank.rank == round % 2 {
                assert!(reset(&rank, Kind::Data, None) > 0);
            }
            rank.meet(&format!("reset-{round}"), 0..2);
            // The peer's host must have heard of the reset before anything is sent.
            sleep_ms(100);
            pg.send(&[round], 1 - rank.rank, 8).unwrap();
            waiting.wait().unwrap();
            for tag in 0..8 {
                let mut early = [usize::MAX; 1000];
                pg.recv(&mut early, 1 - rank.rank, tag).unwrap();
                assert_eq!(early, [round; 1000]);
            }
            exchange(&pg, 8 << 20).unwrap();
        }
        pg.close().unwrap();
    });
}

/// Rank 3's reset does not reach rank 0, and a group of six forms without a message between them.
#[test]
fn shrink_replaces_a_connection_that_only_one_end_knows_to_be_broken() {
    spread_job(6).run(|rank| {
        let pg = start(&rank);
        if rank.rank == 3 {
            // Nothing is left on its way that could find the connection gone.
            sleep_ms(300);
            rank.network().black_hole(0, 3);
            assert!(reset(&rank, Kind::Data, Some(0)) > 0);
            // Its first new dial is lost too.
            sleep_ms(100);
            rank.network().heal();
        }
        rank.meet("reset", 0..6);
        assert_all_go_on(&pg, &rank, &Vec::from_iter(0..6));
    });
}

/// A short message is lost after its send has returned, and a long one is cut off in the middle.
#[test]
fn a_reset_that_loses_a_message_names_both_ends_and_shrink_keeps_everyone() {
    for (size, low, high, len) in [(2, 0, 1, 10), (4, 1, 2, 10), (4, 1, 2, 32 << 20)] {
        spread_job(size).run(|rank| {
            let pg = start(&rank);
            let spared = pg.split(Some(0), 0).unwrap().unwrap();
            exchange(&spared, 1000).unwrap();
            rank.meet("idle", 0..size);
            let error = failure(|| {
                if rank.rank == high {
                    rank.network().black_hole(low, high);
                    let first = pg.isend(vec![1u8; len], low, 0);
                    assert!(reset(&rank, Kind::Data, Some(low)) > 0);
                    rank.network().heal();
                    // This must not take the place of the first.
                    pg.send(&vec![2u8; len], low, 0)?;
                    first.wait()?;
                } else if rank.rank == low {
                    pg.recv(&mut vec![0u8; len], high, 0)?;
                    panic!("a lost message was received");
                }
                pg.barrier()
            });
            assert!(
                matches!(error, Error::PeerLost { rank, .. } if rank == low || rank == high),
                "{error}"
            );
            assert_says(&error, &format!("between rank {low} and rank {high}"));
            assert_all_go_on(&pg, &rank, &Vec::from_iter(0..size));
            exchange(&spared, 1000).unwrap();
        });
    }
}
