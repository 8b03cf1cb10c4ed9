//! tarpc between two processes: over shared memory if they are in one domain, and else over TCP.
//!
//! With no arguments it starts its own server and calls it. Or run `rpc serve [IP]`, and pass the
//! line that it prints to `rpc call`.

use std::io;
use std::net::SocketAddr;
use std::process::Stdio;

use anyhow::{Context as _, Result, bail, ensure};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use shm_transport::tokio::{Listener, Stream};
use shm_transport::{Address, Domain};
use tarpc::context::{self, Context};
use tarpc::serde_transport::Transport;
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Bincode;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Command;

#[tarpc::service]
trait Calculator {
    async fn sum(numbers: Vec<u64>) -> u64;
}

#[derive(Clone)]
struct Server;

impl Calculator for Server {
    async fn sum(self, _: Context, numbers: Vec<u64>) -> u64 {
        numbers.into_iter().fold(0, u64::wrapping_add)
    }
}

/// What a server publishes, wherever its clients look for it.
#[derive(Serialize, Deserialize)]
struct Card {
    shm: Option<(Domain, Address)>,
    tcp: SocketAddr,
}

fn answer(stream: impl AsyncRead + AsyncWrite + Send + 'static) {
    let channel = BaseChannel::with_defaults(Transport::from((stream, Bincode::default())));
    tokio::spawn(channel.execute(Server.serve()).for_each(|reply| reply));
}

async fn serve(ip: &str) -> Result<()> {
    let near = Listener::bind()?;
    let far = TcpListener::bind((ip, 0)).await?;
    let shm = Domain::current().ok().map(|domain| (domain, near.local_addr().clone()));
    println!("{}", serde_json::to_string(&Card { shm, tcp: far.local_addr()? })?);
    loop {
        tokio::select! {
            stream = near.accept() => answer(stream?),
            stream = far.accept() => answer(stream?.0),
        }
    }
}

fn client(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> CalculatorClient {
    CalculatorClient::new(Default::default(), Transport::from((stream, Bincode::default()))).spawn()
}

/// Returns a client, and the address that it connected to.
async fn connect(card: Card) -> io::Result<(CalculatorClient, String)> {
    if let Some((domain, address)) = card.shm
        && Domain::current().is_ok_and(|ours| ours == domain)
        && let Ok(stream) = Stream::connect(&address).await
    {
        return Ok((client(stream), address.to_string()));
    }
    let stream = TcpStream::connect(card.tcp).await?;
    stream.set_nodelay(true)?;
    Ok((client(stream), format!("tcp://{}", card.tcp)))
}

async fn call(card: &str) -> Result<()> {
    let card = serde_json::from_str(card).context("that is not a line from `rpc serve`")?;
    let (calculator, address) = connect(card).await?;
    let sum = calculator.sum(context::current(), (1..=200_000).collect()).await?;
    ensure!(sum == 200_000 * 200_001 / 2, "{address} gave the wrong sum {sum}");
    println!("the sum {sum} came from {address}");
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve"] => serve("127.0.0.1").await,
        ["serve", ip] => serve(ip).await,
        ["call", card] => call(card).await,
        [] => {
            let mut server = Command::new(std::env::current_exe()?);
            let mut server =
                server.arg("serve").stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
            let mut lines = BufReader::new(server.stdout.take().context("no pipe")?).lines();
            call(&lines.next_line().await?.context("the server did not start")?).await
        }
        _ => bail!("usage: rpc [serve [IP] | call LINE]"),
    }
}
