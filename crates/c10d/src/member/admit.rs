//! The members' side of growing a job.
//!
//! They collect the newcomers that their porters have seen, start a new generation with them, and
//! try it out. The old group stays whole meanwhile, so whatever goes wrong they go on in that. Only
//! when all have voted for the new one does the agreement make it the job.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use c10d_bootstrap::lobby::Answer;
use c10d_bootstrap::roster::{self, RankRecord};
use c10d_core::agreement::Arbiter;
use c10d_core::call::Op;
use c10d_core::ranks::MAX_WORLD_SIZE;
use c10d_core::{Error, ProcessGroup, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Generation;
use super::invitation::{Equipment, Invitation};
use super::porter::Guest;
use crate::driver::{Driver, decode, encode};
use crate::settings::Settings;
use crate::{backends, start};

/// The longest that a job waits for newcomers to connect. NCCL takes long to make a communicator.
const CONNECT_LIMIT: Duration = Duration::from_secs(10);
const NCCL_CONNECT_LIMIT: Duration = Duration::from_secs(120);
/// How long a member may take to leave a generation that has failed, after its deadline.
const RETREAT_LIMIT: Duration = Duration::from_secs(3);

/// What a member adds to the new roster.
#[derive(Serialize, Deserialize)]
struct Offer {
    record: RankRecord,
    beacon: SocketAddr,
    nonce: u128,
}

/// All ranks' values. Unlike the object collectives, it knows no `object_limit`.
fn gather<T: Serialize + DeserializeOwned>(group: &ProcessGroup, own: &T) -> Result<Vec<T>> {
    decode(&group.all_gather_vec(&encode(own))?)
}

/// Fails if a job of these ranks could not start.
fn check_roster(driver: &dyn Driver, records: &[RankRecord]) -> Result<()> {
    if records.len() > MAX_WORLD_SIZE {
        return Err(Error::config(format!("the job has {MAX_WORLD_SIZE} ranks already")));
    }
    roster::check(records)?;
    let (mut places, infos): (Vec<_>, Vec<_>) =
        records.iter().map(|record| (record.place.clone(), record.peer_info.clone())).unzip();
    driver.assign_devices(&infos, &mut places)?;
    driver.check(&infos, &places)
}

impl Generation {
    /// Lets in whoever is waiting. `hand_over` runs on the grown group before that stands, and is
    /// given the number of its ranks that are members already.
    pub(crate) fn let_in(
        &self,
        group: &ProcessGroup,
        hand_over: impl FnOnce(&ProcessGroup, usize) -> Result<()>,
    ) -> Result<Option<ProcessGroup>> {
        let porter = self.member.porter.get();
        let seen = gather(group, &porter.map_or(Vec::new(), |porter| porter.guests()))?;
        // Several porters may have seen one guest. The lowest answers it.
        let mut guests: BTreeMap<u128, (usize, Guest)> = BTreeMap::new();
        for (rank, seen) in seen.into_iter().enumerate() {
            for guest in seen {
                guests.entry(guest.nonce).or_insert((rank, guest));
            }
        }
        if guests.is_empty() {
            return Ok(None);
        }
        let answer = |nonce: u128, answer: &Answer| {
            let is_own = guests[&nonce].0 == group.rank();
            porter.inspect(|porter| porter.settle(nonce, is_own.then(|| answer.clone())));
        };

        let mut settings = self.member.settings.clone();
        (settings.launch.rank, settings.launch.world_size) = (group.rank(), group.world_size() + 1);
        // The default follows the local rank, which may have changed.
        let devices = &group.topology().ranks()[group.rank()].devices;
        settings.device = devices.first().map(|device| device.ordinal);
        let is_exposed = self.is_exposed || guests.values().any(|(_, it)| it.record.is_exposed());
        let (equipment, offer) = match self.prepare(&settings, is_exposed) {
            Ok((equipment, offer)) => (Some(equipment), Ok(offer)),
            Err(error) => (None, Err(format!("rank {} cannot take it in: {error}", group.rank()))),
        };
        let offers: Result<Vec<Offer>, String> = gather(group, &offer)?.into_iter().collect();
        let (Ok(offers), Some(equipment)) = (&offers, equipment) else {
            let refusal = Answer::Refusal(offers.err().unwrap_or_default());
            guests.keys().for_each(|&nonce| answer(nonce, &refusal));
            return Ok(None);
        };

        let mut invitation = self.draft(group, offers);
        for (&nonce, (_, guest)) in &guests {
            invitation.records.push(guest.record.clone());
            if let Err(error) = check_roster(&*equipment.driver, &invitation.records) {
                invitation.records.pop();
                let rank = invitation.records.len();
                let reason = error.to_string().trim_start_matches("init: ").to_owned();
                answer(nonce, &Answer::Refusal(format!("it would be rank {rank}, and {reason}")));
                continue;
            }
            invitation.numbers.push(self.next_number + invitation.nonces.len());
            invitation.beacons.push(guest.record.addresses[0]);
            invitation.nonces.push(nonce);
            if !guest.has_store {
                invitation.arbiter = Arbiter::Member(0);
            }
        }
        if invitation.nonces.is_empty() {
            return Ok(None);
        }
        let encoded = Answer::Invitation(encode(&invitation));
        invitation.nonces.iter().for_each(|&nonce| answer(nonce, &encoded));
        self.try_out(group, invitation, settings, equipment, hand_over)
    }

    fn prepare(&self, settings: &Settings, is_exposed: bool) -> Result<(Equipment, Offer)> {
        let driver = backends::driver(settings)?;
        let ips = self.member.store().listening_addresses(settings, !is_exposed)?;
        let (record, listeners) = start::own_record(settings, &*driver, &ips)?;
        let beacon = self.member.light_beacon(&listeners)?.expect("a rank with peers listens");
        Ok((Equipment { driver, listeners }, Offer { record, beacon, nonce: start::nonce()? }))
    }

    /// An invitation with no newcomer in it yet.
    fn draft(&self, group: &ProcessGroup, offers: &[Offer]) -> Invitation {
        let numbers = group.job_ranks().to_vec();
        let store_host = numbers.iter().position(|&number| Some(number) == self.store_host);
        // A store in a process that is no member any more will not last.
        let has_store = group.has_store() && store_host.is_some() == self.store_host.is_some();
        let Settings { backend, timeout, .. } = &self.member.settings;
        let limit = if backend == "nccl" { NCCL_CONNECT_LIMIT } else { CONNECT_LIMIT };
        Invitation {
            lineage: self.member.lineage,
            generation: offers[0].nonce,
            epoch: group.epoch().unwrap_or_default() + 1,
            records: offers.iter().map(|offer| offer.record.clone()).collect(),
            beacons: offers.iter().map(|offer| offer.beacon).collect(),
            numbers,
            nonces: Vec::new(),
            arbiter: if has_store { Arbiter::Store } else { Arbiter::Member(0) },
            store_host,
            limit: limit.min(*timeout),
        }
    }

    fn try_out(
        &self,
        group: &ProcessGroup,
        invitation: Invitation,
        settings: Settings,
        equipment: Equipment,
        hand_over: impl FnOnce(&ProcessGroup, usize) -> Result<()>,
    ) -> Result<Option<ProcessGroup>> {
        let (members, limit) = (invitation.members(), invitation.limit);
        let trial =
            invitation.take_up(&self.member, settings, group.rank(), equipment, Some(group));
        let trial = trial.and_then(|trial| {
            let tried = hand_over(&trial.group, members);
            let tried = tried.and_then(|()| trial.group.highest(Op::Admit, 0));
            tried.inspect_err(|_| trial.group.clone().discard()).map(|_| trial)
        });
        let trial =
            trial.inspect_err(|error| tracing::warn!("cannot let newcomers in: {error}")).ok();
        trial.iter().for_each(|trial| trial.pledge());

        let patience = group.timeout().saturating_add(limit + RETREAT_LIMIT);
        let objection = group.with_timeout(patience).highest(Op::Admit, trial.is_none().into());
        let Some(trial) = trial else { return objection.map(|_| None) };
        if matches!(objection, Ok(1)) {
            trial.group.discard();
            return Ok(None);
        }
        if let Err(error) = group.settle_growth(&trial.group, objection.map(drop)) {
            trial.group.discard();
            return Err(error);
        }
        group.confirm_growth(&trial.group);
        Ok(Some(trial.group))
    }
}
