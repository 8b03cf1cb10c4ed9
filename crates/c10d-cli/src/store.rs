//! `c10d store`: a server that stands alone.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;

use c10d::store::{TcpStoreOptions, TcpStoreServer};
use c10d_bootstrap::launch;
use c10d_bootstrap::launch::Master;
use nix::sys::signal::{SigSet, Signal};

use crate::limits::Descriptors;
use c10d_core::size::parse_size;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The address to listen on; `::` is every address
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1", value_parser = parse_address)]
    bind: IpAddr,

    /// With 0 the kernel picks one
    #[arg(short, long, default_value = "29400")]
    port: u16,

    /// How much it may hold
    #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = parse_size)]
    capacity: usize,
}

fn parse_address(text: &str) -> Result<IpAddr, &'static str> {
    Master::parse_host(text)
        .and_then(|host| host.parse().ok())
        .ok_or("expected an IPv4 or IPv6 address")
}

pub(crate) fn main(args: &Args) -> anyhow::Result<ExitCode> {
    // The signals are blocked before the server's thread starts, so that it inherits the mask.
    let stopping = Signal::SIGINT | Signal::SIGTERM;
    SigSet::thread_block(&stopping)?;
    Descriptors::raise()?;
    let options = TcpStoreOptions::default()
        .capacity(args.capacity)
        .secret(launch::text("C10D_SECRET")?.unwrap_or_default())
        .tls_files(launch::tls_files(launch::TLS_VARIABLES)?);
    let server = TcpStoreServer::bind(SocketAddr::new(args.bind, args.port), &options)?;
    writeln!(io::stdout(), "{}", server.local_addr())?;
    stopping.wait()?;
    Ok(ExitCode::SUCCESS)
}
