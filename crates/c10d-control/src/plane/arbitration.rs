//! Standing in for a store that is lost, and turning to the rank that does.

use std::sync::Arc;
use std::time::Duration;

use c10d_core::agreement;

use super::Plane;
use super::questions::Outcome;
use super::time::within;
use crate::wire::{Request, Response};

impl Plane {
    /// Runs a request on this rank's table.
    pub(super) async fn arbitrate(&self, key: &str, request: agreement::Request) -> Vec<u8> {
        let agreement::Request::Await(limit) = request else {
            let is_proposal = matches!(request, agreement::Request::Propose(_));
            let value = self.table.lock().serve(key, request);
            if is_proposal {
                self.proposed.notify_waiters();
            }
            return value;
        };
        let when_set = async {
            loop {
                let proposed = self.proposed.notified();
                let value = self.table.lock().serve(key, agreement::Request::Get);
                if !value.is_empty() {
                    return value;
                }
                proposed.await;
            }
        };
        within(limit, when_set).await.unwrap_or_default()
    }

    /// Runs a request on the table of any rank.
    pub(super) async fn ask_arbiter(
        self: &Arc<Self>,
        rank: usize,
        key: String,
        request: agreement::Request,
        limit: Duration,
    ) -> Option<Vec<u8>> {
        if rank == self.rank {
            return Some(self.arbitrate(&key, request).await);
        }
        self.linger(rank);
        self.suspect(rank);
        match self.request(rank, Request::Table(key, request), limit).await {
            Outcome::Heard(Response::Value(value)) => Some(value),
            _ => None,
        }
    }
}
