//! What a launcher tells its workers, and the store that follows from it.

mod desk;
mod launcher;
mod master;
mod method;
mod scratch;
mod slurm;
mod tls;
mod variables;

pub use self::desk::{Desk, Report, Roll, Ticket};
pub use self::launcher::{Alone, Launch, Launcher};
pub use self::master::Master;
pub use self::method::Method;
pub use self::tls::{TLS_VARIABLES, tls_files};
pub use self::variables::{TIMES, flag, number, parse_time, path, text, variable};
