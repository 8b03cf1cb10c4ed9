//! The calls of a group that have been waiting for a while, for whoever looks at the job.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use crate::call::CallId;

#[derive(Clone, Debug)]
pub struct Wait {
    pub call_id: CallId,
    /// The ranks of the group that it needs to hear from next.
    pub ranks: Vec<usize>,
    /// Without the time during which this process was suspended.
    pub waited: Duration,
    /// Whether some rank has warned of a hang since it began.
    pub is_warned: bool,
}

/// Each wait belongs to its call's deadline, and ends with that.
#[derive(Debug, Default)]
pub struct Waits(Mutex<Vec<Weak<Mutex<Wait>>>>);

impl Waits {
    pub(crate) fn add(&self, call_id: CallId) -> Arc<Mutex<Wait>> {
        let wait = Wait { call_id, ranks: Vec::new(), waited: Duration::ZERO, is_warned: false };
        let (wait, mut all) = (Arc::new(Mutex::new(wait)), self.0.lock());
        if all.len() == all.capacity() {
            all.retain(|wait| wait.strong_count() > 0);
        }
        all.push(Arc::downgrade(&wait));
        wait
    }

    pub fn mark_warned(&self) {
        self.0.lock().iter().filter_map(Weak::upgrade).for_each(|it| it.lock().is_warned = true);
    }

    pub fn list(&self) -> Vec<Wait> {
        self.0.lock().iter().filter_map(|wait| Some(wait.upgrade()?.lock().clone())).collect()
    }
}
