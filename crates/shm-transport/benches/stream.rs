//! This crate's streams beside `UnixStream`, between two processes, in alternating rounds.
//!
//! Both kinds run the same code. The benchmark prints the rows of a Markdown table.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use shm_transport::{Address, Listener, Stream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const ROUNDS: usize = 9;
const TRIPS: u32 = 20_000;
/// A gigabyte goes in pieces of this size.
const PIECE: usize = 64 << 10;
const PIECES: usize = (1 << 30) / PIECE;

/// Microseconds for a round trip of 64 bytes, and GB/s one way.
type Figures = [f64; 2];

/// Times round trips and then a one-way transfer. Only the figures of the side that `$leads` are
/// reported. `$wait` is `await` for an async stream, and absent for a blocking one.
macro_rules! converse {
    ($stream:ident, $leads:ident $(, $wait:tt)?) => {{
        let mut message = [0; 64];
        let mut started = Instant::now();
        for trip in 0..TRIPS + TRIPS / 10 {
            if trip == TRIPS / 10 {
                started = Instant::now();
            }
            if $leads {
                $stream.write_all(&[trip as u8; 64])$(.$wait)??;
            }
            $stream.read_exact(&mut message)$(.$wait)??;
            ensure!(message == [trip as u8; 64], "a message is wrong");
            if !$leads {
                $stream.write_all(&message)$(.$wait)??;
            }
        }
        let trip = started.elapsed() / TRIPS;

        let mut piece = vec![0; PIECE];
        let started = Instant::now();
        for index in 0..PIECES {
            // As a program would, the writer makes its bytes anew.
            if $leads {
                piece.fill(index as u8);
                $stream.write_all(&piece)$(.$wait)??;
            } else {
                $stream.read_exact(&mut piece)$(.$wait)??;
                ensure!([piece[0], piece[PIECE - 1]] == [index as u8; 2], "a piece is wrong");
            }
        }
        if $leads {
            $stream.read_exact(&mut message)$(.$wait)??;
        } else {
            $stream.write_all(&message)$(.$wait)??;
        }
        let rate = (PIECE * PIECES) as f64 / started.elapsed().as_secs_f64();
        Ok([trip.as_secs_f64() * 1e6, rate / 1e9])
    }};
}

fn blocking(mut stream: impl Read + Write, leads: bool) -> Result<Figures> {
    converse!(stream, leads)
}

async fn with_tokio(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    leads: bool,
) -> Result<Figures> {
    converse!(stream, leads, await)
}

async fn unix(stream: UnixStream, style: &str, leads: bool) -> Result<Figures> {
    if style == "blocking" {
        return blocking(stream, leads);
    }
    stream.set_nonblocking(true)?;
    with_tokio(tokio::net::UnixStream::from_std(stream)?, leads).await
}

/// The child process.
async fn lead(kind: &str, style: &str, address: &Address) -> Result<Figures> {
    match (kind, style) {
        ("unix", _) => {
            let name = SocketAddr::from_abstract_name(&address.to_string()["shm://".len()..])?;
            unix(UnixStream::connect_addr(&name)?, style, true).await
        }
        (_, "blocking") => blocking(Stream::connect(address)?, true),
        _ => with_tokio(shm_transport::tokio::Stream::connect(address).await?, true).await,
    }
}

async fn round(kind: &str, style: &str) -> Result<Figures> {
    let start = |address: &Address| {
        let mut leader = Command::new(std::env::current_exe()?);
        leader
            .args([kind, style, &address.to_string()])
            .stdout(std::process::Stdio::piped())
            .spawn()
    };
    let leader;
    if (kind, style) == ("shm", "tokio") {
        let listener = shm_transport::tokio::Listener::bind()?;
        leader = start(listener.local_addr())?;
        with_tokio(listener.accept().await?, false).await?;
    } else {
        let listener = Listener::bind()?;
        leader = start(listener.local_addr())?;
        if kind == "shm" {
            blocking(listener.accept()?, false)?;
        } else {
            let listener = UnixListener::from(listener);
            listener.set_nonblocking(false)?;
            unix(listener.accept()?.0, style, false).await?;
        }
    }
    serde_json::from_slice(&leader.wait_with_output()?.stdout).context("the leader failed")
}

fn median(rounds: &[Figures], index: usize) -> f64 {
    let mut samples: Vec<_> = rounds.iter().map(|figures| figures[index]).collect();
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    if let [_, kind, style, address] = &std::env::args().collect::<Vec<_>>()[..] {
        println!("{:?}", lead(kind, style, &address.parse()?).await?);
        return Ok(());
    }
    for style in ["blocking", "tokio"] {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            ours.push(round("shm", style).await?);
            theirs.push(round("unix", style).await?);
        }
        for (index, work) in ["round trip of 64 B, µs", "one way, GB/s"].into_iter().enumerate() {
            let (ours, theirs) = (median(&ours, index), median(&theirs, index));
            let ratio = if index == 0 { theirs / ours } else { ours / theirs };
            println!("| {style}: {work} | {ours:.2} | {theirs:.2} | **{ratio:.1}** |");
        }
    }
    Ok(())
}
