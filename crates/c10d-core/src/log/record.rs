//! The flight record's file format. Files of every released version must keep opening.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::call::Op;

pub const FORMAT: &str = "c10d-flight-record";
pub const VERSION: u32 = 1;
/// How many of a rank's latest calls a record holds. Of older ones, it has only those that tell
/// where an open group stands.
pub const CAPACITY: usize = 2000;

/// One rank's latest calls. Times are nanoseconds since the Unix epoch, by that rank's clock.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlightRecord {
    pub format: String,
    pub version: u32,
    /// The same in all records of one `init`.
    pub job: String,
    pub rank: usize,
    pub world_size: usize,
    pub host: String,
    pub pid: u32,
    pub written_ns: u64,
    pub groups: Vec<GroupRecord>,
    /// Oldest first.
    pub calls: Vec<CallRecord>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupRecord {
    /// Unique in the job, and the same on all members.
    pub name: String,
    /// The job's rank for each of the group's.
    pub members: Vec<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallRecord {
    pub group: String,
    /// A collective's number in its group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seq: Option<u64>,
    pub op: String,
    pub dtype: String,
    pub count: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counts_digest: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reduce_op: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<u32>,
    pub state: CallState,
    pub start_ns: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_ns: Option<u64>,
    pub thread: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallState {
    #[default]
    Started,
    Completed,
    Failed,
}

impl CallState {
    #[inline]
    pub(crate) fn ended(succeeded: bool) -> Self {
        if succeeded { Self::Completed } else { Self::Failed }
    }
}

impl CallRecord {
    /// Whether the caller's thread stays in it until certain other ranks have done their part. A receive
    /// from any rank may only be idle.
    pub fn needs_other_ranks(&self) -> bool {
        let blocking = [Op::Send, Op::Recv, Op::RecvVec, Op::SendObject, Op::RecvObject];
        self.seq.is_some()
            || (self.peer.is_some() && blocking.iter().any(|op| op.name() == self.op))
    }

    /// Everything about the call that the ranks must agree on.
    pub fn describe(&self) -> String {
        if self.op == Op::Barrier.name() {
            return self.op.clone();
        }
        let mut arguments = vec![format!("{} x {}", self.count, self.dtype)];
        arguments.extend(self.reduce_op.clone());
        arguments.extend(self.root.map(|root| format!("root {root}")));
        arguments.extend(self.counts_digest.as_ref().map(|digest| format!("counts {digest}")));
        arguments.extend(self.peer.map(|peer| format!("peer {peer}")));
        arguments.extend(self.tag.map(|tag| format!("tag {tag}")));
        format!("{}({})", self.op, arguments.join(", "))
    }

    pub fn describe_with_labels(&self) -> String {
        let labels = self.labels.iter().map(|(key, value)| format!(" {key}={value}"));
        std::iter::once(self.describe()).chain(labels).collect()
    }
}

impl FlightRecord {
    /// Replaces the rank's file in one step, so that a crash leaves the previous record whole. `job`
    /// must be a job's id, as it becomes part of the name.
    pub fn save(&self, directory: &Path) -> io::Result<PathBuf> {
        let path = directory.join(format!("c10d-{}-rank{}.json", &self.job[..12], self.rank));
        let partial = path.with_extension(format!("{}.partial", std::process::id()));
        fs::create_dir_all(directory)?;
        let mut file = io::BufWriter::new(fs::File::create(&partial)?);
        serde_json::to_writer(&mut file, self)?;
        file.flush()?;
        fs::rename(partial, &path)?;
        Ok(path)
    }

    /// Reads a record, or says why these bytes are not one.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Header {
            format: String,
            version: u32,
        }

        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        match serde_json::from_slice::<Header>(bytes) {
            Err(error) if error.is_eof() => return Err("it is truncated".into()),
            Ok(Header { format, version: VERSION }) if format == FORMAT => {}
            Ok(Header { format, version }) if format == FORMAT => {
                return Err(format!(
                    "it has format version {version}, and this program reads version {VERSION}"
                ));
            }
            _ => return Err("it is not a c10d flight record in UTF-8 JSON".into()),
        }
        let record: Self =
            serde_json::from_slice(bytes).map_err(|error| format!("it is damaged: {error}"))?;
        let members = record.groups.iter().flat_map(|group| &group.members);
        let highest = members.copied().fold(record.rank, usize::max);
        if record.world_size > crate::ranks::MAX_WORLD_SIZE || highest >= record.world_size {
            return Err("it is damaged: a rank or the world size is out of range".into());
        }
        Ok(record)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn sample() -> (FlightRecord, Vec<u8>) {
        let groups = vec![GroupRecord { name: "world".into(), members: vec![0, 1], failure: None }];
        let calls = vec![CallRecord { seq: Some(1), ..CallRecord::default() }];
        let record = FlightRecord {
            format: FORMAT.into(),
            version: VERSION,
            world_size: 2,
            groups,
            calls,
            ..FlightRecord::default()
        };
        let bytes = serde_json::to_vec(&record).unwrap();
        (record, bytes)
    }

    #[test]
    fn a_record_opens_only_when_whole() {
        let (record, bytes) = sample();
        assert_eq!(FlightRecord::parse(&bytes), Ok(record));
        assert!(
            (0..bytes.len())
                .all(|len| FlightRecord::parse(&bytes[..len]) == Err("it is truncated".into()))
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_damaged_record_is_refused_or_keeps_its_ranks_in_range(place: prop::sample::Index, byte in prop_oneof![b'0'..=b'9', any::<u8>()]) {
            let (_, mut bytes) = sample();
            *place.get_mut(&mut bytes) = byte;
            if let Ok(record) = FlightRecord::parse(&bytes) {
                prop_assert!(record.version == VERSION && record.groups[0].members.iter().chain([&record.rank]).all(|&rank| rank < record.world_size));
            }
        }
    }
}
