//! A buffer for the tests to lend.

use c10d_nccl::gpu::{Gpu, Region, Stream};

use super::Double;

/// `u32`s on a double's device, which like cudarc's slices are freed in their stream's order.
pub(crate) struct Tensor<'a> {
    gpu: &'a Double,
    region: Region,
    stream: Stream,
}

impl<'a> Tensor<'a> {
    /// The values are written by a kernel on the stream.
    pub(crate) fn new(gpu: &'a Double, stream: Stream, values: &[u32]) -> Self {
        // SAFETY: the double's `allocate` uses only safe code, and accepts any stream.
        let region = unsafe { gpu.allocate(size_of_val(values), stream) }.unwrap();
        let tensor = Self { gpu, region, stream };
        tensor.write(values);
        tensor
    }

    pub(crate) fn write(&self, values: &[u32]) {
        self.gpu.write(self.region, bytemuck::cast_slice(values), self.stream);
    }

    pub(crate) fn peek(&self) -> Vec<u32> {
        bytemuck::pod_collect_to_vec(&self.gpu.peek(self.region))
    }

    /// The values once the stream has done its work.
    pub(crate) fn read(&self) -> Vec<u32> {
        self.gpu.when_idle("read", self.stream, |_| ()).unwrap();
        self.peek()
    }

    pub(crate) fn lend(&self) -> c10d::nccl::RawDevice<u32> {
        // SAFETY: only the double uses the address, as a key that it checks, never as a pointer.
        unsafe {
            c10d::nccl::RawDevice::new(
                self.region.address,
                self.region.len / 4,
                self.gpu.ordinal(),
                self.stream.0,
            )
        }
    }
}

impl Drop for Tensor<'_> {
    fn drop(&mut self) {
        // SAFETY: the region came from this double's `allocate`, and is freed only here.
        unsafe { self.gpu.free(self.region, self.stream) }.unwrap();
    }
}
