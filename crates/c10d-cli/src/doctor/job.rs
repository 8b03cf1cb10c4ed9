//! Joining the job that the environment describes, and looking at it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use c10d::ProcessGroup;
use c10d_bootstrap::launch;
use c10d_bootstrap::launch::Launch;

use super::Findings;

/// The timeout unless `C10D_TIMEOUT` sets one. It is short, as somebody is waiting for the report.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn examine(findings: &mut Findings, launch: Option<&Launch>) {
    match launch {
        Some(Launch { world_size: 2.., launcher: Some(launcher), .. }) => {
            findings.section(format!("Job, started by {}", launcher.name))
        }
        Some(Launch { world_size: 2.., .. }) => findings.section("Job"),
        _ => findings.section("Settings"),
    }
    let builder = match launch::text("C10D_TIMEOUT") {
        Ok(None) => c10d::builder().timeout(DEFAULT_TIMEOUT),
        _ => c10d::builder(),
    };
    let outcome = builder.init().and_then(|pg| {
        survey(findings, &pg)?;
        pg.close()
    });
    if let Err(error) = outcome {
        findings.problem(error);
    }
}

fn survey(findings: &mut Findings, pg: &ProcessGroup) -> c10d::Result<()> {
    let size = pg.world_size();
    let ranks = pg.topology().ranks();
    if size == 1 {
        findings.ok(format!(
            "a group of one forms on {}; run this under a launcher to see a job",
            pg.backend()
        ));
        return Ok(());
    }
    // Every pair exchanges a message, so that the links which are reported have been tried.
    for distance in 1..size {
        let (to, from) = ((pg.rank() + distance) % size, (pg.rank() + size - distance) % size);
        pg.send_recv(&[0u8], to, &mut [0u8], from, 0)?;
    }
    let others = (0..size).filter(|&peer| peer != pg.rank());
    let own: BTreeSet<(usize, String)> =
        others.map(|peer| (ranks[peer].host, pg.transport_to(peer).to_owned())).collect();
    let mut links = BTreeMap::<(usize, usize), BTreeSet<String>>::new();
    for (rank, theirs) in pg.all_gather_object(&own)?.into_iter().enumerate() {
        for (host, transport) in theirs {
            let hosts = (host.min(ranks[rank].host), host.max(ranks[rank].host));
            links.entry(hosts).or_default().insert(transport);
        }
    }

    findings.ok(format!(
        "ranks: {size}, hosts: {}, backend: {}",
        pg.topology().host_count(),
        pg.backend()
    ));
    for host in 0..pg.topology().host_count() {
        let here: Vec<usize> = (0..size).filter(|&rank| ranks[rank].host == host).collect();
        findings.ok(format!("host {host} ({}): ranks {here:?}", ranks[here[0]].host_name));
        for rank in here {
            for device in &ranks[rank].devices {
                findings.ok(format!(
                    "  rank {rank}: device {} ({}), partition {}",
                    device.ordinal, device.name, device.partition
                ));
            }
        }
    }
    for ((a, b), transports) in links {
        let transports = Vec::from_iter(transports).join(" and ");
        findings.ok(if a == b {
            format!("within host {a}: {transports}")
        } else {
            format!("host {a} to host {b}: {transports}")
        });
    }
    Ok(())
}
