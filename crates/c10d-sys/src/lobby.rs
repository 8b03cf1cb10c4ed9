//! Callers that have connected, and have yet to prove themselves.
//!
//! Anyone can connect and say nothing. Such callers wait here, so that none holds up the next, and
//! the oldest is sent away when it has had its time or there are too many.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

#[derive(Debug)]
pub struct Lobby<T> {
    /// Oldest first, each with the time at which it came.
    callers: VecDeque<(T, Instant)>,
    capacity: usize,
    time_limit: Duration,
}

impl<T> Lobby<T> {
    pub fn new(capacity: usize, time_limit: Duration) -> Self {
        Self { callers: VecDeque::new(), capacity, time_limit }
    }

    /// Lets a caller in, even past the capacity. Call [`evict`](Self::evict) afterwards.
    pub fn enter(&mut self, caller: T) {
        self.callers.push_back((caller, Instant::now()));
    }

    /// Takes out the oldest caller of which `result` makes something.
    pub fn take<R>(&mut self, mut result: impl FnMut(&T) -> Option<R>) -> Option<(T, R)> {
        let mut callers = self.callers.iter().enumerate();
        let (index, result) =
            callers.find_map(|(index, (caller, _))| Some((index, result(caller)?)))?;
        let (caller, _) = self.callers.remove(index)?;
        Some((caller, result))
    }

    /// Takes out the oldest caller if it is out of time, or the lobby is over its capacity.
    pub fn evict(&mut self) -> Option<T> {
        let is_crowded = self.callers.len() > self.capacity;
        self.evict_after(if is_crowded { Duration::ZERO } else { self.time_limit })
    }

    /// Takes out the oldest caller if it has been here for `stay`.
    pub fn evict_after(&mut self, stay: Duration) -> Option<T> {
        let (caller, _) = self.callers.pop_front_if(|(_, since)| since.elapsed() >= stay)?;
        Some(caller)
    }

    /// How long until the oldest caller is out of time.
    pub fn time_left(&self) -> Option<Duration> {
        let (_, since) = self.callers.front()?;
        Some(self.time_limit.saturating_sub(since.elapsed()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_goes_when_there_are_too_many() {
        let mut lobby = Lobby::new(2, Duration::MAX);
        for caller in 0..4 {
            lobby.enter(caller);
        }
        assert_eq!(lobby.take(|&caller| (caller == 2).then_some("done")), Some((2, "done")));
        assert_eq!([lobby.evict(), lobby.evict()], [Some(0), None]);
    }

    #[test]
    fn a_caller_goes_when_its_time_is_up() {
        let mut lobby = Lobby::new(2, Duration::ZERO);
        lobby.enter(7);
        assert_eq!(lobby.time_left(), Some(Duration::ZERO));
        assert_eq!(lobby.evict(), Some(7));
        assert_eq!(lobby.time_left(), None);
    }
}
