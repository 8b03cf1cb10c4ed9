//! What a build says about the features that it lacks.

#[test]
fn a_backend_that_is_switched_off_names_its_feature() {
    let gloo = &c10d::backends()[0];
    assert_eq!(
        (gloo.name, gloo.compiled, gloo.problem.is_none()),
        ("gloo", cfg!(feature = "gloo"), cfg!(feature = "gloo"))
    );
    match c10d::builder().backend("gloo").rank(0).world_size(1).init() {
        Ok(_) => assert!(gloo.compiled),
        Err(error) => assert!(
            !gloo.compiled
                && matches!(error, c10d::Error::Unavailable { .. })
                && error.to_string().contains("feature `gloo`"),
            "{error}"
        ),
    }
}

#[test]
#[cfg(all(feature = "gloo", not(feature = "shm")))]
fn shared_memory_that_is_switched_off_names_its_feature() {
    let error =
        c10d::builder().transport(c10d::Transport::Shm).rank(0).world_size(1).init().unwrap_err();
    assert!(error.to_string().contains("feature `shm`"), "{error}");
}
