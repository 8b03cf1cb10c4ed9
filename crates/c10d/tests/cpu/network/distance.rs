//! Ranks that are an ocean apart.

use std::time::Duration;

use c10d::{ProcessGroup, ReduceOp};
use c10d_testkit::conformance::{Check, Form};
use c10d_testkit::{Job, Link, Rank};
use nix::sys::signal::Signal;

use super::bed::*;
use crate::support::*;

fn far_job() -> Job {
    spread_job(4).link(Link::default().round_trip(Duration::from_millis(150)))
}

fn join(rank: &Rank) -> ProcessGroup {
    let pg = c10d::init().unwrap();
    rank.meet("formed", 0..4);
    pg
}

#[test]
fn collectives_work_and_an_orderly_leave_is_no_death() {
    far_job().run(|rank| {
        let pg = c10d::init().unwrap();
        for form in [Form::AllReduce, Form::AllToAllV, Form::Barrier, Form::Broadcast] {
            Check::new(&pg, 1000).root(3).run::<f32>(form, ReduceOp::Sum);
        }
        if rank.rank == 3 {
            drop(pg);
            return rank.post("left", true);
        }
        rank.fetch::<bool>("left");
        // A death would have poisoned the group by the end of this pause.
        sleep_ms(600);
        let (next, previous) = ((rank.rank + 1) % 3, (rank.rank + 2) % 3);
        pg.send_recv(&[0u8], next, &mut [0u8], previous, 0).unwrap();
        rank.meet("unharmed", 0..3);
        let error = failure(|| pg.barrier());
        assert_lost(&error, 3);
        assert_says(&error, "closed the group or exited");
    });
}

#[test]
fn a_death_is_named_and_the_rest_go_on() {
    far_job().expendable(2).run(|rank| {
        let pg = join(&rank);
        if rank.rank == 2 {
            die_soon();
        }
        let error = until_failure(|| pg.all_reduce(&mut [0f32; 1000], ReduceOp::Sum));
        assert_lost(&error, 2);
        assert_says(&error, "rank 2 died");
        assert_all_go_on(&pg, &rank, &[0, 1, 3]);
    });
}

#[test]
fn a_stopped_rank_is_named_and_the_rest_go_on() {
    far_job().expendable(2).run(|rank| {
        let pg = join(&rank);
        if rank.rank == 2 {
            return raise(Signal::SIGSTOP);
        }
        let error = failure(|| pg.with_timeout(Duration::from_secs(2)).barrier());
        assert_late(&error, &[2], "rank 2 does not answer");
        assert_all_go_on(&pg, &rank, &[0, 1, 3]);
    });
}
