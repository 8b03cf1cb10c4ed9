//! Sends and receives of serde values that progress by themselves.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::ProcessGroup;
use super::pickup::Pickup;
use super::pieces::Header;
use super::posted::{Posting, Terms};
use super::work::{Kind, Slot};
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
        Posting::send(header.to_words(), dst, tag).header().post(
            group,
            terms.clone(),
            move |_, it| header_done(it),
        );
        let ticket =
            Posting::send(bytes, dst, header.tag).body().post(group, terms, move |_, it| done(it));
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
        let done = move |words: [u64; 2], outcome: Result<Arrival>| {
            let header = Header::from_words(words);
            let checked = outcome.and_then(|arrival| {
                own.group.check_len(Op::IrecvObject, arrival.source, header.len)?;
                Ok((arrival, bytemuck::bytes_of(&words).to_vec()))
            });
            go_on(own, own_terms, header, 0, checked);
        };
        let ticket =
            Posting::receive([0u64; 2], src.into().rank(), tag).header().post(group, terms, done);
        ticket.inspect(|&ticket| pickup.note_posted(ticket));
        let kind = ticket.map_or(Kind::Refused, |ticket| Kind::Posted(ticket, Box::new(Some)));
        Work::new(pickup.slot.clone(), self.clone(), kind).claiming(pickup.claim(true))
    }
}

/// Keeps a message of an object, and then posts the receive of the piece at `start` or ends the work.
fn go_on<T: DeserializeOwned + Send + 'static>(
    pickup: Arc<Pickup<(T, Status), Error>>,
    terms: Terms,
    header: Header,
    start: usize,
    message: Result<(Arrival, Vec<u8>)>,
) {
    let source = match message {
        Ok((arrival, bytes)) => {
            pickup.received.lock().object.push((arrival, bytes));
            arrival.source
        }
        Err(error) => {
            pickup.slot.fill(Ok(Err(error)));
            return pickup.settle();
        }
    };
    let len = header.piece_at(start);
    if len == 0 {
        let (received, site) = (pickup.received.clone(), terms.site(&pickup.group));
        pickup.slot.fill_encoded(move || {
            let messages = std::mem::take(&mut received.lock().object);
            let status = messages[0].0.status();
            let mut pieces = Vec::from_iter(messages.into_iter().skip(1).map(|(_, bytes)| bytes));
            let bytes = if pieces.len() == 1 { pieces.swap_remove(0) } else { pieces.concat() };
            Ok((decode_object(&bytes[..], source, || site)?, status))
        });
        return pickup.settle();
    }
    let (own, own_terms) = (pickup.clone(), terms.clone());
    let done = move |bytes, outcome: Result<Arrival>| {
        go_on(own, own_terms, header, start + len, outcome.map(|arrival| (arrival, bytes)));
    };
    let piece = Posting::receive(vec![0u8; len], Some(source), header.tag).body();
    piece.post(&pickup.group, terms, done).inspect(|&ticket| pickup.note_posted(ticket));
}
