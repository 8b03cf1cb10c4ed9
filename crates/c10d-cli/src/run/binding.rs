//! Which CPUs each rank gets, out of those that the launcher may use.

use std::collections::BTreeMap;
use std::fs;

use c10d_sys::cpus::{self, Cpus};

use super::args::BindTo;

fn numa_node(cpu: usize) -> Option<usize> {
    let mut entries = fs::read_dir(format!("/sys/devices/system/cpu/cpu{cpu}")).ok()?.flatten();
    entries.find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
}

/// The lowest CPU of the same physical core.
fn core(cpu: usize) -> Option<usize> {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    let siblings = fs::read_to_string(path).ok()?;
    siblings.trim().split([',', '-']).next()?.parse().ok()
}

/// Which of the `units` (cores or NUMA nodes) go to `rank`: several in a row if there are enough,
/// and else one that it shares with its neighbours.
fn share(units: usize, rank: usize, ranks: usize) -> std::ops::Range<usize> {
    let first = rank * units / ranks;
    first..((rank + 1) * units / ranks).max(first + 1)
}

/// A CPU set for each of `ranks`, or an empty list if the ranks are not to be bound.
pub(super) fn sets(bind_to: BindTo, ranks: usize) -> std::io::Result<Vec<Cpus>> {
    if bind_to == BindTo::None {
        return Ok(Vec::new());
    }
    let mut units = BTreeMap::<_, Vec<usize>>::new();
    for cpu in cpus::allowed()? {
        let core = (bind_to == BindTo::Core).then(|| core(cpu).unwrap_or(cpu));
        units.entry((numa_node(cpu), core)).or_default().push(cpu);
    }
    let units: Vec<_> = units.into_values().collect();
    let set = |rank| {
        let own = &units[share(units.len(), rank, ranks)];
        let own = if bind_to == BindTo::Numa { &own[..1] } else { own };
        own.iter().flatten().copied().collect()
    };
    Ok((0..ranks).map(set).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_divide_the_units_and_share_them_only_if_there_are_too_few() {
        let all =
            |units, ranks| (0..ranks).map(|rank| share(units, rank, ranks)).collect::<Vec<_>>();
        assert_eq!(all(8, 3), [0..2, 2..5, 5..8]);
        assert_eq!(all(2, 5), [0..1, 0..1, 0..1, 1..2, 1..2]);
    }
}
