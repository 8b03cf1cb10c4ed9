//! What every backend must do. All ranks call the same function with their group, and the function
//! panics on the first wrong result.
//!
//! Inputs depend on the rank, the position and the call, and expected values come from a scalar
//! model that shares no code with the library.

#[cfg(feature = "ndarray")]
mod arrays;
mod collectives;
mod edges;
mod folds;
mod groups;
mod messages;
mod model;
mod placed;
mod unknown;
mod withdrawal;

use bytemuck::{Pod, Zeroable};
use c10d_core::{Complex32, Complex64, Error, ProcessGroup, ReduceOp, bf16, f16};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

pub use self::collectives::{Check, Form};
pub use self::edges::{nan_and_signed_zero, narrow_floats_and_averages, past_two_gibibytes};
use self::model::Value;

/// The whole suite. `edges` are the buffer sizes, in bytes, at which the backend changes method.
pub fn all(pg: &ProcessGroup, edges: &[usize]) {
    shapes(pg);
    types(pg);
    sizes(pg, edges);
    shared_buffers(pg, &[5, 9001], true);
    invalid_arguments(pg);
    messages::check(pg);
    folds::check(pg);
    unknown::check(pg);
    withdrawal::check(pg);
    #[cfg(feature = "ndarray")]
    arrays::check(pg);
    groups::check(pg);
}

/// Every form at small lengths, with every root, and with an element type of the user's own.
pub fn shapes(pg: &ProcessGroup) {
    #[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
    #[repr(C)]
    struct Pixel([u8; 3]);

    let counts = [0, 1, 3, 17, 1000].into_iter().cycle().take(5.max(pg.world_size()));
    for form in Form::ALL {
        for (root, count) in counts.clone().enumerate() {
            let check = Check::new(pg, count).root(root % pg.world_size());
            check.run::<i32>(form, ReduceOp::Sum);
            if !form.reduces() {
                check.movement(form, |noise| {
                    Pixel([noise as u8, (noise >> 8) as u8, (noise >> 16) as u8])
                });
            }
        }
    }
}

/// Every reducing form with every element type and operator, and the refusal of meaningless pairs.
pub fn types(pg: &ProcessGroup) {
    fn each<T: Value>(pg: &ProcessGroup) {
        for (index, op) in ReduceOp::ALL.into_iter().enumerate() {
            if T::fold(op, &[T::sample(op, 0)]).is_none() {
                let refusal = pg.all_reduce(&mut [T::sample(op, 0)], op);
                assert!(
                    matches!(refusal, Err(Error::InvalidArgument { .. })),
                    "{op} on {}: {refusal:?}",
                    std::any::type_name::<T>()
                );
                continue;
            }
            // Long enough for a vector body and a tail in every block.
            let check = Check::new(pg, 131).root(index % pg.world_size());
            for form in Form::ALL.into_iter().filter(|form| form.reduces()) {
                check.run::<T>(form, op);
            }
        }
    }
    macro_rules! each {
        ($($type:ty),*) => {$(each::<$type>(pg);)*};
    }
    each!(u8, i8, u16, i16, u32, i32, u64, i64, f16, bf16, f32, f64, bool, Complex32, Complex64);
}

/// Every form with a full buffer just below, at and just above each edge.
pub fn sizes(pg: &ProcessGroup, edges: &[usize]) {
    let mut turn = 0;
    for &edge in edges {
        for form in Form::ALL {
            let blocks = if form.has_blocks() { pg.world_size() } else { 1 };
            let at = edge / blocks / size_of::<f32>();
            // At a large edge each form gets only one count, which alternates between "at" and
            // "above"; each collective has two or three forms.
            let counts = [at.saturating_sub(1), at, at + 1];
            let counts = if edge <= 256 << 10 { &counts[..] } else { &counts[1 + turn % 2..][..1] };
            for count in counts {
                turn += 1;
                Check::new(pg, *count).root(turn % pg.world_size()).run::<f32>(form, ReduceOp::Sum);
            }
            let is_plain_reduction =
                matches!(form, Form::AllReduce | Form::Reduce | Form::ReduceScatter);
            if is_plain_reduction && edge <= 2 << 20 {
                Check::new(pg, 2 * at + 1)
                    .root(turn % pg.world_size())
                    .run::<bf16>(form, ReduceOp::Sum);
            }
        }
    }
}

/// Every form at each of the `counts`. This rank's buffers are `SharedBuffer`s if it `shares`.
pub fn shared_buffers(pg: &ProcessGroup, counts: &[usize], shares: bool) {
    for (turn, form) in Form::ALL.into_iter().enumerate() {
        for (index, &count) in counts.iter().enumerate() {
            let check = Check::new(pg, count).root((turn + index) % pg.world_size()).shared(shares);
            let run = [Check::run::<f32>, Check::run::<Complex64>, Check::run::<bf16>];
            run[(turn + index) % run.len()](&check, form, ReduceOp::Sum);
        }
    }
}

/// Bad arguments are refused on the spot, and the group goes on.
pub fn invalid_arguments(pg: &ProcessGroup) {
    let size = pg.world_size();
    let mut one = [0u8];
    let mut long = vec![0u8; size + 1];
    let refusals = [
        pg.broadcast(&mut one, size),
        pg.reduce(&mut one, ReduceOp::Sum, usize::MAX),
        pg.all_reduce_into(&long, &mut one, ReduceOp::Sum),
        pg.all_gather(&one, &mut long),
        pg.all_gather_v(&one, &mut long, &vec![1; size + 1]),
        pg.gather(&one, &mut long, pg.rank()),
        pg.gather_v(&one, &mut long, &vec![usize::MAX; size], 0),
        pg.scatter(&long, &mut one, pg.rank()),
        pg.reduce_scatter(&long, &mut one, ReduceOp::Sum),
        pg.all_to_all(&vec![0; size], &mut long),
        pg.all_to_all_v(&vec![0u8; size], &mut vec![0; 2 * size], &vec![1; size], &vec![2; size]),
        pg.send(&one, size, 0),
        pg.recv(&mut one, size, 0).map(drop),
        pg.isend(one, size, 0).wait().map(drop).map_err(Error::from),
        pg.broadcast_object(None::<u8>, size - 1).map(drop),
        pg.broadcast_object(Some(0u8), size).map(drop),
        pg.gather_vec(&one, size).map(drop),
        pg.probe(size, 0, std::time::Duration::ZERO).map(drop),
        pg.recv_vec::<u8>(size, 0).map(drop),
        pg.isend_object(&0, size, 0).wait(),
        pg.irecv_object::<u8>(size, 0).wait().map(drop),
        pg.scan(&mut [0f32], ReduceOp::BitOr),
        pg.new_group(&[]).map(drop),
        pg.new_group(&[pg.rank(), pg.rank()]).map(drop),
        pg.new_group(&[pg.rank(), size]).map(drop),
    ];
    for (index, refusal) in refusals.iter().enumerate() {
        assert!(matches!(refusal, Err(Error::InvalidArgument { .. })), "case {index}: {refusal:?}");
    }
    Check::new(pg, 5).run::<i32>(Form::AllReduce, ReduceOp::Sum);
}

/// A random sequence of `len` steps: collectives, blocking or queued, on the group and on groups
/// split from it, with messages in between. All ranks pass the same seed.
pub fn random_calls(pg: &ProcessGroup, seed: u64, len: usize) {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut groups = vec![pg.clone()];
    let mut queued = Vec::new();
    for _ in 0..len {
        // Every rank draws the same numbers, whichever part of a split it is in.
        let group = groups[random.random_range(0..groups.len())].clone();
        let bits = random.random_range(1..16);
        let count = random.random_range(0..1usize << bits);
        let root = random.random_range(0..1000) % group.world_size();
        let form = Form::ALL[random.random_range(0..Form::ALL.len())];
        let op = ReduceOp::ALL[random.random_range(0..5)];
        let run = [Check::run::<u8>, Check::run::<i64>, Check::run::<bf16>, Check::run::<f32>]
            [random.random_range(0..4)];
        match random.random_range(0..20) {
            0 if groups.len() < 5 => {
                let color = ((group.rank() + count) % 2) as u32;
                if let Some(part) = group.split(Some(color), count ^ group.rank()).unwrap() {
                    groups.push(part);
                }
            }
            1..=3 => messages::ring(&group, count),
            4..=9 => queued.push(group.enqueue(move |group| {
                run(&Check::new(group, count).root(root), form, op);
                Ok(())
            })),
            _ => run(&Check::new(&group, count).root(root), form, op),
        }
    }
    for work in queued {
        work.wait().unwrap();
    }
}
