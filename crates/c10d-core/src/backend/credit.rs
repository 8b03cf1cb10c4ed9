//! Flow control for messages that arrive before their receive.

/// How many bytes of messages that came before their receive a rank holds for one of `ranks` peers.
pub fn allowance(ranks: usize) -> usize {
    const EACH: usize = 64 << 20;
    const ALL: usize = 1 << 30;
    EACH.min(ALL / ranks)
}
