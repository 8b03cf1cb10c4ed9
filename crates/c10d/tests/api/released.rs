//! The paths of the last release, where `cargo-semver-checks` cannot see them: it does not follow a
//! re-export into another crate. A path that no longer resolves fails the build.

#![expect(unused_imports, reason = "importing them is the check")]

use std::fmt::Debug;
use std::hash::Hash;

#[cfg(feature = "mpi")]
use c10d::mpi::{rsmpi, wrap};
#[cfg(feature = "nccl")]
use c10d::nccl::{DeviceMut, DeviceRef, RawDevice, Slice, SliceMut, cudarc, device, device_ref};
use c10d::store::{
    FileStore, MemoryStore, PrefixStore, Route, Store, TcpStore, TcpStoreOptions, TcpStoreServer,
};
use c10d::{
    BackendInfo, Buffer, BufferMut, Builder, Complex32, Complex64, Device, Element, Error, Field,
    LabelGuard, Memory, ProcessGroup, RankInfo, ReduceOp, Reducible, Result, Scope, Status,
    Topology, Transfer, TransferError, Transport, Work, backends, bf16, builder, f16, init, label,
    run_on_threads,
};
use c10d_core::{Complex32 as _, Complex64 as _, bf16 as _, f16 as _};
use c10d_store::{Route as _, Store as _};

/// The names of some variants. It takes only a type with the traits that the released enums have.
fn names<T: Copy + Debug + Eq + Send + Sync + Unpin, const N: usize>(variants: [T; N]) -> String {
    variants.map(|variant| format!("{variant:?}")).join(" ")
}

#[test]
fn reduce_ops_keep_their_names_and_numbers() {
    use c10d_core::ReduceOp::*;

    fn traits<T: Hash + serde::Serialize + serde::de::DeserializeOwned>(value: T) -> T {
        value
    }
    let ops: [ReduceOp; 8] = traits([Sum, Avg, Product, Min, Max, BitAnd, BitOr, BitXor]);
    assert_eq!(names(ops), "Sum Avg Product Min Max BitAnd BitOr BitXor");
    assert_eq!(ops.map(|op| op as u8), [0, 1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(ops.map(|op| op.to_string()).join(" "), names(ops));
}

#[test]
fn transports_keep_their_names() {
    assert_eq!(names([Transport::Auto, Transport::Shm, Transport::Tcp]), "Auto Shm Tcp");
}

/// The element traits keep their paths, their supertraits and their types.
const _: () = {
    const fn plain<T: bytemuck::NoUninit + bytemuck::CheckedBitPattern + Send + Sync>() {}
    const fn element<T: c10d_core::Element>() {
        plain::<T>();
    }
    const fn reducible<T: c10d_core::Reducible>() {
        element::<T>();
    }
    macro_rules! reducible {
        ($($type:ty),*) => { $(reducible::<$type>();)* };
    }
    reducible!(
        u8, i8, u16, i16, u32, i32, u64, i64, f16, bf16, f32, f64, bool, Complex32, Complex64
    );
    element::<char>();
    element::<[u16; 3]>();
};
