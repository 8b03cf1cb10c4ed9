//! Sends and receives of serde values that progress by themselves.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::ProcessGroup;
use super::pickup::Pickup;
use super::posted::{Posting, Terms};
use super::work::{Kind, Parcel, Slot};
use crate::backend::Arrival;
use crate::call::Op;
use crate::encoding::decode_object;
use crate::{Error, Result, Source, Status, Work};

impl ProcessGroup {
    /// Serialises `value` now, and starts a [`send_object`](Self::send_object) that progresses by itself.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let sending = pg.isend_object("hello", (pg.rank() + 1) % 3, 0);
    /// assert_eq!(pg.recv_object::<String>((pg.rank() + 2) % 3, 0)?, "hello");
    /// sending.wait()
    /// # }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// The work fails as [`send_object`](Self::send_object) does.
    pub fn isend_object<T: Serialize + ?Sized>(&self, value: &T, dst: usize, tag: u32) -> Work<()> {
        let (group, terms, slot) = (&self.handle.0, self.terms(Op::IsendObject, None), Slot::new());
        let (header, bytes) = match group.wrap(Op::IsendObject, value) {
            Ok(parts) => parts,
            Err(error) => {
                slot.fill(Ok(Err(error)));
                return Work::new(slot, self.clone(), Kind::Refused);
            }
        };
        // The outcome of whichever of the two messages ends first.
        let (first, result) = (Arc::new(Mutex::new(None)), slot.clone());
        let done = move |outcome: Result<Arrival>| {
            let earlier = first.lock().replace(outcome.clone());
            if let Some(earlier) = earlier {
                result.fill(Ok(earlier.and(outcome).map(drop)));
            }
        };
        let header_done = done.clone();
        Posting::send(header, dst, tag)
            .header()
            .post(group, terms.clone(), move |_, it| header_done(it));
        let ticket =
            Posting::send(bytes, dst, header[1] as u32)
                .body()
                .post(group, terms, move |_, it| done(it));
        Work::new(
            slot,
            self.clone(),
            ticket.map_or(Kind::Refused, |it| Kind::Posted(it, Box::new(Some))),
        )
    }

    /// Starts a [`recv_object`](Self::recv_object) that progresses by itself, from one rank or from any.
    ///
    /// Dropping the work loses nothing, awaited or not, so it is safe in a `select!`. The value is deserialised by
    /// whoever takes the result.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let receiving = pg.irecv_object::<String>(c10d::Source::Any, 0);
    /// pg.send_object("hello", (pg.rank() + 1) % 3, 0)?;
    /// let (greeting, status) = receiving.wait()?;
    /// assert_eq!((&*greeting, status.source), ("hello", (pg.rank() + 2) % 3));
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// The work fails as [`recv_object`](Self::recv_object) does, or with `Cancelled`.
    pub fn irecv_object<T: DeserializeOwned + Send + 'static>(
        &self,
        src: impl Into<Source>,
        tag: u32,
    ) -> Work<(T, Status)> {
        let (group, terms) = (&self.handle.0, self.terms(Op::IrecvObject, None));
        // A value is never decoded while it could still be put back.
        let pickup = Pickup::new(group, |_| None);
        let (own, own_terms) = (pickup.clone(), terms.clone());
        let done = move |header, outcome: Result<Arrival>| {
            if let Err(error) =
                outcome.and_then(|arrival| receive_body(&own, own_terms, arrival, header))
            {
                own.slot.fill(Ok(Err(error)));
                own.settle();
            }
        };
        let ticket =
            Posting::receive([0u64; 2], src.into().rank(), tag).header().post(group, terms, done);
        ticket.inspect(|&ticket| pickup.note_posted(0, ticket));
        let kind = ticket.map_or(Kind::Refused, |ticket| Kind::Posted(ticket, Box::new(Some)));
        Work::new(pickup.slot.clone(), self.clone(), kind).claiming(pickup.claim(true))
    }
}

/// Posts the receive of the bytes that a header has announced.
fn receive_body<T: DeserializeOwned + Send + 'static>(
    pickup: &Arc<Pickup<(T, Status), Error>>,
    terms: Terms,
    header: Arrival,
    [len, tag]: [u64; 2],
) -> Result<()> {
    let (group, own) = (&pickup.group, pickup.clone());
    let bytes = vec![0u8; group.check_len(Op::IrecvObject, header.source, len)?];
    pickup.received.lock().header = Some((header, [len, tag]));
    let site = terms.site(group);
    let decode = |Parcel { bytes, status, site }| {
        Ok((decode_object(&bytes, status.source, || site)?, status))
    };
    let done = move |bytes, outcome: Result<Arrival>| {
        own.received.lock().body = outcome.as_ref().ok().copied();
        match outcome {
            Ok(_) => own.slot.fill_encoded(Parcel { bytes, status: header.status(), site }, decode),
            Err(error) => own.slot.fill(Ok(Err(error))),
        }
        own.settle();
    };
    let ticket =
        Posting::receive(bytes, Some(header.source), tag as u32).body().post(group, terms, done);
    ticket.inspect(|&ticket| pickup.note_posted(1, ticket));
    Ok(())
}
