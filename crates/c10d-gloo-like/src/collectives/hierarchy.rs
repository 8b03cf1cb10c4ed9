//! What the hierarchical algorithms share: a board inside each host, and leaders between hosts.
//!
//! Each window of a call passes through three phases: at the board, among one leader for each host,
//! and at the board again. So a host's link carries what one rank of a group of H would send. A
//! reduction folds within each host in rank order, and then across hosts.
//!
//! The ranks of a host take turns to lead, so all of them work the network. A round is one window
//! for each leader. While earlier rounds cross the network, the board serves later ones:
//!
//! ```text
//!   board     before 0 | before 1 | before 2 | after 0 | before 3 | after 1 | ...
//!   network            | between 0 ......... |
//!                                 | between 1 .................. |
//! ```

use std::collections::VecDeque;
use std::pin::{Pin, pin};
use std::task::Poll;

use c10d_core::failure::Fault;
use c10d_sys::crew::Crew;

use super::buffers::Scratch;
use super::hosts::Hosts;
use super::lane::poll;
use super::{Board, Lane, Outcome};
use crate::select::Choices;

/// One call's view of a group that spans several hosts.
pub(super) struct Hierarchy<'a> {
    lane: Lane<'a>,
    pub(super) hosts: &'a Hosts,
    host: Host<'a>,
}

/// This rank's host, in one window's phase at the board.
pub(super) struct Host<'a> {
    /// `None` if this rank is alone here.
    pub(super) board: Option<&'a mut dyn Board>,
    pub(super) choices: &'a Choices,
    pub(super) crew: &'a Crew,
    /// The seat of the window's leader.
    pub(super) leader: usize,
}

/// The ranks that carry one window between the hosts.
#[derive(Clone, Copy)]
pub(super) struct Leaders<'a> {
    pub(super) lane: Lane<'a>,
    pub(super) choices: &'a Choices,
}

/// What happens to each window. Its leader's staged bytes pass from phase to phase; other ranks'
/// hold nothing when a phase begins.
pub(super) struct Phases<Before, Between, After> {
    /// How many bytes a window stages.
    pub(super) staging: usize,
    pub(super) before: Before,
    /// Only the window's leader runs this.
    pub(super) between: Between,
    pub(super) after: After,
}

/// A round whose first phase is done.
struct Round<'s, W, F> {
    /// By the seat of their leaders. This rank's own is missing while it is crossing.
    windows: Vec<Option<W>>,
    own: Own<'s, F>,
}

/// Where the scratch memory of a round's lane is.
enum Own<'s, F> {
    Crossing(Pin<Box<F>>),
    Here(Scratch<'s>),
}

impl<'s, W, F: Future<Output = Result<(W, Scratch<'s>), Fault>>> Round<'s, W, F> {
    /// Takes the window that this rank leads from `seat` as far as it can go now.
    fn advance(&mut self, seat: usize) -> Outcome {
        if let Own::Crossing(crossing) = &mut self.own
            && let Poll::Ready(crossed) = poll(crossing.as_mut())
        {
            let (window, scratch) = crossed?;
            self.windows[seat] = Some(window);
            self.own = Own::Here(scratch);
        }
        Ok(())
    }
}

impl<'a> Hierarchy<'a> {
    pub(super) fn new<'b: 'a>(
        lane: Lane<'a>,
        board: Option<&'a mut (dyn Board + 'b)>,
        hosts: &'a Hosts,
        choices: &'a Choices,
        crew: &'a Crew,
    ) -> Self {
        let board = board.map(|board| board as &mut dyn Board);
        Self { lane, hosts, host: Host { board, choices, crew, leader: 0 } }
    }

    pub(super) fn rank(&self) -> usize {
        self.lane.rank()
    }

    /// Takes all `windows` through their phases.
    pub(super) fn overlap<W>(
        self,
        mut scratch: Scratch<'_>,
        windows: impl ExactSizeIterator<Item = W>,
        Phases { staging, before, between, after }: Phases<
            impl Fn(&mut Host<'_>, &mut W, &mut [u8]) -> Outcome,
            impl AsyncFn(Leaders<'_>, &mut W, &mut [u8], Scratch<'_>) -> Outcome,
            impl Fn(&mut Host<'_>, &mut W, &mut [u8]) -> Outcome,
        >,
    ) -> Outcome {
        let Self { lane, hosts, mut host } = self;
        let seat = hosts.seat_of(lane.rank());
        let choices = host.choices;
        let leaders = |index| Leaders { lane: lane.for_window(index).among(hosts, seat), choices };
        if windows.len() == 1 || scratch.lanes() == 1 {
            let staged = scratch.take(staging);
            for mut window in windows {
                before(&mut host, &mut window, staged)?;
                if seat == host.leader {
                    lane.drive(pin!(between(leaders(0), &mut window, staged, scratch.rest())))?;
                }
                after(&mut host, &mut window, staged)?;
            }
            return Ok(());
        }

        let cross = |index: usize, mut window: W, mut scratch| {
            let (leaders, between) = (leaders(index), &between);
            Box::pin(async move {
                let mut rest = Scratch::rest(&mut scratch);
                between(leaders, &mut window, rest.take(staging), rest).await?;
                Ok((window, scratch))
            })
        };
        let mut free: Vec<_> = scratch.divide().collect();
        // For the windows that others lead.
        let spare = free.remove(0).take(staging);
        let mut windows = windows.enumerate();
        let mut rounds = VecDeque::new();
        loop {
            if windows.len() > 0
                && let Some(mut scratch) = free.pop()
            {
                let mut round = Vec::new();
                let mut own = None;
                for (leader, (index, mut window)) in (0..hosts.smallest()).zip(&mut windows) {
                    host.leader = leader;
                    if leader == seat {
                        before(&mut host, &mut window, scratch.rest().take(staging))?;
                        own = Some((index, window));
                        round.push(None);
                    } else {
                        before(&mut host, &mut window, spare)?;
                        round.push(Some(window));
                    }
                }
                let own = match own {
                    Some((index, window)) => Own::Crossing(cross(index, window, scratch)),
                    None => Own::Here(scratch),
                };
                rounds.push_back(Round { windows: round, own });
                rounds.iter_mut().try_for_each(|round| round.advance(seat))?;
                lane.network().progress();
                continue;
            }
            // A rank goes to the board only with its window of the oldest round across. So no rank
            // waits there while the oldest round of any other needs it.
            match rounds.pop_front() {
                None => return Ok(()),
                Some(Round { windows, own: Own::Here(mut scratch) }) => {
                    for (leader, mut window) in windows.into_iter().flatten().enumerate() {
                        host.leader = leader;
                        let mut own = scratch.rest();
                        let staged = if leader == seat { own.take(staging) } else { &mut *spare };
                        after(&mut host, &mut window, staged)?;
                    }
                    free.push(scratch);
                }
                Some(crossing) => {
                    rounds.push_front(crossing);
                    lane.network().wait()?;
                    rounds.iter_mut().try_for_each(|round| round.advance(seat))?;
                }
            }
        }
    }
}
