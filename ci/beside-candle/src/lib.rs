//! The project's own cudarc types must be the ones that c10d takes.

pub fn sum(
    pg: &c10d::ProcessGroup,
    slice: &mut cudarc::driver::CudaSlice<c10d::bf16>,
) -> c10d::Result<()> {
    pg.all_reduce(&mut c10d::nccl::device(slice), c10d::ReduceOp::Sum)
}
