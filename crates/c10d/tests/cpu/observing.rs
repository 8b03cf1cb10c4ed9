//! What a program sees of its own calls: their totals and their spans.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use c10d::ReduceOp;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::registry::Registry;

use crate::support::*;

#[test]
fn stats_count_what_has_moved_and_the_time_in_calls_that_block() {
    const PAUSE: Duration = Duration::from_millis(200);
    on_every_layout(2, |pg, rank| {
        let (peer, started) = (1 - pg.rank(), Instant::now());
        let standing = pg.irecv([0u8; 1000], peer, 9);
        if pg.rank() == 1 {
            let _: bool = rank.fetch("entering");
            thread::sleep(PAUSE);
        } else {
            rank.post("entering", true);
        }
        pg.all_gather(&[1u32; 10], &mut [0; 20]).unwrap();
        pg.send_recv(&[1u16; 3], peer, &mut [0u16; 3], peer, 0).unwrap();
        pg.isend([1u8; 5], peer, 0).wait().unwrap();
        pg.recv_up_to(&mut [0u8; 500], peer, 0).unwrap();
        pg.send(&[1u64], peer, 0).unwrap();
        pg.recv_vec::<u64>(peer, 0).unwrap();
        assert!(standing.cancel() && standing.wait().is_err());

        let stats = pg.stats();
        assert_eq!((stats.calls, stats.bytes), (8, 80 + 2 * (6 + 5 + 8)));
        let most = started.elapsed() - PAUSE * pg.rank() as u32;
        let least = if pg.rank() == 0 { PAUSE / 4 } else { Duration::ZERO };
        assert!((least..most).contains(&stats.waited), "{stats:?}");
    });
}

/// Each span as its fields, and then whether it has closed.
#[derive(Clone, Default)]
struct Spans(Arc<Mutex<Vec<(Id, String)>>>);

impl Spans {
    fn append(&self, id: &Id, text: fmt::Arguments<'_>) {
        let mut spans = self.0.lock().unwrap();
        spans.iter_mut().rfind(|(known, _)| known == id).unwrap().1 += &text.to_string();
    }

    fn visitor(&self, id: &Id) -> impl FnMut(&Field, &dyn fmt::Debug) {
        move |field, value| {
            if field.name() != "otel.name" {
                self.append(id, format_args!("{field}={value:?} "));
            }
        }
    }
}

impl Layer<Registry> for Spans {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, _: Context<'_, Registry>) {
        self.0.lock().unwrap().push((id.clone(), String::new()));
        attributes.record(&mut self.visitor(id));
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, _: Context<'_, Registry>) {
        values.record(&mut self.visitor(id));
    }

    fn on_close(&self, id: Id, _: Context<'_, Registry>) {
        self.append(&id, format_args!("closed"));
    }
}

#[test]
fn each_call_has_a_span_that_lasts_as_long_as_it_does() {
    plain_job(1).run(|_| {
        let (pg, spans) = (c10d::init().unwrap(), Spans::default());
        let seen =
            || Vec::from_iter(spans.0.lock().unwrap().iter().map(|(_, it)| it.replace('"', "")));
        tracing::subscriber::with_default(Registry::default().with(spans.clone()), || {
            let receiving = pg.irecv_any([0u16; 3], 7);
            pg.enqueue(|pg| pg.all_reduce(&mut [1f32; 4], ReduceOp::Sum)).wait().unwrap();
            assert_eq!(seen()[0], "op=irecv group=world rank=0 bytes=6 tag=7 ");
            pg.send(&[1u16; 3], 0, 7).unwrap();
            receiving.wait().unwrap();
        });
        assert_eq!(
            seen(),
            [
                "op=irecv group=world rank=0 bytes=6 tag=7 closed",
                "op=all_reduce group=world rank=0 bytes=16 seq=1 closed",
                "op=send group=world rank=0 bytes=6 peer=0 tag=7 closed",
            ]
        );
    });
}
