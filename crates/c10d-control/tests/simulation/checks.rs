//! What must hold after every simulated job.

use std::collections::BTreeSet;
use std::time::Duration;

use c10d_core::failure::{Cause, Departure, Lateness};

use crate::program::End;
use crate::scenario::{Harm, Hiccup, Run, Scenario, StoreFate};

pub(crate) fn check(scenario: &Scenario, run: &Run) {
    let members = one_group_goes_on(scenario, run);
    no_living_rank_is_declared_dead(scenario, run);
    // Such a rank may be lost, or may have given up on the others. Then only the above is promised.
    if run.looked_dead.is_empty() {
        all_name_the_cause(scenario, run);
        if can_go_on(scenario, run) {
            as_many_go_on_as_can(scenario, run, &members);
        }
    }
}

/// Whether the largest set of ranks that reach each other is sure to have a quorum.
fn can_go_on(scenario: &Scenario, run: &Run) -> bool {
    let is_any_living_rank_lost = matches!(
        scenario.harm,
        Harm::Stop(_) | Harm::Firewall(_) | Harm::Split(_) | Harm::CutLink(..)
    );
    let has_majority = 2 * (scenario.size - unavoidable_losses(scenario)) > scenario.size;
    match (scenario.store, &scenario.harm) {
        // To the last rank, whose links were all reset, the dead look as if they were behind a firewall.
        (_, Harm::TwoDeaths(..)) if run.has_felt_barred && scenario.size == 3 => false,
        _ if !is_any_living_rank_lost => true,
        (StoreFate::Safe, _) | (StoreFate::OnHost(_), Harm::Stop(_) | Harm::Firewall(_)) => {
            !scenario.needs_majority || has_majority
        }
        (StoreFate::OnHost(_), Harm::Split(_)) => scenario.needs_majority && has_majority,
        _ => false,
    }
}

fn unavoidable_losses(scenario: &Scenario) -> usize {
    let on_hosts = |is_counted: &dyn Fn(usize) -> bool| {
        (0..scenario.size).filter(|&rank| is_counted(scenario.host(rank))).count()
    };
    match scenario.harm {
        Harm::None => 0,
        Harm::Death(_) | Harm::Exit(_) | Harm::Stop(_) | Harm::Firewall(_) => 1,
        Harm::TwoDeaths(..) => 2,
        Harm::Split(first) => on_hosts(&|host| host < first).min(on_hosts(&|host| host >= first)),
        Harm::CutLink(a, b) => on_hosts(&|host| host == a).min(on_hosts(&|host| host == b)),
    }
}

/// The ranks that take no part in `shrink`, or not to its end.
fn ends(scenario: &Scenario, rank: usize) -> bool {
    scenario.kills(rank) || matches!(scenario.harm, Harm::Exit(leaver) if leaver == rank)
}

fn is_barred(scenario: &Scenario, rank: usize) -> bool {
    matches!(scenario.harm, Harm::Firewall(barred) if barred == rank)
}

fn are_apart(scenario: &Scenario, a: usize, b: usize) -> bool {
    let [a, b] = [a, b].map(|rank| scenario.host(rank));
    match scenario.harm {
        Harm::Split(first) => (a < first) != (b < first),
        Harm::CutLink(left, right) => [a, b] == [left, right] || [b, a] == [left, right],
        _ => false,
    }
}

fn one_group_goes_on(scenario: &Scenario, run: &Run) -> Vec<usize> {
    let group = |end: &Option<End>| match end {
        Some(End::WentOn { round, members }) => Some((*round, members.clone())),
        _ => None,
    };
    let groups: BTreeSet<_> = run.stories.iter().filter_map(|story| group(&story.end)).collect();
    assert!(groups.len() <= 1, "several groups went on: {groups:?}");
    for (rank, story) in run.stories.iter().enumerate() {
        assert!(story.end.is_some() || ends(scenario, rank), "rank {rank} hung: {story:?}");
    }
    groups.into_iter().next().unwrap_or_default().1
}

fn no_living_rank_is_declared_dead(scenario: &Scenario, run: &Run) {
    for rank in &run.taken_for_gone {
        assert!(
            ends(scenario, *rank) || is_barred(scenario, *rank) || run.looked_dead.contains(rank),
            "rank {rank} is taken for gone"
        );
    }
    for (own, story) in run.stories.iter().enumerate() {
        let in_world = story.failure.as_ref().map(|(cause, _)| (cause, None));
        let later = match (&story.later_failure, &story.end) {
            (Some(cause), Some(End::WentOn { members, .. })) => Some((cause, Some(members))),
            _ => None,
        };
        for (cause, members) in in_world.into_iter().chain(later) {
            if let &Cause::Lost { rank, how: Departure::Died | Departure::GivenUp } = cause {
                let rank = members.map_or(rank, |members| members[rank]);
                let is_excused = is_barred(scenario, rank)
                    || run.looked_dead.contains(&rank)
                    || ends(scenario, rank) && !scenario.hiccups.is_empty();
                assert!(
                    scenario.kills(rank) || is_excused,
                    "rank {own} takes rank {rank} for dead: {story:?}"
                );
            }
        }
    }
}

fn all_name_the_cause(scenario: &Scenario, run: &Run) {
    for (own, story) in run.stories.iter().enumerate().filter(|(rank, _)| !ends(scenario, *rank)) {
        let (cause, at) = story.failure.as_ref().unwrap();
        let is_right = match (&scenario.harm, cause) {
            // Its calls may never need a link that is cut.
            (Harm::None | Harm::CutLink(..), Cause::Aborted { .. }) => true,
            (&Harm::Firewall(barred), &Cause::Lost { rank, .. }) => rank == barred || own == barred,
            (_, &Cause::Lost { rank, how }) => {
                // During an outage, all that shows of a death is the broken data connection.
                let has_outage =
                    scenario.hiccups.iter().any(|it| matches!(it.0, Hiccup::Outage(_)));
                ends(scenario, rank) && (has_outage || !matches!(how, Departure::Disconnected(_)))
            }
            (&Harm::Stop(stopped), Cause::Timeout { late, .. }) => {
                late == &[(stopped, Lateness::Silent)]
            }
            (Harm::Split(_), Cause::Timeout { late, .. }) => late
                .iter()
                .all(|&(rank, how)| how == Lateness::Silent && are_apart(scenario, own, rank)),
            (Harm::CutLink(..), Cause::Timeout { late, .. }) => {
                late.iter().all(|&(rank, how)| match how {
                    Lateness::CutOff(other) => are_apart(scenario, rank, other),
                    // No third host relays between the two.
                    Lateness::Silent => {
                        are_apart(scenario, own, rank) && scenario.host(scenario.size - 1) == 1
                    }
                    _ => false,
                })
            }
            _ => false,
        };
        assert!(is_right, "rank {own} blames {cause:?}");

        if matches!(scenario.harm, Harm::Death(_)) && scenario.hiccups.is_empty() {
            let limit = Duration::from_secs(1) + scenario.round_trip * 20;
            assert!(*at < scenario.harm_at + limit, "rank {own} heard of the death at {at:?}");
        }
    }
}

fn as_many_go_on_as_can(scenario: &Scenario, run: &Run, members: &[usize]) {
    let ranks = || 0..scenario.size;
    // The second of two may have died only once the group had formed.
    let is_spared =
        matches!(scenario.harm, Harm::TwoDeaths(_, second, _) if members.contains(&second));
    let lost = unavoidable_losses(scenario) - usize::from(is_spared);
    assert_eq!(members.len(), scenario.size - lost, "{members:?} went on");
    for &rank in members {
        assert!(
            members.iter().all(|&other| !are_apart(scenario, rank, other)),
            "{members:?} cannot work"
        );
    }
    for rank in ranks().filter(|&rank| !ends(scenario, rank)) {
        let end = run.stories[rank].end.as_ref().unwrap();
        let is_right = if members.contains(&rank) {
            matches!(end, End::WentOn { .. })
        } else {
            *end == End::Excluded || (*end == End::GaveUp && scenario.store != StoreFate::Safe)
        };
        assert!(is_right, "rank {rank} ended with {end:?}, and {members:?} went on");
    }
    // A rank that ends in the middle of `shrink` may leave keys behind.
    if scenario.store == StoreFate::Safe
        && !matches!(scenario.harm, Harm::TwoDeaths(..) | Harm::Exit(_))
    {
        assert_eq!(run.keys, ["shrink/finished"]);
    }
}
