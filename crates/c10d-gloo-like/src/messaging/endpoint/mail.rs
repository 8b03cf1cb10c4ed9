//! What the control thread leaves for the endpoint.
//!
//! It may not take the endpoint's lock, which is held while bytes are copied, nor end a posted
//! transfer, which runs the user's code. Whichever thread next drives the engine does both.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use c10d_core::Error;
use mio::Waker;
use parking_lot::{Condvar, Mutex};

use super::{Endpoint, State};
use crate::links::{Acceptor, Admission, Link};

pub(super) enum Mail {
    /// A link that this peer has dialled, and that awaits its [`Admission`].
    Offered(usize, Box<dyn Link>),
    /// What came of dialling this peer. `None` means that it is gone.
    Dialled(usize, Option<io::Result<Box<dyn Link>>>),
    GroupFailed(u64),
}

pub(crate) struct Mailbox {
    /// `None` once the endpoint has shut down.
    mail: Mutex<Option<Vec<Mail>>>,
    has_mail: AtomicBool,
    /// Wakes the thread that sleeps in the poller, or else the next one to do so.
    pub(super) waker: Waker,
    /// The progress thread waits here while it has nothing to do.
    pub(super) standby: Condvar,
}

impl Mailbox {
    pub(super) fn new(waker: Waker) -> Self {
        let mail = Mutex::new(Some(Vec::new()));
        Self { mail, has_mail: AtomicBool::new(false), waker, standby: Condvar::new() }
    }

    pub(super) fn send(&self, mail: Mail) {
        if let Some(waiting) = &mut *self.mail.lock() {
            waiting.push(mail);
            self.has_mail.store(true, Ordering::Relaxed);
        }
        let _ = self.waker.wake();
        // The progress thread may be about to stand by, and miss this. It does so only briefly, or
        // while a caller drives the engine.
        self.standby.notify_one();
    }

    #[inline]
    pub(super) fn has_mail(&self) -> bool {
        self.has_mail.load(Ordering::Relaxed)
    }

    fn take(&self) -> Vec<Mail> {
        let mut mail = self.mail.lock();
        self.has_mail.store(false, Ordering::Relaxed);
        mail.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Drops all mail from now on. A peer whose link is dropped dials again, until it finds this
    /// rank gone.
    pub(super) fn close(&self) {
        *self.mail.lock() = None;
    }
}

impl Acceptor for Arc<Mailbox> {
    fn admit(&self, rank: usize, link: Box<dyn Link>) {
        self.send(Mail::Offered(rank, link));
    }
}

impl Endpoint {
    #[cold]
    pub(super) fn read_mail(&self, state: &mut State) {
        for mail in self.mailbox.take() {
            match mail {
                // The answer is written and the link installed under one lock, which is what makes
                // two ranks that dial each other at once keep the same link.
                Mail::Offered(rank, link) => {
                    let is_taken = state.engine.admits(rank);
                    let admission = if is_taken { Admission::Taken } else { Admission::Crossed };
                    if admission.write(&*link).is_ok() && is_taken {
                        self.install(state, rank, link);
                    }
                }
                Mail::Dialled(rank, _) if !state.engine.is_dialing(rank) => {}
                Mail::Dialled(rank, Some(Ok(link))) => self.install(state, rank, link),
                Mail::Dialled(rank, Some(Err(error))) => {
                    let error =
                        Error::io(format!("cannot connect to rank {rank} of the job"), error);
                    state.engine.dial_failed(rank, Some(error));
                }
                Mail::Dialled(rank, None) => state.engine.dial_failed(rank, None),
                Mail::GroupFailed(group) => state.fail_posted(group),
            }
        }
        state.engine.ledger.changed = true;
    }

    fn install(&self, state: &mut State, rank: usize, link: Box<dyn Link>) {
        if link.is_socket() {
            self.rank.node.watch(rank, link.sockets());
        }
        state.engine.install(rank, link);
    }
}
