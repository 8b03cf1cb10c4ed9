//! How a new group's members meet, and agree on who shares memory.
//!
//! The directory only nominates neighbours. The lowest rank among them offers a segment, the others
//! try to attach, and all ranks then learn who succeeded. Whoever did not is reached by messages.

use std::collections::HashMap;

use c10d_core::Error;
use c10d_core::failure::Fault;

use crate::collectives;
use crate::collectives::{Blocks, Islands, Transport as _};
use crate::context::Mesh;
use crate::shm::{Attachment, Table};

pub(crate) fn form(mesh: &mut Mesh<'_>) -> Result<(Islands, Option<Table>), Fault> {
    let (endpoint, group, rank) = (mesh.endpoint, mesh.group, mesh.rank());
    let mut first_in_domain = HashMap::new();
    let nominate = |(rank, &member): (usize, &usize)| {
        endpoint
            .directory
            .domain(member)
            .map_or(rank, |domain| *first_in_domain.entry(domain).or_insert(rank))
    };
    let mut leaders: Vec<usize> = group.identity.members.iter().enumerate().map(nominate).collect();
    let (leader, seats) =
        (leaders[rank], leaders.iter().filter(|&&leader| leader == leaders[rank]).count());

    let mut attachment =
        (seats > 1 && leader == rank).then(|| Attachment::offer(endpoint, group, seats));
    // From here on every member knows the group, and every offer stands.
    collectives::dissemination(mesh)?;
    if leaders.iter().enumerate().all(|(rank, &leader)| leader == rank) {
        return Ok((Islands::new(&leaders), None));
    }
    if leader != rank {
        attachment = Some(Attachment::fetch(endpoint, group, leader, seats, mesh.watch)?);
    }
    let attachment = attachment.transpose();

    let mut attached = vec![u8::from(matches!(attachment, Ok(Some(_)))); mesh.size()];
    collectives::all_gather_bruck(mesh, &mut attached, Blocks::equal(1, leaders.len()))?;
    // Only now is it certain that a failure to attach was not the leader's death.
    let attachment = match attachment {
        Err(error) if endpoint.directory.requires_shm => {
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
    let islands = Islands::new(&leaders);
    let neighbours = islands.neighbours(rank);
    let table = attachment
        .filter(|_| neighbours.len() > 1)
        .map(|attachment| Table::new(attachment, group, neighbours))
        .transpose()?;
    Ok((islands, table))
}
