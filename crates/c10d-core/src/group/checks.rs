//! What a call checks before it starts, and the errors that it makes of refusals and faults.

use std::fmt;
use std::sync::atomic::Ordering;

use super::Group;
use super::sequencer::Turn;
use crate::backend::{Capabilities, Intent, Pattern, Refusal};
use crate::buffer::{MOST_AXES, View};
use crate::call::{CallId, Op};
use crate::failure::{Cause, Fault};
use crate::log::Labels;
use crate::{Error, Location, Result};

impl Group {
    /// The start of every error message.
    pub(super) fn site(&self, call_id: impl Into<CallId>) -> String {
        self.site_with(call_id.into(), &Labels::current())
    }

    pub(super) fn site_with(&self, call_id: CallId, labels: &Labels) -> String {
        format!("group {}, {call_id}{labels}", self.state.identity.name)
    }

    #[cold]
    pub(super) fn invalid(&self, op: Op, problem: impl fmt::Display) -> Error {
        Error::invalid_argument(format!("{}: {problem}", self.site(op)))
    }

    #[cold]
    pub(super) fn invalid_data(site: &str) -> Error {
        let problem = "received bytes that are not valid for the element type, and zeroed them";
        Error::InvalidData {
            message: format!("{site}: {problem}; check that all ranks use the same type"),
        }
    }

    #[inline]
    pub(super) fn check_process(&self, op: Op) -> Result<()> {
        if self.fork_epoch.is_inherited() { Err(self.inherited(op)) } else { Ok(()) }
    }

    #[cold]
    fn inherited(&self, op: Op) -> Error {
        let problem = "this process is a forked child, and the group belongs to its parent";
        Error::Closed { message: format!("{}: {problem}", self.site(op)) }
    }

    /// Fails if the group can take no more calls.
    #[inline]
    pub(super) fn check_usable(&self, op: Op) -> Result<()> {
        self.check_process(op)?;
        if self.state.failure().is_some() {
            Err(self.fail(op.into(), Fault::Poisoned))
        } else {
            Ok(())
        }
    }

    /// Fails if the group can take no more calls, but does not mark its failure as reported. The
    /// error goes into a `Work`, which the caller may never look at.
    pub(super) fn check_usable_unreported(&self, op: Op) -> Result<()> {
        self.check_process(op)?;
        if self.state.failure().is_some() {
            return Err(self.failure(&self.site(op), None));
        }
        Ok(())
    }

    /// Waits for the earlier collectives, unless the group fails first.
    #[inline(always)]
    pub(super) fn turn(&self, op: Op) -> Result<Turn<'_>> {
        let has_failed = || self.state.failure().is_some();
        let turn = self.sequencer.turn_unless(has_failed).filter(|_| !has_failed());
        turn.ok_or_else(|| self.fail(op.into(), Fault::Poisoned))
    }

    #[inline]
    pub(super) fn check_rank(&self, op: Op, role: &str, rank: usize) -> Result<()> {
        let size = self.state.size();
        if rank < size {
            Ok(())
        } else {
            Err(self
                .invalid(op, format_args!("{role} {rank} is not a rank of this group of {size}")))
        }
    }

    #[inline]
    pub(super) fn check_location(&self, op: Op, buffer: View<'_>) -> Result<()> {
        match buffer.location() {
            Location::Host => Ok(()),
            Location::Device { .. } if self.capabilities.device_buffers => Ok(()),
            location => Err(self.not_on_host(op, matches!(location, Location::Scattered))),
        }
    }

    /// It takes no view, which would then have to lie in memory, at a tenth of a small call's time.
    #[cold]
    pub(super) fn not_on_host(&self, op: Op, is_scattered: bool) -> Error {
        let Capabilities { name, device_buffers, .. } = self.capabilities;
        let problem = match (is_scattered, device_buffers) {
            (true, _) => format!(
                "the array has more than {MOST_AXES} strided axes; pass it in standard layout"
            ),
            (_, true) => "this call cannot use device memory; copy it to the host".into(),
            _ => format!("the {name} backend cannot use device memory; copy it to the host"),
        };
        self.refused(op, Refusal::Unsupported(problem))
    }

    #[inline(always)]
    pub(super) fn vet<'a>(&self, op: Op, intent: impl FnOnce() -> Intent<'a>) -> Result<()> {
        if !self.capabilities.vets {
            return Ok(());
        }
        self.backend.vet(intent()).map_err(|refusal| self.refused(op, refusal))
    }

    #[cold]
    pub(super) fn refused(&self, op: Op, refusal: Refusal) -> Error {
        match refusal {
            Refusal::Invalid(problem) => self.invalid(op, problem),
            Refusal::Unsupported(problem) => {
                Error::Unsupported { message: format!("{}: {problem}", self.site(op)) }
            }
        }
    }

    /// Turns a backend's fault into the group's failure on every rank, and into the caller's error.
    #[cold]
    pub(super) fn fail(&self, call_id: CallId, fault: Fault) -> Error {
        self.fail_awaiting(call_id, fault, None)
    }

    /// [`fail`](Self::fail) for a call that may have waited for one message.
    #[cold]
    pub(super) fn fail_awaiting(
        &self,
        call_id: CallId,
        fault: Fault,
        awaited: Option<Pattern>,
    ) -> Error {
        self.state.diagnose(call_id, &fault);
        self.reported.store(true, Ordering::Relaxed);
        let error = self.failure(&self.site(call_id), awaited);
        // The rank whose local error aborted the group returns that error, not the abort.
        match (fault, &error) {
            (Fault::Local(own), Error::Aborted { rank, .. }) if *rank == self.state.rank() => *own,
            _ => error,
        }
    }

    /// The error of a call on a poisoned group. The flight record is on disk when it returns.
    pub(super) fn failure(&self, site: &str, awaited: Option<Pattern>) -> Error {
        self.scribe.record(&self.state);
        let cause = self.state.failure().unwrap_or(&Cause::Closed);
        let tags = || awaited.and_then(|it| self.describe_tags(it)).unwrap_or_default();
        let error = cause.to_error_with(site, &self.numbers, tags);
        tracing::warn!("{error}");
        error
    }
}
