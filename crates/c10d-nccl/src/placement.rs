//! A call's buffers as NCCL gets them: all on the device.

use c10d_core::View;
use c10d_core::failure::Fault;

use crate::gpu::Region;
use crate::resources::{OwnedStream, Staged, StreamRef};

#[derive(Default)]
pub(crate) struct Placement<'a> {
    /// The streams of the buffers that are on the device.
    pub(crate) streams: Vec<StreamRef<'a>>,
    pub(crate) staged: Vec<Staged<'a>>,
}

impl<'a> Placement<'a> {
    /// A buffer's device memory. A host buffer is staged, and uploaded if the call `reads` it.
    pub(crate) fn place(
        &mut self,
        view: View<'_>,
        reads: bool,
        stream: &'a OwnedStream,
    ) -> Result<Region, Fault> {
        match (StreamRef::of(view), view.host()) {
            _ if view.size() == 0 => Ok(Region::default()),
            (Some((region, stream)), _) => {
                if !self.streams.contains(&stream) {
                    self.streams.push(stream);
                }
                Ok(region)
            }
            (None, bytes) => {
                let staged = Staged::new(stream, view.size())?;
                if reads && let Some(bytes) = bytes {
                    staged.upload(bytes)?;
                }
                let region = staged.region;
                self.staged.push(staged);
                Ok(region)
            }
        }
    }
}
