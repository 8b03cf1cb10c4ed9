//! Starting the backend: finding the libraries, what each rank publishes, and who drives what.

use std::path::Path;
use std::sync::Arc;

use c10d_core::backend::{Backend, GroupState};
use c10d_core::topology::LocalDevice;
use c10d_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::backend::{Job, NcclBackend};
use crate::cuda::{self, Cuda, Nccl};
use crate::gpu::Gpu;

/// The NCCL library's version and name if it loads, and the GPU if it can be used.
pub fn load(library: Option<&Path>) -> (Option<String>, Result<Arc<dyn Gpu>>) {
    let nccl = Nccl::load(library);
    let description = nccl.as_ref().ok().map(|nccl| nccl.description.clone());
    let gpu = match (cuda::check_driver(), nccl) {
        (Ok(()), Ok(nccl)) => Ok(Arc::new(Cuda::new(nccl)) as _),
        (Err(driver), Err(nccl)) => Err(format!("{driver}. Also, {nccl}")),
        (Err(problem), _) | (_, Err(problem)) => Err(problem),
    };
    (description, gpu.map_err(Error::unavailable))
}

/// What a rank tells the others. It cannot pick its device before it knows its local rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerInfo {
    visible: Vec<LocalDevice>,
    chosen: Option<usize>,
    /// What the launcher says, which wins over the topology.
    local_rank: Option<usize>,
    /// Rank 0's is the id of the job's first communicator.
    id: Vec<u8>,
}

impl PeerInfo {
    pub fn new(
        gpu: &dyn Gpu,
        rank: usize,
        chosen: Option<usize>,
        local_rank: Option<usize>,
    ) -> Result<Self> {
        Ok(Self {
            visible: gpu.devices()?,
            chosen,
            local_rank,
            id: if rank == 0 { gpu.unique_id()?.into() } else { Vec::new() },
        })
    }

    /// The device of the `rank` that published this. A rank that sees a single GPU defaults to it.
    pub fn device(&self, rank: usize, local_rank: usize) -> Result<LocalDevice> {
        let default =
            if self.visible.len() == 1 { 0 } else { self.local_rank.unwrap_or(local_rank) };
        let ordinal = self.chosen.unwrap_or(default);
        self.visible.get(ordinal).cloned().ok_or_else(|| {
            Error::config(format!(
                "init: rank {rank} would use device {ordinal}, but sees {} GPUs; start one rank for each, or check CUDA_VISIBLE_DEVICES",
                self.visible.len()
            ))
        })
    }
}

/// The backend of a job's first group on the selected device, beside that group's CPU backend.
pub fn backend(
    gpu: Arc<dyn Gpu>,
    ordinal: usize,
    first: &PeerInfo,
    world: Arc<GroupState>,
    host: Box<dyn Backend>,
    stack_size: usize,
) -> Result<Box<dyn Backend>> {
    let id = first.id[..]
        .try_into()
        .map_err(|_| Error::config("init: the record of rank 0 is damaged"))?;
    Ok(NcclBackend::boxed(Job { gpu, ordinal, stack_size }, Some(id), world, host))
}
