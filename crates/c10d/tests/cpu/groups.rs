//! Sub-groups, and what they cost.

use std::time::Duration;

use c10d::store::{MemoryStore, Store};
use c10d::{Error, ProcessGroup, ReduceOp, Transport};
use c10d_testkit::conformance::{Check, Form};

use crate::support::*;

fn rank_sum(pg: &ProcessGroup, own: usize) -> usize {
    let mut sum = [own as u64];
    pg.all_reduce(&mut sum, ReduceOp::Sum).unwrap();
    sum[0] as usize
}

#[test]
fn overlapping_groups_work_from_two_threads_at_once() {
    on_every_layout(4, |pg, _| {
        let groups = [[0, 1, 2], [3, 2, 1]]
            .map(|ranks| ranks.contains(&pg.rank()).then(|| pg.new_group(&ranks).unwrap()));
        std::thread::scope(|threads| {
            for (salt, group) in [0, 100].into_iter().zip(&groups) {
                let Some(group) = group else { continue };
                let queue = move |index: u64| {
                    group.enqueue(move |group| {
                        Check::new(group, 1 << (index * 18 / 15))
                            .salt(salt + index)
                            .try_run::<f32>(Form::AllReduce, ReduceOp::Sum)
                    })
                };
                threads.spawn(move || {
                    let queued: Vec<_> = (0..16).map(queue).collect();
                    for work in queued {
                        work.wait().unwrap();
                    }
                });
            }
        });
    });
}

#[test]
fn a_new_group_needs_calls_from_its_members_only() {
    on_every_layout(4, |pg, rank| {
        let lists: [&[usize]; 5] = [&[0, 3], &[0], &[0, 1, 2, 3], &[1, 2], &[1, 2]];
        let groups: Vec<_> = lists
            .iter()
            .filter(|list| list.contains(&pg.rank()))
            .map(|list| (list, pg.new_group(list).unwrap()))
            .collect();
        // Receive in the reverse order of sending: two groups that were really one would mix up
        // their messages.
        let mut sends: Vec<_> =
            groups.iter().map(|(_, group)| (group, group.name().as_bytes())).collect();
        for (group, name) in &sends {
            group.send(name, (group.rank() + 1) % group.world_size(), 0).unwrap();
        }
        sends.reverse();
        for (index, (group, name)) in sends.iter().enumerate() {
            let mut received = vec![0; name.len()];
            group.recv_any(&mut received, 0).unwrap();
            assert!(received == *name && sends[..index].iter().all(|(_, other)| other != name));
        }
        for (list, group) in &groups {
            assert_eq!(rank_sum(group, pg.rank()), list.iter().sum::<usize>());
        }
        pg.barrier().unwrap();

        let error = match pg.rank() {
            1 => failure(|| pg.with_timeout(Duration::from_millis(500)).new_group(&[1, 2])),
            2 => failure(|| pg.new_group(&[1, 2, 3])),
            _ => failure(|| pg.barrier()),
        };
        assert_late(&error, &[2], "rank 2 has not joined");
        rank.meet("done", 0..4);
    });
}

fn many_groups(cycles: usize) {
    on_every_layout(8, |pg, _| {
        limit_descriptors(1024);
        let form = |index: usize| {
            let part_size = [8, 4, 3][index % 3];
            let color = (pg.rank() + index) % 8 / part_size;
            pg.split(Some(color as u32), index ^ pg.rank()).unwrap().unwrap()
        };
        let exercise = |group: &ProcessGroup| {
            let sum = group.enqueue(|group| Ok(rank_sum(group, 1))).wait().unwrap();
            assert_eq!(sum, group.world_size());
        };
        let usage = || (entries("/proc/self/fd"), entries("/proc/self/task"), segments());

        // Links stay once they are open, so open them all first.
        for distance in 1..8 {
            let (next, previous) = ((pg.rank() + distance) % 8, (pg.rank() + 8 - distance) % 8);
            pg.send_recv(&[0u8], next, &mut [0u8], previous, 0).unwrap();
        }
        pg.barrier().unwrap();
        sleep_ms(200);
        let before = usage();
        let live: Vec<_> = (0..100).map(form).collect();
        for group in &live {
            exercise(group);
        }
        drop(live);
        let resident = memory("RssAnon");
        for index in 0..cycles {
            exercise(&form(index));
        }
        pg.barrier().unwrap();
        eventually("descriptors, threads and segments return", || {
            let (descriptors, threads, segments) = usage();
            descriptors <= before.0 && threads <= before.1 && segments <= before.2
        });
        assert!(memory("RssAnon") < resident + (4 << 20), "{} after {resident}", memory("RssAnon"));
    });
}

#[test]
fn many_groups_leave_nothing_behind() {
    many_groups(50);
}

#[test]
#[ignore = "slow: forms thousands of groups"]
fn a_thousand_groups_in_turn_leave_nothing_behind() {
    many_groups(1000);
}

#[test]
fn the_store_ends_as_it_began() {
    let store = MemoryStore::new();
    store.set("someone else's", b"key").unwrap();
    std::thread::scope(|threads| {
        for rank in 0..3 {
            let builder = c10d::builder()
                .store(store.clone())
                .rank(rank)
                .world_size(3)
                .transport(Transport::Auto);
            threads.spawn(move || {
                for _ in 0..20 {
                    let world = builder.clone().init().unwrap();
                    let group = world.split(Some(0), 0).unwrap().unwrap();
                    assert_eq!(rank_sum(&group, rank), 3);
                }
            });
        }
    });
    assert_eq!(c10d::store::Store::keys(&store).unwrap().len(), 1);
}

#[test]
fn descriptors_follow_the_peers_and_not_the_world_size() {
    job(40, Layout::Tcp).run(|rank| {
        let before = entries("/proc/self/fd");
        let pg = c10d::init().unwrap();
        pg.send_recv(&[0u8], (pg.rank() + 1) % 40, &mut [0u8], (pg.rank() + 39) % 40, 0).unwrap();
        // Up to 11 control links and as many for the barrier of `init`, and a few more of our own.
        eventually("few descriptors are open", || entries("/proc/self/fd") < before + 36);
        rank.meet("counted", 0..40);
    });
}

#[test]
fn a_failure_stays_in_its_group() {
    on_every_layout(4, |pg, _| {
        let pair = pg.split(Some(pg.rank() as u32 / 2), 0).unwrap().unwrap();
        let outcome = pair.all_reduce(&mut vec![0u8; pg.rank().max(1)], ReduceOp::Sum);
        if pg.rank() < 2 {
            outcome.unwrap();
        } else {
            let error = outcome.unwrap_err();
            assert!(matches!(error, Error::Mismatch { rank: 1, other: 0, .. }), "{error}");
            assert_says(&error, "rank 1 (number 3 in the job) has 3");
        }
        assert_eq!(rank_sum(&pg, 1), 4);
    });
}

#[test]
fn a_child_that_fails_while_others_still_form_it_spares_the_parent() {
    on_every_layout(5, |pg, _| {
        for round in 0..50 {
            let child = pg.split(Some(0), 0).unwrap().unwrap();
            if pg.rank() == round % 5 {
                child.abort("at once");
            }
            assert_says(&failure(|| child.barrier()), "at once");
        }
    });
}
