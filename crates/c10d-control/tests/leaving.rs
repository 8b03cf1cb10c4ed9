//! What a control plane makes of a link that ends with no goodbye, to a rank that then refuses calls.

use std::sync::Arc;
use std::time::Duration;

use c10d_control::handshake::Failure;
use c10d_control::plane::{Break, Connection, Host, Plane, Sign, Task};
use c10d_control::wire::Message;
use c10d_core::backend::{Control, GroupState};
use c10d_core::failure::{Cause, Departure};
use c10d_core::ranks::Identity;
use tokio::sync::mpsc;

/// A host on which all other ranks have ended.
struct Deserted;

impl Host for Deserted {
    fn dial(&self, _: usize) -> Task<Result<Connection, Failure>> {
        Box::pin(async { Err(Failure::Refused(String::new())) })
    }

    fn spawn(&self, task: Task) {
        tokio::spawn(task);
    }

    fn sign_of(&self, _: usize) -> Sign {
        Sign::None
    }

    fn round_trip(&self) -> Duration {
        Duration::ZERO
    }

    fn stop(&self, farewell: Task) {
        self.spawn(farewell);
    }
}

/// The failure of rank 1's group, once a link from rank 0 has carried these `messages` and ended.
async fn failure_after(messages: &[Message], end: Break) -> Option<Cause> {
    let plane = Plane::new(1, 2, Arc::new(Deserted));
    let identity = Identity { id: 0, name: String::new(), rank: 1, members: vec![0, 1] };
    let group = GroupState::new(identity, plane.clone());
    let (outbox, _sent) = mpsc::unbounded_channel();
    let (arriving, inbox) = mpsc::unbounded_channel();
    plane.accept(0, Connection { outbox, inbox });
    for item in messages.iter().cloned().map(Ok).chain([Err(end)]) {
        arriving.send(item).unwrap();
    }
    tokio::time::sleep(Duration::from_secs(10)).await;
    assert!(plane.is_gone(0));
    group.failure().cloned()
}

#[tokio::test(start_paused = true)]
async fn only_a_rank_that_knew_of_a_link_is_dead_for_saying_no_goodbye_on_it() {
    let died = Cause::Lost { rank: 0, how: Departure::Died };
    for end in [Break::Closed, Break::Reset] {
        assert_eq!(failure_after(&[Message::Hello], end).await.as_ref(), Some(&died));
        // It left while the handshake was ending, as happens when ranks close together.
        assert_eq!(failure_after(&[], end).await, None);
    }
}
