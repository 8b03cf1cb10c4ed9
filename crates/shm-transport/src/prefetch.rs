//! Hints to the cache. They have no effect on the program's state, whatever the address.

#![allow(unsafe_code)]

use std::arch::asm;

#[inline]
pub(crate) fn for_reading<T>(address: *const T) {
    // SAFETY: a prefetch cannot fault.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetcht0 [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
}

#[inline]
pub(crate) fn for_writing<T>(address: *const T) {
    // SAFETY: a prefetch cannot fault, and writes nothing even when it prepares for a write.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
}
