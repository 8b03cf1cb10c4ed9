//! Carrying on without the ranks that were lost: the [agreement](crate::agreement), run on the real
//! store and backend.

use std::pin::pin;
use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use c10d_sys::clock::RunningTime;

use super::courier::Courier;
use super::{Origin, ProcessGroup};
use crate::agreement::{Ending, Shrink, Surroundings, Survivors};
use crate::backend::GroupState;
use crate::call::Op;
use crate::failure::{Cause, Fault};
use crate::{Error, Result, Store};

/// The least time that the store gets for a request, however short the deadline.
const STORE_LIMIT: Duration = Duration::from_secs(1);

impl ProcessGroup {
    /// Forms a new group of the ranks that are left. Every survivor calls it, usually after an
    /// error; on a healthy group it aborts first.
    ///
    /// It waits for each rank to call it too, unless that rank is dead. A rank that caused a
    /// timeout gets one more second, and any other until this handle's deadline. Where living ranks
    /// cannot reach each other, it drops as few of them as it can. The survivors agree on who is
    /// left even if more die meanwhile, and keep their order. See
    /// [`parent_ranks`](Self::parent_ranks) and [`last_common_call`](Self::last_common_call).
    ///
    /// Calls that wait for this rank in other groups fail, so that their ranks can come here too.
    ///
    /// ```
    /// # use c10d::Error;
    /// # c10d::run_on_threads(3, |pg| {
    /// if pg.rank() == 1 {
    ///     return pg.clone().close(); // or it dies
    /// }
    /// assert!(matches!(pg.barrier(), Err(Error::PeerLost { rank: 1, .. })));
    /// let survivors = pg.shrink()?;
    /// survivors.barrier()?;
    /// assert_eq!(survivors.parent_ranks(), Some(&[0, 2][..]));
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Excluded`] if the others went on without this rank. [`Error::Unavailable`] if the
    /// store does not answer by the deadline, or died: have the launcher host it, as `c10d run` and `torchrun` do, rather than rank 0.
    pub fn shrink(&self) -> Result<ProcessGroup> {
        let group = self.group();
        let op = Op::Shrink;
        group.check_process(op)?;
        if !group.capabilities.shrink {
            let message = format!(
                "{}: the {} backend cannot shrink a group",
                group.site(op),
                group.capabilities.name
            );
            return Err(Error::Unsupported { message });
        }
        let store = group.job(op)?.store.clone();
        group.abort("it called shrink");
        let _turn = group.sequencer.turn();
        if group.shrunk.load(Ordering::Relaxed) {
            return Err(group
                .invalid(op, "this group has been shrunk already; use the group that came of it"));
        }
        let shrink = Shrink {
            group: group.state.identity.id,
            rank: self.rank(),
            size: self.world_size(),
            completed: self.last_completed_call(),
            timeout: self.timeout,
        };
        let mut around = Blocking {
            parent: self,
            courier: Courier::start(store, group.stack_size)?,
            started: Instant::now(),
            running: RunningTime::default(),
        };
        let run = pin!(shrink.run(&mut around, group.state.failure()));
        let Poll::Ready(ending) = run.poll(&mut Context::from_waker(Waker::noop())) else {
            unreachable!("these surroundings block, and are never pending")
        };
        match ending? {
            Ending::Formed((child, _)) => {
                group.shrunk.store(true, Ordering::Relaxed);
                group.reported.store(true, Ordering::Relaxed);
                Ok(child)
            }
            Ending::Failed((child, connected)) => {
                connected?;
                Err(child.group().fail(op.into(), Fault::Poisoned))
            }
            Ending::Excluded => Err(Error::Excluded {
                message: format!(
                    "{}: rank {} came too late or could not reach the others, and they went on without it",
                    group.site(op),
                    self.rank()
                ),
            }),
        }
    }

    /// For a group made by [`shrink`](Self::shrink), the last call on the old group that every
    /// survivor completed, as [`last_completed_call`](Self::last_completed_call) numbers them.
    ///
    /// ```
    /// # c10d::run_on_threads(3, |pg| {
    /// assert_eq!(pg.last_common_call(), None);
    /// assert_eq!(pg.shrink()?.last_common_call(), Some(0));
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn last_common_call(&self) -> Option<u64> {
        self.group().origin.as_ref()?.last_common_call
    }
}

/// The surroundings of a thread that has called `shrink`.
struct Blocking<'a> {
    parent: &'a ProcessGroup,
    courier: Courier,
    started: Instant,
    running: RunningTime,
}

impl Blocking<'_> {
    fn state(&self) -> &GroupState {
        &self.parent.group().state
    }

    fn receive<T>(&mut self, reply: &mpsc::Receiver<T>, limit: Duration) -> Option<T> {
        let received = RunningTime::steps(limit).find_map(|step| {
            let received = reply.recv_timeout(step);
            self.now();
            (!matches!(received, Err(mpsc::RecvTimeoutError::Timeout))).then_some(received)
        });
        received?.ok()
    }

    fn request<T: Send + 'static>(
        &mut self,
        key: &str,
        request: impl FnOnce(&dyn Store, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let limit = self.allow_for_delay(self.parent.timeout.max(STORE_LIMIT));
        let key = key.to_owned();
        let reply = self.courier.send(move |store| request(store, &key));
        let site = self.parent.group().site(Op::Shrink);
        match self.receive(&reply, limit) {
            Some(Ok(value)) => Ok(value),
            Some(Err(error)) => Err(Error::unavailable(format!(
                "{site}: shrink needs a living store, which a launcher should host: {error}"
            ))),
            None => {
                self.courier.abandon();
                Err(Error::unavailable(format!(
                    "{site}: the store has not answered for {limit:.1?}; check the network"
                )))
            }
        }
    }
}

impl Surroundings for Blocking<'_> {
    /// With what came of connecting it.
    type Group = (ProcessGroup, Result<()>);

    async fn get(&mut self, key: &str) -> Result<Vec<u8>> {
        self.request(key, |store, key| store.get(key)).map(Option::unwrap_or_default)
    }

    async fn append(&mut self, key: &str, value: Vec<u8>) -> Result<()> {
        self.request(key, move |store, key| store.append(key, &value))
    }

    async fn propose(&mut self, key: &str, value: Vec<u8>) -> Result<Vec<u8>> {
        self.request(key, move |store, key| store.compare_set(key, b"", &value))
    }

    async fn delete(&mut self, key: &str) -> Result<()> {
        self.request(key, |store, key| store.delete(key)).map(drop)
    }

    async fn wait(&mut self, key: &str, limit: Duration) -> Result<bool> {
        self.request(key, move |store, key| store.wait(&[key], limit))
    }

    fn now(&mut self) -> Duration {
        self.running.update(self.started.elapsed())
    }

    fn allow_for_delay(&self, limit: Duration) -> Duration {
        self.state().control.allow_for_delay(limit)
    }

    fn is_gone(&self, rank: usize) -> bool {
        self.state().control.is_gone(self.state().identity.members[rank])
    }

    fn is_barred(&self, rank: usize) -> bool {
        self.state().control.is_barred(self.state().identity.members[rank])
    }

    fn ping(&self, rank: usize) {
        self.state().control.ping(self.state().identity.members[rank]);
    }

    fn set_choosing(&self, is_choosing: bool) {
        self.state().control.set_shrinking(self.state(), is_choosing);
    }

    async fn check_links(&mut self, ranks: &[usize], limit: Duration) -> Vec<usize> {
        let state = self.parent.group().state.clone();
        let job_ranks = ranks.iter().map(|&rank| state.identity.members[rank]).collect();
        let (done, reply) = mpsc::channel();
        state.control.check_links(
            job_ranks,
            limit,
            Box::new(move |unreached| drop(done.send(unreached))),
        );
        // There is no reply if the job has been closed, and then the group cannot form either.
        let unreached = self.receive(&reply, Duration::MAX).unwrap_or_default();
        unreached.into_iter().filter_map(|job_rank| state.rank_of(job_rank)).collect()
    }

    async fn form(
        &mut self,
        round: u64,
        survivors: &Survivors,
    ) -> Result<(Self::Group, Option<Cause>)> {
        let ranks: Vec<usize> = survivors.keys().copied().collect();
        let origin =
            Origin { ranks: ranks.clone(), last_common_call: survivors.values().copied().min() };
        let child = self.parent.child(Op::Shrink, round, &ranks, origin)?;
        let connected = child.connect(Op::Shrink, None);
        let cause = child.group().state.failure().filter(|_| connected.is_err()).cloned();
        Ok(((child, connected), cause))
    }
}
