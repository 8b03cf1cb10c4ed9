//! Calls on serde values: the length goes first, then the bytes.
//!
//! A rank that has no valid value for a collective still takes part, and sends the reason in its
//! place. So all ranks fail alike, and stay in step.

use std::sync::atomic::Ordering;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::pieces::{Header, Incoming};
use super::{Group, ProcessGroup};
use crate::Result;
use crate::buffer::{Target, View, ViewMut};
use crate::call::{Collective, Counts, Message, Op, Payload};
use crate::encoding::{Encoded, decode_object, encode_object, over_limit};

/// Set in an announced length if the bytes that follow are a reason, and not a value.
const REFUSED: u64 = 1 << 63;
/// The longest reason that is sent, in bytes.
const REASON_LIMIT: usize = 4096;

/// The length that a rank announces, and the bytes that it then sends.
fn announce(encoded: Encoded) -> (u64, Vec<u8>) {
    match encoded {
        Ok(bytes) => (bytes.len() as u64, bytes),
        Err(mut reason) => {
            reason.truncate(reason.floor_char_boundary(REASON_LIMIT));
            (reason.len() as u64 | REFUSED, reason.into_bytes())
        }
    }
}

impl ProcessGroup {
    /// Returns `root`'s value on every rank. The others pass `None`; a value there is ignored.
    ///
    /// Values travel as CBOR, in which `Some(None)` and `Some(())` read back as `None`. They may be
    /// nested 256 levels deep. For long vectors in them, see [`bulk`](crate::bulk).
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// let path = (pg.rank() == 0).then(|| String::from("runs/42"));
    /// assert_eq!(pg.broadcast_object(path, 0)?, "runs/42");
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `root` is not a rank. If the root passes `None`, or a value cannot be
    /// serialised or exceeds the object limit, every rank gets an `InvalidArgument` that names the
    /// rank at fault, and the group stays usable. `InvalidData` if what arrives is not a `T`; and
    /// [those of any call](Self#errors).
    pub fn broadcast_object<T: Serialize + DeserializeOwned>(
        &self,
        value: Option<T>,
        root: usize,
    ) -> Result<T> {
        let group = self.group();
        let op = Op::BroadcastObject;
        group.check_usable(op)?;
        let value = value.filter(|_| self.rank() == root);
        let (len, mut bytes) = announce(match &value {
            Some(value) => self.encode(value),
            None if self.rank() == root => Err("is missing; the root must pass a value".into()),
            None => Ok(Vec::new()),
        });
        let _turn = group.turn(op)?;
        let mut len = [len];
        self.run(op, Collective::Broadcast { root }, None, Target::of(&mut len))?;
        self.share_refusal(op, root, len[0], &mut bytes)?;
        bytes.resize(self.group().check_len(op, root, len[0])?, 0);
        self.run(op, Collective::Broadcast { root }, None, Target::of(&mut bytes))?;
        match value {
            Some(value) => Ok(value),
            None => self.decode(op, root, &bytes),
        }
    }

    /// Returns all ranks' values, in rank order, on every rank.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// assert_eq!(pg.all_gather_object(&"x".repeat(pg.rank()))?, ["", "x", "xx"]);
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`broadcast_object`](Self::broadcast_object).
    pub fn all_gather_object<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        Ok(self.collect_objects(Op::AllGatherObject, value, None)?.unwrap_or_default())
    }

    /// Returns all ranks' values, in rank order, on `root`, and `None` elsewhere.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// if let Some(all) = pg.gather_object(&"x".repeat(pg.rank()), 0)? {
    ///     assert_eq!(all, ["", "x", "xx"]);
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`broadcast_object`](Self::broadcast_object).
    pub fn gather_object<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
        root: usize,
    ) -> Result<Option<Vec<T>>> {
        self.group().check_rank(Op::GatherObject, "root", root)?;
        self.collect_objects(Op::GatherObject, value, Some(root))
    }

    /// Sends a value to rank `dst`, in order with this rank's other messages of that tag.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// match pg.rank() {
    ///     0 => pg.send_object("stop", 1, 0)?,
    ///     1 => assert_eq!(pg.recv_object::<String>(0, 0)?, "stop"),
    ///     _ => {}
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `dst` is not a rank, or the value cannot be serialised or exceeds the
    /// object limit; and [those of any call](Self#errors).
    pub fn send_object<T: Serialize + ?Sized>(
        &self,
        value: &T,
        dst: usize,
        tag: u32,
    ) -> Result<()> {
        let (header, bytes) = self.group().wrap(Op::SendObject, value)?;
        let header = Header { is_cut: true, ..header };
        let words = header.to_words();
        let ahead = Message::new(Some(dst), tag, Payload::Send(View::of(&words).into_object()));
        let mut pieces = bytes
            .chunks(header.piece_at(0))
            .map(|piece| header.message(dst, Payload::Send(View::of(piece))));
        let first = pieces.next().expect("no value takes no bytes");
        self.exchange(Op::SendObject, &mut [ahead, first])?;
        // One after another, since messages that are sent together take turns on the link.
        pieces.try_for_each(|piece| self.exchange(Op::SendObject, &mut [piece]))
    }

    /// Receives the value that rank `src` passed to [`send_object`](Self::send_object).
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// if pg.rank() == 0 {
    ///     let (step, losses): (u32, Vec<f32>) = pg.recv_object(2, 0)?;
    ///     assert_eq!((step, losses.len()), (7, 2));
    /// } else if pg.rank() == 2 {
    ///     pg.send_object(&(7, vec![0.5, 0.25]), 0, 0)?;
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `src` is not a rank; `InvalidData` if the value is not a `T`; and
    /// [those of any call](Self#errors).
    pub fn recv_object<T: DeserializeOwned>(&self, src: usize, tag: u32) -> Result<T> {
        let op = Op::RecvObject;
        let mut header = [0u64; 2];
        let payload = Payload::Recv(ViewMut::plain(&mut header).into_object());
        self.exchange(op, &mut [Message::new(Some(src), tag, payload)])?;
        let header = Header::from_words(header);
        self.group().check_len(op, src, header.len)?;
        let mut incoming = Incoming::new(self, src, header);
        let value = decode_object(&mut incoming, src, || self.group().site(op));
        incoming.finish().and(value)
    }

    /// Gathers at `root`, or everywhere.
    fn collect_objects<T: Serialize + DeserializeOwned>(
        &self,
        op: Op,
        value: &T,
        root: Option<usize>,
    ) -> Result<Option<Vec<T>>> {
        self.group().check_usable(op)?;
        let (len, mut own) = announce(self.encode(value));
        let _turn = self.group().turn(op)?;
        let mut lens = vec![len; self.world_size()];
        let gather_lens = Collective::AllGather { counts: Counts::Equal(1) };
        self.run(op, gather_lens, None, Target::of(&mut lens))?;
        for (rank, &len) in lens.iter().enumerate() {
            self.share_refusal(op, rank, len, &mut own)?;
        }
        let lens = lens
            .iter()
            .enumerate()
            .map(|(rank, &len)| self.group().check_len(op, rank, len))
            .collect::<Result<Vec<_>>>()?;

        self.gather_parts(op, View::of(&own), &lens, root, |rank, bytes| {
            self.decode(op, rank, bytes)
        })
    }

    fn encode<T: Serialize + ?Sized>(&self, value: &T) -> Encoded {
        encode_object(value, self.group().object_limit)
    }

    /// If `rank` has announced a refusal, fails the call on all ranks with its reason. `own` is what
    /// this rank had to send.
    fn share_refusal(&self, op: Op, rank: usize, announced: u64, own: &mut Vec<u8>) -> Result<()> {
        if announced & REFUSED == 0 {
            return Ok(());
        }
        own.resize((announced & !REFUSED).min(REASON_LIMIT as u64) as usize, 0);
        self.run(op, Collective::Broadcast { root: rank }, None, Target::of(own))?;
        let reason = String::from_utf8_lossy(own);
        Err(self.group().invalid(op, format_args!("the value from rank {rank} {reason}")))
    }

    fn decode<T: DeserializeOwned>(&self, op: Op, rank: usize, bytes: &[u8]) -> Result<T> {
        decode_object(bytes, rank, || self.group().site(op))
    }
}

impl Group {
    /// A value's bytes, with the header for sending them in one piece.
    pub(super) fn wrap<T: Serialize + ?Sized>(
        &self,
        op: Op,
        value: &T,
    ) -> Result<(Header, Vec<u8>)> {
        let bytes = encode_object(value, self.object_limit)
            .map_err(|reason| self.invalid(op, format_args!("the value {reason}")))?;
        let tag = self.objects_sent.fetch_add(1, Ordering::Relaxed);
        Ok((Header { len: bytes.len() as u64, tag, is_cut: false }, bytes))
    }

    /// Checks the length that `rank` announces against this rank's limit, which may be lower than
    /// the sender's. The others cannot know of such a refusal, so it aborts the group.
    pub(super) fn check_len(&self, op: Op, rank: usize, len: u64) -> Result<usize> {
        if let Ok(len) = usize::try_from(len)
            && len <= self.object_limit
        {
            return Ok(len);
        }
        self.abort(format_args!(
            "the value from rank {rank} {}",
            over_limit(len, self.object_limit)
        ));
        Err(self.fail(op.into(), crate::failure::Fault::Poisoned))
    }
}
