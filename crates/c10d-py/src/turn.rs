//! The turn that a future's callback has in its group's order.
//!
//! A callback runs whenever its future completes, which differs from rank to rank. If its calls
//! joined the queue then, the ranks would pair different ones. So attaching it queues a closure, which
//! holds the group's worker and runs the calls that the callback sends it.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use c10d::{ProcessGroup, Result};
use c10d_core::backend::MAX_SLEEP;
use c10d_sys::wait_notice;
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::call::Call;
use crate::error::raise;
use crate::signals;

/// How long a callback holds up other calls before a warning says so.
const NOTICE_AFTER: Duration = Duration::from_secs(10);

/// Where a closure stands in a group's queue.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Position {
    pub(crate) group: usize,
    pub(crate) index: u64,
}

struct Errand {
    calls: Vec<Call>,
    timeout: Duration,
    reply: Sender<Result<()>>,
}

/// The callback's end.
pub(crate) struct Turn {
    position: Position,
    /// `None` once the turn has ended.
    errands: Mutex<Option<Sender<Errand>>>,
    /// Called if the turn ends while its callback goes on, so that later callbacks get a thread.
    on_making_way: Py<PyAny>,
}

/// The worker's end.
pub(crate) struct Errands(Receiver<Errand>);

thread_local! {
    /// The turns of the callbacks that this thread is in, the innermost last.
    static HELD: RefCell<Vec<Arc<Turn>>> = const { RefCell::new(Vec::new()) };
}

/// The last queued work that a turn's callback has waited for.
struct Wait {
    turn: Arc<Turn>,
    work: Position,
}

static WAITS: Mutex<Vec<Wait>> = Mutex::new(Vec::new());

pub(crate) fn held(group: usize) -> Option<Arc<Turn>> {
    HELD.with_borrow(|held| held.iter().rfind(|turn| turn.position.group == group).cloned())
}

pub(crate) fn is_any_held() -> bool {
    HELD.with_borrow(|held| !held.is_empty())
}

/// Whether `work` cannot run before `turn` ends: it is behind that, or behind a callback that waits
/// for such work. No circle is ever entered in `waits`.
fn is_held_up(work: Position, turn: &Turn, waits: &[Wait]) -> bool {
    turn.is_ahead_of(work)
        || waits.iter().any(|it| it.turn.is_ahead_of(work) && is_held_up(it.work, turn, waits))
}

/// Ends this thread's turns that hold up work which it is about to wait for.
pub(crate) fn make_way_for(py: Python<'_>, work: Position) -> PyResult<()> {
    for turn in HELD.with_borrow(Vec::clone) {
        for ended in turn.wait_for(work) {
            ended.on_making_way.call0(py)?;
        }
    }
    Ok(())
}

impl Turn {
    pub(crate) fn new(position: Position, on_making_way: Py<PyAny>) -> (Arc<Self>, Errands) {
        let (sender, receiver) = mpsc::channel();
        let turn = Self { position, errands: Mutex::new(Some(sender)), on_making_way };
        (Arc::new(turn), Errands(receiver))
    }

    fn is_ahead_of(&self, work: Position) -> bool {
        self.position.group == work.group && self.position.index <= work.index
    }

    fn has_ended(&self) -> bool {
        self.errands.lock().is_none()
    }

    /// Notes that the callback waits for `work`. If that closes a circle of waits, it ends every turn
    /// in the circle and returns them. Ending only this one would not do: another rank may close the
    /// circle at another turn, and the two would then each free a group that the other still holds.
    fn wait_for(self: &Arc<Self>, work: Position) -> Vec<Arc<Self>> {
        let mut waits = WAITS.lock();
        waits.retain(|wait| wait.turn.position != self.position);
        if self.has_ended() {
            return Vec::new();
        }
        if !is_held_up(work, self, &waits) {
            waits.push(Wait { turn: self.clone(), work });
            return Vec::new();
        }
        let others = waits
            .iter()
            .filter(|it| is_held_up(work, &it.turn, &waits) && is_held_up(it.work, self, &waits));
        let circle: Vec<_> = others.map(|wait| &wait.turn).chain([self]).cloned().collect();
        for turn in &circle {
            turn.errands.lock().take();
        }
        waits.retain(|wait| !wait.turn.has_ended());
        circle
    }

    pub(crate) fn enter(self: &Arc<Self>) {
        HELD.with_borrow_mut(|held| held.push(self.clone()));
    }

    pub(crate) fn leave(self: &Arc<Self>) {
        HELD.with_borrow_mut(|held| held.retain(|turn| !Arc::ptr_eq(turn, self)));
        self.end();
    }

    pub(crate) fn end(&self) {
        self.errands.lock().take();
        WAITS.lock().retain(|wait| wait.turn.position != self.position);
    }

    /// Has the worker run calls, and waits for them.
    pub(crate) fn run(&self, py: Python<'_>, pg: &ProcessGroup, calls: Vec<Call>) -> PyResult<()> {
        let errands = self.errands.lock().clone().ok_or_else(|| {
            PyRuntimeError::new_err(
                "this callback has waited for work that was queued after it was attached, so its own \
                 collectives would run in no fixed order; make them before that wait",
            )
        })?;
        let (reply, replied) = mpsc::channel();
        drop(errands.send(Errand { calls, timeout: pg.timeout(), reply }));
        // The worker stops listening only when the group has failed, and any call then says why.
        let outcome = signals::receive(py, pg, replied)?;
        outcome.unwrap_or_else(|| py.detach(|| pg.barrier())).map_err(raise)
    }
}

impl Errands {
    /// Runs the callback's calls until its turn ends. While it `holds_up_others`, it has the group's
    /// timeout from one call to the next.
    pub(crate) fn serve(self, pg: &ProcessGroup, holds_up_others: impl Fn() -> bool) -> Result<()> {
        let mut idle = Duration::ZERO;
        loop {
            match self.0.recv_timeout(MAX_SLEEP) {
                Ok(Errand { calls, timeout, reply }) => {
                    let pg = pg.with_timeout(timeout);
                    let outcome = calls.iter().try_for_each(|call| call.run(&pg));
                    drop(reply.send(outcome.clone()));
                    outcome?;
                    idle = Duration::ZERO;
                }
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                Err(RecvTimeoutError::Timeout) => {
                    let before = idle;
                    idle += if holds_up_others() { MAX_SLEEP } else { Duration::ZERO };
                    if before < NOTICE_AFTER && idle >= NOTICE_AFTER {
                        wait_notice::warn(&format!(
                            "group {}: later collectives have waited {NOTICE_AFTER:?} for a \
                             future's callback; it must not wait for them in turn",
                            pg.name()
                        ));
                    }
                    if idle > pg.timeout() {
                        let timeout = pg.timeout();
                        pg.abort(format_args!(
                            "a future's callback has held up later calls for {timeout:?}"
                        ));
                    }
                    // This only looks whether the group has failed.
                    pg.synchronize()?;
                }
            }
        }
    }
}
