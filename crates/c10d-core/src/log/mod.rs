//! The calls that a rank has made.
//!
//! The `history` of each group numbers and stamps its collectives, and answers other ranks'
//! questions about them. The `recorder` keeps the latest calls of all groups, with the caller's
//! `context`, and writes them as a flight [`record`].

mod context;
mod history;
pub mod record;
mod recorder;

pub(crate) use self::context::{Context, Labels};
pub use self::context::{LabelGuard, label};
pub(crate) use self::history::History;
pub use self::history::{LoggedCall, RankStatus};
pub(crate) use self::recorder::CallKey;
pub use self::recorder::Recorder;
