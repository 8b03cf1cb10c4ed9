//! Values and lengths on which other libraries have gone wrong.

use c10d_core::{ProcessGroup, ReduceOp, bf16, f16};

/// A broadcast, a message and an all-reduce of over 2^31 bytes on 2 ranks. Each call is passed to
/// `observe`, which must run it and may measure it.
pub fn past_two_gibibytes(pg: &ProcessGroup, mut observe: impl FnMut(&mut dyn FnMut())) {
    let pattern = |salt: usize, index: usize| {
        (index.wrapping_mul(2_654_435_761) >> 24 ^ index >> 31).wrapping_add(salt) as u8
    };
    let mut buffer = vec![0; (1 << 31) + 4096];
    let fill = |buffer: &mut [u8], salt| {
        for (index, byte) in buffer.iter_mut().enumerate() {
            *byte = pattern(salt, index);
        }
    };
    let holds = |buffer: &[u8], expected: &dyn Fn(usize) -> u8| {
        buffer.iter().enumerate().all(|(index, &byte)| byte == expected(index))
    };

    fill(&mut buffer, pg.rank());
    observe(&mut || pg.broadcast(&mut buffer, 1).unwrap());
    assert!(holds(&buffer, &|index| pattern(1, index)));
    fill(&mut buffer, 2 + pg.rank());
    observe(&mut || {
        if pg.rank() == 0 {
            pg.send(&buffer, 1, 0).unwrap();
        } else {
            pg.recv(&mut buffer, 0, 0).unwrap();
        }
    });
    assert!(holds(&buffer, &|index| pattern(2, index)));
    fill(&mut buffer, pg.rank());
    observe(&mut || pg.all_reduce(&mut buffer, ReduceOp::Sum).unwrap());
    assert!(holds(&buffer, &|index| pattern(0, index).wrapping_add(pattern(1, index))));
}

/// Sums that 16 bits would round or overflow on the way, and averages of integers, on 4 ranks.
pub fn narrow_floats_and_averages(pg: &ProcessGroup) {
    // Each element has the four values in another order.
    let orders = (0..256usize)
        .map(|code| [0, 2, 4, 6].map(|shift| code >> shift & 3))
        .filter(|order| (0..4).all(|index| order.contains(&index)));
    let input: Vec<bf16> =
        orders.map(|order| bf16::from_f32([256.0, 1.0, 1.0, 2.0][order[pg.rank()]])).collect();
    let mut sums = input.clone();
    let mut at_root = input.clone();
    let mut block = [bf16::ZERO; 6];
    pg.all_reduce(&mut sums, ReduceOp::Sum).unwrap();
    pg.reduce(&mut at_root, ReduceOp::Sum, 2).unwrap();
    pg.reduce_scatter(&input, &mut block, ReduceOp::Sum).unwrap();
    sums.extend(block);
    if pg.rank() == 2 {
        sums.extend(at_root);
    }
    assert!(sums.iter().all(|sum| sum.to_f32() == 260.0), "{sums:?}");

    let mut large = [f16::from_f32(60_000.0); 100];
    pg.all_reduce(&mut large, ReduceOp::Avg).unwrap();
    assert_eq!(large, [f16::from_f32(60_000.0); 100]);

    let mut whole = [[1, 2, 3, 5][pg.rank()], -[1, 2, 3, 5][pg.rank()]];
    pg.all_reduce(&mut whole, ReduceOp::Avg).unwrap();
    assert_eq!(whole, [2i32, -2]);
}

/// `Min` and `Max` with NaN and with both zeros, on 3 ranks.
pub fn nan_and_signed_zero(pg: &ProcessGroup) {
    for len in [1, 17, 100_003] {
        for odd_rank in 0..3 {
            for op in [ReduceOp::Min, ReduceOp::Max] {
                check_nan_and_signed_zero(pg, len, op, odd_rank);
            }
        }
    }
}

/// `odd_rank` has NaNs with payloads, at both ends and between. Elsewhere its zero has the other
/// sign than that of the other ranks.
fn check_nan_and_signed_zero(pg: &ProcessGroup, len: usize, op: ReduceOp, odd_rank: usize) {
    let is_odd_rank = pg.rank() == odd_rank;
    let is_nan = |index: usize| index.is_multiple_of(16) || index == len - 1;
    let value = |index: usize| {
        if is_odd_rank && is_nan(index) {
            f32::from_bits(0xffc0_0000 + index as u32)
        } else if is_odd_rank == index.is_multiple_of(2) {
            0.0
        } else {
            -0.0
        }
    };
    let mut buffer: Vec<f32> = (0..len).map(value).collect();
    pg.all_reduce(&mut buffer, op).unwrap();
    let zero: f32 = if op == ReduceOp::Min { -0.0 } else { 0.0 };
    let expected_bits = |index| if is_nan(index) { 0x7fc0_0000 } else { zero.to_bits() };
    assert!(
        buffer.iter().enumerate().all(|(index, value)| value.to_bits() == expected_bits(index))
    );
}
