//! All calls into MPI. They use the `mpi` crate's raw bindings, since its own wrappers discard
//! return codes and panic on long slices.

#![allow(unsafe_code)]

mod comm;
mod library;
mod operator;
mod swap;
pub(crate) mod tags;
mod wire;

use std::ffi::{CStr, c_int};
use std::sync::atomic::Ordering;

use c10d_core::{Error, Result};
use mpi::ffi;

pub(crate) use self::comm::{Comm, MAX_BYTES};
pub(crate) use self::library::{Library, Threading, version};
pub(crate) use self::swap::Swap;
pub(crate) use self::wire::Wire;

/// Makes a call that returns a status, unless MPI has been finalised.
///
/// It expands to an unsafe operation, so that each use argues for its own arguments.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::native::library::enter().and_then(|_guard| {
            $crate::native::check(stringify!($name), mpi::ffi::$name($($argument),*))
        })
    };
}
use call;

fn check(name: &str, status: c_int) -> Result<()> {
    if status == ffi::MPI_SUCCESS as c_int {
        return Ok(());
    }
    let mut class = 0;
    // SAFETY: the pointer is valid for the write.
    unsafe { ffi::MPI_Error_class(status, &mut class) };
    let argument_errors = [
        ffi::MPI_ERR_ARG,
        ffi::MPI_ERR_BUFFER,
        ffi::MPI_ERR_COMM,
        ffi::MPI_ERR_COUNT,
        ffi::MPI_ERR_OP,
        ffi::MPI_ERR_ROOT,
        ffi::MPI_ERR_TYPE,
    ];
    library::IS_BROKEN.fetch_or(!argument_errors.contains(&(class as u32)), Ordering::Relaxed);
    let mut text = [0u8; ffi::MPI_MAX_ERROR_STRING as usize + 1];
    let mut len = 0;
    // SAFETY: the buffer is as long as MPI demands.
    unsafe { ffi::MPI_Error_string(status, text.as_mut_ptr().cast(), &mut len) };
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned();
    Err(Error::io(format!("{name} failed"), std::io::Error::other(text)))
}

/// Whether a request has ended. If so, it is null afterwards.
///
/// # Safety
///
/// The request must be live or null.
unsafe fn has_ended(request: &mut ffi::MPI_Request) -> Result<bool> {
    let mut flag = 0;
    // SAFETY: the caller vouches for the request, and the pointers are valid for the writes.
    unsafe { call!(MPI_Test(request, &mut flag, ffi::RSMPI_STATUS_IGNORE)) }?;
    Ok(flag != 0)
}

/// A handle or a request, which is a pointer in some libraries.
#[derive(Clone, Copy, Debug)]
struct Shared<T>(T);

// SAFETY: MPI's handles belong to the process. `Threading` governs which thread may use them when.
unsafe impl<T> Send for Shared<T> {}
// SAFETY: a shared reference can only copy the handle. `Threading` governs which thread may use it.
unsafe impl<T> Sync for Shared<T> {}
