//! Keeping many windows of a call in flight, so that a step's latency leaves no link idle.

use std::cell::RefCell;
use std::future::poll_fn;
use std::task::Poll;

use super::buffers::Scratch;
use super::lane::poll;
use super::{Lane, Outcome};

/// Runs `steps` on each of the `windows`, as many at once as the scratch memory has lanes.
///
/// Ranks need not finish windows in the same order. They begin them in order, so the first window
/// that any rank has yet to finish is under way on all that have not.
pub(super) async fn pipeline<W>(
    lane: Lane<'_>,
    mut scratch: Scratch<'_>,
    windows: impl ExactSizeIterator<Item = W>,
    steps: impl AsyncFn(Lane<'_>, W, Scratch<'_>) -> Outcome,
) -> Outcome {
    let depth = scratch.lanes().min(windows.len());
    if depth <= 1 {
        for window in windows {
            steps(lane, window, scratch.rest()).await?;
        }
        return Ok(());
    }
    let windows = RefCell::new(windows.enumerate());
    let next_window = || windows.borrow_mut().next();
    let work = async |mut scratch: Scratch<'_>| {
        while let Some((index, window)) = next_window() {
            steps(lane.for_window(index), window, scratch.rest()).await?;
        }
        Ok(())
    };
    let mut workers: Vec<_> = scratch.divide().take(depth).map(|it| Box::pin(work(it))).collect();
    poll_fn(|_| {
        let mut outcome = Ok(());
        workers.retain_mut(|worker| match poll(worker.as_mut()) {
            Poll::Pending => true,
            Poll::Ready(ending) => {
                if ending.is_err() {
                    outcome = ending;
                }
                false
            }
        });
        if outcome.is_err() || workers.is_empty() { Poll::Ready(outcome) } else { Poll::Pending }
    })
    .await
}
