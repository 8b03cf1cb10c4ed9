//! Waits that are too long to test in real time.

use std::sync::Arc;
use std::time::Duration;

use c10d_core::backend::{Control, GroupState};
use c10d_core::call::Op;
use c10d_core::failure::{Cause, Departure, Suspicion};
use c10d_core::ranks::Identity;
use tokio::time::{Instant, sleep};

use crate::network::Network;
use crate::scenario::Scenario;

const MINUTE: Duration = Duration::from_secs(60);

/// Has rank 0 wait for rank 1, with no deadline, for up to half an hour after `fault`. Returns the
/// failure, and after how many whole minutes it came.
async fn wait_after(fault: impl FnOnce(&Network)) -> Option<(Cause, u64)> {
    let network = Network::new(&Scenario::draw(0, Some(2)));
    let planes = [0, 1].map(|rank| network.start_plane(rank));
    let [waiter, _awaited] = [0, 1].map(|rank| {
        tokio::spawn(planes[rank].clone().link_neighbours());
        let identity = Identity { id: 0, name: String::new(), rank, members: vec![0, 1] };
        GroupState::new(identity, planes[rank].clone())
    });
    sleep(MINUTE).await;
    fault(&network);
    let started = Instant::now();
    while waiter.failure().is_none() && started.elapsed() < 30 * MINUTE {
        let suspicion = Suspicion::Slow { rank: 1, is_idle: true };
        planes[0].investigate(Arc::clone(&waiter), Op::Recv.into(), suspicion);
        sleep(Duration::from_millis(400)).await;
    }
    Some((waiter.failure()?.clone(), started.elapsed().as_secs() / 60))
}

#[tokio::test(start_paused = true)]
async fn a_silent_host_is_given_up_after_eleven_minutes() {
    let failure = wait_after(|network| network.cut([vec![true, false], vec![false, true]])).await;
    assert_eq!(failure, Some((Cause::Lost { rank: 1, how: Departure::Unreachable }, 11)));
}

#[tokio::test(start_paused = true)]
async fn a_stopped_rank_is_never_given_up() {
    assert_eq!(wait_after(|network| network.state().processes[1].stops += 1).await, None);
}
