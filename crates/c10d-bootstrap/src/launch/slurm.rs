//! Slurm's variables, and its compressed lists.

use c10d_core::Result;

use super::variables::{number, text, variable};

pub(super) fn job_id() -> Result<Option<String>> {
    let step = text("SLURM_STEP_ID")?.unwrap_or_default();
    Ok(text("SLURM_JOB_ID")?.map(|job| format!("{job}.{step}")))
}

/// The number of this step's tasks on this node.
pub(super) fn local_size() -> Result<Option<usize>> {
    let node = number("SLURM_NODEID", "a node's index")?.unwrap_or(0);
    variable(
        "SLURM_STEP_TASKS_PER_NODE",
        "a list such as 2(x3),1 with an entry for SLURM_NODEID",
        |list| entry(list, node),
    )
}

/// The step's first node, which has task 0 unless the tasks were placed by hand.
pub(super) fn first_node() -> Result<Option<String>> {
    variable("SLURM_STEP_NODELIST", "a list such as node[001,007-015],host2", first_name)
}

/// An entry of a list such as `2(x3),1`.
fn entry(list: &str, mut index: usize) -> Option<usize> {
    for run in list.split(',') {
        let (count, repeats) = match run.trim().split_once("(x") {
            Some((count, repeats)) => (count, repeats.strip_suffix(')')?.parse().ok()?),
            None => (run.trim(), 1),
        };
        match index.checked_sub(repeats) {
            Some(rest) => index = rest,
            None => return count.parse().ok(),
        }
    }
    None
}

/// The first name of a list such as `rack[1-2]-node[007-015,020],host2`.
fn first_name(mut list: &str) -> Option<String> {
    let mut name = String::new();
    loop {
        let (plain, rest) = list.split_at(list.find([',', '[', ']']).unwrap_or(list.len()));
        name.push_str(plain);
        let Some(rest) = rest.strip_prefix('[') else {
            return (!name.is_empty() && !rest.starts_with(']')).then_some(name);
        };
        let (ranges, rest) = rest.split_once(']')?;
        let first = ranges.split([',', '-']).next().filter(|first| first.parse::<u64>().is_ok())?;
        name.push_str(first);
        list = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn task_counts_expand_their_repeats() {
        let entries: Vec<_> = (0..7).map(|node| entry("2(x3),1,16(x2)", node)).collect();
        assert_eq!(entries, [Some(2), Some(2), Some(2), Some(1), Some(16), Some(16), None]);
        assert_eq!([entry("2(x", 0), entry("two", 0), entry("2(3)", 0)], [None; 3]);
    }

    #[test]
    fn a_node_list_gives_its_first_name_unless_malformed() {
        for (list, first) in [
            ("gpu-a", "gpu-a"),
            ("a,b[1-2]", "a"),
            ("node[001,007-015],host2", "node001"),
            ("node[08-10]-ib.example", "node08-ib.example"),
            ("rack[1-2]-node[007-015,020],host2", "rack1-node007"),
        ] {
            assert_eq!(first_name(list).as_deref(), Some(first));
        }
        for wrong in [",a", "node[1", "node[]", "node1]", "node[a-b]"] {
            assert_eq!(first_name(wrong), None, "{wrong}");
        }
    }
}
