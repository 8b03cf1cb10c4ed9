//! The kernels against plain scalar arithmetic.

use num_complex::Complex;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Folds one element from each source, or gives `None` for a pair that must be refused.
fn reference(dtype: DType, op: ReduceOp, inputs: &[&[u8]]) -> Option<Vec<u8>> {
    use ReduceOp::*;
    fn read<T: bytemuck::Pod>(inputs: &[&[u8]]) -> impl Iterator<Item = T> {
        inputs.iter().map(|bytes| bytemuck::pod_read_unaligned(bytes))
    }
    let n = inputs.len();
    macro_rules! integer {
        ($type:ty) => {{
            let values = read::<$type>(inputs);
            let result = match op {
                Sum => values.reduce(<$type>::wrapping_add),
                Avg => values
                    .reduce(<$type>::wrapping_add)
                    .map(|sum| (i128::from(sum) / n as i128) as $type),
                Product => values.reduce(<$type>::wrapping_mul),
                Min => values.min(),
                Max => values.max(),
                BitAnd => values.reduce(|a, b| a & b),
                BitOr => values.reduce(|a, b| a | b),
                BitXor => values.reduce(|a, b| a ^ b),
            };
            result?.to_ne_bytes().to_vec()
        }};
    }
    macro_rules! float {
        ($type:ident, $values:expr) => {{
            let values: Vec<$type> = $values.collect();
            let result = match op {
                Min | Max if values.iter().any(|value| value.is_nan()) => Some($type::NAN),
                Sum => values.into_iter().reduce(|a, b| a + b),
                Avg => values.into_iter().reduce(|a, b| a + b).map(|sum| sum / n as $type),
                Product => values.into_iter().reduce(|a, b| a * b),
                Min => values.into_iter().min_by($type::total_cmp),
                Max => values.into_iter().max_by($type::total_cmp),
                _ => None,
            }?;
            if result.is_nan() { $type::NAN } else { result }
        }};
    }
    macro_rules! complex {
        ($type:ident) => {{
            let values = read::<Complex<$type>>(inputs);
            let result = match op {
                Sum => values.reduce(|a, b| a + b),
                Avg => values.reduce(|a, b| a + b).map(|sum| sum / n as $type),
                Product => values.reduce(|a, b| a * b),
                _ => None,
            }?;
            [result.re, result.im]
                .map(|x| if x.is_nan() { $type::NAN } else { x }.to_ne_bytes())
                .concat()
        }};
    }
    Some(match dtype {
        DType::U8 => integer!(u8),
        DType::I8 => integer!(i8),
        DType::U16 => integer!(u16),
        DType::I16 => integer!(i16),
        DType::U32 => integer!(u32),
        DType::I32 => integer!(i32),
        DType::U64 => integer!(u64),
        DType::I64 => integer!(i64),
        DType::F16 => {
            f16::from_f32(float!(f32, read::<f16>(inputs).map(f32::from))).to_ne_bytes().to_vec()
        }
        DType::Bf16 => {
            bf16::from_f32(float!(f32, read::<bf16>(inputs).map(f32::from))).to_ne_bytes().to_vec()
        }
        DType::F32 => float!(f32, read::<f32>(inputs)).to_ne_bytes().to_vec(),
        DType::F64 => float!(f64, read::<f64>(inputs)).to_ne_bytes().to_vec(),
        DType::C32 => complex!(f32),
        DType::C64 => complex!(f64),
        DType::Bool => {
            let set = inputs.iter().filter(|byte| byte[0] == 1).count();
            vec![u8::from(match op {
                Sum | Max | BitOr => set > 0,
                Product | Min | BitAnd => set == n,
                BitXor => set % 2 == 1,
                Avg => return None,
            })]
        }
        DType::Object | DType::Opaque(_) | DType::Foreign(_) => return None,
    })
}

/// Room for two blocks and the longest tail, at any offset within a vector.
const SPAN: usize = 3 * 128 + 32;

/// Bytes that often spell zeros of both signs, infinities, NaNs and values near 1.
fn awkward_bytes() -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![3 => Just(0), 2 => prop::sample::select(&[0x80, 0x7f, 0xff, 0x7c, 0xf0, 0x3f][..]), 3 => any::<u8>()];
    prop::collection::vec(byte, SPAN)
}

fn check(isa: Isa, dtype: DType, op: ReduceOp, inputs: &[Vec<u8>]) {
    let size = dtype.size();
    let Some(reducer) = Reducer::on(isa, dtype, op, inputs.len()) else {
        return assert_eq!(
            reference(dtype, op, &[&vec![0; size]]),
            None,
            "{op} on {dtype} was refused"
        );
    };
    let mask = if dtype == DType::Bool { 1 } else { 0xff };
    let inputs: Vec<Vec<u8>> =
        inputs.iter().map(|input| input.iter().map(|byte| byte & mask).collect()).collect();
    for offset in 0..32 {
        let expected: Vec<u8> = (offset..=SPAN - size)
            .step_by(size)
            .flat_map(|at| {
                let elements: Vec<_> = inputs.iter().map(|input| &input[at..at + size]).collect();
                reference(dtype, op, &elements).unwrap()
            })
            .collect();
        for len in (0..=expected.len()).step_by(size) {
            let span = offset..offset + len;
            let own = offset % inputs.len();
            let mut output = inputs[own].clone();
            let mut copy = [0; SPAN];
            let sources = inputs.iter().enumerate().map(|(index, input)| {
                if index == own { Source::Output } else { Source::Bytes(&input[span.clone()]) }
            });
            reducer.fold_and_copy(&mut output[span.clone()], Some(&mut copy[..len]), sources);
            let case = (isa, dtype, op, offset, len);
            assert_eq!(output[span.clone()], expected[..len], "{case:?}");
            assert_eq!(copy[..len], expected[..len], "{case:?}");
            assert_eq!(output[..offset], inputs[own][..offset], "{case:?}");
            assert_eq!(output[span.end..], inputs[own][span.end..], "{case:?}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 6, max_shrink_iters: 0, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn kernels_match_scalar_arithmetic_at_every_alignment_and_length(inputs in prop::collection::vec(awkward_bytes(), 1..6)) {
        for isa in Isa::usable() {
            for &dtype in DType::REDUCIBLE {
                for op in ReduceOp::ALL {
                    check(isa, dtype, op, &inputs);
                }
            }
        }
    }
}

#[test]
fn an_average_divides_by_a_rank_count_that_the_type_cannot_hold() {
    let mut sum = [(-128i8) as u8, 127];
    Reducer::new(DType::I8, ReduceOp::Avg, 128).unwrap().fold(&mut sum, [Source::Output]);
    assert_eq!(sum, [(-1i8) as u8, 0]);
}
