//! Connections that have been accepted, and whose handshake is not complete.
//!
//! Anyone can connect and send nothing. Such connections are kept here, so that none holds up the
//! next. The oldest is evicted when its time is up or there are too many.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

#[derive(Debug)]
pub struct Lobby<T> {
    /// Oldest first, each with the time at which it came.
    clients: VecDeque<(T, Instant)>,
    capacity: usize,
    time_limit: Duration,
}

impl<T> Lobby<T> {
    pub fn new(capacity: usize, time_limit: Duration) -> Self {
        Self { clients: VecDeque::new(), capacity, time_limit }
    }

    /// Lets a client in, even past the capacity. Call [`evict`](Self::evict) afterwards.
    pub fn enter(&mut self, client: T) {
        self.clients.push_back((client, Instant::now()));
    }

    /// Takes out the oldest client for which `result` returns `Some`, together with that value.
    pub fn take<R>(&mut self, mut result: impl FnMut(&T) -> Option<R>) -> Option<(T, R)> {
        let mut clients = self.clients.iter().enumerate();
        let (index, result) =
            clients.find_map(|(index, (client, _))| Some((index, result(client)?)))?;
        let (client, _) = self.clients.remove(index)?;
        Some((client, result))
    }

    /// Takes out the oldest client if it is out of time, or the lobby is over its capacity.
    pub fn evict(&mut self) -> Option<T> {
        let is_over_capacity = self.clients.len() > self.capacity;
        self.evict_after(if is_over_capacity { Duration::ZERO } else { self.time_limit })
    }

    /// Takes out the oldest client if it has been here for `age`.
    pub fn evict_after(&mut self, age: Duration) -> Option<T> {
        let (client, _) = self.clients.pop_front_if(|(_, since)| since.elapsed() >= age)?;
        Some(client)
    }

    /// How long until the oldest client is out of time.
    pub fn time_left(&self) -> Option<Duration> {
        let (_, since) = self.clients.front()?;
        Some(self.time_limit.saturating_sub(since.elapsed()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_is_evicted_when_there_are_too_many() {
        let mut lobby = Lobby::new(2, Duration::MAX);
        for client in 0..4 {
            lobby.enter(client);
        }
        assert_eq!(lobby.take(|&client| (client == 2).then_some("done")), Some((2, "done")));
        assert_eq!([lobby.evict(), lobby.evict()], [Some(0), None]);
    }

    #[test]
    fn a_client_is_evicted_when_its_time_is_up() {
        let mut lobby = Lobby::new(2, Duration::ZERO);
        lobby.enter(7);
        assert_eq!(lobby.time_left(), Some(Duration::ZERO));
        assert_eq!(lobby.evict(), Some(7));
        assert_eq!(lobby.time_left(), None);
    }
}
