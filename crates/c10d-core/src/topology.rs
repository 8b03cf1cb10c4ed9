//! Where the ranks are: one view of hosts and devices that every rank computes alike.

use std::collections::HashMap;
use std::hash::Hash;

use serde::{Deserialize, Serialize};

/// What a rank publishes about its place.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub host_name: String,
    /// `None` if it could not be read.
    pub boot_id: Option<String>,
    /// Device and inode of the network namespace; `None` if they could not be read.
    pub network: Option<(u64, u64)>,
    /// The user's override of which ranks count as one host.
    pub host_id: Option<String>,
    pub devices: Vec<LocalDevice>,
}

/// A device as its rank publishes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LocalDevice {
    pub ordinal: usize,
    pub name: String,
    pub fabric_uuid: Option<String>,
}

impl Place {
    /// Ranks with equal keys are on one host. Containers with separate networks are not.
    fn host_key(&self) -> impl Eq + Hash {
        match &self.host_id {
            Some(id) => Ok(id),
            None => Err((self.machine(), self.network)),
        }
    }

    fn machine(&self) -> &str {
        self.boot_id.as_deref().unwrap_or(&self.host_name)
    }
}

impl LocalDevice {
    /// The fabric, unless the driver reports none by an empty or all-zero UUID.
    fn fabric(&self) -> Option<&str> {
        self.fabric_uuid.as_deref().filter(|uuid| uuid.contains(|c| !matches!(c, '0' | '-' | '/')))
    }
}

/// The hosts and devices of a group's ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    ranks: Vec<RankInfo>,
    hosts: usize,
}

/// One rank's place in a [`Topology`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RankInfo {
    /// The host's index. Hosts are numbered in the order of their first ranks.
    pub host: usize,
    /// The host's name.
    pub host_name: String,
    /// The rank's index among the group's ranks on its host.
    pub local_rank: usize,
    /// The devices that the rank drives.
    pub devices: Vec<Device>,
}

/// An accelerator in a [`Topology`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// Its ordinal in its rank's process.
    pub ordinal: usize,
    /// Its product name.
    pub name: String,
    /// Its number in the job, counting by partition, then rank, then device.
    pub global_id: usize,
    /// Devices of one partition share a fast interconnect. Partitions follow the fabric UUID if
    /// every device of the job has one, and the machine otherwise.
    pub partition: usize,
}

/// Numbers distinct keys in the order they first appear.
fn numbering<K: Eq + Hash>() -> impl FnMut(K) -> usize {
    let mut seen = HashMap::new();
    move |key| {
        let next = seen.len();
        *seen.entry(key).or_insert(next)
    }
}

impl Topology {
    /// Every rank's place, indexed by rank.
    pub fn ranks(&self) -> &[RankInfo] {
        &self.ranks
    }

    /// The number of hosts that the group spans.
    pub fn host_count(&self) -> usize {
        self.hosts
    }

    #[doc(hidden)]
    pub fn new(places: &[Place]) -> Self {
        let by_fabric =
            places.iter().flat_map(|place| &place.devices).all(|device| device.fabric().is_some());
        let mut host_of = numbering();
        let mut partition_of = numbering();
        let mut ranks = Vec::with_capacity(places.len());
        for place in places {
            let devices = place.devices.iter().map(|device| Device {
                ordinal: device.ordinal,
                name: device.name.clone(),
                global_id: 0,
                partition: partition_of(
                    device.fabric().filter(|_| by_fabric).unwrap_or(place.machine()),
                ),
            });
            let host = host_of(place.host_key());
            let host_name = place.host_name.clone();
            ranks.push(RankInfo { host, host_name, local_rank: 0, devices: devices.collect() });
        }
        let mut devices: Vec<&mut Device> =
            ranks.iter_mut().flat_map(|rank| &mut rank.devices).collect();
        devices.sort_by_key(|device| device.partition);
        for (id, device) in devices.into_iter().enumerate() {
            device.global_id = id;
        }
        Self::renumbered(ranks)
    }

    /// The view of a sub-group. Devices keep their numbers.
    pub(crate) fn subset(&self, ranks: &[usize]) -> Self {
        Self::renumbered(ranks.iter().map(|&rank| self.ranks[rank].clone()).collect())
    }

    fn renumbered(mut ranks: Vec<RankInfo>) -> Self {
        let mut host_of = numbering();
        let mut populations = Vec::new();
        for rank in &mut ranks {
            rank.host = host_of(rank.host);
            populations.resize(populations.len().max(rank.host + 1), 0);
            rank.local_rank = populations[rank.host];
            populations[rank.host] += 1;
        }
        Self { ranks, hosts: populations.len() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(boot_id: &str, fabrics: &[&str]) -> Place {
        let device = |(ordinal, fabric): (usize, &&str)| LocalDevice {
            ordinal,
            name: "gpu".into(),
            fabric_uuid: Some((*fabric).into()),
        };
        Place {
            boot_id: Some(boot_id.into()),
            devices: fabrics.iter().enumerate().map(device).collect(),
            ..Place::default()
        }
    }

    fn hosts(topology: &Topology) -> Vec<(usize, usize)> {
        topology.ranks().iter().map(|rank| (rank.host, rank.local_rank)).collect()
    }

    fn devices(topology: &Topology) -> Vec<(usize, usize)> {
        topology
            .ranks()
            .iter()
            .flat_map(|rank| &rank.devices)
            .map(|device| (device.partition, device.global_id))
            .collect()
    }

    #[test]
    fn hosts_are_numbered_by_first_rank_when_ranks_alternate() {
        let topology = Topology::new(&["a", "b", "a", "b", "a"].map(|boot| place(boot, &[])));
        assert_eq!(hosts(&topology), [(0, 0), (1, 0), (0, 1), (1, 1), (0, 2)]);
        assert_eq!(topology.host_count(), 2);
        assert_eq!(hosts(&topology.subset(&[3, 4, 1])), [(0, 0), (1, 0), (0, 1)]);
    }

    #[test]
    fn networks_split_a_machine_and_the_override_wins() {
        let with = |network, id: Option<&str>| Place {
            network: Some((1, network)),
            host_id: id.map(Into::into),
            ..place("a", &[])
        };
        let topology =
            Topology::new(&[with(1, None), with(2, None), with(1, Some("x")), with(2, Some("x"))]);
        assert_eq!(hosts(&topology), [(0, 0), (1, 0), (2, 0), (2, 1)]);
    }

    #[test]
    fn partitions_follow_the_fabric_when_every_device_has_one() {
        let topology =
            Topology::new(&[place("a", &["f1", "f2"]), place("b", &["f1"]), place("c", &["f2"])]);
        assert_eq!(devices(&topology), [(0, 0), (1, 2), (0, 1), (1, 3)]);
    }

    #[test]
    fn one_device_without_a_fabric_means_partitions_by_boot_id() {
        let none = "00000000-0000-0000-0000-000000000000/0";
        let topology =
            Topology::new(&[place("a", &["f1"]), place("b", &["f1"]), place("a", &[none])]);
        assert_eq!(devices(&topology), [(0, 0), (1, 2), (0, 1)]);
    }
}
