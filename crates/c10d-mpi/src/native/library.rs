//! MPI's life in this process: initialising it once, its thread level, and finalising it.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use c10d_core::{Error, Result};
use c10d_sys::process;
use c10d_sys::process::Exit;
use mpi::ffi;
use parking_lot::RwLock;

use super::{call, check};

/// Whether MPI has been finalised. Every call into MPI holds this lock: for reading, or for writing
/// if MPI allows only one thread at a time.
static FINALISED: RwLock<bool> = RwLock::new(false);
static IS_SERIALIZED: AtomicBool = AtomicBool::new(false);
/// After a failure of MPI itself, any later call might still complete the failed one's transfers.
pub(super) static IS_BROKEN: AtomicBool = AtomicBool::new(false);

pub(super) fn enter() -> Result<impl Sized> {
    let is_serialized = IS_SERIALIZED.load(Ordering::Relaxed);
    let shared = (!is_serialized).then(|| FINALISED.read());
    let exclusive = is_serialized.then(|| FINALISED.write());
    if shared.as_deref().or(exclusive.as_deref()) == Some(&true) {
        return Err(Error::unavailable("MPI has been finalised; close all groups before that"));
    }
    if IS_BROKEN.load(Ordering::Relaxed) {
        return Err(Error::unavailable("MPI has failed earlier, and cannot be used again"));
    }
    Ok((shared, exclusive))
}

/// `MPI_Finalize` starts by deleting the attributes of `MPI_COMM_SELF`.
extern "C" fn on_finalize(_: ffi::MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    *FINALISED.write() = true;
    ffi::MPI_SUCCESS as c_int
}

/// Which threads may call MPI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Threading {
    /// Only the thread that initialised MPI.
    Main,
    /// Any thread, but one at a time.
    Serialized,
    Multiple,
}

#[derive(Debug)]
pub(crate) struct Library {
    pub(crate) threading: Threading,
    /// `MPI_IN_PLACE`, a macro that the bindings lack.
    in_place: isize,
    is_poisoned: AtomicBool,
}

/// The first line of what the library says of itself. It needs no initialisation.
pub(crate) fn version() -> String {
    let mut text = vec![0u8; ffi::MPI_MAX_LIBRARY_VERSION_STRING as usize + 1];
    let mut len = 0;
    // SAFETY: the buffer is as long as MPI demands.
    unsafe { ffi::MPI_Get_library_version(text.as_mut_ptr().cast(), &mut len) };
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
    let first_line = text.split([',', '\n']).next().unwrap_or_default();
    first_line.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn in_place_address() -> Result<isize> {
    let name = version();
    let has_pointer_handles = size_of::<ffi::MPI_Comm>() > size_of::<c_int>();
    let is_one_of = |names: &[&str]| names.iter().any(|known| name.contains(known));
    match has_pointer_handles {
        true if is_one_of(&["Open MPI", "Spectrum"]) => Ok(1),
        false if is_one_of(&["MPICH", "MVAPICH", "Intel"]) => Ok(-1),
        _ => Err(Error::unavailable(format!(
            "{name} is not of the Open MPI or the MPICH family; build with one that is"
        ))),
    }
}

impl Library {
    /// Initialises MPI unless the application has. That may wait for the other ranks.
    pub(crate) fn get() -> Result<Arc<Self>> {
        static LIBRARY: OnceLock<Result<Arc<Library>>> = OnceLock::new();
        LIBRARY.get_or_init(Self::start).clone()
    }

    fn start() -> Result<Arc<Self>> {
        let in_place = in_place_address()?;
        let mut was_initialised = 0;
        let mut was_finalised = 0;
        let mut level = 0;
        // SAFETY: the pointers are valid for the writes, `MPI_Init_thread` accepts null for the
        // program's arguments, and the thread levels are MPI's constants.
        let threading = unsafe {
            call!(MPI_Finalized(&mut was_finalised))?;
            *FINALISED.write() = was_finalised != 0;
            call!(MPI_Initialized(&mut was_initialised))?;
            if was_initialised == 0 {
                call!(MPI_Init_thread(
                    ptr::null_mut(),
                    ptr::null_mut(),
                    ffi::RSMPI_THREAD_MULTIPLE,
                    &mut level
                ))?;
            }
            call!(MPI_Query_thread(&mut level))?;
            match level {
                _ if level == ffi::RSMPI_THREAD_MULTIPLE => Threading::Multiple,
                _ if level == ffi::RSMPI_THREAD_SERIALIZED => Threading::Serialized,
                _ => Threading::Main,
            }
        };
        IS_SERIALIZED.store(threading == Threading::Serialized, Ordering::Relaxed);
        let library = Arc::new(Self { threading, in_place, is_poisoned: AtomicBool::new(false) });
        let mut key = 0;
        // SAFETY: `key` is valid for the write, the communicator is MPI's constant, and the
        // callbacks are functions that live as long as this code.
        unsafe {
            call!(MPI_Comm_create_keyval(
                Some(never_copied),
                Some(on_finalize),
                &mut key,
                ptr::null_mut()
            ))?;
            call!(MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, ptr::null_mut()))?;
        }
        if was_initialised == 0 {
            process::run_at_exit(library.clone());
        }
        Ok(library)
    }

    /// Whether the calling thread may use MPI: the thread level allows it, or MPI is not running.
    pub(crate) fn allows_this_thread() -> bool {
        let mut is_initialised = 0;
        let mut is_finalised = 0;
        let mut level = 0;
        let mut is_main = 1;
        // SAFETY: any thread may make these calls, and the pointers are valid for the writes. The
        // two queries about threads need MPI to be running, which is checked first.
        unsafe {
            ffi::MPI_Initialized(&mut is_initialised);
            ffi::MPI_Finalized(&mut is_finalised);
            if is_initialised != 0 && is_finalised == 0 {
                let _ = call!(MPI_Query_thread(&mut level))
                    .and_then(|()| call!(MPI_Is_thread_main(&mut is_main)));
            }
            is_main != 0 || level >= ffi::RSMPI_THREAD_SERIALIZED
        }
    }

    /// Notes that some rank may never come to `MPI_Finalize`, which would then wait for ever.
    pub(crate) fn poison(&self) {
        self.is_poisoned.store(true, Ordering::Relaxed);
    }

    pub(super) fn in_place(&self) -> *const c_void {
        ptr::without_provenance(self.in_place as usize)
    }
}

extern "C" fn never_copied(
    _: ffi::MPI_Comm,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    is_copied: *mut c_int,
) -> c_int {
    // SAFETY: MPI passes a pointer to its flag.
    unsafe { is_copied.write(0) };
    ffi::MPI_SUCCESS as c_int
}

/// Runs after every group has been closed, and only if this crate initialised MPI.
impl Exit for Library {
    fn exit(&self) {
        // Another thread may be inside a call that never ends.
        let is_running_and_unused = || {
            FINALISED
                .try_write_for(std::time::Duration::from_secs(1))
                .is_some_and(|finalised| !*finalised)
        };
        let is_sound =
            !self.is_poisoned.load(Ordering::Relaxed) && !IS_BROKEN.load(Ordering::Relaxed);
        if is_sound
            && crate::stall::is_idle()
            && Self::allows_this_thread()
            && is_running_and_unused()
        {
            // SAFETY: MPI is running, and `on_finalize` keeps all later calls out.
            let _ = check("MPI_Finalize", unsafe { ffi::MPI_Finalize() });
        }
    }
}
