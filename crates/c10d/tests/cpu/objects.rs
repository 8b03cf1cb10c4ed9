//! Collectives on objects, when one rank's is not fit to send.

use c10d::{Error, ProcessGroup, Result};
use serde::{Deserialize, Serialize};

use crate::support::*;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Object {
    Text(String),
    #[serde(serialize_with = "refuse")]
    Unserialisable(String),
}

fn refuse<S: serde::Serializer>(reason: &str, _: S) -> Result<S::Ok, S::Error> {
    Err(serde::ser::Error::custom(reason))
}

/// Checks that all ranks have the same refusal, and thereby that they are still in step.
#[track_caller]
fn assert_refused_alike(pg: &ProcessGroup, outcome: Result<()>, text: &str) {
    let error = outcome.unwrap_err();
    assert!(matches!(error, Error::InvalidArgument { .. }), "{error}");
    assert_says(&error, text);
    let start: String = error.to_string().chars().take(150).collect();
    assert_eq!(pg.all_gather_object(&start).unwrap(), vec![start; pg.world_size()]);
}

#[test]
fn one_ranks_bad_object_fails_the_call_on_all_and_spares_the_group() {
    let cases = [
        (Object::Text("x".repeat(2000)), "takes 2009 bytes, over the limit of 1000;"),
        (Object::Unserialisable("it is secret".into()), "cannot be serialised"),
        // This reason is too long to send whole, and is itself over the object limit.
        (Object::Unserialisable("€".repeat(10_000)), "cannot be serialised"),
    ];
    for &layout in LAYOUTS {
        job(3, layout).run(|rank| {
            let pg = c10d::builder().object_limit(1000).init().unwrap();
            for (bad, reason) in &cases {
                for culprits in [&[0][..], &[2], &[1, 2]] {
                    let good = Object::Text("fine".into());
                    let own = if culprits.contains(&rank.rank) { bad } else { &good };
                    let text = format!("the value from rank {} {reason}", culprits[0]);
                    assert_refused_alike(&pg, pg.all_gather_object(own).map(drop), &text);
                    assert_refused_alike(&pg, pg.gather_object(own, 0).map(drop), &text);
                    let sent = pg.broadcast_object(Some(own.clone()), culprits[0]);
                    assert_refused_alike(&pg, sent.map(drop), &text);
                }
            }
            // Only the root's value counts in a broadcast.
            let own = if rank.rank == 1 { Object::Text("root".into()) } else { cases[1].0.clone() };
            assert_eq!(pg.broadcast_object(Some(own), 1).unwrap(), Object::Text("root".into()));
        });
    }
}

#[test]
fn a_root_without_an_object_fails_the_broadcast_on_all() {
    on_every_layout(3, |pg, _| {
        let outcome = pg.broadcast_object((pg.rank() == 0).then_some(7u8), 1).map(drop);
        assert_refused_alike(&pg, outcome, "the value from rank 1 is missing");
    });
}
