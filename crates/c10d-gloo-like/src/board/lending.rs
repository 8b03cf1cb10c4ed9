//! How the ranks at a board lend each other their `SharedBuffer`s, and get them back.
//!
//! ```text
//!   offer --> all offered? --> all mapped before? --> work --> alarm not set? --> last step
//!                  | no               | no             ^
//!               staged          fetch, and agree ------+   (staged, if any rank could not)
//! ```
//!
//! A rank that is stopped may wake long after the others' calls have failed, and go on with its work.
//! Three rules make that harmless:
//!
//! - A call that fails after its offer sets the board's alarm, and puts private pages in the place of
//!   all that a peer may write. A late write then lands nowhere.
//! - A rank that finds the alarm set does not raise its last flag, since what it read may have changed.
//! - No call succeeds before every rank's last flag.

#![allow(unsafe_code)]

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use c10d_control::handshake::Purpose;
use c10d_core::failure::Fault;
use c10d_sys::pages::{self, Region, whole_pages};
use shm_transport::raw::Ringer;

use super::mappings::{Key, Mapping};
use super::{Caller, Seat, attach};
use crate::collectives::{Lent, Loan, Loans};

/// Where a lent input or output lies: in the buffer with this id, or nowhere if that is 0.
#[derive(Clone, Copy, Default)]
struct Place {
    id: u64,
    file_len: usize,
    offset: usize,
    len: usize,
}

const PLACE_LEN: usize = size_of::<[u64; 4]>();

impl Place {
    fn of(addresses: &Range<usize>, region: Option<&Region>) -> Self {
        match region {
            Some(region) if !addresses.is_empty() => Self {
                id: region.id(),
                file_len: region.file_len(),
                offset: region.offset_of(addresses.start),
                len: addresses.len(),
            },
            _ => Self::default(),
        }
    }

    fn encode(self) -> [u8; PLACE_LEN] {
        bytemuck::cast([self.id, self.file_len as u64, self.offset as u64, self.len as u64])
    }

    fn decode(bytes: [u8; PLACE_LEN]) -> Self {
        let [id, file_len, offset, len]: [u64; 4] = bytemuck::cast(bytes);
        Self { id, file_len: file_len as usize, offset: offset as usize, len: len as usize }
    }

    /// The offsets in it of its whole pages.
    fn writable(self) -> Range<usize> {
        let pages = whole_pages(&(self.offset..self.offset + self.len));
        pages.start - self.offset..pages.end - self.offset
    }
}

/// Takes a loan back when it is dropped, unless the other ranks are known to be done with it.
struct Recall<'a> {
    loan: &'a Loan<'a>,
    output: Option<Arc<Region>>,
    board: Ringer,
    seat: usize,
    is_needed: bool,
}

impl Drop for Recall<'_> {
    fn drop(&mut self) {
        if self.is_needed {
            self.board.set_alarm(self.seat);
            if let Some(region) = &self.output {
                // SAFETY: a loan borrows its output mutably, and a failed call leaves that unspecified.
                unsafe { region.withdraw(&self.loan.output) };
            }
        }
    }
}

/// The loans of one call, from when all ranks have made them until they are [settled](Seat::settle).
pub(crate) struct Lending<'a> {
    recall: Recall<'a>,
    lent: Vec<Lent>,
}

impl Lending<'_> {
    /// # Safety
    ///
    /// The seat must not be dropped, nor lend again, while the result lives.
    pub(crate) unsafe fn loans(&mut self) -> Loans<'_> {
        // SAFETY: the seat keeps the others' buffers mapped, and `recall` borrows our own loan.
        unsafe { Loans::new(&self.lent, self.recall.seat) }
    }
}

impl Seat {
    /// Offers `loan`, if it lies in shared buffers. Returns `None` unless all ranks can lend.
    pub(crate) fn lend<'a>(
        &mut self,
        loan: &'a Loan<'a>,
        caller: &mut Caller<'_>,
    ) -> Result<Option<Lending<'a>>, Fault> {
        if self.mappings.are_hopeless() {
            return Ok(None);
        }
        let input = pages::find(&loan.input);
        if input.is_none() && !loan.input.is_empty() {
            return Ok(None);
        }
        let output =
            if loan.output == loan.input { input.clone() } else { pages::find(&loan.output) };
        // Empty buffers alone do not tell that the program uses shared ones.
        if output.is_none() && (input.is_none() || !loan.output.is_empty()) {
            return Ok(None);
        }
        let places =
            [Place::of(&loan.input, input.as_deref()), Place::of(&loan.output, output.as_deref())];
        self.outbox(2 * PLACE_LEN)?.copy_from_slice(places.map(Place::encode).as_flattened());

        let (seat, seats) = (self.seat(), self.ranks.len());
        let mut recall = Recall { loan, output, board: self.board.ringer(), seat, is_needed: true };
        self.meet(true, caller)?;
        if self.board.offers() < seats - 1 || !self.map_offers(caller)? {
            recall.is_needed = false;
            return Ok(None);
        }
        let mut lent = mem::take(&mut self.lent);
        lent.clear();
        lent.extend((0..seats).map(|other| {
            let [input, output] = self.offer_of(other);
            let mapped = |it: Place| self.mappings.addresses((other, it.id), it.offset, it.len);
            let writable = output.writable();
            match other == seat {
                true => Lent { input: loan.input.clone(), output: loan.output.clone(), writable },
                false => Lent { input: mapped(input), output: mapped(output), writable },
            }
        }));
        Ok(Some(Lending { recall, lent }))
    }

    /// The input and output that a seat named in the last step.
    fn offer_of(&self, seat: usize) -> [Place; 2] {
        let (places, _) = self.inbox(seat).as_chunks();
        [places[0], places[1]].map(Place::decode)
    }

    /// Sees to it that every rank has mapped the buffers of the last step's offers, and tells whether
    /// they all could. If so, the last step holds the offers still.
    fn map_offers(&mut self, caller: &mut Caller<'_>) -> Result<bool, Fault> {
        let mut unknown: Vec<(Key, usize)> = Vec::new();
        for seat in 0..self.ranks.len() {
            for place in self.offer_of(seat).into_iter().filter(|place| place.id != 0) {
                match self.mappings.get((seat, place.id)) {
                    Some(Mapping::Refused) => return Ok(false),
                    Some(_) => {}
                    None => unknown.push(((seat, place.id), place.file_len)),
                }
            }
        }
        if unknown.is_empty() {
            return Ok(true);
        }
        unknown.dedup();

        let mut mapped = Vec::new();
        for &((seat, id), len) in &unknown {
            if seat == self.seat() {
                mapped.push(Mapping::Own);
                continue;
            }
            let Caller { context, group, deadline, .. } = caller;
            let owner = self.ranks[seat];
            match attach::fetch(context, group, owner, (Purpose::Buffer(id), len), deadline)? {
                Ok(segment) => mapped.push(Mapping::Mapped(segment)),
                Err(error) => tracing::debug!("cannot map a buffer of rank {owner}: {error}"),
            }
        }
        // The offer again, and after it whether this rank has mapped all.
        let offer = self.offer_of(self.seat()).map(Place::encode);
        let answer = [offer.as_flattened(), &[u8::from(mapped.len() == unknown.len())]].concat();
        self.outbox(answer.len())?.copy_from_slice(&answer);
        self.meet(false, caller)?;
        let is_agreed = (0..self.ranks.len()).all(|seat| self.inbox(seat)[2 * PLACE_LEN] == 1);
        let keys = unknown.into_iter().map(|(key, _)| key);
        if is_agreed {
            self.mappings.add(keys.zip(mapped))
        } else {
            self.mappings.refuse(keys)
        }
        // A rank whose call has failed may have freed its buffer, which was then forgotten just now.
        self.heed_alarm(caller)?;
        Ok(is_agreed)
    }

    /// Fails if a rank has taken its loan back.
    fn heed_alarm(&self, caller: &mut Caller<'_>) -> Result<(), Fault> {
        let Some(seat) = self.board.check_alarm() else { return Ok(()) };
        // That rank's call has failed, and it is about to fail the group with the cause.
        let rank = self.ranks[seat % self.ranks.len()];
        loop {
            caller.context.check_lifelines();
            caller.group.await_failure(caller.deadline.check(caller.group, || vec![rank])?);
        }
    }

    /// Ends the loans with a last step, once this rank's work on them is done.
    pub(crate) fn settle(
        &mut self,
        Lending { mut recall, lent }: Lending<'_>,
        caller: &mut Caller<'_>,
    ) -> Result<(), Fault> {
        self.lent = lent;
        self.heed_alarm(caller)?;
        self.meet(false, caller)?;
        recall.is_needed = false;
        Ok(())
    }
}
