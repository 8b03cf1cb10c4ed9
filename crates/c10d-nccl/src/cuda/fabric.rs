//! Which NVLink fabric a GPU is in. Only NVML can tell, and it is optional.

use std::ffi::{CStr, c_char, c_int, c_uint};

use libloading::Library;

const REGISTERED: u8 = 3;

/// `nvmlGpuFabricInfo_t`.
#[derive(Default)]
#[repr(C)]
struct Info {
    cluster: [u8; 16],
    status: c_int,
    clique: c_uint,
    state: u8,
}

type InitOrShutdown = unsafe extern "C" fn() -> c_int;
type GetHandle = unsafe extern "C" fn(*const c_char, *mut usize) -> c_int;
type GetInfo = unsafe extern "C" fn(usize, *mut Info) -> c_int;

/// The cluster's UUID and the clique, for the GPU at a PCI address.
pub(super) fn uuid(bus_id: &CStr) -> Option<String> {
    let mut device = 0;
    let mut info = Info::default();
    // SAFETY: NVML's header has these signatures, and the pointers are valid. The library stays
    // loaded because NCCL may use it too. NVML counts its users, so our shutdown leaves NCCL's use.
    unsafe {
        let nvml = Box::leak(Box::new(Library::new("libnvidia-ml.so.1").ok()?));
        let init = nvml.get::<InitOrShutdown>("nvmlInit_v2").ok()?;
        let shutdown = nvml.get::<InitOrShutdown>("nvmlShutdown").ok()?;
        let get_handle = nvml.get::<GetHandle>("nvmlDeviceGetHandleByPciBusId_v2").ok()?;
        let get_info = nvml.get::<GetInfo>("nvmlDeviceGetGpuFabricInfo").ok()?;
        if init() != 0 {
            return None;
        }
        let is_known =
            get_handle(bus_id.as_ptr(), &mut device) == 0 && get_info(device, &mut info) == 0;
        shutdown();
        if !is_known {
            return None;
        }
    }
    let cluster = u128::from_be_bytes(info.cluster);
    (info.state == REGISTERED && info.status == 0 && cluster != 0)
        .then(|| format!("{cluster:032x}/{}", info.clique))
}
