//! Errors that mean that a limit of the process was hit.

#![allow(unsafe_code)]

use std::io;

/// Whether the error says that no descriptor is left.
pub fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// Describes an error of the operating system, naming the limit if one was hit.
pub fn explain(error: &io::Error) -> String {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is valid for the write.
    let is_known = unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) } == 0;
    if is_known && error.raw_os_error() == Some(libc::EMFILE) {
        let limit = limit.rlim_cur;
        return format!(
            "the limit of {limit} open file descriptors (RLIMIT_NOFILE) is used up; raise it with `ulimit -n`"
        );
    }
    error.to_string()
}
