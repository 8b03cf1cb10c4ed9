//! Callers whose offer has yet to come. They wait here, so that none holds up the next.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use c10d_sys::lobby;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::side::Sides;
use crate::{doorbell, socket};

/// How long a caller may take over its offer.
const TIME_LIMIT: Duration = Duration::from_secs(5);
/// Past this many callers, the one that has waited longest must go.
const CAPACITY: usize = 128;

type Callers = lobby::Lobby<UnixStream>;

/// The callers of one listener. It has an `epoll` of its own because users poll its descriptor, which
/// is readable whenever [`admit`](Self::admit) has something to do.
#[derive(Debug)]
pub(super) struct Lobby {
    epoll: Epoll,
    timer: TimerFd,
    callers: Mutex<Callers>,
}

pub(super) fn new_timer() -> io::Result<TimerFd> {
    Ok(TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK)?)
}

/// Makes the timer readable after `delay`, and not before.
pub(super) fn set_timer(timer: &TimerFd, delay: Duration) -> io::Result<()> {
    // Zero would switch it off.
    let delay = delay.max(Duration::from_nanos(1));
    Ok(timer.set(Expiration::OneShot(delay.into()), TimerSetTimeFlags::empty())?)
}

impl Lobby {
    pub(super) fn new(listener: &UnixListener) -> io::Result<Self> {
        let (epoll, timer) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, new_timer()?);
        let lobby = Self { epoll, timer, callers: Mutex::new(Callers::new(CAPACITY, TIME_LIMIT)) };
        lobby.watch(listener).and_then(|()| lobby.watch(&lobby.timer))?;
        Ok(lobby)
    }

    fn watch(&self, descriptor: impl AsFd) -> io::Result<()> {
        Ok(self.epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0))?)
    }

    /// The next stream; or `None`, after which the caller should come again; or `WouldBlock`.
    pub(super) fn admit(&self, listener: &UnixListener) -> io::Result<Option<Sides>> {
        let mut callers = self.callers.lock().unwrap_or_else(PoisonError::into_inner);
        let outcome = match self.review(&mut callers) {
            Ok(None) => {
                self.let_in(listener, &mut callers).and_then(|()| self.review(&mut callers))
            }
            outcome => outcome,
        };
        // Neither call can fail on a valid timer.
        let _ = match callers.time_left() {
            Some(left) => set_timer(&self.timer, left),
            None => self.timer.unset().map_err(Into::into),
        };
        outcome
    }

    fn let_in(&self, listener: &UnixListener, callers: &mut Callers) -> io::Result<()> {
        let (caller, _) = listener.accept()?;
        // Another user's process is told nothing.
        if socket::check_user(&caller).is_ok() {
            self.watch(&caller)?;
            callers.enter(caller);
        }
        Ok(())
    }

    /// Sends away those who are late or wrong, up to the first whose offer is good.
    fn review(&self, callers: &mut Callers) -> io::Result<Option<Sides>> {
        let spoken = |caller: &UnixStream| match Sides::offer_on(caller) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            offer => Some(offer),
        };
        let too_slow = |caller| (caller, Err(io::Error::other("the handshake took too long")));
        while let Some((caller, offer)) =
            callers.take(spoken).or_else(|| callers.evict().map(too_slow))
        {
            // Closing alone would not do while a forked child shares the socket.
            let _ = self.epoll.delete(&caller);
            match offer {
                Ok(offer) => return Ok(Some(offer(caller))),
                Err(error) => {
                    doorbell::refuse(&caller, &error.to_string());
                    if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENOMEM)) {
                        return Err(error);
                    }
                }
            }
        }
        Ok(None)
    }
}

impl AsFd for Lobby {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}

impl AsRawFd for Lobby {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
