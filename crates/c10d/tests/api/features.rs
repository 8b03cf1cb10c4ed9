//! What a build says about the features that it lacks.

#[test]
fn a_backend_that_is_switched_off_names_its_feature() {
    let expected = [
        ("gloo", cfg!(feature = "gloo")),
        ("nccl", cfg!(feature = "nccl")),
        ("mpi", cfg!(feature = "mpi")),
    ];
    let backends = c10d::backends();
    let compiled: Vec<_> =
        backends.iter().map(|backend| (backend.name, backend.compiled)).collect();
    assert_eq!(compiled, expected);
    for backend in backends.into_iter().filter(|backend| !backend.compiled) {
        let error = c10d::builder().backend(backend.name).rank(0).world_size(1).init().unwrap_err();
        assert!(matches!(error, c10d::Error::Unavailable { .. }), "{error}");
        assert!(error.to_string().contains(&format!("feature `{}`", backend.name)), "{error}");
        assert_eq!(backend.problem, Some(error.to_string()));
    }
}

#[test]
#[cfg(all(feature = "gloo", not(feature = "shm")))]
fn shared_memory_that_is_switched_off_names_its_feature() {
    let error =
        c10d::builder().transport(c10d::Transport::Shm).rank(0).world_size(1).init().unwrap_err();
    assert!(error.to_string().contains("feature `shm`"), "{error}");
}

#[test]
#[cfg(not(feature = "tls"))]
fn tls_that_is_switched_off_names_its_feature_and_nothing_runs_in_the_clear() {
    use c10d::store::{TcpStoreOptions, TcpStoreServer};

    let options = TcpStoreOptions::default().tls("ca.pem", "rank.pem", "rank.key");
    let errors = [
        c10d::builder()
            .tls("ca.pem", "rank.pem", "rank.key")
            .rank(0)
            .world_size(1)
            .init()
            .unwrap_err(),
        TcpStoreServer::bind(([127, 0, 0, 1], 0).into(), &options).unwrap_err(),
    ];
    for error in errors {
        assert!(matches!(error, c10d::Error::Unavailable { .. }), "{error}");
        assert!(error.to_string().contains("feature `tls`"), "{error}");
    }
}

#[test]
#[cfg(feature = "gloo")]
fn the_cpu_backend_answers_to_cpu_too() {
    let pg = c10d::builder().backend("CPU").rank(0).world_size(1).init().unwrap();
    assert_eq!(pg.backend(), "gloo");
}
