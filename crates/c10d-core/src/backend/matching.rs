//! Pairing messages with receives, whichever comes first.

use std::collections::BTreeMap;
use std::iter;
use std::ops::Bound::{Excluded, Included};
use std::ops::RangeInclusive;

/// The receives (`R`) that no message has matched, and the messages (`M`) that no receive has.
///
/// They match if their keys are equal, and the receive is from the message's sender or from any
/// rank (`None`). The oldest wins, by a `time` that the caller gives each and never repeats. Nothing
/// is found by search, so the cost of a match barely grows with the number that wait.
#[derive(Debug)]
pub struct Matcher<K, R, M> {
    receives: BTreeMap<(K, Option<usize>, u64), R>,
    /// How many receives are from any rank, and then from each.
    awaited: Vec<usize>,
    messages: BTreeMap<(K, usize, u64), M>,
    /// Each message's sender, in the order in which a receive from any rank takes them.
    senders: BTreeMap<(K, u64), usize>,
}

impl<K, R, M> Default for Matcher<K, R, M> {
    fn default() -> Self {
        Self {
            receives: BTreeMap::new(),
            awaited: Vec::new(),
            messages: BTreeMap::new(),
            senders: BTreeMap::new(),
        }
    }
}

fn index(sender: Option<usize>) -> usize {
    sender.map_or(0, |sender| sender + 1)
}

impl<K: Copy + Ord, R, M> Matcher<K, R, M> {
    /// Takes the oldest message that a receive from `sender` matches, and tells who sent it.
    pub fn take_message(&mut self, key: K, sender: Option<usize>) -> Option<(usize, M)> {
        let (sender, time) = self.next_message(key, sender)?;
        self.senders.remove(&(key, time));
        Some((sender, self.messages.remove(&(key, sender, time))?))
    }

    /// The sender and the time of the message that [`take_message`](Self::take_message) would take.
    pub fn next_message(&self, key: K, sender: Option<usize>) -> Option<(usize, u64)> {
        match sender {
            Some(sender) => Some((sender, self.oldest_message(key, sender)?)),
            None => {
                let mut messages = self.senders.range((key, 0)..=(key, u64::MAX));
                messages.next().map(|(&(_, time), &sender)| (sender, time))
            }
        }
    }

    /// For each of `keys` that has one, the oldest message from `sender`, with its sender and time.
    pub fn heads(
        &self,
        keys: RangeInclusive<K>,
        sender: Option<usize>,
    ) -> impl Iterator<Item = (usize, u64, &M)> {
        let last = *keys.end();
        let first_from = move |start| {
            self.senders.range((start, Included((last, u64::MAX)))).next().map(|(&(key, _), _)| key)
        };
        let next = move |&key: &K| first_from(Excluded((key, u64::MAX)));
        iter::successors(first_from(Included((*keys.start(), 0))), next).filter_map(move |key| {
            let (sender, time) = self.next_message(key, sender)?;
            Some((sender, time, self.messages.get(&(key, sender, time))?))
        })
    }

    /// Takes the oldest receive that a message from `sender` matches.
    pub fn take_receive(&mut self, key: K, sender: usize) -> Option<R> {
        let oldest = |from| {
            let mut receives = self.receives.range((key, from, 0)..=(key, from, u64::MAX));
            receives.next().map(|(&(_, _, time), _)| (time, from))
        };
        let (time, from) = [Some(sender), None].into_iter().filter_map(oldest).min()?;
        self.withdraw(key, from, time)
    }

    /// Keeps a receive for which there was no message.
    pub fn post(&mut self, key: K, sender: Option<usize>, time: u64, receive: R) {
        self.begin_wait(sender);
        self.receives.insert((key, sender, time), receive);
    }

    /// Counts `sender` as [awaited](Self::awaits), as for a probe, until [`end_wait`](Self::end_wait).
    pub fn begin_wait(&mut self, sender: Option<usize>) {
        self.awaited.resize(self.awaited.len().max(index(sender) + 1), 0);
        self.awaited[index(sender)] += 1;
    }

    pub fn end_wait(&mut self, sender: Option<usize>) {
        self.awaited[index(sender)] -= 1;
    }

    /// Takes a receive back, unless a message has matched it.
    pub fn withdraw(&mut self, key: K, sender: Option<usize>, time: u64) -> Option<R> {
        let receive = self.receives.remove(&(key, sender, time))?;
        self.end_wait(sender);
        Some(receive)
    }

    /// Whether a receive or a probe names exactly this `sender`.
    #[inline]
    pub fn awaits(&self, sender: Option<usize>) -> bool {
        self.awaited.get(index(sender)).is_some_and(|&count| count > 0)
    }

    /// Whether a message from `sender` would match a receive.
    #[inline(always)]
    pub fn would_match(&self, key: K, sender: usize) -> bool {
        !self.receives.is_empty() && self.has_receive(key, sender)
    }

    fn has_receive(&self, key: K, sender: usize) -> bool {
        let waits = |from| {
            let receives = (key, from, 0)..=(key, from, u64::MAX);
            self.awaits(from) && self.receives.range(receives).next().is_some()
        };
        [Some(sender), None].into_iter().any(waits)
    }

    /// Keeps a message for which there was no receive.
    pub fn hold(&mut self, key: K, sender: usize, time: u64, message: M) {
        self.messages.insert((key, sender, time), message);
        self.senders.insert((key, time), sender);
    }

    #[inline]
    pub fn holds(&self, key: K, sender: usize) -> bool {
        !self.messages.is_empty() && self.oldest_message(key, sender).is_some()
    }

    pub fn message_mut(&mut self, key: K, sender: usize, time: u64) -> Option<&mut M> {
        self.messages.get_mut(&(key, sender, time))
    }

    /// Shows every message, with its sender, to `keep`, and drops those that it refuses.
    pub fn retain_messages(&mut self, mut keep: impl FnMut(usize, &mut M) -> bool) {
        self.messages.retain(|&(key, sender, time), message| {
            let is_kept = keep(sender, message);
            if !is_kept {
                self.senders.remove(&(key, time));
            }
            is_kept
        });
    }

    fn oldest_message(&self, key: K, sender: usize) -> Option<u64> {
        let mut messages = self.messages.range((key, sender, 0)..=(key, sender, u64::MAX));
        messages.next().map(|(&(_, _, time), _)| time)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        /// Each receive and message is its own time.
        #[test]
        fn it_pairs_as_a_search_of_two_queues_does(
            events in prop::collection::vec((0..8u8, 0..2u8, 0..3usize), 0..80),
        ) {
            let mut matcher = Matcher::default();
            let mut receives: Vec<(u8, Option<usize>, u64)> = Vec::new();
            let mut messages: Vec<(u8, usize, u64)> = Vec::new();
            for ((kind, key, sender), time) in events.into_iter().zip(0..) {
                match kind {
                    0..3 => {
                        let fits = |it: &mut (u8, Option<usize>, u64)| {
                            it.0 == key && it.1.is_none_or(|from| from == sender)
                        };
                        let expected = receives.extract_if(.., fits).next().map(|it| it.2);
                        prop_assert_eq!(matcher.would_match(key, sender), expected.is_some());
                        prop_assert_eq!(matcher.take_receive(key, sender), expected);
                        if expected.is_none() {
                            matcher.hold(key, sender, time, time);
                            messages.push((key, sender, time));
                        }
                    }
                    3..6 => {
                        let from = (kind > 3).then_some(sender);
                        let fits = |it: &mut (u8, usize, u64)| {
                            it.0 == key && from.is_none_or(|from| from == it.1)
                        };
                        let expected = messages.extract_if(.., fits).next().map(|it| (it.1, it.2));
                        prop_assert_eq!(matcher.take_message(key, from), expected);
                        if expected.is_none() {
                            matcher.post(key, from, time, time);
                            receives.push((key, from, time));
                        }
                    }
                    6 if sender < receives.len() => {
                        let (key, from, time) = receives.remove(sender);
                        prop_assert_eq!(matcher.withdraw(key, from, time), Some(time));
                    }
                    _ => {
                        matcher.retain_messages(|from, _| from != sender);
                        messages.retain(|it| it.1 != sender);
                    }
                }
                let oldest = matcher.heads(0..=1, Some(sender)).map(|(_, time, _)| time).min();
                prop_assert_eq!(oldest, messages.iter().find(|it| it.1 == sender).map(|it| it.2));
                let is_awaited = receives.iter().any(|it| it.1 == Some(sender));
                prop_assert_eq!(matcher.awaits(Some(sender)), is_awaited);
            }
        }
    }
}
