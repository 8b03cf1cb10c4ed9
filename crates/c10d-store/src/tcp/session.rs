//! Serving one connection's requests.

use std::io;
use std::sync::Arc;

use c10d_sys::secret;
use c10d_sys::stream::AsyncStream;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::sync::oneshot;

use super::contents::{Contents, Reply, Wait};
use super::ledger::{Ledger, Outcome};
use super::protocol::{
    Command, HELLO, Request, Ticket, WELCOME, is_change, op, outcome, put_bytes,
};
use crate::table::KeyValues;

/// Small, because a server may have tens of thousands of clients.
const BUFFER: usize = 512;

/// What all sessions of a server share.
pub(super) struct Shared {
    /// Tells this server from an earlier one at the same address.
    id: u128,
    contents: Arc<Contents>,
    ledger: Mutex<Ledger>,
}

impl Shared {
    pub(super) fn new(key_values: KeyValues) -> io::Result<Arc<Self>> {
        let contents = Contents::new(key_values);
        Ok(Arc::new(Self { id: secret::nonce()?, contents, ledger: Mutex::default() }))
    }
}

struct Session<'a> {
    shared: &'a Shared,
    writer: BufWriter<&'a AsyncStream>,
    pending: Option<Wait>,
    /// The connection's number in the ledger, once its client has said hello.
    number: Option<u64>,
    /// Goes to the ledger at that moment. The session is stopped when this is dropped.
    open: Option<oneshot::Sender<()>>,
}

/// Serves a connection until it ends. `ping` is one that the handshake has read and not answered.
pub(super) async fn serve(stream: AsyncStream, ping: Option<[u8; 4]>, shared: Arc<Shared>) {
    let (open, settled) = oneshot::channel();
    let mut session = Session {
        shared: &shared,
        writer: BufWriter::with_capacity(BUFFER, &stream),
        pending: None,
        number: None,
        open: Some(open),
    };
    // All sessions run on one thread, and `settled` is polled first. So once the ledger has said
    // that a request did not run, it never does.
    let ending = tokio::select! {
        biased;
        _ = settled => return,
        ending = session.run(BufReader::with_capacity(BUFFER, &stream), ping) => ending,
    };
    let refusal = ending.err().filter(|error| error.kind() == io::ErrorKind::InvalidData);
    if let Some(error) = &refusal {
        tracing::warn!("the store dropped a client: {error}");
    }
    if let Some(number) = session.number {
        shared.ledger.lock().end(number, refusal.map(|error| error.to_string()));
    }
}

impl Session<'_> {
    async fn run(
        &mut self,
        mut reader: BufReader<&AsyncStream>,
        ping: Option<[u8; 4]>,
    ) -> io::Result<()> {
        if let Some(ping) = ping {
            self.execute(op::PING, Command::Ping(ping)).await?;
        }
        loop {
            // Replies to requests that came together leave together.
            if reader.buffer().is_empty() {
                self.writer.flush().await?;
            }
            // Requests are still read during a wait, so that it can be cancelled.
            let woken = match &mut self.pending {
                Some(wait) => tokio::select! {
                    biased;
                    rest = wait.next() => Some(rest),
                    input = reader.fill_buf() => input.map(|_| None)?,
                },
                None => None,
            };
            if let Some(rest) = woken {
                self.pending = None;
                self.send(self.shared.contents.apply(rest)?).await?;
                continue;
            }
            match Request::read(&mut reader, self.shared.contents.capacity).await? {
                Request::Command { opcode, command } => self.execute(opcode, command).await?,
                Request::Settle(ticket) => self.settle(ticket).await?,
            }
        }
    }

    async fn execute(&mut self, opcode: u8, command: Command) -> io::Result<()> {
        if command == Command::Ping(HELLO)
            && let Some(open) = self.open.take()
        {
            let number = self.shared.ledger.lock().enter(open);
            self.number = Some(number);
            let welcome = [&WELCOME[..], &self.shared.id.to_ne_bytes(), &number.to_ne_bytes()];
            return self.writer.write_all(&welcome.concat()).await;
        }
        if command == Command::CancelWait {
            self.pending = None;
        }
        let reply = self.shared.contents.apply(command)?;
        match self.number {
            Some(number) if is_change(opcode) => {
                self.shared.ledger.lock().note_change(number, reply.clone());
            }
            // A client sends these two before it has the reply to its change.
            Some(number) if !matches!(opcode, op::PING | op::CANCEL_WAIT) => {
                self.shared.ledger.lock().drop_reply(number);
            }
            _ => {}
        }
        self.send(reply).await
    }

    async fn settle(&mut self, ticket: Ticket) -> io::Result<()> {
        let settled = self.shared.ledger.lock().settle(ticket);
        match settled {
            Outcome::NotRun => self.writer.write_u8(outcome::NOT_RUN).await,
            Outcome::Forgotten => self.writer.write_u8(outcome::FORGOTTEN).await,
            Outcome::Ran(reply) => {
                self.writer.write_u8(outcome::RAN).await?;
                self.send(reply).await
            }
            Outcome::Refused(reason) => {
                let mut message = vec![outcome::REFUSED];
                put_bytes(&mut message, reason.as_bytes());
                self.writer.write_all(&message).await
            }
        }
    }

    async fn send(&mut self, reply: Reply) -> io::Result<()> {
        match reply {
            Reply::Bytes(bytes) => self.writer.write_all(&bytes).await?,
            Reply::Values(values) => {
                for value in values {
                    self.writer.write_all(&(value.len() as u64).to_ne_bytes()).await?;
                    self.writer.write_all(&value).await?;
                }
            }
            Reply::Later(wait) => self.pending = Some(wait),
        }
        Ok(())
    }
}
