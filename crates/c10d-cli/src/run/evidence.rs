//! Keeping the ranks' flight records as they are before the launcher's first signal. After it they
//! would only say that some rank has died.

use std::process;
use std::time::Duration;

use c10d_control::inspection::{Resident, visitor};
use c10d_sys::host;

/// How long the ranks get to write. A network file system may take a while.
const WRITING_TIME: Duration = Duration::from_secs(3);

/// Has this launcher's ranks write their records, and with `whole_job` those of the other nodes too. Ranks
/// that are stopped write last, after `resume`, since the others would go on with them.
pub(super) fn secure(whole_job: bool, resume: impl FnOnce()) {
    let mut ranks = Resident::find(|pid| host::lineage(pid).any(|it| it == process::id()));
    ranks.retain(|rank| rank.nameplate.has_trace_dir);
    let (stopped, running): (Vec<_>, Vec<_>) =
        ranks.into_iter().partition(|it| host::is_stopped(it.pid));
    // The job must end even if its records cannot be had.
    let _ = visitor::seal(&running, whole_job, WRITING_TIME);
    if !stopped.is_empty() {
        resume();
        let _ = visitor::seal(&stopped, whole_job, WRITING_TIME);
    }
}
