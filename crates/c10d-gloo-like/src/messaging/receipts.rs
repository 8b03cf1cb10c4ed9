//! How much of what was sent over sockets has arrived.
//!
//! A send is complete once the kernel has its bytes, which may yet be lost. Two things tell that
//! they were not: the peer's host acknowledges them, or after a broken socket the peer says how many
//! frames it has read.

use std::collections::{BTreeMap, BTreeSet};

/// A place in the stream to one peer.
#[derive(Clone, Copy, Debug, Default)]
struct Position {
    /// Whole frames, over all sockets so far.
    frames: u64,
    /// Bytes on the present socket.
    bytes: u64,
}

#[derive(Debug, Default)]
pub(super) struct Receipts {
    written: Position,
    /// Where each open group's latest message ended.
    ends: BTreeMap<u64, Position>,
    /// The open groups that have lost a message.
    lost: BTreeSet<u64>,
    /// A socket has broken, and the peer has yet to say what it read.
    is_in_doubt: bool,
    /// How many bytes were on the present socket when it was last put to the test.
    tested_at: Option<u64>,
}

impl Receipts {
    pub(super) fn count_bytes(&mut self, len: usize) {
        self.written.bytes += len as u64;
    }

    pub(super) fn count_frame(&mut self) {
        self.written.frames += 1;
    }

    /// Notes that the frame just written ended a message of `group`.
    pub(super) fn end_message(&mut self, group: u64) {
        self.ends.insert(group, self.written);
    }

    pub(super) fn forget(&mut self, group: u64) {
        self.ends.remove(&group);
        self.lost.remove(&group);
    }

    pub(super) fn note_break(&mut self) {
        self.is_in_doubt |= self.written.bytes > 0;
        self.written.bytes = 0;
        self.tested_at = None;
    }

    /// From now on, the socket counts as sound only once a later byte has been acknowledged.
    pub(super) fn begin_test(&mut self) {
        self.tested_at = Some(self.written.bytes);
    }

    /// Whether the socket has passed its test, or is newer. `unacknowledged` asks the socket.
    pub(super) fn is_sound(&self, unacknowledged: impl FnOnce() -> usize) -> bool {
        !self.is_in_doubt
            && self.tested_at.is_none_or(|at| at + (unacknowledged() as u64) < self.written.bytes)
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.is_in_doubt
    }

    /// Takes the number of frames that the peer read, and returns the groups that lost a message.
    pub(super) fn resume(&mut self, frames: u64) -> Vec<u64> {
        self.is_in_doubt = false;
        self.written.frames = self.written.frames.min(frames);
        let ends = std::mem::take(&mut self.ends);
        let lost = ends.into_iter().filter(|(_, end)| end.frames > frames).map(|(group, _)| group);
        let lost: Vec<u64> = lost.collect();
        self.lost.extend(&lost);
        lost
    }

    /// Whether the peer's host has all of a group's messages. `unacknowledged` asks the socket.
    pub(super) fn has_delivered(&self, group: u64, unacknowledged: impl FnOnce() -> usize) -> bool {
        !self.lost.contains(&group)
            && self.ends.get(&group).is_none_or(|end| {
                !self.is_in_doubt && end.bytes + unacknowledged() as u64 <= self.written.bytes
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One message of 100 bytes for each of groups 1, 2 and 3.
    fn three_messages() -> Receipts {
        let mut receipts = Receipts::default();
        for group in 1..=3 {
            receipts.count_bytes(100);
            receipts.count_frame();
            receipts.end_message(group);
        }
        receipts
    }

    #[test]
    fn a_group_does_not_wait_for_later_messages_of_others() {
        let delivered = [1, 2, 3, 4].map(|group| three_messages().has_delivered(group, || 101));
        assert_eq!(delivered, [true, false, false, true]);
    }

    #[test]
    fn a_socket_is_sound_once_anything_after_the_start_of_its_test_is_acknowledged() {
        let mut receipts = three_messages();
        receipts.begin_test();
        assert!(!receipts.is_sound(|| 0));
        receipts.count_bytes(50);
        assert_eq!([50, 49].map(|left| receipts.is_sound(|| left)), [false, true]);
    }

    #[test]
    fn after_two_breaks_only_the_groups_whose_frames_were_not_read_have_lost_anything() {
        let mut receipts = three_messages();
        receipts.note_break();
        receipts.note_break();
        assert!(!receipts.has_delivered(1, || 0));
        assert_eq!(receipts.resume(1), [2, 3]);
        assert_eq!([1, 2].map(|group| receipts.has_delivered(group, || 56)), [true, false]);
    }
}
