//! `c10d tune`: which threads and algorithms are the fastest on this machine.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::iter;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use c10d::{ProcessGroup, ReduceOp};
use c10d_core::size::{format_size, parse_size};
use c10d_sys::cpus;
use clap::Parser;

use super::measure;
use super::workload::Workload;
use crate::run;

/// The ratio of each size to the one before. A winner is chosen for half of that on either side.
const STEP: usize = 4;
/// A candidate must take at most this share of the default's time, in each of the [`ROUNDS`].
const WINNING_SHARE: f64 = 0.9;
const ROUNDS: usize = 3;

const COLLECTIVES: [&str; 9] = [
    "all_reduce",
    "broadcast",
    "reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "gather",
    "scatter",
    "barrier",
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The collectives to tune [default: all]
    #[arg(value_parser = COLLECTIVES)]
    collectives: Vec<String>,

    /// Start this many ranks. Without it, join the job of the launcher that started this process
    #[arg(short = 'n', long = "nproc-per-node", value_name = "N", value_parser = run::parse_ranks)]
    ranks: Option<usize>,

    /// The smallest size of the full buffer
    #[arg(short = 'b', long, value_name = "SIZE", default_value = "64", value_parser = parse_size)]
    minbytes: usize,

    /// The largest size, which is also the one that decides the number of threads
    #[arg(short = 'e', long, value_name = "SIZE", default_value = "16M", value_parser = parse_size)]
    maxbytes: usize,

    /// The numbers of threads to try [default: powers of two, up to a rank's share of the CPUs]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    threads: Vec<usize>,

    /// Tune for `SharedBuffer`s instead of ordinary memory
    #[arg(long)]
    shared: bool,

    /// Set for the ranks that `-n` starts.
    #[arg(long, hide = true)]
    launched: bool,
}

/// One collective at one size.
struct Trial<'a> {
    collective: &'a str,
    size: usize,
    shared: bool,
}

impl Trial<'_> {
    /// Microseconds by the method of `c10d bench`, which are the same on all ranks.
    fn time(&self, pg: &ProcessGroup) -> Result<f64> {
        let defaults = super::Args::parse_from(["bench", self.collective]);
        let args = super::Args { shared: self.shared, ..defaults };
        let mut workload = Workload::<f32>::new(pg, &args, self.size)?;
        let in_place = workload.has_form(true);
        let timing = measure::timing(pg, &mut workload, in_place, &args)?;
        ensure!(timing.wrong == 0, "{} elements of {} were wrong", timing.wrong, self.collective);
        Ok(timing.time_us)
    }

    /// The candidate that beats the `default` in every round, and by the most. Rank 0 reports it.
    fn winner<'c, C: ToString + 'c>(
        &self,
        default: &ProcessGroup,
        candidates: impl Iterator<Item = (C, &'c ProcessGroup)>,
        setting: &str,
    ) -> Result<Option<C>> {
        // Each with its worst share of the default's time so far.
        let mut left: Vec<_> = candidates.map(|(name, pg)| (name, pg, 0f64)).collect();
        let mut time = 0.0;
        for round in 0..ROUNDS {
            if round > 0 && left.is_empty() {
                break;
            }
            time = self.time(default)?;
            for (_, pg, share) in &mut left {
                *share = share.max(self.time(pg)? / time);
            }
            left.retain(|&(_, _, share)| share <= WINNING_SHARE);
        }
        let winner = left.into_iter().min_by(|a, b| a.2.total_cmp(&b.2));
        if default.rank() == 0 {
            let verdict = winner.as_ref().map_or(format!("the default {setting} stays"), |it| {
                format!("{setting} {} is {:.2} times as fast", it.0.to_string(), it.2.recip())
            });
            eprintln!(
                "{:>14} {:>6} {time:>10.2} us  {verdict}",
                self.collective,
                format_size(self.size)
            );
        }
        Ok(winner.map(|(name, ..)| name))
    }
}

fn init(threads: usize, algorithm: &str) -> c10d::Result<ProcessGroup> {
    c10d::builder().backend("gloo").threads(threads).algorithm(algorithm).init()
}

/// The fewest CPUs that any rank has to itself.
fn cpus_per_rank(pg: &ProcessGroup) -> Result<usize> {
    let cpus = cpus::allowed()?;
    let host_of = |rank: usize| pg.topology().ranks()[rank].host;
    let all = pg.all_gather_object(&cpus)?.into_iter().enumerate();
    let here: Vec<_> = all.filter(|&(rank, _)| host_of(rank) == host_of(pg.rank())).collect();
    let sharing = here.iter().filter(|(_, theirs)| theirs.contains(&cpus[0])).count();
    let by_quota = cpus::quota().map_or(usize::MAX, |quota| quota / here.len());
    let mut share = [(cpus.len() / sharing).min(by_quota).clamp(1, 64) as u64];
    pg.all_reduce(&mut share, ReduceOp::Min)?;
    Ok(share[0] as usize)
}

/// Into how many sets that share memory the ranks fall.
fn boards(pg: &ProcessGroup) -> Result<usize> {
    let has_lower_neighbour = (0..pg.rank()).any(|rank| pg.transport_to(rank) != "TCP");
    let mut count = [u64::from(!has_lower_neighbour)];
    pg.all_reduce(&mut count, ReduceOp::Sum)?;
    Ok(count[0] as usize)
}

fn tune_threads(args: &Args, collective: &str) -> Result<usize> {
    let default = init(1, "")?;
    let most = cpus_per_rank(&default)?;
    let mut counts = args.threads.clone();
    if counts.is_empty() {
        counts.extend((1..=most.ilog2()).map(|power| 1 << power));
    }
    counts.retain(|&count| count != 1);
    let groups = counts.iter().map(|&count| init(count, "")).collect::<c10d::Result<Vec<_>>>()?;
    let trial = Trial { collective, size: args.maxbytes, shared: args.shared };
    let candidates = counts.into_iter().zip(&groups);
    Ok(trial.winner(&default, candidates, "number of threads")?.unwrap_or(1))
}

/// The items of `C10D_ALGORITHM` for one collective, given the winner at each size. The first and
/// the last winner also hold beyond the sizes that were timed.
fn items(collective: &str, winners: &[(usize, Option<&str>)]) -> Vec<String> {
    let item = |run: &[(usize, Option<&str>)]| {
        let (first, last) = (run[0], run[run.len() - 1]);
        let from = if first == winners[0] { String::new() } else { format_size(first.0 / 2) };
        let to =
            if Some(&last) == winners.last() { String::new() } else { format_size(last.0 * 2) };
        let range = if from.is_empty() && to.is_empty() { from } else { format!(":{from}-{to}") };
        Some(format!("{collective}={}{range}", first.1?))
    };
    winners.chunk_by(|a, b| a.1 == b.1).filter_map(item).collect()
}

pub(crate) fn main(args: &Args) -> Result<ExitCode> {
    ensure!(args.minbytes > 0, "the smallest size (-b) must not be 0");
    ensure!(args.minbytes <= args.maxbytes, "the smallest size (-b) is above the largest (-e)");
    if let Some(ranks) = args.ranks.filter(|_| !args.launched) {
        return super::launch(ranks);
    }
    let mut collectives: Vec<&str> = args.collectives.iter().map(String::as_str).collect();
    if collectives.is_empty() {
        collectives = COLLECTIVES.into();
    }
    let reproducible = c10d_bootstrap::launch::flag("C10D_REPRODUCIBLE")?.unwrap_or(false);
    let ranks = init(1, "")?.world_size();
    ensure!(ranks > 1, "one rank has nothing to tune; pass -n, or start this under a launcher");

    let threads = tune_threads(args, collectives[0])?;
    let default = init(threads, "")?;
    let boards = boards(&default)?;
    // One group for each name, which forces it on every collective that has it.
    let mut lists = BTreeMap::<&str, Vec<String>>::new();
    let names = |collective| {
        let names = c10d::algorithms(collective, boards, ranks, reproducible).into_iter();
        names.filter(|&name| args.shared || name != "zero_copy")
    };
    for &collective in &collectives {
        names(collective)
            .for_each(|name| lists.entry(name).or_default().push(format!("{collective}={name}")));
    }
    let groups = lists.into_iter().map(|(name, list)| Ok((name, init(threads, &list.join(","))?)));
    let groups = groups.collect::<Result<BTreeMap<_, _>>>()?;
    if args.launched && threads == 1 {
        super::pin(&default)?;
    }

    let mut chosen = Vec::new();
    for collective in collectives {
        let sizes = iter::successors(Some(args.minbytes), |size| size.checked_mul(STEP));
        let most_sizes = if collective == "barrier" { 1 } else { usize::MAX };
        let mut winners = Vec::new();
        for size in sizes.take_while(|&size| size <= args.maxbytes).take(most_sizes) {
            let trial = Trial { collective, size, shared: args.shared };
            let candidates = names(collective).map(|name| (name, &groups[name]));
            winners.push((size, trial.winner(&default, candidates, "algorithm")?));
        }
        chosen.extend(items(collective, &winners));
    }
    if default.rank() == 0 {
        let list = chosen.join(",");
        writeln!(io::stdout(), "export C10D_THREADS={threads}\nexport C10D_ALGORITHM={list}")?;
    }
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn like_winners_join_into_ranges_that_are_open_at_the_ends() {
        let (ring, tree) = (Some("ring"), Some("tree"));
        let list = |names: &[Option<&str>]| {
            let sizes = iter::successors(Some(256), |size| Some(size * STEP));
            items("reduce", &sizes.zip(names.iter().copied()).collect::<Vec<_>>()).join(",")
        };
        assert_eq!(list(&[None, None]), "");
        assert_eq!(list(&[ring, ring]), "reduce=ring");
        assert_eq!(
            list(&[tree, None, ring, ring, None, tree]),
            "reduce=tree:-512,reduce=ring:2K-32K,reduce=tree:128K-"
        );
    }
}
