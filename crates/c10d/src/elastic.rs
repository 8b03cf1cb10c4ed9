//! A job that goes on when ranks are lost, and takes in new ones.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, thread};

use c10d_core::call::Op;
use c10d_core::failure::Cause;
use c10d_core::{Error, ProcessGroup, Result};
use c10d_sys::countdown::Countdown;
use c10d_sys::wait_notice::WaitNotice;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::member::{self, Generation, Member};
use crate::settings::Settings;

/// How often the job regroups with no rank lost and no step done, before it gives up.
const IDLE_REGROUPINGS: u32 = 3;
/// How often a job that is too small asks its ranks for newcomers.
const POLL: Duration = Duration::from_millis(5);
/// The tag of the state. It travels before the program has seen the group, so nothing else has it.
const STATE: u32 = 0;

/// The word that each step ends with is the highest of the ranks' own, which may be 0 or these.
const TIME_IS_UP: u32 = 1;
const NEWCOMERS: u32 = 2;

/// A job that goes on when ranks are lost and takes in new ones, with a state that is the same on
/// all ranks. [`Builder::elastic`](crate::Builder::elastic) makes one.
///
/// ```
/// # #[cfg(feature = "gloo")] {
/// let mut job = c10d::builder().elastic((0u64, 0u64))?;
/// while job.state().0 < 100 {
///     job.step(
///         |pg, &(step, _)| {
///             let mine = (pg.rank() as u64..1000).step_by(pg.world_size());
///             let mut sum = [mine.map(|item| item * step).sum::<u64>()];
///             pg.all_reduce(&mut sum, c10d::ReduceOp::Sum)?;
///             Ok(sum[0])
///         },
///         |(step, total), sum| (*step, *total) = (*step + 1, *total + sum),
///     )?;
/// }
/// let ((_, total), _pg) = job.finish()?;
/// assert_eq!(total, 499_500 * 4950);
/// # }
/// # Ok::<(), c10d::Error>(())
/// ```
pub struct Elastic<S> {
    group: ProcessGroup,
    member: Arc<Member>,
    state: S,
    /// How many steps the state has had applied.
    applied: u64,
    min_world_size: usize,
    /// The most steps that any rank had applied at the last regrouping.
    furthest: u64,
    idle_regroupings: u32,
    /// What has ended this rank's part in the job.
    failure: Option<Error>,
    is_torn: bool,
}

/// Where a rank is, as its mark tells the others when they regroup.
#[derive(Clone, Copy)]
struct Position {
    applied: u64,
    is_finishing: bool,
}

impl Position {
    fn mark(self) -> u64 {
        self.applied << 1 | u64::from(self.is_finishing)
    }

    fn of(mark: u64) -> Self {
        Self { applied: mark >> 1, is_finishing: mark & 1 == 1 }
    }
}

/// Sends a state to this rank's share of the `takers`. `givers` have it, and include this rank.
fn give<S: Serialize>(
    group: &ProcessGroup,
    state: (u64, &S),
    givers: &[usize],
    takers: &[usize],
) -> Result<()> {
    let pairs = takers.iter().zip(givers.iter().cycle());
    let mut own = pairs.filter(|&(_, &giver)| giver == group.rank());
    let sent = own.try_for_each(|(&taker, _)| group.send_object(&state, taker, STATE));
    // The group does not know of a state that cannot be sent, and the takers would wait for it.
    sent.inspect_err(|error| group.abort(error))
}

/// The counterpart of [`give`], for the taker with this `index`.
fn take<S: DeserializeOwned>(
    group: &ProcessGroup,
    givers: &[usize],
    index: usize,
) -> Result<(u64, S)> {
    group.recv_object(givers[index % givers.len()], STATE)
}

impl<S: Serialize + DeserializeOwned> Elastic<S> {
    pub(crate) fn start(settings: Settings, is_newcomer: bool, state: S) -> Result<Self> {
        c10d_core::encode_object(&(0u64, &state), settings.object_limit)
            .map_err(|reason| Error::invalid_argument(format!("elastic: the state {reason}")))?;
        let min_world_size = settings.min_world_size;
        let mut current = (0, state);
        let group = if is_newcomer {
            member::join(settings, |group, members| {
                current = take(group, &Vec::from_iter(0..members), group.rank() - members)?;
                Ok(())
            })?
        } else {
            member::found(settings)?
        };
        let member = Generation::of(&group)?.member.clone();
        member.attend(&group)?;
        let (applied, state) = current;
        Ok(Self {
            group,
            member,
            state,
            applied,
            min_world_size,
            furthest: applied,
            idle_regroupings: 0,
            failure: None,
            is_torn: false,
        })
    }

    /// Runs one step: `compute` on all ranks together, and then `apply` on each.
    ///
    /// `compute` may communicate, and may be cut short, so it only reads the state. `apply` must make
    /// the same state on every rank. When a rank is lost, the others regroup and this returns `Ok`,
    /// perhaps without having applied anything, or with a state from a rank that was one step ahead.
    /// So let the state say which step is next. Each step is applied exactly once.
    ///
    /// Newcomers are let in between two steps. While the group is smaller than
    /// [`min_world_size`](crate::Builder::min_world_size), this waits for them first.
    ///
    /// ```
    /// # #[cfg(feature = "gloo")] {
    /// let mut job = c10d::builder().elastic(0usize)?;
    /// job.step(|pg, _| pg.barrier(), |steps, ()| *steps += 1)?;
    /// assert_eq!(*job.state(), 1);
    /// # }
    /// # Ok::<(), c10d::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Timeout`] if too few ranks are there by the deadline; the job may still go on or
    /// finish. Any other error is final, and later calls repeat it:
    ///
    /// - An error of `compute` other than a lost or late rank. It aborts the group, so the other
    ///   ranks get [`Error::Aborted`].
    /// - [`Error::Mismatch`] and [`Error::Aborted`].
    /// - A lost or late rank, if three regroupings in a row have brought neither a loss nor a step.
    /// - [`Error::Excluded`], and the other errors of [`shrink`](ProcessGroup::shrink).
    pub fn step<T>(
        &mut self,
        compute: impl FnOnce(&ProcessGroup, &S) -> Result<T>,
        apply: impl FnOnce(&mut S, T),
    ) -> Result<()> {
        self.check_usable()?;
        if self.group.world_size() < self.min_world_size {
            match self.await_newcomers() {
                Ok(true) => {}
                Ok(false) => return Err(self.too_small()),
                Err(error) => return self.recover(error, false).map(drop),
            }
        }
        // No rank applies a step before all have computed it, so none is ever more than one ahead.
        let computed =
            compute(&self.group, &self.state).and_then(|value| Ok((value, self.word(0)?)));
        let outcome = computed.and_then(|(value, word)| {
            // This stays set if `apply` panics, so that half a step is never passed on.
            self.is_torn = true;
            apply(&mut self.state, value);
            self.is_torn = false;
            self.applied += 1;
            self.idle_regroupings = 0;
            if word == NEWCOMERS { self.let_in() } else { Ok(()) }
        });
        outcome.or_else(|error| self.recover(error, false).map(drop))
    }

    /// Ends the job once every rank has the final state, and gives that with a group of those ranks.
    /// All ranks get the same group, so exactly one of them is its rank 0.
    ///
    /// `min_world_size` does not apply here. Newcomers get [`Error::Excluded`] from now on.
    ///
    /// ```
    /// # #[cfg(feature = "gloo")] {
    /// let (state, pg) = c10d::builder().elastic(String::from("done"))?.finish()?;
    /// if pg.rank() == 0 {
    ///     println!("{state}");
    /// }
    /// # }
    /// # Ok::<(), c10d::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// The final errors of [`step`](Self::step); `Mismatch` if another rank takes one more step.
    pub fn finish(mut self) -> Result<(S, ProcessGroup)> {
        self.check_usable()?;
        // A collective can end well on some ranks and fail on others, who would then go on apart.
        // Only the agreement tells all ranks the same, so each leaves through that.
        loop {
            let failure = self.group.highest(Op::Finish, 0).err();
            let are_all_finishing = match failure {
                None => self.regroup(true, None).or_else(|error| self.recover(error, true))?,
                Some(error) => self.recover(error, true)?,
            };
            if are_all_finishing {
                self.member.close_doors();
                return Ok((self.state, self.group));
            }
        }
    }

    #[inline]
    fn check_usable(&self) -> Result<()> {
        if self.is_torn {
            return Err(Error::invalid_argument(
                "an earlier step has panicked while it changed the state",
            ));
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    #[inline]
    fn word(&self, own: u32) -> Result<u32> {
        self.group.highest(Op::Step, if self.member.has_guests() { NEWCOMERS } else { own })
    }

    fn let_in(&mut self) -> Result<()> {
        self.group.set_mark(Position { applied: self.applied, is_finishing: false }.mark());
        let grown = Generation::of(&self.group)?.let_in(&self.group, |grown, members| {
            let ranks = Vec::from_iter(0..grown.world_size());
            give(grown, (self.applied, &self.state), &ranks[..members], &ranks[members..])
        })?;
        if let Some(grown) = grown {
            tracing::info!("the job has grown to the ranks {:?}", grown.job_ranks());
            (self.group, self.furthest, self.idle_regroupings) = (grown, self.applied, 0);
        }
        Ok(())
    }

    /// Whether the group has become large enough by the deadline.
    fn await_newcomers(&mut self) -> Result<bool> {
        let countdown = Countdown::start(self.group.timeout());
        let mut notice = WaitNotice::start();
        while self.group.world_size() < self.min_world_size {
            match self.word(if countdown.is_over() { TIME_IS_UP } else { 0 })? {
                NEWCOMERS => self.let_in()?,
                TIME_IS_UP => return Ok(false),
                _ => thread::sleep(POLL),
            }
            if self.group.rank() == 0 {
                notice.tick(|| format!("newcomers, since {}", self.shortfall()));
            }
        }
        Ok(true)
    }

    fn shortfall(&self) -> String {
        let (size, least) = (self.group.world_size(), self.min_world_size);
        format!("the job has {size} of the {least} ranks that its min_world_size asks for")
    }

    fn too_small(&self) -> Error {
        let (timeout, shortfall) = (self.group.timeout(), self.shortfall());
        Error::timeout(
            Vec::new(),
            format!("step timed out after {timeout:?}: {shortfall}; start more with C10D_JOIN=1"),
        )
    }

    /// Regroups if that can mend `error`, and otherwise ends this rank's part with it. Tells whether
    /// all ranks of the new group are finishing.
    #[cold]
    fn recover(&mut self, mut error: Error, is_finishing: bool) -> Result<bool> {
        while self.failure.is_none() && self.can_survive(&error) {
            match self.regroup(is_finishing, Some(&error)) {
                Ok(are_all_finishing) => return Ok(are_all_finishing),
                Err(next) => error = next,
            }
        }
        self.group.abort(&error);
        self.failure = Some(error.clone());
        Err(error)
    }

    fn can_survive(&self, error: &Error) -> bool {
        let cause = self.group.failure();
        let is_loss = match error {
            // Perhaps in a sub-group, with this group still healthy.
            Error::PeerLost { .. } | Error::Timeout { .. } => {
                cause.is_none_or(Cause::is_survivable)
            }
            Error::Aborted { .. } => cause.is_some_and(Cause::is_survivable),
            _ => false,
        };
        is_loss && self.idle_regroupings < IDLE_REGROUPINGS
    }

    /// Forms the next group, and brings all its ranks to the same step.
    fn regroup(&mut self, is_finishing: bool, after: Option<&Error>) -> Result<bool> {
        self.group.set_mark(Position { applied: self.applied, is_finishing }.mark());
        let next =
            if after.is_some() { self.group.shrink() } else { self.group.regroup(Op::Finish) };
        let next = next.inspect_err(|error| self.failure = Some(error.clone()))?;
        let positions = Vec::from_iter(next.progress().iter().map(|it| Position::of(it.mark)));
        let furthest = positions.iter().map(|position| position.applied).max().unwrap_or_default();
        let is_idle = next.world_size() == self.group.world_size() && furthest == self.furthest;
        self.idle_regroupings = if is_idle { self.idle_regroupings + 1 } else { 0 };
        (self.group, self.furthest) = (next, furthest);
        if let Some(error) = after {
            tracing::info!("going on with the ranks {:?} after: {error}", self.group.job_ranks());
            self.member.attend(&self.group)?;
        }

        let (ahead, behind): (Vec<usize>, Vec<usize>) =
            (0..positions.len()).partition(|&rank| positions[rank].applied == furthest);
        match behind.binary_search(&self.group.rank()) {
            Ok(index) => (self.applied, self.state) = take(&self.group, &ahead, index)?,
            Err(_) => give(&self.group, (self.applied, &self.state), &ahead, &behind)?,
        }
        Ok(behind.is_empty() && positions.iter().all(|position| position.is_finishing))
    }
}

impl<S> Elastic<S> {
    /// The state after the last step.
    ///
    /// ```
    /// # #[cfg(feature = "gloo")] {
    /// assert_eq!(*c10d::builder().elastic(7u8)?.state(), 7);
    /// # }
    /// # Ok::<(), c10d::Error>(())
    /// ```
    pub fn state(&self) -> &S {
        &self.state
    }

    /// The present group, which any step may replace. A call on it belongs inside a step, where the
    /// job can survive its failure and newcomers make it too.
    ///
    /// ```
    /// # #[cfg(feature = "gloo")] {
    /// let job = c10d::builder().elastic(())?;
    /// assert_eq!(job.group().job_ranks().len(), job.group().world_size());
    /// # }
    /// # Ok::<(), c10d::Error>(())
    /// ```
    pub fn group(&self) -> &ProcessGroup {
        &self.group
    }
}

impl<S> fmt::Debug for Elastic<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut elastic = f.debug_struct("Elastic");
        elastic.field("group", &self.group).field("steps", &self.applied).finish_non_exhaustive()
    }
}
