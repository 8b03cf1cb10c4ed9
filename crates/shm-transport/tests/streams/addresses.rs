//! Addresses and domains.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::thread;

use c10d_testkit::process::limit_descriptors;
use c10d_testkit::{Job, can_run};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use shm_transport::{Address, Domain, Listener, Stream};

use crate::kind;

#[test]
fn ten_thousand_listeners_get_distinct_addresses() {
    const PROCESSES: usize = 10;
    Job::new(PROCESSES).run_and_check(
        |rank| {
            limit_descriptors(2048);
            rank.meet("start", 0..PROCESSES);
            let bind = || (0..100).map(|_| Listener::bind().unwrap()).collect::<Vec<_>>();
            let threads: Vec<_> = (0..10).map(|_| thread::spawn(bind)).collect();
            let listeners: Vec<_> = threads.into_iter().flat_map(|t| t.join().unwrap()).collect();
            let addresses: Vec<_> = listeners.iter().map(Listener::local_addr).collect();
            rank.post(&rank.rank.to_string(), serde_json::to_string(&addresses).unwrap());
            rank.meet("bound", 0..PROCESSES);
        },
        |outcome| {
            let posted = |rank: usize| {
                let json: String = outcome.posted(&rank.to_string()).unwrap();
                serde_json::from_str::<Vec<Address>>(&json).unwrap()
            };
            assert_eq!((0..PROCESSES).flat_map(posted).collect::<HashSet<_>>().len(), 10_000);
        },
    );
}

#[test]
fn addresses_and_domains_serialise_as_they_print() {
    let listener = Listener::bind().unwrap();
    let domain = Domain::current().unwrap();
    let both = (listener.local_addr().clone(), domain);
    let json = serde_json::to_string(&both).unwrap();
    assert_eq!(json, format!(r#"["{}","{}"]"#, both.0, both.1));
    assert!(json.starts_with(r#"["shm://"#));
    assert_eq!(serde_json::from_str::<(Address, Domain)>(&json).unwrap(), both);
    assert!(serde_json::from_str::<Address>(r#""tcp://00001""#).is_err());
    assert_eq!(kind("shm:nonsense_1_2".parse::<Domain>()), ErrorKind::InvalidInput);
}

#[test]
fn another_network_namespace_is_another_domain_and_out_of_reach() {
    let unshare = ["unshare", "-Urn"];
    if !can_run(&[&unshare[..], &["true"]].concat()) {
        return;
    }
    Job::new(3).wrap(2, &unshare).run(|rank| {
        let listener = (rank.rank == 0).then(|| Listener::bind().unwrap());
        if let Some(listener) = &listener {
            rank.post("domain", Domain::current().unwrap());
            rank.post("address", listener.local_addr());
        }
        let is_near = rank.fetch::<Domain>("domain") == Domain::current().unwrap();
        let refusal = Stream::connect(&rank.fetch("address")).err().map(|error| error.kind());
        let expected = (rank.rank == 2).then_some(ErrorKind::ConnectionRefused);
        assert_eq!((is_near, refusal), (rank.rank != 2, expected));
        rank.meet("tried", 0..3);
    });
}

#[test]
fn a_domain_holds_the_kernels_boot_id() {
    let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let expected = format!("shm:{}_", boot_id.trim());
    assert!(Domain::current().unwrap().to_string().starts_with(&expected));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn an_address_parses_to_itself_or_not_at_all(scheme: bool, name in prop::collection::vec(prop::char::range('\0', 'é'), 0..4)) {
        let text = format!("{}{}", if scheme { "shm://" } else { "" }, String::from_iter(name));
        prop_assert!(text.parse::<Address>().ok().is_none_or(|address| scheme && address.to_string() == text.trim()));
    }
}
