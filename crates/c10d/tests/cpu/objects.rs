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

/// The decoder counts each kind of level differently.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Tree {
    Leaf,
    Newtype(Box<Tree>),
    Optional(Option<Box<Tree>>),
    Struct { inner: Box<Tree> },
}

#[test]
fn what_is_nested_too_deep_for_the_receiver_is_refused_by_the_sender() {
    type Wrap = fn(Box<Tree>) -> Tree;
    let wraps: [(Wrap, usize); 3] = [
        (Tree::Newtype, 256),
        (|it| Tree::Optional(Some(it)), 256),
        (|inner| Tree::Struct { inner }, 128),
    ];
    let check = |pg: &ProcessGroup| {
        for (wrap, most) in wraps {
            let deepest = (0..most).fold(Tree::Leaf, |tree, _| wrap(tree.into()));
            assert_eq!(pg.all_gather_object(&deepest)?[1], deepest);
            let outcome = pg.all_gather_object(&wrap(deepest.into())).map(drop);
            assert_refused_alike(pg, outcome, "deeper than the limit of 256 levels");
        }
        Ok(())
    };
    c10d::run_on_threads(2, check).unwrap();
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Bulk<T: c10d::Element + bytemuck::Pod>(#[serde(with = "c10d::bulk")] Vec<T>);

#[test]
fn bulk_data_arrives_whole_and_only_as_its_own_type() {
    let check = |pg: &ProcessGroup| {
        // Three bytes do not divide the pieces in which it travels.
        for len in [0, 1, 5000] {
            let pixels = Bulk(Vec::from_iter(
                (0..len).map(|index: u32| [index as u8, (index >> 8) as u8, 7]),
            ));
            assert_eq!(pg.all_gather_object(&pixels)?[0], pixels);
            let json = serde_json::to_string(&pixels).unwrap();
            assert_eq!(serde_json::from_str::<Bulk<[u8; 3]>>(&json).unwrap(), pixels);
        }
        pg.send_object(&Bulk(vec![0.5f32]), 0, 0)?;
        assert_says(&pg.recv_object::<Bulk<u32>>(0, 0).unwrap_err(), "bulk data of f32");
        Ok(())
    };
    c10d::run_on_threads(1, check).unwrap();
}
