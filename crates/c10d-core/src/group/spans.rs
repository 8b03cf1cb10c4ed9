//! The `tracing` spans of calls. With no subscriber for the debug level, a call only reads one word.

use tracing::field::Empty;
use tracing::level_filters::{LevelFilter, STATIC_MAX_LEVEL};
use tracing::span::EnteredSpan;
use tracing::{Level, Span, debug_span};

use super::Group;
use crate::call::{Channel, Message, Op};

/// A span if anybody may want it, which a small call can carry along in a register.
pub(super) struct CallSpan(Option<Box<EnteredSpan>>);

impl CallSpan {
    #[inline(always)]
    pub(super) fn enter(make: impl FnOnce() -> Span) -> Self {
        #[cold]
        #[inline(never)]
        fn entered(make: impl FnOnce() -> Span) -> Box<EnteredSpan> {
            Box::new(make().entered())
        }

        let is_wanted = Level::DEBUG <= STATIC_MAX_LEVEL && Level::DEBUG <= LevelFilter::current();
        Self(is_wanted.then(|| entered(make)))
    }

    /// A collective has no number until it has its turn, and no subscriber may run then.
    #[inline(always)]
    pub(super) fn number(&self, seq: u64) {
        if let Some(span) = &self.0 {
            span.record("seq", seq);
        }
    }
}

impl Group {
    pub(super) fn span(&self, op: Op, bytes: Option<usize>) -> Span {
        debug_span!(
            target: "c10d",
            "call",
            otel.name = op.name(),
            op = op.name(),
            group = self.state.identity.name,
            rank = self.state.rank(),
            bytes,
            seq = Empty,
            peer = Empty,
            tag = Empty,
        )
    }

    /// It has a peer and a tag if the first message stands for all, as an object's header does.
    pub(super) fn span_of(&self, op: Op, messages: &[Message<'_>]) -> Span {
        let span = self.span(op, Some(messages.iter().map(|it| it.view().size()).sum()));
        if let Some(message) = messages.first().filter(|it| it.channel == Channel::User)
            && !matches!(op, Op::SendRecv | Op::Batch)
        {
            span.record("peer", message.peer).record("tag", message.tag);
        }
        span
    }
}
