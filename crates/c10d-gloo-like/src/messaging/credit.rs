//! How much a peer may send before its receives are posted.
//!
//! Every peer starts with an equal allowance, which in a large job is too little to fill a link. A
//! collective uses only a few peers, so those that run short get more, out of a [`Reserve`].

use std::mem;

/// What a peer's allowance may grow to: all lanes' messages, and those whose credit is on its way.
const GROWN: usize = 16 << 20;

/// What a message costs its receiver to hold.
pub(super) fn charge(len: usize) -> usize {
    len.saturating_add(256)
}

/// The credit that a rank has yet to give to any peer.
#[derive(Debug)]
pub(super) struct Reserve(usize);

impl Default for Reserve {
    fn default() -> Self {
        Self(32 * GROWN)
    }
}

/// The receiver's account of one peer's credit.
#[derive(Debug)]
pub(super) struct Account {
    allowance: usize,
    /// The part of `allowance` that the peer has spent and has not been granted again.
    used: usize,
    /// The part of `used` that is free again, and will be granted in the next batch.
    freed: usize,
}

impl Account {
    pub(super) fn new(allowance: usize) -> Self {
        Self { allowance, used: 0, freed: 0 }
    }

    /// Charges for a message, unless the peer has too little credit for it.
    #[inline]
    pub(super) fn spend(&mut self, len: usize) -> bool {
        let is_covered = charge(len) <= self.allowance - self.used;
        if is_covered {
            self.used += charge(len);
        }
        is_covered
    }

    /// Notes that a message takes no more room. Returns the credit to grant, once a batch is due.
    #[inline]
    pub(super) fn free(&mut self, len: usize) -> Option<usize> {
        self.freed += charge(len);
        (self.freed >= self.allowance / 8).then(|| {
            self.used -= self.freed;
            mem::take(&mut self.freed)
        })
    }

    /// Notes that the peer had to offer a message. Returns the further credit to grant, if any.
    pub(super) fn grow(&mut self, len: usize, reserve: &mut Reserve) -> Option<usize> {
        let wanted = charge(len).max(self.allowance).saturating_mul(2).min(GROWN);
        let more = wanted.saturating_sub(self.allowance).min(reserve.0);
        reserve.0 -= more;
        self.allowance += more;
        (more > 0).then_some(more)
    }

    /// All the credit that the peer has, if it is granted what is free.
    pub(super) fn settle(&mut self) -> usize {
        self.used -= mem::take(&mut self.freed);
        self.allowance - self.used
    }
}

#[cfg(test)]
mod tests {
    use c10d_core::backend::allowance;

    use super::*;

    const SEGMENT: usize = 256 << 10;

    #[test]
    fn a_neighbour_in_a_large_job_soon_has_credit_for_a_full_link() {
        let mut account = Account::new(allowance(10_000));
        let mut reserve = Reserve::default();
        let mut offers = 0;
        for _ in 0..32 {
            if !account.spend(SEGMENT) {
                account.grow(SEGMENT, &mut reserve).unwrap();
                offers += 1;
            }
        }
        assert_eq!(offers, 5);
    }

    #[test]
    fn all_peers_together_get_no_more_than_the_reserve() {
        let mut reserve = Reserve::default();
        let grants = (0..10_000).filter_map(|_| Account::new(1).grow(usize::MAX, &mut reserve));
        assert_eq!(grants.sum::<usize>(), 512 << 20);
    }
}
