//! Once a group is warm, a blocking call allocates nothing. Only a call between hosts that has
//! several windows allocates, once for its lanes.

#![cfg(feature = "gloo")]
#![allow(unsafe_code)]

#[path = "support/mod.rs"]
#[allow(dead_code)]
mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ops::DerefMut;
use std::time::{Duration, Instant};

use c10d::{ProcessGroup, ReduceOp, Result, SharedBuffer};

use crate::support::on_every_layout;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every request goes on to the system's allocator, and the counter has no destructor.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller upholds the contract of `GlobalAlloc::alloc`, which `System` shares.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller passes a block that `alloc` got from `System` with this layout.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static COUNTING: Counting = Counting;

type Call = fn(&ProcessGroup, &mut [f32], &mut [f32]) -> Result<()>;

const CALLS: [(&str, Call); 10] = [
    ("barrier", |pg, _, _| pg.barrier()),
    ("broadcast", |pg, a, _| pg.broadcast(a, 1)),
    ("all_reduce", |pg, a, _| pg.all_reduce(a, ReduceOp::Max)),
    ("reduce", |pg, a, _| pg.reduce(a, ReduceOp::Max, 1)),
    ("all_gather", |pg, a, _| pg.all_gather_in_place(a)),
    ("reduce_scatter", |pg, a, _| pg.reduce_scatter_in_place(a, ReduceOp::Max)),
    ("gather", |pg, a, b| pg.gather(&a[..a.len() / 4], b, 1)),
    ("scatter", |pg, a, b| pg.scatter(a, &mut b[..a.len() / 4], 1)),
    ("all_to_all", |pg, a, b| pg.all_to_all(a, b)),
    ("send_recv", |pg, a, b| {
        pg.send_recv(a, (pg.rank() + 1) % 4, b, (pg.rank() + 3) % 4, 0).map(drop)
    }),
];

#[test]
fn the_steady_state_allocates_nothing() {
    on_every_layout(4, |pg, _| {
        let before = ALLOCATIONS.get();
        drop(std::hint::black_box(Box::new(0u8)));
        assert_eq!(ALLOCATIONS.get(), before + 1);

        // Warm up, with enough calls to fill the log of calls too.
        for _ in 0..2048 {
            pg.barrier().unwrap();
            pg.send_recv(&[0u8], pg.rank(), &mut [0u8], pg.rank(), 0).unwrap();
        }
        let kinds = [(4, false), (1 << 16, false), (1 << 16, true)];
        for ((name, call), (len, is_shared)) in
            CALLS.into_iter().flat_map(|it| kinds.map(|kind| (it, kind)))
        {
            let buffer = || -> Box<dyn DerefMut<Target = [f32]>> {
                if is_shared {
                    Box::new(SharedBuffer::zeroed(len).unwrap())
                } else {
                    Box::new(vec![0.0; len])
                }
            };
            let (mut a, mut b) = (buffer(), buffer());
            let allocates = |_: &usize| {
                pg.barrier().unwrap();
                let before = ALLOCATIONS.get();
                let started = Instant::now();
                call(&pg, &mut a, &mut b).unwrap();
                // A call that has waited for long asks its peers why.
                ALLOCATIONS.get() > before && started.elapsed() < Duration::from_millis(90)
            };
            let calls: Vec<usize> = (0..100).filter(allocates).filter(|&call| call > 0).collect();
            // A link's pools grow in whichever call first finds more messages waiting than any
            // call before, so a few calls may allocate. A routine allocation would show in all.
            let uses_links =
                name == "send_recv" || (0..4).any(|rank| pg.transport_to(rank) == "TCP");
            let allowed = if uses_links { 10 } else { 0 };
            assert!(calls.len() <= allowed, "{name} of {len} allocated in calls {calls:?}");
        }
    });
}
