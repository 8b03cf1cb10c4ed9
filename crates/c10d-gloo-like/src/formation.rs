//! How a new group's members meet, and agree on who shares memory.
//!
//! The directory only nominates neighbours. The lowest rank among them offers a segment, the others
//! try to attach, and all ranks then learn who succeeded. Whoever did not is reached by messages.

use std::collections::HashMap;

use c10d_core::Error;
use c10d_core::failure::Fault;

use crate::collectives;
use crate::collectives::{Blocks, Hosts, Network as _};
use crate::context::CallContext;
use crate::shm::{Attachment, Seat};

pub(crate) fn form(context: &mut CallContext<'_>) -> Result<(Hosts, Option<Seat>), Fault> {
    let (endpoint, group, rank) = (context.endpoint, context.group, context.rank());
    let mut first_in_domain = HashMap::new();
    let nominate = |(rank, &member): (usize, &usize)| {
        endpoint
            .peers
            .domain(member)
            .map_or(rank, |domain| *first_in_domain.entry(domain).or_insert(rank))
    };
    let mut leaders: Vec<usize> = group.identity.members.iter().enumerate().map(nominate).collect();
    let (leader, seats) =
        (leaders[rank], leaders.iter().filter(|&&leader| leader == leaders[rank]).count());

    let mut attachment =
        (seats > 1 && leader == rank).then(|| Attachment::offer(endpoint, group, seats));
    // From here on every member knows the group, and every offer stands.
    collectives::barrier::dissemination::run(context)?;
    if leaders.iter().enumerate().all(|(rank, &leader)| leader == rank) {
        return Ok((Hosts::new(&leaders), None));
    }
    if leader != rank {
        attachment = Some(Attachment::fetch(endpoint, group, leader, seats, context.deadline)?);
    }
    let attachment = attachment.transpose();

    let mut attached = vec![u8::from(matches!(attachment, Ok(Some(_)))); context.size()];
    collectives::all_gather::bruck::run(context, &mut attached, Blocks::equal(1, leaders.len()))?;
    // Only now is it certain that a failure to attach was not the leader's death.
    let attachment = match attachment {
        Err(error) if endpoint.peers.requires_shm => {
            return Err(Error::io(
                "C10D_TRANSPORT is shm, but the ranks cannot share memory",
                error,
            )
            .into());
        }
        outcome => outcome
            .inspect_err(|error| tracing::debug!("rank {rank} cannot share memory: {error}"))
            .unwrap_or(None),
    };
    for (rank, leader) in leaders.iter_mut().enumerate().filter(|(rank, _)| attached[*rank] == 0) {
        *leader = rank;
    }
    let hosts = Hosts::new(&leaders);
    let neighbours = hosts.neighbours(rank);
    let table = attachment
        .filter(|_| neighbours.len() > 1)
        .map(|attachment| Seat::new(attachment, group, neighbours))
        .transpose()?;
    Ok((hosts, table))
}
