//! What can be found out without other ranks.

use std::{fs, thread};

use c10d_sys::net;

use super::Findings;
use crate::limits::Descriptors;

/// Enough for a rank's sockets to a few hundred peers, beside the program's own files.
const COMFORTABLE_DESCRIPTORS: u64 = 1024;

pub(super) fn examine(findings: &mut Findings) {
    backends(findings);
    findings.section("Shared memory");
    shared_memory(findings);
    interfaces(findings);
    limits(findings);
}

fn backends(findings: &mut Findings) {
    findings.section("Backends");
    for backend in c10d::backends() {
        let name = backend.name;
        match (backend.problem, backend.library) {
            (None, Some(library)) => findings.ok(format!("{name}: {library}")),
            (None, None) => findings.ok(format!("{name}: built in")),
            (Some(_), _) if !backend.compiled => {
                findings.note(format!(
                    "{name}: not compiled in; install c10d-cli with `--features {name}`"
                ));
            }
            (Some(problem), _) => findings.note(format!("{name}: {problem}")),
        }
    }
}

#[cfg(not(feature = "shm"))]
fn shared_memory(findings: &mut Findings) {
    findings.note("not compiled in, so ranks use TCP; install c10d-cli with `--features shm`");
}

#[cfg(feature = "shm")]
fn shared_memory(findings: &mut Findings) {
    use shm_transport::{Domain, Listener, raw};

    let fallback = "so ranks fall back to TCP, which is slower";
    match raw::Segment::create(1 << 20) {
        Ok((_, handle)) if handle.is_sealed() => {
            findings.ok("sealed memfd segments work; the size of /dev/shm does not matter");
        }
        Ok(_) => findings.note("`memfd_create` is denied, so segments take room in /dev/shm"),
        Err(error) => findings.problem(format!("cannot make a segment, {fallback}: {error}")),
    }
    match Listener::bind().and_then(|listener| raw::connect(listener.local_addr())) {
        Ok(_) => findings.ok("abstract UNIX sockets work"),
        Err(error) => findings.problem(format!(
            "cannot use an abstract UNIX socket ({error}), {fallback}; allow AF_UNIX in the sandbox"
        )),
    }
    if let Err(error) = Domain::current() {
        findings.problem(format!("{error}, {fallback}; mount /proc"));
    }
}

fn interfaces(findings: &mut Findings) {
    findings.section("Interfaces");
    let all = match net::interfaces() {
        Ok(all) => all,
        Err(error) => {
            return findings.note(format!(
                "cannot list the network interfaces: {error}; leave C10D_SOCKET_IFNAME unset"
            ));
        }
    };
    for net::Interface { name, address, is_up } in &all {
        if *is_up {
            findings.ok(format!("{name}: {address}"))
        } else {
            findings.note(format!("{name}: {address}, down"))
        }
    }
    let has = |loopback| {
        all.iter().any(|interface| interface.is_up && interface.address.is_loopback() == loopback)
    };
    if !has(true) {
        findings.problem("loopback is down, so ranks cannot meet; run `ip link set lo up`");
    }
    if !has(false) {
        findings.note("no interface leads to other hosts, so a job must stay on this one");
    }
}

fn limits(findings: &mut Findings) {
    findings.section("Limits");
    match Descriptors::now() {
        Ok(Descriptors { soft, hard }) if soft < COMFORTABLE_DESCRIPTORS => findings.problem(format!(
            "{soft} open files, and a rank needs one for each peer it talks to; raise it with `ulimit -n`, at most to {hard}"
        )),
        Ok(Descriptors { soft, hard }) => findings.ok(format!("{soft} open files, and {hard} for a store, which needs one a rank")),
        Err(error) => findings.note(format!("cannot read the limit on open files: {error}")),
    }
    if let (Ok(cpus), Ok(quota)) = (c10d_sys::cpus::allowed(), thread::available_parallelism()) {
        match cpus.len() {
            cpus if quota.get() < cpus => findings.note(format!(
                "CPUs: {cpus}, but a quota worth {quota}; more ranks than that will be throttled"
            )),
            cpus => findings.ok(format!("CPUs: {cpus}")),
        }
    }
    let backlog = fs::read_to_string("/proc/sys/net/core/somaxconn").ok();
    match backlog.and_then(|backlog| backlog.trim().parse::<u32>().ok()) {
        Some(backlog @ ..1024) => findings.note(format!("{backlog} pending connections a port, so a large job starts slowly; raise net.core.somaxconn")),
        Some(backlog) => findings.ok(format!("{backlog} pending connections a port")),
        None => {}
    }
}
