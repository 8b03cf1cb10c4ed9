//! The real GPU: CUDA's driver through cudarc's raw bindings, and NCCL.

#![allow(unsafe_code)]

mod bare;
mod fabric;
mod nccl;

use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::{io, ptr};

use c10d_core::topology::LocalDevice;
use c10d_core::{Error, Result};
use cudarc::driver::sys::{
    self, CUdevice_attribute, CUevent_flags, CUresult, CUstream_flags, CUstreamCaptureMode,
    CUstreamCaptureStatus,
};
use cudarc::driver::{DriverError, result};
use libloading::Library;

pub use self::bare::Bare;
pub(crate) use self::nccl::Nccl;
use crate::gpu::{Comm, Event, Gpu, Part, Region, Step, Stream, UniqueId};

/// The newest of the driver's functions that are used here, from CUDA 11.2.
const NEWEST_SYMBOLS: [&str; 2] = ["cuMemAllocAsync", "cuMemFreeAsync"];

fn explain(error: DriverError) -> String {
    let text = error.error_string().map(CStr::to_string_lossy).unwrap_or_default();
    format!("{:?}: {text}", error.0)
}

fn check<T>(what: &str, outcome: Result<T, DriverError>) -> Result<T> {
    outcome
        .map_err(|error| Error::io(format!("CUDA failed {what}"), io::Error::other(explain(error))))
}

/// A driver that has been checked.
#[derive(Debug)]
pub(crate) struct Driver {
    /// Whether it has the UUIDs of CUDA 11.4, which tell the partitions of a GPU apart.
    has_uuids: bool,
}

/// Checks that there is a recent driver, without which cudarc would panic, and a GPU.
pub(crate) fn check_driver() -> Result<Driver, String> {
    // SAFETY: the driver is safe to load, and the symbols are only looked up.
    let has_uuids = unsafe {
        let driver = Library::new("libcuda.so.1").map_err(|error| {
            format!(
                "there is no NVIDIA driver ({}); install one, or give the container its GPUs",
                nccl::reason(&error)
            )
        })?;
        if NEWEST_SYMBOLS.iter().any(|&symbol| driver.get::<*const ()>(symbol).is_err()) {
            return Err("the NVIDIA driver is too old; install one for CUDA 11.2 or later, \
                        and for CUDA 12 if NCCL is from `nvidia-nccl-cu12`"
                .into());
        }
        Box::leak(Box::new(driver)).get::<*const ()>("cuDeviceGetUuid_v2").is_ok()
    };
    match result::init().and_then(|()| result::device::get_count()) {
        Ok(1..) => Ok(Driver { has_uuids }),
        // cudarc prefers the name that the stub has.
        Err(DriverError(CUresult::CUDA_ERROR_STUB_LIBRARY)) => {
            Err("libcuda.so is the CUDA toolkit's stub; take its `stubs` directory out of LD_LIBRARY_PATH".into())
        }
        outcome => {
            let reason = outcome.map_or_else(explain, |_| "the driver lists none".into());
            Err(format!(
                "there is no usable GPU ({reason}); check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
            ))
        }
    }
}

#[derive(Debug)]
pub(crate) struct Cuda {
    driver: Driver,
    nccl: Nccl,
    selected: OnceLock<Selected>,
}

#[derive(Debug)]
struct Selected {
    /// The device's primary context, which every framework shares. It is never released.
    context: usize,
    has_pool: bool,
}

fn raw<T>(handle: usize) -> *mut T {
    ptr::without_provenance_mut(handle)
}

impl Cuda {
    pub(crate) fn new(driver: Driver, nccl: Nccl) -> Self {
        Self { driver, nccl, selected: OnceLock::new() }
    }

    fn selected(&self) -> &Selected {
        self.selected.get().expect("a device is selected first")
    }

    /// Runs `call` on the selected device, and leaves the thread on the one that it was on.
    ///
    /// While any thread captures a graph, CUDA takes a query or an allocation on any other for a
    /// mistake, and ruins the capture. The relaxed mode lifts that, and is safe because we never use a
    /// stream that is being captured.
    fn on_device<T>(&self, call: impl FnOnce(&Selected) -> Result<T>) -> Result<T> {
        let selected = self.selected();
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: `select` retained the context for good, and this thread restores what it changes.
        unsafe {
            check("to use the device", sys::cuCtxPushCurrent_v2(raw(selected.context)).result())?;
            let _ = sys::cuThreadExchangeStreamCaptureMode(&mut mode);
            let outcome = call(selected);
            let _ = sys::cuThreadExchangeStreamCaptureMode(&mut mode);
            let _ = sys::cuCtxPopCurrent_v2(&mut ptr::null_mut());
            outcome
        }
    }

    fn driver<T>(
        &self,
        what: &str,
        call: impl FnOnce(&Selected) -> Result<T, DriverError>,
    ) -> Result<T> {
        self.on_device(|selected| check(what, call(selected)))
    }
}

// SAFETY: each unsafe block in this impl passes on handles and regions that `Gpu`'s contract makes
// the caller keep live, or else the driver's own handles and pointers to locals.
#[allow(clippy::undocumented_unsafe_blocks)]
impl Gpu for Cuda {
    fn devices(&self) -> Result<Vec<LocalDevice>> {
        let describe = |ordinal| {
            let device = result::device::get(ordinal)?;
            let mut bus_id = [0u8; 64];
            unsafe {
                sys::cuDeviceGetPCIBusId(bus_id.as_mut_ptr().cast(), bus_id.len() as i32, device)
            }
            .result()?;
            let fabric_uuid = CStr::from_bytes_until_nul(&bus_id).ok().and_then(fabric::uuid);
            Ok(LocalDevice {
                ordinal: ordinal as usize,
                name: result::device::get_name(device)?,
                fabric_uuid,
            })
        };
        let devices =
            result::device::get_count().and_then(|count| (0..count).map(describe).collect());
        check("to list the devices", devices)
    }

    fn uuid(&self, ordinal: usize) -> Option<u128> {
        let device = result::device::get(ordinal as i32).ok().filter(|_| self.driver.has_uuids)?;
        let mut uuid = sys::CUuuid { bytes: [0; _] };
        unsafe { sys::cuDeviceGetUuid_v2(&mut uuid, device) }.result().ok()?;
        Some(bytemuck::cast(uuid.bytes))
    }

    fn caveat(&self) -> Option<String> {
        self.nccl.caveat()
    }

    fn unique_id(&self) -> Result<UniqueId> {
        self.nccl.unique_id()
    }

    fn select(&self, ordinal: usize) -> Result<()> {
        let select = |device| unsafe {
            let pools = result::device::get_attribute(
                device,
                CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
            )?;
            Ok(Selected {
                context: result::primary_ctx::retain(device)?.addr(),
                has_pool: pools > 0,
            })
        };
        let selected = result::device::get(ordinal as i32).and_then(select);
        let _ = self.selected.set(check("to open the device", selected)?);
        Ok(())
    }

    fn context(&self) -> usize {
        self.selected().context
    }

    fn adopt_thread(&self) -> Result<()> {
        if check("to use the device", result::ctx::get_current())?.is_none() {
            check("to use the device", unsafe { result::ctx::set_current(raw(self.context())) })?;
        }
        Ok(())
    }

    fn open(&self, id: &UniqueId, rank: usize, size: usize) -> Result<Comm> {
        self.on_device(|_| self.nccl.open(id, rank, size, false))
    }

    unsafe fn split(&self, comm: Comm, part: Option<Part>, child: &AtomicUsize) -> Result<()> {
        self.on_device(|_| unsafe { self.nccl.split(comm, part, child) })
    }

    unsafe fn is_ready(&self, comm: Comm) -> Result<bool> {
        self.on_device(|_| unsafe { self.nccl.is_ready(comm) })
    }

    unsafe fn submit(&self, comm: Comm, steps: &[Step], stream: Stream) -> Result<()> {
        self.on_device(|_| unsafe { self.nccl.submit(comm, steps, stream) })
    }

    unsafe fn finalize(&self, comm: Comm) -> Result<()> {
        self.on_device(|_| unsafe { self.nccl.finalize(comm) })
    }

    unsafe fn destroy(&self, comm: Comm) -> Result<()> {
        self.on_device(|_| unsafe { self.nccl.destroy(comm) })
    }

    unsafe fn abort(&self, comm: Comm) -> Result<()> {
        self.on_device(|_| unsafe { self.nccl.abort(comm) })
    }

    fn create_stream(&self) -> Result<Stream> {
        let mut stream = ptr::null_mut();
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        self.driver("to make a stream", |_| {
            unsafe { sys::cuStreamCreate(&mut stream, flags) }.result()
        })?;
        Ok(Stream(stream.addr()))
    }

    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()> {
        self.driver("to free a stream", |_| unsafe { result::stream::destroy(raw(stream.0)) })
    }

    unsafe fn is_capturing(&self, stream: Stream) -> Result<bool> {
        const NONE: CUstreamCaptureStatus = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = NONE;
        self.driver("to look at a stream", |_| {
            match unsafe { sys::cuStreamIsCapturing(raw(stream.0), &mut status) } {
                // The legacy stream, while one that it waits for is being captured.
                CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => Ok(true),
                outcome => outcome.result().map(|()| status != NONE),
            }
        })
    }

    unsafe fn record(&self, stream: Stream) -> Result<Event> {
        self.driver("to record an event", |_| unsafe {
            let event = result::event::create(CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
            if let Err(error) = result::event::record(event, raw(stream.0)) {
                let _ = result::event::destroy(event);
                return Err(error);
            }
            Ok(Event(event.addr()))
        })
    }

    unsafe fn has_happened(&self, event: Event) -> Result<bool> {
        self.driver("on the device", |_| match unsafe { sys::cuEventQuery(raw(event.0)) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => status.result().map(|()| true),
        })
    }

    unsafe fn make_wait(&self, stream: Stream, event: Event) -> Result<()> {
        self.driver("to order two streams", |_| {
            unsafe { sys::cuStreamWaitEvent(raw(stream.0), raw(event.0), 0) }.result()
        })
    }

    unsafe fn destroy_event(&self, event: Event) -> Result<()> {
        self.driver("to free an event", |_| unsafe { result::event::destroy(raw(event.0)) })
    }

    unsafe fn allocate(&self, len: usize, stream: Stream) -> Result<Region> {
        let address = self.driver("to make room for a host buffer's copy", |selected| unsafe {
            if selected.has_pool {
                result::malloc_async(raw(stream.0), len)
            } else {
                result::malloc_sync(len)
            }
        })?;
        Ok(Region { address: address as usize, len })
    }

    unsafe fn free(&self, region: Region, stream: Stream) -> Result<()> {
        self.driver("to free memory", |selected| unsafe {
            let address = region.address as u64;
            if selected.has_pool {
                result::free_async(address, raw(stream.0))
            } else {
                result::free_sync(address)
            }
        })
    }

    unsafe fn upload(&self, from: &[u8], to: Region, stream: Stream) -> Result<()> {
        self.driver("to copy to the device", |_| unsafe {
            result::memcpy_htod_async(to.address as u64, from, raw(stream.0))?;
            result::stream::synchronize(raw(stream.0))
        })
    }

    unsafe fn download(&self, from: Region, to: &mut [u8], stream: Stream) -> Result<()> {
        self.driver("to copy from the device", |_| unsafe {
            result::memcpy_dtoh_async(to, from.address as u64, raw(stream.0))?;
            result::stream::synchronize(raw(stream.0))
        })
    }
}
