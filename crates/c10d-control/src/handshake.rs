//! How every connection between ranks begins, over TCP or a UNIX socket.
//!
//! The kernel reuses freed addresses, so the caller names the job and the rank that it means to
//! reach. Both sides then prove that they know the secret, which is empty by default.
//!
//! ```text
//! caller -> preamble, hello (with a nonce)
//! caller <- preamble, verdict, nonce, proof
//! caller -> proof
//! ```

use std::io;

use c10d_sys::secret;
use c10d_sys::secret::{Proof, Secret};
use c10d_sys::tls::Tls;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const MAGIC: [u8; 4] = *b"c10d";
/// The version of this handshake and of all that follows it. Only the preamble never changes.
pub(crate) const VERSION: u8 = 5;
/// A hello is padded to this length, so that a stranger cannot make us wait for or reserve more.
const HELLO_LEN: usize = 80;

/// Who this rank is.
#[derive(Clone, Debug)]
pub struct Credentials {
    /// Random, and the same for all ranks of one `init`.
    pub job: u128,
    pub rank: usize,
    pub world_size: usize,
    pub secret: Secret,
    /// If set, TLS comes before this handshake on every TCP connection.
    pub tls: Option<Tls>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// A link between the two control planes.
    Control,
    /// A backend's link over shared memory.
    Rings,
    /// One of the TCP connections of a backend's link.
    Data(Stripe),
    /// A request for the job's roster.
    Roster,
    /// A request for the shared segment of the group with this id.
    Segment(u64),
    /// A request for the memory of the `SharedBuffer` with this id.
    Buffer(u64),
    /// A visitor's request for where the rank stands.
    Report,
    /// A visitor's request for the rank's flight record.
    Record,
}

/// A connection's place among those that make up one link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stripe {
    /// Grows with each link that the caller dials.
    pub link: u64,
    pub index: u8,
    pub count: u8,
}

#[derive(Debug, Serialize, Deserialize)]
struct Hello {
    job: u128,
    from: usize,
    to: usize,
    purpose: Purpose,
    nonce: u128,
}

const WELCOME: u8 = 0;
const OTHER_JOB: u8 = 1;

/// Why a rank could not be reached.
#[derive(Debug)]
pub enum Failure {
    /// Nobody, or somebody else, answered at its address. The rank may be gone, or a firewall may
    /// be in the way.
    Refused(String),
    /// This attempt failed, but another may succeed.
    Transient(io::Error),
    /// No attempt will succeed.
    Fatal(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::ConnectionRefused => Self::Refused(error.to_string()),
            io::ErrorKind::PermissionDenied
            | io::ErrorKind::InvalidData
            | io::ErrorKind::OutOfMemory => Self::Fatal(error),
            _ if c10d_sys::process::is_out_of_descriptors(&error) => Self::Fatal(error),
            _ => Self::Transient(error),
        }
    }
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(reason) => Self::other(reason),
            Failure::Transient(error) | Failure::Fatal(error) => error,
        }
    }
}

fn refusal(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, reason.into())
}

const WRONG_SECRET: &str = "the two ends do not have the same C10D_SECRET";

async fn read<const N: usize>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

/// Why a preamble is not ours, if it is not.
fn preamble_problem([magic @ .., version]: [u8; 5]) -> Option<String> {
    if magic != MAGIC {
        return Some("the peer does not speak the c10d protocol".into());
    }
    if version != VERSION {
        return Some(format!(
            "the peer speaks version {version} of the c10d protocol, \
             and this process version {VERSION}"
        ));
    }
    None
}

impl Credentials {
    /// Calls rank `to`.
    pub async fn call(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        to: usize,
        purpose: Purpose,
    ) -> Result<(), Failure> {
        let mut hello = [0; HELLO_LEN];
        let greeting =
            Hello { job: self.job, from: self.rank, to, purpose, nonce: secret::nonce()? };
        postcard::to_slice(&greeting, &mut hello).map_err(io::Error::other)?;
        stream.write_all(&[&MAGIC[..], &[VERSION], &hello].concat()).await?;

        // The ranks of one job compared versions when they met, so a peer whose preamble differs is
        // not one of them.
        if let Some(reason) = preamble_problem(read(stream).await?) {
            return Err(Failure::Refused(reason));
        }
        if read(stream).await? != [WELCOME] {
            return Err(Failure::Refused(
                "the peer belongs to another job, or is another rank".into(),
            ));
        }
        let nonce: [u8; 16] = read(stream).await?;
        let proof: Proof = read(stream).await?;
        if !self.secret.verify(&[b"callee", &hello, &nonce], &proof) {
            return Err(refusal(WRONG_SECRET).into());
        }
        let own_proof = self.secret.prove(&[b"caller", &hello, &nonce]);
        Ok(stream.write_all(&own_proof).await?)
    }

    /// Answers a call, and returns the caller's rank and purpose.
    pub async fn answer(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> io::Result<(usize, Purpose)> {
        let preamble = [&MAGIC[..], &[VERSION]].concat();
        if let Some(reason) = preamble_problem(read(stream).await?) {
            stream.write_all(&preamble).await?;
            return Err(refusal(reason));
        }
        let hello: [u8; HELLO_LEN] = read(stream).await?;
        let meant_for_us = |hello: &Hello| {
            hello.job == self.job && hello.to == self.rank && hello.from < self.world_size
        };
        let Some(Hello { from, purpose, .. }) =
            postcard::from_bytes(&hello).ok().filter(meant_for_us)
        else {
            stream.write_all(&[&preamble[..], &[OTHER_JOB]].concat()).await?;
            return Err(refusal("the peer belongs to another job, or wants another rank"));
        };
        let nonce = secret::nonce()?.to_le_bytes();
        let proof = self.secret.prove(&[b"callee", &hello, &nonce]);
        stream.write_all(&[&preamble[..], &[WELCOME], &nonce, &proof].concat()).await?;
        let proof: Proof = read(stream).await?;
        if !self.secret.verify(&[b"caller", &hello, &nonce], &proof) {
            return Err(refusal(WRONG_SECRET));
        }
        Ok((from, purpose))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn credentials(job: u128, rank: usize, secret: &str) -> Credentials {
        Credentials {
            job,
            rank,
            world_size: 65_536,
            secret: Secret::new(secret.as_bytes()),
            tls: None,
        }
    }

    async fn handshake(
        caller: Credentials,
        to: usize,
        callee: Credentials,
    ) -> (Result<(), Failure>, io::Result<(usize, Purpose)>) {
        let (mut a, mut b) = tokio::io::duplex(256);
        tokio::join!(
            async move { caller.call(&mut a, to, Purpose::Segment(u64::MAX)).await },
            async move { callee.answer(&mut b).await }
        )
    }

    #[tokio::test]
    async fn ranks_of_one_job_accept_each_other() {
        let (called, answered) = handshake(
            credentials(u128::MAX, 65_535, "s"),
            65_534,
            credentials(u128::MAX, 65_534, "s"),
        )
        .await;
        called.unwrap();
        assert_eq!(answered.unwrap(), (65_535, Purpose::Segment(u64::MAX)));
    }

    #[tokio::test]
    async fn another_job_or_rank_is_refused() {
        for (job, rank) in [(2, 1), (1, 2)] {
            let (called, answered) =
                handshake(credentials(1, 0, ""), 1, credentials(job, rank, "")).await;
            assert!(
                matches!(called, Err(Failure::Refused(reason)) if reason.contains("another job"))
            );
            assert!(answered.unwrap_err().to_string().contains("another job"));
        }
    }

    #[tokio::test]
    async fn another_secret_is_refused() {
        for (ours, theirs) in [("a", "b"), ("", "b"), ("a", "")] {
            let (called, answered) =
                handshake(credentials(1, 0, ours), 1, credentials(1, 1, theirs)).await;
            assert!(
                matches!(called, Err(Failure::Fatal(error)) if error.to_string().contains("C10D_SECRET"))
            );
            assert!(answered.is_err());
        }
    }

    async fn answer_to(bytes: &[u8]) -> io::Result<(usize, Purpose)> {
        credentials(1, 1, "s").answer(&mut tokio::io::join(bytes, tokio::io::sink())).await
    }

    #[tokio::test]
    async fn another_version_is_refused_by_number() {
        assert!(answer_to(b"c10d\x01").await.unwrap_err().to_string().contains("version 1"));
    }

    #[tokio::test]
    async fn a_caller_that_knows_the_job_but_not_the_secret_is_refused() {
        let mut hello = [0; HELLO_LEN];
        let greeting = Hello { job: 1, from: 0, to: 1, purpose: Purpose::Rings, nonce: 0 };
        postcard::to_slice(&greeting, &mut hello).unwrap();
        let error =
            answer_to(&[&MAGIC[..], &[VERSION], &hello, &[0; 32]].concat()).await.unwrap_err();
        assert_eq!(error.to_string(), WRONG_SECRET);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn noise_is_never_accepted_as_a_rank(
            noise in prop::collection::vec(prop_oneof![0..4u8, any::<u8>()], 0..200),
        ) {
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            let bytes = [&MAGIC[..], &[VERSION], &noise].concat();
            prop_assert!(runtime.block_on(answer_to(&bytes)).is_err());
        }
    }
}
