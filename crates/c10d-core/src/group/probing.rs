//! Messages whose sender, tag or length the receiver does not know beforehand.

use std::time::{Duration, Instant};

use c10d_kernels::DType;
use c10d_sys::wait_notice;

use super::{Group, ProcessGroup};
use crate::backend::{Deadline, Intent, Patience, Pattern};
use crate::buffer::Target;
use crate::call::{Message, Op, Payload, Signature};
use crate::failure::Fault;
use crate::log::{Ending, Summary};
use crate::{Element, Error, Result, Source, Status, Tag};

impl ProcessGroup {
    /// Tells of the oldest message that fits and that no receive has taken, and leaves it there.
    ///
    /// It waits for one for at most `wait`, and then gives `None`. That harms nothing, and neither does
    /// a rank that has left. An object has the length 1.
    ///
    /// ```
    /// # use std::time::Duration;
    /// use c10d::{Source, Tag};
    /// # c10d::run_on_threads(3, |pg| {
    /// assert_eq!(pg.probe(Source::Any, 9, Duration::ZERO)?, None);
    /// if pg.rank() == 1 {
    ///     pg.send(&[1.5f32, 2.5], 0, 7)?;
    /// } else if pg.rank() == 0 {
    ///     let status = pg.probe(Source::Any, Tag::Any, Duration::MAX)?.unwrap();
    ///     assert_eq!((status.source, status.tag, status.len), (1, 7, 2));
    ///     pg.recv(&mut [0f32; 2], 1, 7)?;
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `src` is not a rank; and the group's failure, if it fails.
    pub fn probe(
        &self,
        src: impl Into<Source>,
        tag: impl Into<Tag>,
        wait: Duration,
    ) -> Result<Option<Status>> {
        let (group, op) = (self.group(), Op::Probe);
        let pattern = group.pattern(op, src.into(), tag.into())?;
        let peek = || {
            group.backend.inbox().peek(pattern, Patience::Until(Instant::now().checked_add(wait)))
        };
        // A loop that polls would push all else out of the flight record.
        let found =
            if wait.is_zero() { peek() } else { group.logged(op, DType::U8, pattern, peek, |_| 0) };
        Ok(found.map_err(|fault| group.fail(op.into(), fault))?.map(|found| found.status()))
    }

    /// Receives the oldest message that fits, whatever its length. Several threads may do so at once.
    ///
    /// It takes only what the receives of a fixed length leave, even those that begin later.
    ///
    /// ```
    /// use c10d::{Source, Tag};
    /// # c10d::run_on_threads(3, |pg| {
    /// if pg.rank() > 0 {
    ///     return pg.send(&vec![0.5f64; pg.rank()], 0, 10 + pg.rank() as u32);
    /// }
    /// for _ in 1..pg.world_size() {
    ///     let (values, status) = pg.recv_vec::<f64>(Source::Any, Tag::Any)?;
    ///     assert_eq!((values.len(), status.tag), (status.source, 10 + status.source as u32));
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`recv`](Self::recv).
    pub fn recv_vec<T: Element>(
        &self,
        src: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<(Vec<T>, Status)> {
        let (group, op) = (self.group(), Op::RecvVec);
        let pattern = group.pattern(op, src.into(), tag.into())?;
        let inbox = group.backend.inbox();
        let mut deadline = Deadline::new(op.into(), self.timeout);
        deadline.receive_from(pattern.source);
        let receive = || loop {
            let Some(found) = inbox.peek(pattern, Patience::Deadline(&mut deadline))? else {
                continue;
            };
            let len = found.count * found.dtype.size() / size_of::<T>();
            let mut values = bytemuck::try_zeroed_vec::<T>(len).map_err(|()| {
                Error::io(
                    format!("cannot hold a message of {len} elements"),
                    std::io::ErrorKind::OutOfMemory.into(),
                )
            })?;
            let mut target = Target::of(&mut values);
            let mut message =
                Message::new(Some(found.source), found.tag, Payload::Recv(target.lend()));
            // Another thread may have been faster.
            if inbox.take(found.time, &mut message, &mut deadline)? {
                let is_valid = target.validate();
                drop(target);
                return Ok(is_valid.then_some((values, Status::new(found.source, found.tag, len))));
            }
        };
        let size = |received: &Option<(_, Status)>| {
            received.as_ref().map_or(0, |(_, status)| status.len * size_of::<T>())
        };
        let outcome = group.logged(op, DType::of::<T>(), pattern, receive, size);
        deadline.end(&group.state, outcome.is_ok());
        let received =
            outcome.map_err(|fault| group.fail_awaiting(op.into(), fault, Some(pattern)))?;
        received.ok_or_else(|| Group::invalid_data(&group.site(op)))
    }
}

impl Group {
    fn pattern(&self, op: Op, source: Source, tag: Tag) -> Result<Pattern> {
        self.check_usable(op)?;
        source.rank().map_or(Ok(()), |rank| self.check_rank(op, "peer", rank))?;
        self.vet(op, || Intent::Transfer(&[]))?;
        Ok(Pattern { source: source.rank(), tag: tag.number() })
    }

    fn logged<T>(
        &self,
        op: Op,
        dtype: DType,
        Pattern { source, tag }: Pattern,
        call: impl FnOnce() -> Result<T, Fault>,
        size: impl FnOnce(&T) -> usize,
    ) -> Result<T, Fault> {
        let summary =
            Summary::message(&Signature::message(op, dtype, 0), source, tag.unwrap_or(u32::MAX));
        let span = self.span(op, None).entered();
        span.record("peer", source).record("tag", tag);
        let entry = self.state.log.begin(None, &summary);
        let outcome = call();
        let bytes = outcome.as_ref().ok().map(size);
        span.record("bytes", bytes);
        self.state.log.end(entry, Ending { bytes, has_blocked: true });
        outcome
    }

    /// A clause for a receive's timeout: which tag it has waited for, and which have come instead.
    pub(super) fn describe_tags(&self, Pattern { source, tag }: Pattern) -> Option<String> {
        let tag = tag?;
        let mut others = self.backend.inbox().tags(source);
        others.retain(|&other| other != tag);
        let list = wait_notice::list(others.iter().map(u32::to_string));
        let instead = match others.len() {
            0 => "and no other message is waiting".into(),
            1 => format!("but tag {list} is waiting instead"),
            _ => format!("but tags {list} are waiting instead"),
        };
        Some(format!("; this receive is for tag {tag}, {instead}"))
    }
}
