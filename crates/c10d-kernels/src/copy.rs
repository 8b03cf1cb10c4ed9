//! Copying bytes.

#![allow(unsafe_code)]

/// Copies between a caller's buffer and shared memory.
///
/// For large blocks glibc uses `rep movsb`, which on some AMD processors is three times slower
/// than a vector loop when the two addresses differ in alignment, as these usually do.
#[inline]
pub fn copy(to: &mut [u8], from: &[u8]) {
    // Two moves that may overlap take less time than a call.
    if (4..=32).contains(&from.len()) && to.len() == from.len() {
        return match from.len() {
            ..8 => copy_ends::<4>(to, from),
            8..=16 => copy_ends::<8>(to, from),
            _ => copy_ends::<16>(to, from),
        };
    }
    #[cfg(target_arch = "x86_64")]
    if from.len() > 1024 && to.len() == from.len() && is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2, and the slices are equally long and long enough.
        return unsafe { copy_avx2(to, from) };
    }
    to.copy_from_slice(from);
}

/// Copies the first and the last `N` bytes.
#[inline(always)]
fn copy_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
    let last = from.len() - N;
    to[..N].copy_from_slice(&from[..N]);
    to[last..][..N].copy_from_slice(&from[last..][..N]);
}

/// Copies past the cache, to memory that would have left it before being read.
///
/// An ordinary store first fetches the line that it overwrites. This one does not, which saves a
/// third of the traffic to memory.
pub fn stream(to: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if from.len() > 1024 && to.len() == from.len() && is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2.
        return unsafe { stream_avx2(to, from) };
    }
    to.copy_from_slice(from);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn stream_avx2(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

    let head = to.as_ptr().addr().wrapping_neg() % 64;
    to[..head].copy_from_slice(&from[..head]);
    let (lines, tail) = to[head..].as_chunks_mut::<64>();
    let (sources, rest) = from[head..].as_chunks::<64>();
    tail.copy_from_slice(rest);
    for (line, source) in lines.iter_mut().zip(sources) {
        let (line, source) =
            (line.as_mut_ptr().cast::<__m256i>(), source.as_ptr().cast::<__m256i>());
        // SAFETY: both have two vectors, and `line` is aligned. Nothing touches the line again
        // before the fence.
        unsafe {
            _mm256_stream_si256(line, _mm256_loadu_si256(source));
            _mm256_stream_si256(line.add(1), _mm256_loadu_si256(source.add(1)));
        }
    }
    _mm_sfence();
}

/// # Safety
///
/// The processor must have AVX2, and the slices must be equally long and at least 128 bytes.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn copy_avx2(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::__m256i;

    type Block = [__m256i; 4];
    let last = from.len() - size_of::<Block>();
    let (to, from) = (to.as_mut_ptr(), from.as_ptr());
    // SAFETY: `step` is called only with offsets up to `last`, so the block lies within both
    // slices.
    let step = |at: usize| unsafe {
        to.add(at).cast::<Block>().write_unaligned(from.add(at).cast::<Block>().read_unaligned())
    };
    step(0);
    let mut at = 64 - to.addr() % 64;
    while at < last {
        step(at);
        // Hiding the offset keeps the optimiser from turning the loop back into `memcpy`.
        // SAFETY: the assembly is empty.
        unsafe {
            std::arch::asm!("/* {0} */", inout(reg) at, options(nomem, nostack, preserves_flags))
        };
        at += size_of::<Block>();
    }
    step(last);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copy_is_exact_at_every_alignment_and_tail() {
        let from: Vec<u8> = (0..1400u32).map(|index| (index % 251) as u8 + 1).collect();
        for offset in 0..64 {
            for (len, copy) in
                (0..40).chain(1020..1300).flat_map(|len| [copy, stream].map(|way| (len, way)))
            {
                let mut to = vec![0; from.len()];
                copy(&mut to[offset..offset + len], &from[3..3 + len]);
                assert_eq!(to[offset..offset + len], from[3..3 + len]);
                assert_eq!(to.iter().filter(|&&byte| byte != 0).count(), len);
            }
        }
    }
}
