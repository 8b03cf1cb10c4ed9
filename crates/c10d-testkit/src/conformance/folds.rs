//! Scans, reductions with a function of the caller's, and reductions of values and arrays.

use c10d_core::{Complex64, Error, ProcessGroup, ReduceOp, bf16, f16};

use super::model::{Value, noise};

pub(super) fn check(pg: &ProcessGroup) {
    for op in ReduceOp::ALL {
        scans::<i8>(pg, op, 5);
        scans::<u64>(pg, op, 5);
        scans::<f32>(pg, op, 5);
        scans::<bf16>(pg, op, 5);
        scans::<bool>(pg, op, 5);
        scans::<Complex64>(pg, op, 5);
    }
    // The last takes two windows, of which the second leaves some ranks nothing to fold.
    for len in [0, 1, 9001, (1 << 17) + 1] {
        scans::<i64>(pg, ReduceOp::Sum, len);
        in_rank_order(pg, len);
    }
    identities(pg);
    values_and_arrays(pg);
}

fn scans<T: Value>(pg: &ProcessGroup, op: ReduceOp, len: usize) {
    let sample = |rank, index| T::sample(op, noise(7, rank, index));
    let own = Vec::from_iter((0..len).map(|index| sample(pg.rank(), index)));
    let over = |ranks: usize, index| {
        T::fold(op, &Vec::from_iter((0..ranks).map(|rank| sample(rank, index))))
    };
    let (mut inclusive, mut exclusive) = (own.clone(), own);
    let outcomes = [pg.scan(&mut inclusive, op), pg.exclusive_scan(&mut exclusive, op)];
    if over(1, 0).is_none() {
        return assert!(outcomes.iter().all(|it| matches!(it, Err(Error::InvalidArgument { .. }))));
    }
    outcomes.into_iter().for_each(Result::unwrap);
    for index in 0..len {
        assert_eq!(Some(inclusive[index]), over(pg.rank() + 1, index), "{op} at {index} of {len}");
        if pg.rank() > 0 {
            assert_eq!(Some(exclusive[index]), over(pg.rank(), index), "{op} at {index} of {len}");
        }
    }
}

fn identities(pg: &ProcessGroup) {
    fn expect<T: Value>(pg: &ProcessGroup, op: ReduceOp, identity: T) {
        let mut buffer = [T::sample(op, 3)];
        pg.exclusive_scan(&mut buffer, op).unwrap();
        assert!(pg.rank() > 0 || buffer == [identity], "{op}: {buffer:?}");
    }
    for (op, identity) in ReduceOp::ALL.into_iter().zip([0, 0, 1, i16::MAX, i16::MIN, -1, 0, 0]) {
        expect(pg, op, identity);
    }
    expect(pg, ReduceOp::Max, f64::NEG_INFINITY);
    expect(pg, ReduceOp::Min, f16::INFINITY);
    expect(pg, ReduceOp::Product, Complex64::new(1.0, 0.0));
    expect(pg, ReduceOp::Min, true);
}

/// Composing maps `x -> a * x + b` is associative, and depends on the order.
fn in_rank_order(pg: &ProcessGroup, len: usize) {
    let map = |rank, index| [noise(8, rank, index) as u32 | 1, noise(9, rank, index) as u32];
    let then =
        |[a, b]: [u32; 2], [c, d]: [u32; 2]| [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)];
    let mut maps = Vec::from_iter((0..len).map(|index| map(pg.rank(), index)));
    pg.all_reduce_with(&mut maps, |first, next| *first = then(*first, *next)).unwrap();
    for (index, composed) in maps.into_iter().enumerate() {
        assert_eq!(Some(composed), (0..pg.world_size()).map(|rank| map(rank, index)).reduce(then));
    }
}

fn values_and_arrays(pg: &ProcessGroup) {
    let (rank, size) = (pg.rank(), pg.world_size());
    let total = size * (size - 1) / 2;
    assert_eq!(pg.all_reduce_value(rank, ReduceOp::Sum).unwrap(), total);
    assert_eq!(pg.all_reduce_value(-(rank as isize), ReduceOp::Min).unwrap(), 1 - size as isize);
    assert_eq!(pg.all_reduce_value([[rank, 1]; 2], ReduceOp::Sum).unwrap(), [[total, size]; 2]);

    // Counts are in arrays.
    let counts = Vec::from_iter(0..size);
    let input = Vec::from_iter((0..total).map(|index| [index, rank, 1]));
    let mut output = vec![[0; 3]; rank];
    pg.reduce_scatter_v(&input, &mut output, &counts, ReduceOp::Sum).unwrap();
    let first: usize = counts[..rank].iter().sum();
    assert_eq!(
        output,
        Vec::from_iter((first..first + rank).map(|index| [index * size, total, size]))
    );
    let mut blocks = vec![[1u8, 2]; size];
    pg.reduce_scatter_in_place(&mut blocks, ReduceOp::Sum).unwrap();
    assert_eq!(blocks[rank], [size as u8, 2 * size as u8]);

    // Outside reductions, they are still known by their size alone.
    let mut bytes = [7usize.to_ne_bytes()];
    if rank == 0 { pg.broadcast(&mut [9usize], 0) } else { pg.broadcast(&mut bytes, 0) }.unwrap();
    assert!(rank == 0 || bytes == [9usize.to_ne_bytes()]);
}
