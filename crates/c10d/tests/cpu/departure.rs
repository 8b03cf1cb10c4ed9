//! Ranks that die, leave or fork.

#![allow(unsafe_code)]

use std::io::Read;
use std::time::Duration;

use c10d::{Error, ProcessGroup, ReduceOp, Result};
use c10d_testkit::Rank;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};

use crate::support::*;

/// Runs `body`, which kills the victim, and checks that every survivor names the victim. Survivors
/// exit as soon as they have their error, which must not get them blamed.
fn with_a_victim(body: impl Fn(&ProcessGroup, usize) -> Result<()>) {
    for &layout in LAYOUTS {
        for victim in [2, 0] {
            job(4, layout).expendable(victim).run(|rank| {
                // Rank 0 serves the store, so when rank 0 is the victim the store dies too.
                let (builder, _server) = store_on_rank_zero(&rank);
                let pg = builder.init().unwrap();
                rank.meet("formed", 0..4);
                assert_lost(&failure(|| body(&pg, victim)), victim);
                assert_lost(&failure(|| pg.barrier()), victim);
            });
        }
    }
}

#[test]
fn a_rank_killed_inside_a_large_all_reduce_is_named() {
    with_a_victim(|pg, victim| {
        let input = vec![1f32; 4 << 20];
        let mut output = vec![0f32; 4 << 20];
        if pg.rank() == victim {
            die_soon();
        }
        let error = until_failure(|| {
            pg.all_reduce_into(&input, &mut output, ReduceOp::Sum)?;
            assert!(output.iter().all(|&sum| sum == 4.0));
            Ok(())
        });
        assert!(input.iter().all(|&one| one == 1.0));
        Err(error)
    });
}

#[test]
fn a_rank_killed_before_a_new_group_is_first_used_or_formed_is_named() {
    with_a_victim(|pg, victim| {
        let sub = pg.split(Some(0), 0)?.unwrap();
        if pg.rank() == victim {
            die();
        }
        sub.barrier()
    });
    with_a_victim(|pg, victim| {
        if pg.rank() == victim {
            die();
        }
        pg.new_group(&[3, 2, 1, 0]).map(drop)
    });
}

#[test]
fn a_rank_killed_while_peers_wait_for_each_other_is_named() {
    with_a_victim(|pg, victim| {
        if pg.rank() == victim {
            die_soon();
        }
        match pg.rank() % 2 {
            0 => pg.recv(&mut [0u8], (pg.rank() + 1) % 4, 0).map(drop),
            _ => futures_executor::block_on(pg.irecv([0u8], (pg.rank() + 1) % 4, 0))
                .map(drop)
                .map_err(Error::from),
        }
    });
}

#[test]
fn a_death_is_noticed_after_all_its_neighbours_have_left() {
    // Ranks 0 and 3 of 8 have no control link at first.
    job(8, Layout::Tcp).expendable(3).run(|rank| {
        let pg = c10d::init().unwrap();
        if [0, 3].contains(&pg.rank()) {
            for other in [1, 2, 4, 5, 6, 7] {
                assert!(rank.fetch::<bool>(&format!("left-{other}")));
            }
            pg.send_recv(&[0u8], 3 - pg.rank(), &mut [0u8], 3 - pg.rank(), 0).unwrap();
            if pg.rank() == 3 {
                die_soon();
            }
            assert_lost(&failure(|| pg.recv(&mut [0u8], 3 - pg.rank(), 0)), 3);
            return;
        }
        drop(pg);
        rank.post(&format!("left-{}", rank.rank), true);
    });
}

#[test]
fn a_panic_is_named_as_such() {
    for &layout in LAYOUTS {
        job(3, layout).expendable(1).run(|rank| {
            let pg = c10d::init().unwrap();
            rank.meet("formed", 0..3);
            assert_ne!(pg.rank(), 1);
            assert_says(&failure(|| pg.recv(&mut [0u8], 2 - pg.rank(), 0)), "rank 1 panicked");
        });
    }
}

/// A killed process closes its sockets only after its memory is freed, so a short delay shows that
/// the lifeline noticed the death.
#[test]
#[ignore = "slow: fills 8 GiB"]
fn the_death_of_a_large_process_is_noticed() {
    plain_job(2).expendable(1).run_and_check(
        |rank| {
            let pg = c10d::init().unwrap();
            if pg.rank() == 1 {
                std::hint::black_box(vec![1u8; 8 << 30]).leak();
                rank.post("killed", now_us());
                die();
            }
            assert_lost(&pg.barrier().unwrap_err(), 1);
            rank.post("delay", now_us() - rank.fetch::<u64>("killed"));
        },
        |outcome| {
            let millis = outcome.posted::<u64>("delay").unwrap() / 1000;
            println!("the death of an 8 GiB process took {millis} ms to notice");
        },
    );
}

#[test]
fn leaving_straight_after_a_collective_harms_nobody() {
    for skips_drop in [false, true] {
        for _ in 0..3 {
            on_every_layout(5, |pg, _| {
                let mut buffer = vec![pg.rank() as u32; 1 << 20];
                sleep_ms(if pg.rank() == 4 { 100 } else { 0 });
                pg.broadcast(&mut buffer, 1).unwrap();
                assert!(buffer.iter().all(|&value| value == 1));
                if skips_drop {
                    std::process::exit(0);
                }
            });
        }
    }
}

#[test]
fn dropping_a_group_fails_the_calls_that_peers_are_in() {
    let calls: [fn(&ProcessGroup) -> Result<()>; 3] = [
        |pg| pg.barrier(),
        |pg| pg.recv(&mut [0u8], 1, 0).map(drop),
        |pg| pg.send(&vec![0u8; 65 << 20], 1, 0),
    ];
    on_every_layout(3, |world, rank| {
        for (index, call) in calls.into_iter().enumerate() {
            let pg = world.split(Some(0), 0).unwrap().unwrap();
            if pg.rank() == 1 {
                drop(pg);
                // Rank 1 stays busy with calls that never have to wait.
                while !rank.directory().join(format!("told-{index}")).exists() {
                    world.send_recv(&[0u8], 1, &mut [0u8], 1, 0).unwrap();
                    sleep_ms(1);
                }
            } else {
                assert_lost(&failure(|| call(&pg)), 1);
                rank.post(&format!("told-{index}"), true);
            }
        }
        if world.rank() != 1 {
            let error = failure(|| world.barrier());
            assert_lost(&error, 1);
            assert_says(&error, "exited");
        }
    });
}

#[test]
fn what_a_rank_sent_arrives_after_it_has_exited() {
    on_every_layout(2, |pg, rank| {
        let message: Vec<u32> = (0..1 << 18).collect();
        // Input that the sender never asks for must not turn its close into a reset.
        if pg.rank() == 1 {
            pg.send(&[0u8; 100], 0, 9).unwrap();
        }
        rank.meet("unread", 0..2);
        if pg.rank() == 0 {
            pg.send(&message, 1, 0).unwrap();
            drop(pg.isend([7u8], 1, 1));
            return;
        }
        let sender = format!("/proc/{}", rank.fetch::<u32>("pid-0"));
        eventually("the sender has exited", || !std::path::Path::new(&sender).exists());
        let mut received = vec![0u32; message.len()];
        let mut small = [0u8];
        pg.recv(&mut received, 0, 0).unwrap();
        pg.recv(&mut small, 0, 1).unwrap();
        assert!(received == message && small == [7]);
        assert_lost(&failure(|| pg.recv(&mut small, 0, 1)), 0);
    });
}

fn in_child(body: impl FnOnce()) -> Pid {
    // SAFETY: the child allocates, which glibc allows after a fork, and touches no lock of ours.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
            std::process::exit(i32::from(outcome.is_err()));
        }
    }
}

#[test]
fn a_forked_child_cannot_use_or_harm_the_group() {
    on_every_layout(2, |pg, _| {
        pg.enqueue(|pg| pg.barrier()).wait().unwrap();
        let mut posted = Some(pg.irecv([0u8], 1 - pg.rank(), 0));
        let mut handle = Some(pg);
        let child = in_child(|| {
            let pg = handle.take().unwrap();
            let errors = [
                pg.barrier(),
                pg.enqueue(|_| Ok(())).wait(),
                posted.take().unwrap().wait().map(drop).map_err(Error::from),
            ];
            assert!(errors.iter().all(|error| matches!(error, Err(Error::Closed { .. }))));
            assert_says(&failure(c10d::init), "forked");
        });
        assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
        let pg = handle.unwrap();
        pg.barrier().unwrap();
        pg.send(&[5u8], 1 - pg.rank(), 0).unwrap();
        pg.barrier().unwrap();
        assert_eq!(posted.unwrap().wait().unwrap().0, [5]);
    });
}

#[test]
fn a_child_that_outlives_its_rank_does_not_hide_the_death() {
    let body = |rank: Rank| {
        let pg = c10d::init().unwrap();
        pg.send_recv(&[0u8], 1 - pg.rank(), &mut [0u8], 1 - pg.rank(), 0).unwrap();
        rank.meet("linked", 0..2);
        if pg.rank() == 1 {
            // The child lives until the job is over, when its input ends. It opens the input anew,
            // because another thread holds the lock of `stdin`.
            in_child(|| {
                drop(std::fs::File::open("/dev/stdin").and_then(|mut input| input.read(&mut [0])))
            });
            die();
        }
        assert_lost(&failure(|| pg.with_timeout(Duration::MAX).recv(&mut [0u8], 1, 0)), 1);
    };
    for &layout in LAYOUTS {
        job(2, layout).expendable(1).run(body);
    }
}

/// The leader may die after its last message, and before it has handed over the group's segment.
#[cfg(feature = "shm")]
#[test]
fn a_leader_that_dies_while_groups_form_is_named() {
    for trial in 0..60 {
        job(2, Layout::Shm).expendable(0).run(|rank| {
            let pg = c10d::init().unwrap();
            rank.meet("formed", 0..2);
            if rank.rank == 0 {
                die_after(Duration::from_micros(3000 + 97 * trial));
            }
            let error = std::iter::repeat_with(|| pg.new_group(&[0, 1])).find_map(|it| it.err());
            assert!(matches!(error, Some(Error::PeerLost { rank: 0, .. })), "{error:?}");
        });
    }
}
