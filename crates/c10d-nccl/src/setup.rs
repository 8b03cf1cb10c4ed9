//! Starting the backend: finding the libraries, what each rank publishes, and who drives what.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs};

use c10d_core::backend::{Backend, GroupState};
use c10d_core::topology::{LocalDevice, Place};
use c10d_core::{Error, Result};
use c10d_sys::{host, process, wait_notice};
use serde::{Deserialize, Serialize};

use crate::backend::{NcclBackend, Origin};
use crate::cuda::{self, Cuda, Nccl};
use crate::gpu::Gpu;
use crate::job::Job;

/// The NCCL library's version and name if it loads, and the GPU if it can be used.
pub fn load(library: Option<&Path>) -> (Option<String>, Result<Arc<dyn Gpu>>) {
    let nccl = Nccl::load(library);
    let description = nccl.as_ref().ok().map(|nccl| nccl.description.clone());
    let gpu = match (cuda::check_driver(), nccl) {
        (Ok(driver), Ok(nccl)) => Ok(Arc::new(Cuda::new(driver, nccl)) as _),
        (Err(driver), Err(nccl)) => Err(format!("{driver}. Also, {nccl}")),
        (Err(problem), _) | (_, Err(problem)) => Err(problem),
    };
    (description, gpu.map_err(Error::unavailable))
}

/// Has NCCL use a comma-separated list of interfaces, unless its own variable is set. NCCL reads that
/// once, at its first call in the process.
pub fn use_interfaces(names: &str) -> Result<()> {
    if setting("NCCL_SOCKET_IFNAME").is_some() {
        return Ok(());
    }
    let names: Vec<_> = names.split(',').map(str::trim).collect();
    // Without the sign, NCCL takes each name for a prefix.
    process::set_default_variable("NCCL_SOCKET_IFNAME", &format!("={}", names.join(",")))
        .map_err(|error| Error::io("init: cannot pass the interface on to NCCL", error))
}

/// One of NCCL's settings, from where NCCL will look: the environment, the user's file, or the host's.
fn setting(name: &str) -> Option<String> {
    let in_file = |path: PathBuf| {
        let text = fs::read_to_string(path).ok()?;
        text.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    };
    let named = env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty()).map(PathBuf::from);
    let users = named.or_else(|| Some(env::home_dir()?.join(".nccl.conf")));
    env::var(name)
        .ok()
        .or_else(|| users.into_iter().chain(["/etc/nccl.conf".into()]).find_map(in_file))
}

fn is_on(switch: &str) -> bool {
    setting(switch).is_some_and(|value| !value.is_empty() && value != "0")
}

/// What a rank tells the others. It cannot pick its device before it knows its local rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerInfo {
    visible: Vec<LocalDevice>,
    /// The UUID of each visible device. It is empty if NCCL was told to let ranks share one.
    uuids: Vec<Option<u128>>,
    /// What NCCL takes for this rank's host.
    host: String,
    /// Whether NCCL was told to share resources in a split. An abort then ends a parent and all its
    /// parts together, and their other calls would pass for complete.
    shares_resources: bool,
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
        let visible = gpu.devices()?;
        let exclusive = if is_on("NCCL_MULTI_RANK_GPU_ENABLE") { 0 } else { visible.len() };
        Ok(Self {
            visible,
            uuids: (0..exclusive).map(|ordinal| gpu.uuid(ordinal)).collect(),
            host: setting("NCCL_HOSTID").unwrap_or_else(host::name),
            shares_resources: is_on("NCCL_COMM_SPLIT_SHARE_RESOURCES"),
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

/// Fails if two ranks would drive one GPU, which NCCL refuses without naming a remedy.
pub fn check_unshared(peer_infos: &[PeerInfo], places: &[Place]) -> Result<()> {
    let mut drivers = HashMap::new();
    for (rank, (peer_info, place)) in peer_infos.iter().zip(places).enumerate() {
        let device = &place.devices[0];
        if let Some(Some(uuid)) = peer_info.uuids.get(device.ordinal)
            && let Some(other) = drivers.insert((&peer_info.host, uuid), rank)
        {
            return Err(Error::config(format!(
                "init: ranks {other} and {rank} would both use one {} on {}; start one rank for \
                 each GPU, and check CUDA_VISIBLE_DEVICES and the builder's `device`",
                device.name, place.host_name
            )));
        }
    }
    Ok(())
}

/// The backend of a job's first group on the selected device, beside that group's CPU backend.
pub fn backend(
    gpu: Arc<dyn Gpu>,
    ordinal: usize,
    peer_infos: &[PeerInfo],
    world: Arc<GroupState>,
    host: Box<dyn Backend>,
    stack_size: usize,
) -> Result<Box<dyn Backend>> {
    let id = peer_infos[0].id[..]
        .try_into()
        .map_err(|_| Error::config("init: the record of rank 0 is damaged"))?;
    // Hosts may differ in their NCCL, so the first rank of each speaks.
    let own_host = &peer_infos[world.rank()].host;
    if peer_infos[..world.rank()].iter().all(|earlier| earlier.host != *own_host)
        && let Some(caveat) = gpu.caveat()
    {
        wait_notice::warn(&caveat);
    }
    let can_split = !peer_infos.iter().any(|peer_info| peer_info.shares_resources);
    let job = Job { gpu, ordinal, stack_size, can_split };
    Ok(NcclBackend::boxed(job, Origin::Id(id), world, host))
}
