//! An engine that is fed bytes which no well-behaved peer would send.

use c10d_core::call::{Channel, HostPayload, Payload, Stamp};
use mio::Poll;

use super::engine::Engine;
use super::frame::MatchKey;
use super::request::Transfer;
use crate::links::Loopback;

/// Delivers `bytes` from a peer to an engine that has receives posted and a send under way.
/// Returns how many requests have ended.
pub(crate) fn feed(bytes: &[u8]) -> usize {
    let registry = Poll::new().and_then(|poll| poll.registry().try_clone());
    // A large job, so that the peer has little credit.
    let mut engine = Engine::new(0, 4096, registry.expect("descriptors are free"));
    engine.open_group(0);
    let payloads: [HostPayload<'_>; _] =
        [Payload::Recv(&mut []), Payload::RecvUpTo(&mut []), Payload::Send(&[0; 1 << 19])];
    for (tag, payload) in payloads.into_iter().enumerate() {
        let key = MatchKey { group: 0, channel: Channel::User, tag: tag as u32 };
        let transfer = Transfer { peer: Some(1), key, stamp: Stamp::default(), unit: 1, payload };
        engine.start(transfer, false);
    }
    let input = bytes.iter().copied().take(128 << 10).collect();
    engine.install(1, Box::new(Loopback(input)));
    for _ in 0..16 {
        engine.sweep(|_| true);
    }
    engine.close_group(0, &[]);
    engine.ledger.requests.iter().filter(|(_, request)| request.ending.is_some()).count()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::frame::{CHUNK, Envelope, Frame};
    use super::*;

    fn frame() -> impl Strategy<Value = Frame> {
        let len = prop_oneof![4 => 0..40usize, 1 => 0..isize::MAX as usize];
        let channel = prop::sample::select(
            &[Channel::Collective, Channel::Setup, Channel::User, Channel::Object][..],
        );
        (0..10usize, 0..2u64, channel, 0..3u32, len, 0..5u64).prop_map(
            |(kind, group, channel, tag, len, id)| {
                let envelope = Envelope {
                    key: MatchKey { group, channel, tag },
                    stamp: Stamp::default(),
                    len,
                };
                use Frame::*;
                [
                    Eager(envelope, id),
                    Offer(envelope, id),
                    Accept(id),
                    Data(id),
                    Credit(len),
                    Probe(group),
                    Closed(group),
                    Resume { frames: id, credit: len },
                    Nudge,
                    Finished,
                ][kind]
            },
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_header_decodes_to_what_was_encoded(frame in frame(), chunk in 40..=CHUNK, is_bare: bool) {
            let chunk = if is_bare && !matches!(frame, Frame::Eager(..)) { 0 } else { chunk };
            let carries_bytes = matches!(frame, Frame::Eager(..) | Frame::Data(_));
            prop_assert_eq!(Frame::decode(&frame.encode(chunk)).ok(), (carries_bytes || chunk == 0).then_some((frame, chunk)));
        }

        #[test]
        fn a_whole_message_has_a_brief_header(frame in frame(), len in 0..=CHUNK, call: u64) {
            if let Frame::Eager(envelope, id) = frame {
                let envelope = Envelope { len, stamp: Stamp([call, 0, 0]), ..envelope };
                let sent = [&Frame::Eager(envelope, id).encode(len)[..], &[0xff; 40]].concat();
                let header = Frame::header(&sent).unwrap();
                prop_assert_eq!(header.len(), 24);
                prop_assert_eq!(Frame::decode(header).unwrap(), (Frame::Eager(envelope, 0), len));
            }
        }

        /// Whatever came before, an unknown frame ends the link, and with it all three requests.
        #[test]
        fn frames_in_any_order_end_in_an_error_and_never_a_panic(frames in prop::collection::vec((frame(), prop_oneof![Just(0), 0..40usize]), 0..12)) {
            let stream: Vec<u8> = frames.iter().flat_map(|&(frame, chunk)| [&frame.encode(chunk)[..], &vec![0; chunk]].concat()).collect();
            prop_assert_eq!(feed(&[stream, vec![0xff; 56]].concat()), 3);
        }
    }

    #[test]
    fn a_claim_beyond_the_credit_is_refused_before_memory_is_reserved() {
        let envelope = Envelope {
            key: MatchKey { group: 0, channel: Channel::Object, tag: 0 },
            stamp: Stamp::default(),
            len: 1 << 50,
        };
        assert_eq!(feed(&Frame::Eager(envelope, 1).encode(0)), 3);
        assert_eq!(feed(&Frame::Offer(envelope, 1).encode(0)), 0);
    }
}
