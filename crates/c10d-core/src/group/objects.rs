//! Calls on serde values: the length goes first, then the bytes.
//!
//! The encoding is CBOR, because it describes itself. Untagged enums, skipped fields and JSON
//! values need that, and receiving the wrong type becomes an error instead of a wrong value.

use std::sync::atomic::Ordering;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::ProcessGroup;
use crate::buffer::{Target, View, ViewMut};
use crate::call::{Channel, Collective, Counts, Message, Op, Payload};
use crate::{Error, Result};

impl ProcessGroup {
    /// Returns `root`'s value on every rank. The others pass `None`; a value there is ignored.
    ///
    /// Values travel as CBOR, in which `Some(None)` and `Some(())` read back as `None`.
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
    /// `InvalidArgument` if `root` is not a rank or passes `None`, or the value cannot be
    /// serialised or exceeds the object limit; `InvalidData` if what arrives is not a `T`; and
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
        let mut bytes = match &value {
            Some(value) => self.encode(op, value)?,
            None if self.rank() == root => {
                return Err(group.invalid(op, "the root must pass a value"));
            }
            None => Vec::new(),
        };
        let _turn = group.turn(op)?;
        let mut len = [bytes.len() as u64];
        self.run(op, Collective::Broadcast { root }, None, Target::of(&mut len))?;
        bytes.resize(self.check_len(op, root, len[0])?, 0);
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
        let bytes = self.encode(Op::SendObject, value)?;
        // The bytes get a tag of their own, so threads that share a tag cannot mix objects up.
        let body_tag = self.group().objects_sent.fetch_add(1, Ordering::Relaxed);
        let header = [bytes.len() as u64, u64::from(body_tag)];
        let header = Message::new(Some(dst), tag, Payload::Send(View::of(&header).into_object()));
        let body = Message::new(Some(dst), body_tag, Payload::Send(View::of(&bytes)));
        self.exchange(Op::SendObject, &mut [header, Message { channel: Channel::Object, ..body }])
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
        let [len, body_tag] = header;
        let mut bytes = vec![0u8; self.check_len(op, src, len)?];
        let body =
            Message::new(Some(src), body_tag as u32, Payload::Recv(ViewMut::plain(&mut bytes)));
        self.exchange(op, &mut [Message { channel: Channel::Object, ..body }])?;
        self.decode(op, src, &bytes)
    }

    /// Gathers at `root`, or everywhere.
    fn collect_objects<T: Serialize + DeserializeOwned>(
        &self,
        op: Op,
        value: &T,
        root: Option<usize>,
    ) -> Result<Option<Vec<T>>> {
        self.group().check_usable(op)?;
        let own = self.encode(op, value)?;
        let _turn = self.group().turn(op)?;
        let mut lens = vec![own.len() as u64; self.world_size()];
        let gather_lens = Collective::AllGather { counts: Counts::Equal(1) };
        self.run(op, gather_lens, None, Target::of(&mut lens))?;
        let lens = lens
            .iter()
            .enumerate()
            .map(|(rank, &len)| self.check_len(op, rank, len))
            .collect::<Result<Vec<_>>>()?;

        let collects = root.is_none_or(|root| root == self.rank());
        let mut bytes = vec![0u8; if collects { lens.iter().sum() } else { 0 }];
        let counts = Counts::Each(&lens);
        let collective = match root {
            Some(root) => Collective::Gather { counts, root },
            None => Collective::AllGather { counts },
        };
        self.run(op, collective, Some(View::of(&own)), Target::of(&mut bytes))?;

        if !collects {
            return Ok(None);
        }
        let mut rest = &bytes[..];
        let values = lens
            .iter()
            .enumerate()
            .map(|(rank, &len)| self.decode(op, rank, rest.split_off(..len).unwrap_or_default()));
        values.collect::<Result<_>>().map(Some)
    }

    fn encode<T: Serialize + ?Sized>(&self, op: Op, value: &T) -> Result<Vec<u8>> {
        let group = self.group();
        let mut bytes = Vec::new();
        ciborium::into_writer(value, &mut bytes).map_err(|error| {
            group.invalid(op, format_args!("cannot serialise the value: {error}"))
        })?;
        if bytes.len() > group.object_limit {
            return Err(group.invalid(op, self.over_limit("the value", bytes.len() as u64)));
        }
        Ok(bytes)
    }

    /// Checks the length that `rank` announces against the object limit. Refusing it leaves the
    /// ranks out of step, so that aborts the group.
    fn check_len(&self, op: Op, rank: usize, len: u64) -> Result<usize> {
        let group = self.group();
        if let Ok(len) = usize::try_from(len)
            && len <= group.object_limit
        {
            return Ok(len);
        }
        group.abort(self.over_limit(&format!("the value from rank {rank}"), len));
        Err(group.fail(op.into(), crate::failure::Fault::Poisoned))
    }

    fn over_limit(&self, what: &str, len: u64) -> String {
        let limit = self.group().object_limit;
        format!(
            "{what} takes {len} bytes, over the limit of {limit}; raise the builder's `object_limit` on every rank"
        )
    }

    fn decode<T: DeserializeOwned>(&self, op: Op, rank: usize, bytes: &[u8]) -> Result<T> {
        ciborium::from_reader(bytes).map_err(|error| {
            let site = self.group().site(op);
            let expected = std::any::type_name::<T>();
            Error::InvalidData {
                message: format!("{site}: the value from rank {rank} is not a {expected}: {error}"),
            }
        })
    }
}
