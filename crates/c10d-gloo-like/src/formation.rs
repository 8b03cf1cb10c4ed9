//! How a new group's members meet, and agree on who shares memory.
//!
//! The peer table only tells which ranks should be able to share memory. The lowest of them offers
//! a segment, the others try to attach, and all ranks then learn who succeeded. A rank that could
//! not attach is reached by messages.

use std::collections::HashMap;
use std::pin::pin;

use c10d_core::Error;
use c10d_core::failure::Fault;

use crate::board::{Attachment, Seat};
use crate::collectives::{Blocks, Hosts, Lane, all_gather, barrier};
use crate::context::CallContext;
use crate::peers::PeerTable;

/// For each of the group's `members`, the lowest that should be able to share memory with it.
fn nominate_leaders(peers: &PeerTable, members: &[usize]) -> Vec<usize> {
    let mut lowest = HashMap::new();
    let leader = |(rank, &member): (usize, &usize)| match peers.host(member) {
        Some(host) => *lowest.entry(host).or_insert(rank),
        None => rank,
    };
    members.iter().enumerate().map(leader).collect()
}

pub(crate) fn form(context: &CallContext<'_>) -> Result<(Hosts, Option<Seat>), Fault> {
    let rank_context = &context.endpoint.rank;
    let group = context.group;
    let rank = group.rank();
    let mut leaders = nominate_leaders(&rank_context.peers, &group.identity.members);
    let leader = leaders[rank];
    let seats = leaders.iter().filter(|&&other| other == leader).count();

    let mut attachment =
        (seats > 1 && leader == rank).then(|| Attachment::offer(rank_context, group, seats));
    // After this barrier every member has opened the group, and every leader has made its offer.
    let lane = Lane::new(context);
    lane.drive(pin!(barrier::dissemination::run(lane)))?;
    if leaders.iter().enumerate().all(|(rank, &leader)| leader == rank) {
        return Ok((Hosts::new(&leaders), None));
    }
    if leader != rank {
        let deadline = &mut context.deadline.borrow_mut();
        attachment = Some(Attachment::fetch(rank_context, group, leader, seats, deadline)?);
    }

    let mut attached = vec![u8::from(matches!(attachment, Some(Ok(_)))); group.size()];
    lane.drive(pin!(all_gather::bruck::run(lane, &mut attached, Blocks::equal(1, group.size()))))?;
    // A rank also fails to attach if its leader dies, and a leader may have sent its part of the
    // all-gather before that. One that enters this barrier has outlived every such failure.
    if leaders.iter().enumerate().any(|(rank, &leader)| leader != rank && attached[rank] == 0) {
        lane.drive(pin!(barrier::dissemination::run(lane)))?;
    }
    let attachment = match attachment.transpose() {
        Ok(attachment) => attachment,
        Err(error) if rank_context.peers.requires_shm => {
            let problem = "C10D_TRANSPORT is shm, but the ranks cannot share memory";
            return Err(Error::io(problem, error).into());
        }
        Err(error) => {
            tracing::debug!("rank {rank} cannot share memory: {error}");
            None
        }
    };
    for (rank, leader) in leaders.iter_mut().enumerate() {
        if attached[rank] == 0 {
            *leader = rank;
        }
    }
    let hosts = Hosts::new(&leaders);
    let neighbours = hosts.neighbours(rank);
    let seat = match attachment {
        Some(attachment) if neighbours.len() > 1 => {
            Some(Seat::new(attachment, rank_context, group, neighbours)?)
        }
        _ => None,
    };
    Ok((hosts, seat))
}
