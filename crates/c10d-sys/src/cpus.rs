//! The CPUs that a thread may run on.

#![allow(unsafe_code)]

use std::ffi::c_ulong;
use std::{io, thread};

/// The most CPUs that Linux can be built for. `cpu_set_t` has room for only 1,024, and the kernel
/// refuses a mask that is shorter than its own.
const MOST: usize = 8192;
const BITS: usize = c_ulong::BITS as usize;

#[derive(Clone, Copy, Debug)]
pub struct Cpus([c_ulong; MOST / BITS]);

impl Cpus {
    /// Those of the calling thread.
    pub fn allowed() -> io::Result<Self> {
        let mut mask: [c_ulong; MOST / BITS] = [0; _];
        // SAFETY: the mask has the size that is passed.
        let status = unsafe { libc::sched_getaffinity(0, MOST / 8, mask.as_mut_ptr().cast()) };
        if status == 0 { Ok(Self(mask)) } else { Err(io::Error::last_os_error()) }
    }

    /// Keeps the calling thread on these. It is safe between `fork` and `exec`.
    pub fn bind(&self) -> io::Result<()> {
        // SAFETY: the mask has the size that is passed.
        let status = unsafe { libc::sched_setaffinity(0, MOST / 8, self.0.as_ptr().cast()) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// In ascending order.
    pub fn list(&self) -> Vec<usize> {
        (0..MOST).filter(|cpu| self.0[cpu / BITS] >> (cpu % BITS) & 1 == 1).collect()
    }
}

impl FromIterator<usize> for Cpus {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        let mut mask: [c_ulong; MOST / BITS] = [0; _];
        for cpu in cpus {
            mask[cpu / BITS] |= 1 << (cpu % BITS);
        }
        Self(mask)
    }
}

/// The CPUs that the calling thread may run on, in ascending order.
pub fn allowed() -> io::Result<Vec<usize>> {
    Ok(Cpus::allowed()?.list())
}

/// How many CPUs' worth of time this process's cgroup may use, if its quota is what limits that.
pub fn quota() -> Option<usize> {
    // `available_parallelism` gives the lesser of the quota and the thread's CPUs. So it is asked
    // on a thread that may use all CPUs, whichever the caller is bound to.
    let ask = || {
        let _ = Cpus::from_iter(0..MOST).bind();
        let parallelism = thread::available_parallelism().ok()?.get();
        (parallelism < allowed().ok()?.len()).then_some(parallelism)
    };
    thread::Builder::new().spawn(ask).ok()?.join().ok()?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_may_name_cpus_past_the_first_1024() {
        let own = allowed().unwrap()[0];
        let cpus = Cpus::from_iter([own, MOST - 1]);
        assert_eq!(cpus.list(), [own, MOST - 1]);
        cpus.bind().unwrap();
        assert_eq!(allowed().unwrap(), [own]);
    }
}
