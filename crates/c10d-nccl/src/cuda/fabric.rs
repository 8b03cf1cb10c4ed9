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

/// The cluster's UUID and the clique, for the GPU at a PCI address.
pub(super) fn uuid(bus_id: &CStr) -> Option<String> {
    let (mut device, mut info) = (0, Info::default());
    // SAFETY: NVML's header has these signatures, and the pointers are valid. It counts its users,
    // and stays loaded because NCCL may use it too.
    unsafe {
        let nvml = Box::leak(Box::new(Library::new("libnvidia-ml.so.1").ok()?));
        let [start, stop] = ["nvmlInit_v2", "nvmlShutdown"]
            .map(|name| nvml.get::<unsafe extern "C" fn() -> c_int>(name));
        let find = nvml
            .get::<unsafe extern "C" fn(*const c_char, *mut usize) -> c_int>(
                "nvmlDeviceGetHandleByPciBusId_v2",
            )
            .ok()?;
        let ask = nvml
            .get::<unsafe extern "C" fn(usize, *mut Info) -> c_int>("nvmlDeviceGetGpuFabricInfo")
            .ok()?;
        let stop = stop.ok()?;
        (start.ok()?() == 0).then_some(())?;
        let is_known = find(bus_id.as_ptr(), &mut device) == 0 && ask(device, &mut info) == 0;
        stop();
        is_known.then_some(())?;
    }
    let cluster = u128::from_be_bytes(info.cluster);
    (info.state == REGISTERED && info.status == 0 && cluster != 0)
        .then(|| format!("{cluster:032x}/{}", info.clique))
}
