//! Our reduction kernels as MPI operators.
//!
//! MPI's own lack half types, leave NaN in `MPI_MIN` and `MPI_MAX` to chance, and in some libraries
//! saturate small integers instead of wrapping.

use std::ffi::{c_int, c_void};
use std::slice;

use c10d_core::{ReduceOp, Result};
use c10d_kernels::{DType, Reducer, Source};
use mpi::ffi;
use parking_lot::Mutex;

use super::{Shared, call};

type Callback = unsafe extern "C" fn(*mut c_void, *mut c_void, *mut c_int, *mut ffi::MPI_Datatype);

const TYPES: usize = DType::REDUCIBLE.len();
const OPERATORS: usize = ReduceOp::ALL.len();

/// MPI gives a callback no context, so there is one for each type and operator. The callback for an
/// average only sums.
unsafe extern "C" fn fold<const TYPE: usize, const OP: usize>(
    input: *mut c_void,
    output: *mut c_void,
    count: *mut c_int,
    _: *mut ffi::MPI_Datatype,
) {
    let dtype = DType::REDUCIBLE[TYPE];
    // SAFETY: MPI passes two separate buffers of `count` elements. Their MPI type comes from
    // `builtin_type`, so each has the size of `dtype`.
    unsafe {
        let len = *count as usize * dtype.size();
        if len > 0
            && let Some(reducer) = Reducer::new(dtype, ReduceOp::ALL[OP], 1)
        {
            let input = slice::from_raw_parts(input.cast(), len);
            let output = slice::from_raw_parts_mut(output.cast(), len);
            reducer.fold(output, [Source::Bytes(input), Source::Output]);
        }
    }
}

const fn row<const TYPE: usize>() -> [Callback; OPERATORS] {
    [
        fold::<TYPE, 0>,
        fold::<TYPE, 1>,
        fold::<TYPE, 2>,
        fold::<TYPE, 3>,
        fold::<TYPE, 4>,
        fold::<TYPE, 5>,
        fold::<TYPE, 6>,
        fold::<TYPE, 7>,
    ]
}

macro_rules! rows {
    ($($type:literal)*) => { [$(row::<$type>()),*] };
}

const CALLBACKS: [[Callback; OPERATORS]; TYPES] = rows!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14);

/// A built-in type of the same size, since MPI is slower with derived ones.
fn builtin_type(dtype: DType) -> ffi::MPI_Datatype {
    // SAFETY: the handles of MPI's built-in types are constants that nothing writes.
    unsafe {
        match dtype.size() {
            1 => ffi::RSMPI_UINT8_T,
            2 => ffi::RSMPI_UINT16_T,
            4 => ffi::RSMPI_UINT32_T,
            8 => ffi::RSMPI_UINT64_T,
            _ => ffi::RSMPI_DOUBLE_COMPLEX,
        }
    }
}

/// The type and the operator to give MPI. Operators are made at their first use, and kept.
pub(super) fn handles(reducer: Reducer) -> Result<(ffi::MPI_Datatype, ffi::MPI_Op)> {
    static MADE: Mutex<[[Option<Shared<ffi::MPI_Op>>; OPERATORS]; TYPES]> =
        Mutex::new([[None; OPERATORS]; TYPES]);

    let dtype = DType::REDUCIBLE
        .iter()
        .position(|&dtype| dtype == reducer.dtype())
        .expect("a reducer's type is reducible");
    let op = reducer.op() as usize;
    let mut made = MADE.lock();
    let Shared(handle) = match made[dtype][op] {
        Some(handle) => handle,
        // SAFETY: the callback has the signature that MPI expects, and any handle will do as a
        // start for the one that MPI writes.
        None => unsafe {
            let mut handle = ffi::RSMPI_SUM;
            call!(MPI_Op_create(Some(CALLBACKS[dtype][op]), 1, &mut handle))?;
            *made[dtype][op].insert(Shared(handle))
        },
    };
    Ok((builtin_type(reducer.dtype()), handle))
}
