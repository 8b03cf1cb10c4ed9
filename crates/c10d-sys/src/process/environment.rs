//! Setting a variable for a C library that has no other way in, while other threads run.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, PoisonError};
use std::{env, io, ptr};

unsafe extern "C" {
    static environ: AtomicPtr<*mut c_char>;
}

/// Sets an environment variable, unless it is set.
///
/// `setenv` may free the list while another thread reads it. This publishes a longer copy in one
/// step, and frees nothing.
pub fn set_default_variable(name: &str, value: &str) -> io::Result<()> {
    static WRITER: Mutex<()> = Mutex::new(());
    let _writer = WRITER.lock().unwrap_or_else(PoisonError::into_inner);
    if env::var_os(name).is_some() {
        return Ok(());
    }
    let mut entries = vec![CString::new(format!("{name}={value}"))?.into_raw()];
    // SAFETY: `environ` is null, or a list that ends in null. Whoever else changes it, by `setenv` or
    // `set_var`, must make sure that no other thread reads it.
    unsafe {
        let mut entry = environ.load(Ordering::Acquire);
        while !entry.is_null() && !entry.read().is_null() {
            entries.push(entry.read());
            entry = entry.add(1);
        }
        entries.push(ptr::null_mut());
        environ.store(entries.leak().as_mut_ptr(), Ordering::Release);
    }
    Ok(())
}
