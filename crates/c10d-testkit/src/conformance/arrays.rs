//! Arrays of `ndarray`, which lie differently in each rank's memory.

use c10d_core::{Error, ProcessGroup, ReduceOp, Transfer};
use ndarray::{Array, Array2, ArrayD, Axis, IxDyn, ShapeBuilder, Slice, s};

use super::messages::neighbours;

const SHAPE: (usize, usize) = (5, 4);

/// By rows, by columns, or backwards. Only the values depend on `seed`.
fn matrix(layout: usize, seed: usize) -> Array2<usize> {
    let mut matrix = Array2::zeros(SHAPE.set_f(layout % 3 == 1));
    if layout % 3 == 2 {
        matrix.invert_axis(Axis(0));
    }
    matrix.assign(&Array2::from_shape_fn(SHAPE, |(row, column)| 100 * seed + 10 * row + column));
    matrix
}

pub(super) fn check(pg: &ProcessGroup) {
    let (rank, size) = (pg.rank(), pg.world_size());
    let (previous, next) = neighbours(pg);
    let sum_below = |end| (0..end).map(|rank| matrix(0, rank)).reduce(|a, b| a + b).unwrap();

    let mut sum = matrix(rank + 1, rank);
    pg.all_reduce(&mut sum, ReduceOp::Sum).unwrap();
    assert_eq!(sum, sum_below(size));
    let mut prefix = matrix(rank + 1, rank);
    pg.scan(&mut prefix, ReduceOp::Sum).unwrap();
    assert_eq!(prefix, sum_below(rank + 1));

    // Each rank's block goes into a column.
    let mut columns = Array2::zeros((SHAPE.0, size));
    pg.all_gather(&matrix(rank, rank).column(2), &mut columns.view_mut().reversed_axes()).unwrap();
    assert_eq!(
        columns,
        Array2::from_shape_fn((SHAPE.0, size), |(row, rank)| 100 * rank + 10 * row + 2)
    );

    // The elements between those of a view stay as they are.
    let (mut plate, mut expected) = (matrix(0, rank), matrix(0, rank));
    expected.column_mut(0).assign(&matrix(0, previous).column(3));
    let (mut halo, edge) = plate.multi_slice_mut((s![.., 0], s![.., 3]));
    pg.batch([Transfer::send(&edge, next, 40), Transfer::recv(&mut halo, previous, 40)]).unwrap();
    assert_eq!(plate, expected);

    let send = pg.isend(matrix(1, rank), next, 40);
    assert_eq!(pg.irecv(matrix(2, 99), previous, 40).wait().unwrap().0, matrix(0, previous));
    assert_eq!(send.wait().unwrap(), matrix(0, rank));

    let shared = Array::from_elem(3, 1u8).into_shared();
    let mut copy = shared.clone();
    pg.all_reduce(&mut copy, ReduceOp::Sum).unwrap();
    assert_eq!((shared[0], copy[0]), (1, size as u8));

    let mut sponge = ArrayD::<u8>::zeros(IxDyn(&[3; 9]));
    let refusal = pg.broadcast(&mut sponge.slice_each_axis_mut(|_| Slice::new(0, None, 2)), 0);
    assert!(matches!(refusal, Err(Error::Unsupported { .. })), "{refusal:?}");
}
