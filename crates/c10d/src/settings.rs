//! The settings of a group, once each has its value.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt};

use c10d_bootstrap::launch::{Launch, Method, text};
use c10d_core::Transport;

pub(crate) const NCCL_LIBRARY: &str = "C10D_NCCL_LIBRARY";

/// Bytes that stay out of logs.
#[derive(Clone, Default)]
pub(crate) struct Redacted(pub(crate) Vec<u8>);

impl fmt::Debug for Redacted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

pub(crate) struct Settings {
    pub(crate) backend: String,
    pub(crate) method: Method,
    pub(crate) launch: Launch,
    pub(crate) timeout: Duration,
    pub(crate) transport: Transport,
    pub(crate) socket_ifname: Option<String>,
    pub(crate) host_id: Option<String>,
    pub(crate) algorithm: String,
    pub(crate) reproducible: bool,
    pub(crate) checked: bool,
    pub(crate) trace_dir: Option<PathBuf>,
    pub(crate) secret: Redacted,
    #[cfg_attr(not(feature = "nccl"), allow(dead_code))]
    pub(crate) device: Option<usize>,
    #[cfg_attr(not(feature = "nccl"), allow(dead_code))]
    pub(crate) nccl_library: Option<PathBuf>,
    #[cfg(feature = "nccl")]
    pub(crate) gpu: Option<std::sync::Arc<dyn c10d_nccl::gpu::Gpu>>,
    pub(crate) object_limit: usize,
    pub(crate) stack_size: usize,
}

/// Reads a variable that holds a path, which need not be UTF-8.
pub(crate) fn path(name: &str) -> Option<PathBuf> {
    match text(name) {
        Ok(path) => path.map(PathBuf::from),
        Err(_) => env::var_os(name).map(PathBuf::from),
    }
}
