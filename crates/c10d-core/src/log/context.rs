//! The caller's context: labels and the `tracing` span, which follow work from thread to thread.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, thread};

/// An immutable chain of labels, innermost first.
#[derive(Clone, Debug, Default)]
pub(crate) struct Labels(Option<Arc<Label>>);

#[derive(Debug)]
struct Label {
    pair: Pair,
    outer: Labels,
}

/// A key and its value. Its address tells which guard it belongs to.
type Pair = Arc<(String, String)>;

thread_local! {
    static LABELS: RefCell<Labels> = const { RefCell::new(Labels(None)) };
    /// Stands for this thread with its present labels. It is 0 until one is needed.
    static VERSION: Cell<u64> = const { Cell::new(0) };
    static THREAD_NAME: Arc<str> = {
        let thread = thread::current();
        thread.name().map_or_else(|| format!("{:?}", thread.id()).into(), Into::into)
    };
}

/// The thread that made a call, and the labels that it had.
#[derive(Clone, Debug, Default)]
pub(super) struct Caller {
    version: u64,
    /// `None` while the thread exits.
    pub(super) thread: Option<Arc<str>>,
    pub(super) labels: Labels,
}

impl Caller {
    /// Makes this the calling thread. Mostly it is already, and one comparison shows that.
    #[inline]
    pub(super) fn update(&mut self) {
        let version = VERSION.get();
        if version == 0 || version != self.version {
            self.replace();
        }
    }

    #[inline(never)]
    fn replace(&mut self) {
        static NEXT_VERSION: AtomicU64 = AtomicU64::new(1);
        if VERSION.get() == 0 {
            VERSION.set(NEXT_VERSION.fetch_add(1, Ordering::Relaxed));
        }
        let thread = THREAD_NAME.try_with(Arc::clone).ok();
        *self = Self { version: VERSION.get(), thread, labels: Labels::current() };
    }
}

impl Labels {
    /// This thread's labels; none while the thread exits.
    #[inline]
    pub(crate) fn current() -> Self {
        LABELS.try_with(|labels| labels.borrow().clone()).unwrap_or_default()
    }

    /// Makes these the thread's labels, unless it is exiting, and returns those that it had.
    fn install(self) -> Self {
        VERSION.set(0);
        LABELS.try_with(|labels| labels.replace(self)).unwrap_or_default()
    }

    fn with(self, pair: Pair) -> Self {
        Self(Some(Arc::new(Label { pair, outer: self })))
    }

    fn without(&self, pair: &Pair) -> Self {
        match self.0.as_deref() {
            Some(label) if Arc::ptr_eq(&label.pair, pair) => label.outer.clone(),
            Some(label) => label.outer.without(pair).with(label.pair.clone()),
            None => Self(None),
        }
    }

    /// The innermost value of each key, outermost key first.
    pub(crate) fn pairs(&self) -> Vec<(&str, &str)> {
        let mut pairs: Vec<(&str, &str)> = Vec::new();
        let innermost_first =
            std::iter::successors(self.0.as_deref(), |label| label.outer.0.as_deref());
        for label in innermost_first {
            let (key, value) = &*label.pair;
            if pairs.iter().all(|(inner, _)| inner != key) {
                pairs.push((key, value));
            }
        }
        pairs.reverse();
        pairs
    }
}

/// Writes ` [key=value ...]`, or nothing.
impl fmt::Display for Labels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<String> =
            self.pairs().iter().map(|(key, value)| format!("{key}={value}")).collect();
        if pairs.is_empty() { Ok(()) } else { write!(f, " [{}]", pairs.join(" ")) }
    }
}

/// Labels every call that this thread makes or enqueues until the guard is dropped.
///
/// Labels show in errors, logs and the flight record. They nest, and an inner label hides an outer
/// one with the same key. Other tasks share the thread, so across an `.await` use [`with_label`].
///
/// ```
/// # c10d::run_on_threads(3, |pg| {
/// let _step = c10d::label("step", 42);
/// let error = pg.broadcast(&mut [0u8], 9).unwrap_err();
/// assert!(error.to_string().contains("[step=42]"));
/// # Ok(()) }).unwrap();
/// ```
pub fn label(key: impl Into<String>, value: impl fmt::Display) -> LabelGuard {
    let pair = Arc::new((key.into(), value.to_string()));
    Labels::current().with(pair.clone()).install();
    LabelGuard { pair, not_send: PhantomData }
}

/// Labels every call that `future` makes or enqueues, on whichever thread it is polled, and no others.
///
/// A [`label`] inside it follows the future too.
///
/// ```
/// # c10d::run_on_threads(3, |pg| futures_executor::block_on(async {
/// let request = async { pg.isend_object("hello", 9, 0).await };
/// let error = c10d::with_label("request", 7, request).await.unwrap_err();
/// assert!(error.to_string().contains("[request=7]"));
/// # Ok(()) })).unwrap();
/// ```
pub fn with_label<F: IntoFuture>(
    key: impl Into<String>,
    value: impl fmt::Display,
    future: F,
) -> impl Future<Output = F::Output> {
    let (pair, future) = (Arc::new((key.into(), value.to_string())), future.into_future());
    async move {
        let mut labels = Labels::current().with(pair);
        let mut future = pin!(future);
        poll_fn(|context| {
            let _own = Restore(std::mem::take(&mut labels).install());
            let poll = future.as_mut().poll(context);
            labels = Labels::current();
            poll
        })
        .await
    }
}

/// Ends one [`label`] when it is dropped. Guards may be dropped in any order.
#[derive(Debug)]
#[must_use = "the label ends when the guard is dropped"]
pub struct LabelGuard {
    pair: Pair,
    not_send: PhantomData<*const ()>,
}

impl Drop for LabelGuard {
    fn drop(&mut self) {
        Labels::current().without(&self.pair).install();
    }
}

/// Gives a thread its own labels back.
struct Restore(Labels);

impl Drop for Restore {
    fn drop(&mut self) {
        std::mem::take(&mut self.0).install();
    }
}

/// What a queued closure takes along from the thread that submitted it.
pub(crate) struct Context {
    labels: Labels,
    span: tracing::Span,
    dispatch: tracing::Dispatch,
}

impl Context {
    pub(crate) fn capture() -> Self {
        let dispatch = tracing::dispatcher::get_default(Clone::clone);
        Self { labels: Labels::current(), span: tracing::Span::current(), dispatch }
    }

    /// Runs `work` in this context, and restores the thread's own even if it panics.
    pub(crate) fn run<T>(self, work: impl FnOnce() -> T) -> T {
        let _own = Restore(self.labels.install());
        tracing::dispatcher::with_default(&self.dispatch, || self.span.in_scope(work))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guards_may_be_dropped_in_any_order() {
        let shown = || Labels::current().to_string();
        let epoch = label("epoch", 7);
        let mut step = label("step", 0);
        drop(std::mem::replace(&mut step, label("step", 1)));
        assert_eq!(shown(), " [epoch=7 step=1]");
        drop(epoch);
        assert_eq!(shown(), " [step=1]");
        drop(step);
        assert_eq!(shown(), "");
    }
}
