//! An algorithm as a value, and the table in which a collective lists its own.

use c10d_core::failure::Fault;
use c10d_sys::crew::Crew;
use smallbox::SmallBox;

use super::buffers::{Scratch, Sizes};
use super::cost::{Cost, Shape};
use super::hierarchy::{Hierarchy, Host, Leaders};
use super::{Board, Lane, Mover, Outcome};
use crate::select::{Candidate, Case, Choices, Kind, Limit, Reach};

/// A collective: what its algorithms are given, and which there are.
pub(super) trait Table: Sized + 'static {
    const KIND: Kind;
    /// In order of preference; see [`Choices::pick`]. One of them must be ordered, and need only
    /// messages.
    const ROWS: &[Row<Self>];

    /// How many buffers of the full length a rank passes through its cache.
    const BUFFERS: usize = 1;

    type Args<'a>;

    /// The facts that the rows' limits depend on. They must be the same on all `ranks`.
    fn case(args: &Self::Args<'_>, ranks: usize) -> Case;

    /// The rows that can take these arguments.
    fn rows(_: &Self::Args<'_>) -> &'static [Row<Self>] {
        Self::ROWS
    }
}

/// An algorithm, and up to how many bytes it is preferred to the rows after it.
pub(super) type Row<T> = (Algorithm<T>, Limit);

pub(super) struct Algorithm<T: Table> {
    /// What `C10D_ALGORITHM` calls it.
    pub(super) name: &'static str,
    /// Whether the algorithm is allowed with `C10D_REPRODUCIBLE`: it can fold in rank order, or
    /// folds nothing.
    pub(super) ordered: bool,
    /// The most bytes of scratch memory that the algorithm takes in one lane. It is lent no more.
    pub(super) scratch: fn(Sizes) -> usize,
    pub(super) cost: fn(Shape) -> Cost,
    pub(super) run: Run<T>,
}

/// An algorithm's code. The variant is its [`Reach`], and decides what the code is given.
pub(super) enum Run<T: Table> {
    Board(fn(&mut dyn Board, Mover<'_>, T::Args<'_>) -> Outcome),
    /// At the board too, on buffers that the ranks [lend](Board::lend) each other. If they cannot, it
    /// returns `false`, and the choice is made again among the other rows.
    Lending(fn(&mut dyn Board, Mover<'_>, &mut T::Args<'_>) -> Result<bool, Fault>),
    Hierarchy(fn(Hierarchy<'_>, T::Args<'_>, Scratch<'_>) -> Outcome),
    Messages(for<'a> fn(Lane<'a>, T::Args<'a>, Scratch<'a>) -> Steps<'a>),
}

/// An algorithm over messages, ready to be polled. It has room inside for all but the reductions
/// by `bruck`, so that a small call need not allocate.
pub(super) type Steps<'a> = SmallBox<dyn Future<Output = Outcome> + 'a, [usize; 384]>;

/// Makes [`Run::Messages`] of an `async fn(Lane, Args, Scratch)`.
macro_rules! by_messages {
    ($run:expr) => {
        $crate::collectives::table::Run::Messages(|lane, args, scratch| {
            smallbox::smallbox!($run(lane, args, scratch))
        })
    };
}
pub(super) use by_messages;

impl<T: Table> Algorithm<T> {
    #[inline(always)]
    pub(super) fn reach(&self) -> Reach {
        match self.run {
            Run::Board(_) | Run::Lending(_) => Reach::Board,
            Run::Hierarchy(_) => Reach::Hierarchy,
            Run::Messages(_) => Reach::Messages,
        }
    }

    #[inline(always)]
    pub(super) fn candidate(&self, limit: Limit) -> Candidate {
        Candidate { name: self.name, ordered: self.ordered, limit }
    }
}

pub(super) fn mover<T: Table>(crew: &Crew, case: Case) -> Mover<'_> {
    Mover::new(crew, case.bytes.saturating_mul(T::BUFFERS))
}

/// Picks among the rows for which `usable` returns `Some`, and returns that value for the winner.
#[inline(always)]
pub(super) fn pick<T: Table, R>(
    choices: &Choices,
    args: &T::Args<'_>,
    case: Case,
    usable: impl Fn(&'static Algorithm<T>) -> Option<R> + Copy,
) -> R {
    let rows = T::rows(args).iter().filter_map(move |(algorithm, limit)| {
        Some((algorithm.candidate(*limit), usable(algorithm)?))
    });
    choices.pick(T::KIND, &case, rows)
}

/// Runs a collective among the leaders of the hosts. The algorithm is the one for the `call`'s
/// length, or for that of `args` if they are longer.
pub(super) fn among_leaders<'a, T: Table>(
    Leaders { lane, choices }: Leaders<'a>,
    call: usize,
    args: T::Args<'a>,
    scratch: Scratch<'a>,
) -> Steps<'a> {
    let case = T::case(&args, lane.size()).within(call);
    let run = pick::<T, _>(choices, &args, case, |algorithm| match algorithm.run {
        Run::Messages(run) => Some(run),
        Run::Board(_) | Run::Lending(_) | Run::Hierarchy(_) => None,
    });
    run(lane, args, scratch)
}

/// Runs a collective among the ranks of this host, where this rank must not be alone.
pub(super) fn within_host<T: Table>(host: &mut Host<'_>, args: T::Args<'_>) -> Outcome {
    let board = host.board.as_deref_mut().expect("a rank with neighbours has a board");
    let case = T::case(&args, board.seats());
    let run = pick::<T, _>(host.choices, &args, case, |algorithm| match algorithm.run {
        Run::Board(run) => Some(run),
        Run::Lending(_) | Run::Hierarchy(_) | Run::Messages(_) => None,
    });
    run(board, mover::<T>(host.crew, case), args)
}

/// The scratch memory that [`among_leaders`] may need.
pub(super) fn most_scratch<T: Table>(sizes: Sizes) -> usize {
    let flat = T::ROWS.iter().filter(|(algorithm, _)| algorithm.reach() == Reach::Messages);
    flat.map(|(algorithm, _)| (algorithm.scratch)(sizes)).max().unwrap_or(0)
}
