//! Buffers that the ranks of a host lend each other for the length of a call.
//!
//! A rank may read all of a lent input, but writes only the whole pages of another's output, since
//! only those can be taken back from it. The ragged ends pass through the board.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::{ptr, slice};

use super::Mover;
use super::buffers::InOut;

/// The addresses of some bytes, which can be turned back into a pointer to them.
pub(super) fn addresses(bytes: *const [u8]) -> Range<usize> {
    let start = bytes.cast::<u8>().expose_provenance();
    start..start + bytes.len()
}

/// The addresses of what one rank lends. In place, the two are the same.
#[derive(Debug)]
pub(crate) struct Loan<'a> {
    pub(crate) input: Range<usize>,
    pub(crate) output: Range<usize>,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Loan<'a> {
    /// Lends an input to read, and an output to write.
    pub(super) fn of(data: &'a mut InOut<'_>) -> Self {
        let (input, output) = match data {
            InOut::InPlace(buffer) => {
                let both = addresses(ptr::from_mut(*buffer));
                (both.clone(), both)
            }
            InOut::Apart(input, output) => (addresses(*input), addresses(ptr::from_mut(*output))),
            InOut::Input(input) => (addresses(*input), 0..0),
        };
        Self { input, output, borrow: PhantomData }
    }

    /// Lends an input that only the other ranks read. This rank keeps its own use of it.
    pub(super) fn to_others(input: Range<usize>) -> Self {
        Self { input, output: 0..0, borrow: PhantomData }
    }
}

/// A seat's [`Loan`], at the addresses that it has in this process.
#[derive(Clone, Debug)]
pub(crate) struct Lent {
    pub(crate) input: Range<usize>,
    pub(crate) output: Range<usize>,
    /// The offsets of the whole pages in `output`.
    pub(crate) writable: Range<usize>,
}

/// What all seats have lent. Ranges are offsets in a seat's input or output.
///
/// The ranks must not write what another reads or writes. One that does, or whose call has failed,
/// can garble the bytes, but cannot cause an access out of bounds.
pub(crate) struct Loans<'a> {
    seats: &'a [Lent],
    pub(super) own: usize,
}

fn pointer(addresses: &Range<usize>, range: &Range<usize>) -> *mut u8 {
    assert!(range.start <= range.end && range.end <= addresses.len());
    match range.is_empty() {
        true => ptr::dangling_mut(),
        false => ptr::with_exposed_provenance_mut(addresses.start + range.start),
    }
}

impl<'a> Loans<'a> {
    /// # Safety
    ///
    /// The addresses must stay mapped for `'a`, and those of seat `own` must be a live [`Loan`]'s.
    pub(crate) unsafe fn new(seats: &'a [Lent], own: usize) -> Self {
        Self { seats, own }
    }

    pub(super) fn seats(&self) -> usize {
        self.seats.len()
    }

    pub(super) fn writable(&self, seat: usize) -> Range<usize> {
        self.seats[seat].writable.clone()
    }

    /// A part of another seat's input.
    pub(super) fn read(&self, seat: usize, range: Range<usize>) -> &[u8] {
        assert_ne!(seat, self.own);
        // SAFETY: this process writes through loans only while it has them borrowed mutably.
        unsafe { self.input(seat, &range) }
    }

    /// # Safety
    ///
    /// This process must not write to the bytes while the slice lives.
    pub(super) unsafe fn input(&self, seat: usize, range: &Range<usize>) -> &[u8] {
        // SAFETY: `pointer` checks the bounds, and the caller does the rest.
        unsafe { slice::from_raw_parts(pointer(&self.seats[seat].input, range), range.len()) }
    }

    /// # Safety
    ///
    /// This process must not use the bytes in any other way while the slice lives.
    #[allow(clippy::mut_from_ref, reason = "threads write to parts of one output")]
    pub(super) unsafe fn output(&self, seat: usize, range: &Range<usize>) -> &mut [u8] {
        let Lent { output, writable, .. } = &self.seats[seat];
        let is_writable = writable.start <= range.start && range.end <= writable.end;
        assert!(is_writable || range.is_empty() || seat == self.own);
        // SAFETY: `pointer` checks the bounds, and the caller does the rest.
        unsafe { slice::from_raw_parts_mut(pointer(output, range), range.len()) }
    }

    pub(super) fn is_in_place(&self, seat: usize) -> bool {
        self.seats[seat].input == self.seats[seat].output
    }

    /// Copies a `range` of seat `from`'s input to offset `at` of seat `to`'s output.
    pub(super) fn copy(
        &mut self,
        mover: Mover<'_>,
        (from, range): (usize, Range<usize>),
        (to, at): (usize, usize),
    ) {
        assert!(range.is_empty() || from != to || !self.is_in_place(to));
        // SAFETY: the two are different buffers, and `&mut self` shows that no other slice lives.
        let (to, from) =
            unsafe { (self.output(to, &(at..at + range.len())), self.input(from, &range)) };
        mover.deliver(to, from);
    }
}
