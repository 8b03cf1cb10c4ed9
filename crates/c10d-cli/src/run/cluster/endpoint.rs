//! Where the job's store is, and which launcher serves it.

use std::sync::Arc;

use anyhow::ensure;
use c10d::store::{TcpStore, TcpStoreServer};
use c10d_bootstrap::launch::{Desk, Master};

use crate::run::args::{Args, Rendezvous};

/// `torchrun`'s default for `--rdzv-endpoint`.
const ENDPOINT_PORT: u16 = 29_400;

/// The store's address, and whether the rendezvous is static, which means that node 0 serves it.
pub(super) fn locate(args: &Args) -> anyhow::Result<(Master, bool)> {
    let nnodes = args.nnodes.most;
    let node_rank = args.node_rank.unwrap_or(0);
    ensure!(
        node_rank < nnodes,
        "--node-rank is {node_rank}, but must be less than --nnodes, which is {nnodes}"
    );
    ensure!(
        !args.standalone || nnodes == 1,
        "--standalone is for one node, and --nnodes is {nnodes}"
    );
    let endpoint =
        args.rdzv_endpoint.as_deref().filter(|endpoint| !endpoint.is_empty() && !args.standalone);
    let is_static = match (endpoint, args.rdzv_backend) {
        (None, _) => true,
        (Some(_), Some(backend)) => backend == Rendezvous::Static,
        (Some(_), None) => args.node_rank.is_some(),
    };
    let usual_port = if is_static { Master::USUAL_PORT } else { ENDPOINT_PORT };
    let endpoint = endpoint.and_then(|endpoint| Master::parse(endpoint, Some(usual_port)));
    let master = endpoint.unwrap_or_else(|| {
        let host = args.master_addr.clone().unwrap_or("127.0.0.1".into());
        let port = match args.master_port {
            Some(port) if !args.standalone => port,
            _ if nnodes == 1 => 0,
            _ => usual_port,
        };
        Master { host, port }
    });
    ensure!(
        master.port != 0 || nnodes == 1,
        "the other nodes cannot find a store on port 0; name a port"
    );
    Ok((master, is_static))
}

/// Connects to the store, and first starts it if that falls to this node. It also returns the address
/// at which this node's ranks reach the store.
pub(super) fn open_store(
    args: &Args,
    master: Master,
    is_static: bool,
    run_id: &str,
) -> anyhow::Result<(Master, TcpStore, Option<Arc<TcpStoreServer>>)> {
    let options = Desk::options()?.timeout(args.node_timeout());
    let try_to_serve = || {
        let may_serve = match args.rdzv_conf.is_host {
            _ if is_static => args.node_rank.unwrap_or(0) == 0,
            Some(is_host) => is_host,
            None => master.is_here(),
        };
        let own = if args.nnodes.most == 1 { master.on_loopback() } else { master.clone() };
        match may_serve.then(|| own.serve(run_id, &options)).transpose() {
            Err(error) if !is_static && Master::is_taken(&error) => Ok(None),
            outcome => outcome.map_err(|error| {
                let advice =
                    "another job has it, or a second launcher claims node 0; choose another port";
                Master::explain_taken(error, advice)
            }),
        }
    };
    let served_by = if is_static { "node 0" } else { "its host" };
    let mut served = try_to_serve();
    // The name may come to mean this host only later, as that of a Kubernetes service does.
    let anothers = matches!(served, Ok(None)).then(|| {
        master.connect_while(Some(run_id), served_by, &options, || {
            served = try_to_serve();
            matches!(served, Ok(None))
        })
    });
    let Some((server, address)) = served? else {
        return Ok((master, anothers.expect("a node that does not serve has dialled")?, None));
    };
    let client = address.connect(Some(run_id), served_by, &options)?;
    Ok((address, client, Some(server)))
}
