//! Which algorithm runs when. Every rank of a group makes the same choice from the same facts.

use std::fmt;

use c10d_core::{Error, Result};
use c10d_kernels::Reducer;
use serde::{Deserialize, Serialize};

use self::Algorithm::*;

macro_rules! named {
    ($(#[$doc:meta])* $type:ident: $($variant:ident $name:literal),*) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub(crate) enum $type {
            $($variant),*
        }

        impl $type {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];

            pub(crate) fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name),*
                }
            }
        }
    };
}

named! {
    /// A collective with its uneven, in-place and out-of-place forms.
    Kind: Barrier "barrier", Broadcast "broadcast", AllReduce "all_reduce", Reduce "reduce", AllGather "all_gather",
    ReduceScatter "reduce_scatter", Gather "gather", Scatter "scatter", AllToAll "all_to_all"
}

named! {
    Algorithm: Dissemination "dissemination", Tree "tree", Chain "chain", Doubling "doubling", Bruck "bruck", Ring "ring",
    Direct "direct", Pairwise "pairwise", Shared "shared", OneShot "one_shot", TwoShot "two_shot", Hierarchical "hierarchical"
}

/// How a group's ranks can reach each other, and what an algorithm needs of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reach {
    /// All share memory.
    Board,
    /// Some do.
    Mixed,
    /// By messages, which is always possible.
    Flat,
}

impl Algorithm {
    pub(super) fn reach(self) -> Reach {
        match self {
            Shared | OneShot | TwoShot => Reach::Board,
            Hierarchical => Reach::Mixed,
            _ => Reach::Flat,
        }
    }

    /// Whether it can fold in rank order.
    fn is_reproducible(self) -> bool {
        matches!(self, Shared | OneShot | TwoShot | Direct | Chain)
    }
}

/// The facts that a choice rests on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub(super) kind: Kind,
    pub(super) ranks: usize,
    /// The full buffer; `None` for an uneven all-to-all, where ranks know only their own share.
    pub(super) bytes: Option<usize>,
    /// Whether the elements would have to be widened to be folded more than once.
    pub(super) narrow: bool,
}

impl Case {
    #[inline]
    pub(super) fn new(kind: Kind, ranks: usize, bytes: usize, reducer: Option<Reducer>) -> Self {
        let narrow = reducer.is_some_and(|reducer| reducer.widened().is_some());
        Self { kind, ranks, bytes: Some(bytes), narrow }
    }
}

const KIB: usize = 1 << 10;
const ALWAYS: Option<usize> = Some(usize::MAX);

/// Up to how many bytes an algorithm is preferred, if at all.
type Limit = fn(&Case) -> Option<usize>;

/// With few ranks a connection to each is cheap. It is worth more of them to avoid widening.
fn few(case: &Case) -> Option<usize> {
    ALWAYS.filter(|_| case.ranks <= if case.narrow { 32 } else { 8 })
}

/// Over two halves, doubling saves L = log₂ P steps and sends (L − 2 + 2/P) N bytes more. A pair
/// sends no more, but folds twice as much.
fn doubling(&Case { ranks, .. }: &Case) -> Option<usize> {
    let steps = ranks.next_power_of_two().ilog2() as usize;
    Some(if ranks <= 2 { 512 * KIB } else { 64 * KIB * steps * ranks / ((steps - 2) * ranks + 2) })
}

/// The first row that a group can run, and whose limit covers the buffer, wins; failing that, the
/// last that it can run.
///
/// The limits weigh a step against the bytes that can move in the same time: about 16 KiB
/// through shared memory and 64 KiB through TCP, from where the algorithms cross at 2 to 8 ranks.
#[rustfmt::skip]
fn table(kind: Kind) -> &'static [(Algorithm, Limit)] {
    match kind {
        Kind::Barrier => &[
            (Shared,        |_| ALWAYS),
            (Hierarchical,  |_| ALWAYS),
            (Dissemination, |_| ALWAYS),
        ],
        Kind::Broadcast => &[
            (Shared,        |_| ALWAYS),
            (Hierarchical,  |_| ALWAYS),
            (Tree,          |case| Some(case.ranks * 256 * KIB)),
            (Chain,         |_| ALWAYS),
        ],
        Kind::AllReduce => &[
            (OneShot,       |case| Some(32 * KIB / case.ranks)),
            (TwoShot,       |_| ALWAYS),
            (Hierarchical,  |_| ALWAYS),
            (Doubling,      doubling),
            (Direct,        few),
            (Bruck,         |case| Some(case.ranks * 64 * KIB)),
            (Ring,          |_| ALWAYS),
        ],
        Kind::Reduce => &[
            (OneShot,       |case| if case.ranks <= 3 { ALWAYS } else { Some(32 * KIB / case.ranks) }),
            (TwoShot,       |_| ALWAYS),
            (Hierarchical,  |_| ALWAYS),
            (Tree,          |case| Some(case.ranks * 256 * KIB)),
            (Chain,         |_| ALWAYS),
        ],
        Kind::AllGather => &[
            (Shared,        |_| ALWAYS),
            (Hierarchical,  |_| ALWAYS),
            (Bruck,         |case| Some(case.ranks * 64 * KIB)),
            (Ring,          |_| ALWAYS),
            (Direct,        |_| None),
        ],
        Kind::ReduceScatter => &[
            (Shared,        |_| ALWAYS),
            (Hierarchical,  |_| ALWAYS),
            (Direct,        few),
            (Bruck,         |case| Some(case.ranks * 64 * KIB)),
            (Ring,          |_| ALWAYS),
        ],
        Kind::Gather => &[
            (Shared,        |_| ALWAYS),
            (Tree,          |case| Some(case.ranks * 4 * KIB)),
            (Direct,        |_| ALWAYS),
        ],
        Kind::Scatter => &[
            (Shared,        |_| ALWAYS),
            (Tree,          |case| Some(case.ranks * 4 * KIB)),
            (Direct,        |_| ALWAYS),
        ],
        Kind::AllToAll => &[
            (Shared,        |_| ALWAYS),
            (Bruck,         |case| (case.ranks >= 8).then_some(case.ranks * KIB)),
            (Pairwise,      |_| ALWAYS),
        ],
    }
}

impl Kind {
    pub(super) fn algorithms(self) -> impl Iterator<Item = Algorithm> {
        table(self).iter().map(|&(algorithm, _)| algorithm)
    }

    pub(super) fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }
}

/// The user's say in the choice.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choices {
    forced: [Option<Algorithm>; Kind::ALL.len()],
    pub(super) reproducible: bool,
}

impl Choices {
    /// Reads a list such as `all_reduce=ring,broadcast=tree`.
    pub fn new(list: &str, reproducible: bool) -> Result<Self> {
        let mut choices = Self { reproducible, ..Self::default() };
        let wrong =
            |problem: String| Error::config(format!("C10D_ALGORITHM is {list:?}, but {problem}"));
        for item in list.split([',', ';']).map(str::trim).filter(|item| !item.is_empty()) {
            let (kind, name) = item
                .split_once('=')
                .ok_or_else(|| wrong("each item must look like all_reduce=ring".into()))?;
            let is = |known: &str, typed: &str| {
                known.eq_ignore_ascii_case(&typed.trim().replace('-', "_"))
            };
            let Some(&kind) = Kind::ALL.iter().find(|known| is(known.name(), kind)) else {
                let known: Vec<_> = Kind::ALL.iter().map(|kind| kind.name()).collect();
                return Err(wrong(format!("the collectives are {}", known.join(", "))));
            };
            let usable = || {
                kind.algorithms().filter(|algorithm| {
                    !reproducible || !kind.reduces() || algorithm.is_reproducible()
                })
            };
            let Some(algorithm) = usable().find(|known| is(known.name(), name)) else {
                let known: Vec<_> = usable().map(Algorithm::name).collect();
                let condition = if reproducible { "with C10D_REPRODUCIBLE " } else { "" };
                return Err(wrong(format!(
                    "{condition}the algorithms of {} are {}",
                    kind.name(),
                    known.join(", ")
                )));
            };
            choices.forced[kind as usize] = Some(algorithm);
        }
        Ok(choices)
    }

    /// Lists that between them force every algorithm of every collective.
    pub fn sweep() -> Vec<String> {
        let list = |algorithm: Algorithm| {
            let kinds =
                Kind::ALL.iter().filter(|kind| kind.algorithms().any(|known| known == algorithm));
            kinds
                .map(|kind| format!("{}={}", kind.name(), algorithm.name()))
                .collect::<Vec<_>>()
                .join(",")
        };
        Algorithm::ALL.iter().copied().map(list).collect()
    }

    /// The buffer sizes at which the choice may change for a group of `ranks`.
    pub(crate) fn thresholds(ranks: usize) -> impl Iterator<Item = usize> {
        let limits = move |&kind: &Kind| {
            table(kind).iter().filter_map(move |(_, limit)| {
                limit(&Case { kind, ranks, bytes: None, narrow: false })
            })
        };
        Kind::ALL.iter().flat_map(limits).filter(|&limit| limit < usize::MAX)
    }

    /// A forced algorithm that the group cannot run gives way to the table.
    #[inline(always)]
    pub(super) fn pick(&self, case: &Case, reach: Reach) -> Algorithm {
        let ordered = self.reproducible && case.kind.reduces();
        let possible = |algorithm: &Algorithm| {
            [reach, Reach::Flat].contains(&algorithm.reach())
                && (!ordered || algorithm.is_reproducible())
                && (case.bytes.is_some() || *algorithm != Bruck)
        };
        if let Some(forced) = self.forced[case.kind as usize].filter(possible) {
            return forced;
        }
        let mut choice = None;
        for &(algorithm, limit) in
            table(case.kind).iter().filter(|(algorithm, _)| possible(algorithm))
        {
            choice = Some(algorithm);
            if limit(case).is_some_and(|limit| case.bytes.unwrap_or(0) <= limit) {
                break;
            }
        }
        choice.expect("every collective has a flat, ordered algorithm")
    }
}

impl fmt::Display for Choices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let forced = Kind::ALL
            .iter()
            .zip(self.forced)
            .filter_map(|(kind, algorithm)| Some(format!("{}={}", kind.name(), algorithm?.name())));
        write!(
            f,
            "C10D_ALGORITHM={} C10D_REPRODUCIBLE={}",
            forced.collect::<Vec<_>>().join(","),
            u8::from(self.reproducible)
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn all_reduce(ranks: usize, bytes: usize) -> Case {
        Case { kind: Kind::AllReduce, ranks, bytes: Some(bytes), narrow: false }
    }

    #[test]
    fn a_forced_algorithm_wins_where_it_can_run() {
        let choices = Choices::new(" All-Reduce = TWO_SHOT ,", false).unwrap();
        assert_eq!(choices.pick(&all_reduce(4, 8), Reach::Board), TwoShot);
        assert_eq!(choices.pick(&all_reduce(4, 8), Reach::Flat), Doubling);
    }

    #[test]
    fn reproducible_reductions_fold_in_rank_order_at_any_scale() {
        let choices = Choices::new("", true).unwrap();
        for (ranks, bytes) in [(2, 8), (1000, 8), (1000, 1 << 30)] {
            assert_eq!(choices.pick(&all_reduce(ranks, bytes), Reach::Mixed), Direct);
        }
    }

    #[test]
    fn a_wrong_list_says_what_would_be_right() {
        let message =
            |list, reproducible| Choices::new(list, reproducible).unwrap_err().to_string();
        assert!(message("ring", false).contains("all_reduce=ring"));
        assert!(message("allreduce=ring", false).contains("barrier, broadcast, all_reduce"));
        assert!(message("gather=ring", false).ends_with("shared, tree, direct"));
        assert!(message("all_reduce=ring", true).ends_with("one_shot, two_shot, direct"));
    }
}
