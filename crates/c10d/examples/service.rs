//! A tokio service on every rank: a word counter, of which each rank holds the words that hash to it.
//!
//! ```text
//! cargo build --release --example service --bin c10d
//! target/release/c10d run -n 4 target/release/examples/service
//! ```
//!
//! Three tasks run side by side. One sends requests, one serves them in a `select!` that drops its
//! receive at every tick, and one watches the progress. The last two make collective calls in no common
//! order, so each has a group of its own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use c10d::{ProcessGroup, ReduceOp, Source};
use serde::{Deserialize, Serialize};
use tokio::time::{interval, sleep};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const WORDS: usize = 300;
const REQUESTS: u32 = 0;
const TICK: Duration = Duration::from_millis(1);

#[derive(Serialize, Deserialize)]
enum Request {
    Count(String),
    Goodbye,
}

async fn send_requests(pg: &ProcessGroup) -> Result<()> {
    for index in (pg.rank()..WORDS).step_by(pg.world_size()) {
        let word = format!("word{}", index * index % 7);
        let owner = word.bytes().map(usize::from).sum::<usize>() % pg.world_size();
        pg.isend_object(&Request::Count(word), owner, REQUESTS).await?;
        sleep(TICK).await;
    }
    for rank in 0..pg.world_size() {
        pg.isend_object(&Request::Goodbye, rank, REQUESTS).await?;
    }
    Ok(())
}

/// Returns the counts of all ranks.
async fn serve(pg: &ProcessGroup, served: &AtomicUsize) -> Result<BTreeMap<String, usize>> {
    let (mut counts, mut clients) = (BTreeMap::new(), pg.world_size());
    let publish = |counts: &BTreeMap<_, _>| served.store(counts.values().sum(), Ordering::Relaxed);
    let mut ticks = interval(TICK);
    while clients > 0 {
        tokio::select! {
            request = pg.irecv_object(Source::Any, REQUESTS) => match request?.0 {
                Request::Count(word) => *counts.entry(word).or_default() += 1,
                Request::Goodbye => clients -= 1,
            },
            _ = ticks.tick() => publish(&counts),
        }
    }
    publish(&counts);
    let all = pg.named("counts").enqueue(move |pg| pg.all_gather_object(&counts)).await?;
    Ok(all.into_iter().flatten().collect())
}

async fn watch(pg: ProcessGroup, served: Arc<AtomicUsize>) -> Result<()> {
    loop {
        let own = served.load(Ordering::Relaxed);
        if pg.enqueue(move |pg| pg.all_reduce_value(own, ReduceOp::Sum)).await? == WORDS {
            return Ok(pg.close_async().await?);
        }
        sleep(10 * TICK).await;
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    // These two block, so they come before the tasks.
    let pg = c10d::init()?;
    let watchers = pg.split(Some(0), 0)?.ok_or("every rank has a colour")?;

    let served = Arc::new(AtomicUsize::new(0));
    let watcher = tokio::spawn(c10d::with_label("task", "watch", watch(watchers, served.clone())));
    let ((), counts) = tokio::try_join!(
        c10d::with_label("task", "send", send_requests(&pg)),
        c10d::with_label("task", "serve", serve(&pg, &served)),
    )?;
    watcher.await??;
    if pg.rank() == 0 {
        println!("{counts:?}");
    }
    Ok(pg.close_async().await?)
}
