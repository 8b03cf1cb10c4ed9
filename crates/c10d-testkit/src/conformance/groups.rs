//! Sub-groups, and the order of queued work.

use c10d_core::{ProcessGroup, ReduceOp};

use super::{Check, Form, messages};

/// The parent's ranks of a group's members, as the members themselves tell them.
fn members(group: &ProcessGroup, parent: &ProcessGroup) -> Vec<usize> {
    let mut ranks = vec![0; group.world_size()];
    group.all_gather(&[parent.rank()], &mut ranks).unwrap();
    assert_eq!(ranks[group.rank()], parent.rank());
    ranks
}

pub(super) fn check(pg: &ProcessGroup) {
    let (rank, size) = (pg.rank(), pg.world_size());

    let half = pg.split(Some(rank as u32 % 2), size - rank).unwrap().unwrap();
    let expected: Vec<usize> = (0..size).rev().filter(|other| other % 2 == rank % 2).collect();
    assert_eq!(members(&half, pg), expected);
    messages::ring(&half, 10);

    let nested = half.split((half.rank() > 0).then_some(u32::MAX), 0).unwrap();
    assert_eq!(
        nested.as_ref().map(|nested| members(nested, pg)),
        (half.rank() > 0).then(|| expected[1..].to_vec())
    );

    let listed: Vec<usize> = (0..size).rev().step_by(3).collect();
    let chosen = listed.contains(&rank).then(|| pg.new_group(&listed).unwrap());
    if let Some(chosen) = &chosen {
        assert_eq!(members(chosen, pg), listed);
    }

    // Overlapping groups at once, each from a thread of its own.
    let groups = [Some(pg), Some(&half), nested.as_ref(), chosen.as_ref()];
    std::thread::scope(|threads| {
        for group in groups.into_iter().flatten() {
            threads.spawn(move || {
                for form in Form::ALL {
                    Check::new(group, 3000).run::<f32>(form, ReduceOp::Max);
                }
            });
        }
    });

    // Queued and blocking calls run in the order of their submission.
    let (mut first, mut second) = ([rank as u64], [1u64]);
    pg.scope(|scope| {
        drop(scope.enqueue(|pg| pg.all_reduce(&mut first, ReduceOp::Max)));
        pg.barrier()?;
        scope.enqueue(|pg| pg.all_reduce(&mut second, ReduceOp::Sum)).wait()
    })
    .unwrap();
    assert_eq!((first, second), ([size as u64 - 1], [size as u64]));
}
