//! Which algorithm runs when. Every rank of a group makes the same choice from the same facts.
//!
//! The limits in the tables weigh the cost of a step against the bytes that can move in the same
//! time: about 16 KiB through shared memory and 64 KiB through TCP. These figures come from the
//! sizes at which the algorithms' times cross, on 2 to 8 ranks. Between hosts a step costs far more,
//! so there the fewest steps win. No limit depends on a measurement, since the bits of a reduction
//! depend on the algorithm.

use std::fmt;
use std::ops::RangeInclusive;

use c10d_core::size::{format_size, parse_size};
use c10d_core::{Error, Result};

/// A collective with its uneven, in-place and out-of-place forms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Barrier,
    Broadcast,
    AllReduce,
    Reduce,
    AllGather,
    ReduceScatter,
    Gather,
    Scatter,
    AllToAll,
}

impl Kind {
    pub(crate) const ALL: [Self; 9] = [
        Self::Barrier,
        Self::Broadcast,
        Self::AllReduce,
        Self::Reduce,
        Self::AllGather,
        Self::ReduceScatter,
        Self::Gather,
        Self::Scatter,
        Self::AllToAll,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::Broadcast => "broadcast",
            Self::AllReduce => "all_reduce",
            Self::Reduce => "reduce",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::AllToAll => "all_to_all",
        }
    }
}

/// How a group's ranks can reach each other, and what an algorithm needs of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// All share memory.
    Board,
    /// Some share memory, and the rest needs messages.
    Hierarchy,
    /// By messages alone, which is always possible.
    Messages,
}

impl Reach {
    /// That of `ranks` which fall into this many sets that share memory.
    pub(crate) fn of(hosts: usize, ranks: usize) -> Self {
        match hosts {
            1 => Self::Board,
            _ if hosts < ranks => Self::Hierarchy,
            _ => Self::Messages,
        }
    }

    /// Whether a group with this reach can run an algorithm with that `need`.
    #[inline(always)]
    pub(crate) fn allows(self, need: Self) -> bool {
        need == self || need == Self::Messages
    }
}

/// The facts that a choice rests on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Case {
    pub(crate) ranks: usize,
    /// The length of the full buffer.
    pub(crate) bytes: usize,
}

impl Case {
    #[inline]
    pub(crate) fn new(ranks: usize, bytes: usize) -> Self {
        Self { ranks, bytes }
    }

    /// The case of a call of `bytes`, of which this is a part.
    pub(crate) fn within(self, bytes: usize) -> Self {
        Self { bytes: self.bytes.max(bytes), ..self }
    }
}

/// Up to how many bytes an algorithm is preferred, if at all.
pub(crate) type Limit = fn(&Case) -> Option<usize>;

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const ALWAYS: Option<usize> = Some(usize::MAX);

/// Up to this many ranks, a connection to each costs less than the steps that it saves.
pub(crate) const FEW: usize = 32;

/// The longest block that a rank sends to all of [`FEW`] others at once. Many flows that share a
/// link for longer get small packets, and overrun its queue.
pub(crate) const BRIEF: usize = 32 * KIB;

/// The limit of a direct algorithm.
pub(crate) fn few_ranks(&Case { ranks, .. }: &Case) -> Option<usize> {
    match ranks {
        ..=8 => ALWAYS,
        9..=FEW => Some(ranks * BRIEF),
        _ => None,
    }
}

/// The limit of an algorithm on lent buffers, which is preferred only above some `bytes`. Up to there,
/// staging is as fast: its copies stay in the cache, and it takes fewer steps.
#[inline(always)]
pub(crate) fn above(bytes: usize, case: &Case) -> Option<usize> {
    if case.bytes > bytes { ALWAYS } else { None }
}

/// What the choice needs to know of a row in a collective's table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub(crate) name: &'static str,
    pub(crate) ordered: bool,
    pub(crate) limit: Limit,
}

/// An item of `C10D_ALGORITHM`.
#[derive(Clone, Debug)]
struct Forced {
    name: &'static str,
    /// The lengths of the full buffer for which it holds.
    sizes: RangeInclusive<usize>,
}

const ALL_SIZES: RangeInclusive<usize> = 0..=usize::MAX;

/// Reads a range such as `4K-1M`, of which either end may be left out.
fn parse_range(text: &str) -> Option<RangeInclusive<usize>> {
    let end = |text: &str, open| if text.trim().is_empty() { Ok(open) } else { parse_size(text) };
    let (from, to) = text.split_once('-')?;
    Some(end(from, 0).ok()?..=end(to, usize::MAX).ok()?).filter(|range| !range.is_empty())
}

/// The user's settings that decide which steps a call takes, and so must be the same on all ranks.
/// It prints as the environment variables that set it.
#[derive(Clone, Debug)]
pub(crate) struct Choices {
    /// For each kind. Of those that cover a size, the last counts.
    forced: [Vec<Forced>; Kind::ALL.len()],
    reproducible: bool,
    pub(crate) threads: usize,
}

impl Choices {
    /// Reads a list such as `all_reduce=ring:1M-,broadcast=tree`, whose names are among `candidates`.
    pub(crate) fn parse(
        list: &str,
        reproducible: bool,
        threads: usize,
        candidates: impl Fn(Kind) -> Vec<Candidate>,
    ) -> Result<Self> {
        let mut choices = Self { forced: Default::default(), reproducible, threads };
        let wrong =
            |problem: String| Error::config(format!("C10D_ALGORITHM is {list:?}, but {problem}"));
        let is_name =
            |known: &str, typed: &str| known.eq_ignore_ascii_case(&typed.trim().replace('-', "_"));
        for item in list.split([',', ';']).map(str::trim).filter(|item| !item.is_empty()) {
            let Some((kind, name)) = item.split_once('=') else {
                return Err(wrong("each item must look like all_reduce=ring".into()));
            };
            let Some(kind) = Kind::ALL.into_iter().find(|known| is_name(known.name(), kind)) else {
                let known = Kind::ALL.map(Kind::name).join(", ");
                return Err(wrong(format!("the collectives are {known}")));
            };
            let (name, sizes) = match name.split_once(':') {
                Some((name, range)) => (name, parse_range(range)),
                None => (name, Some(ALL_SIZES)),
            };
            let Some(sizes) = sizes else {
                return Err(wrong("a range of sizes must look like 4K-1M, -4K or 1M-".into()));
            };
            let allowed =
                candidates(kind).into_iter().filter(|candidate| choices.allows(candidate));
            let known: Vec<_> = allowed.map(|candidate| candidate.name).collect();
            let Some(&name) = known.iter().find(|known| is_name(known, name)) else {
                let condition = if reproducible { "with C10D_REPRODUCIBLE " } else { "" };
                let known = known.join(", ");
                return Err(wrong(format!(
                    "{condition}the algorithms of {} are {known}",
                    kind.name()
                )));
            };
            let forced = &mut choices.forced[kind as usize];
            forced.retain(|earlier| {
                !(sizes.contains(earlier.sizes.start()) && sizes.contains(earlier.sizes.end()))
            });
            forced.push(Forced { name, sizes });
        }
        Ok(choices)
    }

    /// Whether the user has named the algorithm for a buffer of this length.
    #[cfg(feature = "shm")]
    #[inline(always)]
    pub(crate) fn is_forced(&self, kind: Kind, bytes: usize) -> bool {
        self.forced[kind as usize].iter().any(|forced| forced.sizes.contains(&bytes))
    }

    pub(crate) fn is_reproducible(&self) -> bool {
        self.reproducible
    }

    #[inline(always)]
    fn allows(&self, candidate: &Candidate) -> bool {
        candidate.ordered || !self.reproducible
    }

    /// Picks one of the `rows` that a group can run: the one that the user forced, or else the
    /// first whose limit covers the buffer, or else the last.
    #[inline(always)]
    pub(crate) fn pick<R>(
        &self,
        kind: Kind,
        case: &Case,
        rows: impl Iterator<Item = (Candidate, R)> + Clone,
    ) -> R {
        let mut forced = self.forced[kind as usize].iter();
        if let Some(Forced { name, .. }) = forced.rfind(|it| it.sizes.contains(&case.bytes))
            && let Some((_, forced)) = rows.clone().find(|(candidate, _)| candidate.name == *name)
        {
            return forced;
        }
        let mut last = None;
        for (candidate, row) in rows.filter(|(candidate, _)| self.allows(candidate)) {
            if (candidate.limit)(case).is_some_and(|limit| case.bytes <= limit) {
                return row;
            }
            last = Some(row);
        }
        last.expect("every collective has an ordered algorithm at the board and over messages")
    }
}

impl fmt::Display for Choices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut items = Vec::new();
        for (kind, forced) in Kind::ALL.into_iter().zip(&self.forced) {
            for Forced { name, sizes } in forced {
                let range = match (*sizes.start(), *sizes.end()) {
                    (0, usize::MAX) => String::new(),
                    (from, usize::MAX) => format!(":{}-", format_size(from)),
                    (from, to) => format!(":{}-{}", format_size(from), format_size(to)),
                };
                items.push(format!("{}={name}{range}", kind.name()));
            }
        }
        let (items, reproducible) = (items.join(","), u8::from(self.reproducible));
        let threads = self.threads;
        write!(f, "C10D_ALGORITHM={items} C10D_REPRODUCIBLE={reproducible} C10D_THREADS={threads}")
    }
}
