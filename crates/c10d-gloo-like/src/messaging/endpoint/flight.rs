//! The transfers of one collective call, which stay posted while its algorithm works on.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::mem;
use std::sync::Arc;

use c10d_core::backend::{Deadline, GroupState};
use c10d_core::call::CallId;
use c10d_core::failure::Fault;
use smallvec::SmallVec;

use super::{Endpoint, State};
use crate::messaging::request::Transfer;

/// A call's transfers that are not complete. Those with one tag make up a step.
pub(crate) struct Flight<'a> {
    endpoint: &'a Arc<Endpoint>,
    group: &'a Arc<GroupState>,
    requests: SmallVec<[usize; 64]>,
    /// Each step's tag, and how many of the requests are its own.
    steps: SmallVec<[(u32, usize); 16]>,
}

impl<'a> Flight<'a> {
    #[inline]
    pub(crate) fn new(endpoint: &'a Arc<Endpoint>, group: &'a Arc<GroupState>) -> Self {
        Self { endpoint, group, requests: SmallVec::new(), steps: SmallVec::new() }
    }

    /// Starts a step. All its transfers must have its `tag`.
    ///
    /// # Safety
    ///
    /// The buffers must stay borrowed until the step is complete or withdrawn, or the flight is
    /// dropped.
    pub(crate) unsafe fn post<'b>(
        &mut self,
        tag: u32,
        transfers: impl Iterator<Item = Transfer<'b>>,
    ) -> Result<(), Fault> {
        let state = &mut self.endpoint.enter().state;
        if state.stopped || self.group.failure().is_some() {
            return Err(Fault::Poisoned);
        }
        for transfer in transfers {
            // SAFETY: only the lifetime changes. The engine uses the buffer only while it has the
            // request, and each of the events that end the caller's borrow removes that.
            let transfer = unsafe { mem::transmute::<Transfer<'b>, Transfer<'static>>(transfer) };
            self.requests.push(state.engine.start(transfer, false));
            // At once, so that the request is withdrawn even if the iterator panics.
            match self.steps.last_mut() {
                Some((open, count)) if *open == tag => *count += 1,
                _ => self.steps.push((tag, 1)),
            }
        }
        Ok(())
    }

    pub(crate) fn is_complete(&self, tag: u32) -> bool {
        self.steps.iter().all(|&(open, _)| open != tag)
    }

    /// Moves what can be moved without waiting.
    pub(crate) fn progress(&mut self) {
        self.endpoint.enter().state.engine.progress();
    }

    /// Waits until one more step is complete.
    pub(crate) fn wait(&mut self, deadline: &mut Deadline) -> Result<(), Fault> {
        let Self { endpoint, group, .. } = *self;
        let call_id = deadline.call_id;
        let this = RefCell::new(self);
        endpoint.wait(
            &mut endpoint.enter().state,
            |state| this.borrow_mut().collect(state, call_id),
            |state| endpoint.check(&mut state.engine, group, deadline, &this.borrow().requests),
        )
    }

    /// Removes the requests that are done. Returns `None` unless that completed a step, or a
    /// request has met a fault.
    fn collect(&mut self, state: &mut State, call_id: CallId) -> Option<Result<(), Fault>> {
        let mut index = 0;
        while let Some(&id) = self.requests.get(index) {
            let request = &state.engine.ledger.requests[id];
            match request.result(self.group, call_id) {
                None => index += 1,
                Some(Err(fault)) => return Some(Err(fault)),
                Some(Ok(_)) => {
                    let tag = request.transfer.key.tag;
                    self.steps.iter_mut().filter(|step| step.0 == tag).for_each(|step| step.1 -= 1);
                    self.requests.swap_remove(index);
                    state.engine.remove(id);
                }
            }
        }
        let before = self.steps.len();
        self.steps.retain(|&mut (_, left)| left > 0);
        (self.steps.len() < before).then_some(Ok(()))
    }

    /// Lets go of the buffers of a step, or of all. Unless it is complete, the group must fail.
    #[cold]
    pub(crate) fn withdraw(&mut self, tag: Option<u32>) {
        let engine = &mut self.endpoint.enter().state.engine;
        self.requests.retain(|&mut id| {
            let is_kept = tag.is_some_and(|tag| engine.ledger.transfer(id).key.tag != tag);
            if !is_kept {
                engine.remove(id);
            }
            is_kept
        });
        self.steps.retain(|&mut (open, _)| tag.is_some_and(|tag| open != tag));
    }
}

impl Drop for Flight<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.requests.is_empty() {
            self.withdraw(None);
        }
    }
}
