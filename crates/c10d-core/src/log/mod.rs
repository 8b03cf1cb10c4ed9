//! The calls that a rank has made.
//!
//! Each group has a `call_log`, which numbers and stamps its collectives, keeps an `entry` for each
//! of its latest calls with the caller's `context`, and answers other ranks' questions about them.
//! The `recorder` merges the logs of all groups, and writes them as a flight [`record`], from which
//! a rank's [`pace`] can be read.

mod call_log;
mod context;
mod entry;
pub mod pace;
pub mod record;
mod recorder;
mod ring;
mod stats;

pub(crate) use self::call_log::{CallLog, Ending, EntryId};
pub use self::call_log::{LoggedCall, RankStatus};
pub(crate) use self::context::{Context, Labels};
pub use self::context::{LabelGuard, label, with_label};
pub(crate) use self::entry::Summary;
pub use self::recorder::Recorder;
pub use self::stats::Stats;
