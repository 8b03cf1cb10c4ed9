//! One connection's encryption, over a socket that may or may not block.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::mem;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;

use rustls::pki_types::ServerName;
use rustls::{ClientConnection, Connection, Error, ServerConnection};

use super::config::flaw;
use super::{Side, Tls};

/// The most bytes that are encrypted for one write, or fetched by one read.
const BATCH: usize = 128 << 10;

pub(crate) struct Session {
    connection: Connection,
    /// Bytes from the socket. rustls would fetch 4 KiB with each system call, so this grows for as
    /// long as reads fill it.
    input: Vec<u8>,
    undecrypted: Range<usize>,
    /// How many bytes of the write under way have been encrypted.
    encrypted: usize,
}

impl Session {
    pub(crate) fn new(tls: &Tls, side: Side) -> io::Result<Self> {
        let no_name = ServerName::from(IpAddr::from(Ipv4Addr::UNSPECIFIED));
        let connection = match side {
            Side::Caller => {
                ClientConnection::new(tls.caller.clone(), no_name).map(Connection::from)
            }
            Side::Callee => ServerConnection::new(tls.callee.clone()).map(Connection::from),
        };
        let mut connection = connection.map_err(io::Error::other)?;
        connection.set_buffer_limit(Some(BATCH));
        Ok(Self { connection, input: vec![0; 1024], undecrypted: 0..0, encrypted: 0 })
    }

    /// Goes on with the handshake until it is done or the socket would block.
    pub(crate) fn handshake(&mut self, socket: &mut (impl Read + Write)) -> io::Result<()> {
        loop {
            self.flush(socket)?;
            if !self.connection.is_handshaking() {
                return Ok(());
            }
            if !self.decrypt(socket)? {
                let problem = "the peer hung up during the TLS handshake";
                return Err(io::Error::new(ErrorKind::UnexpectedEof, problem));
            }
        }
    }

    pub(crate) fn wants_write(&self) -> bool {
        self.connection.wants_write()
    }

    /// The end of the socket is the end of the stream. The protocols on top tell whether anything
    /// was cut off.
    pub(crate) fn read(
        &mut self,
        socket: &mut (impl Read + Write),
        buffer: &mut [u8],
    ) -> io::Result<usize> {
        loop {
            match self.connection.reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
            if !self.decrypt(socket)? {
                return Ok(0);
            }
        }
    }

    /// Counts bytes as written only once the socket has them. After an error, the next write must
    /// begin with the same bytes.
    pub(crate) fn write(
        &mut self,
        socket: &mut impl Write,
        slices: &[IoSlice<'_>],
    ) -> io::Result<usize> {
        if self.encrypted == 0 {
            self.encrypted = self.connection.writer().write_vectored(slices)?;
        }
        self.flush(socket)?;
        Ok(mem::take(&mut self.encrypted))
    }

    fn flush(&mut self, socket: &mut impl Write) -> io::Result<()> {
        while self.connection.wants_write() {
            self.connection.write_tls(socket)?;
        }
        Ok(())
    }

    /// Passes more input through rustls. Returns `false` at the end of the socket.
    fn decrypt(&mut self, socket: &mut (impl Read + Write)) -> io::Result<bool> {
        if self.undecrypted.is_empty() {
            if self.undecrypted.end == self.input.len() {
                self.input.resize(BATCH.min(2 * self.input.len()), 0);
            }
            self.undecrypted = 0..socket.read(&mut self.input)?;
            if self.undecrypted.is_empty() {
                return Ok(false);
            }
        }
        let taken = self.connection.read_tls(&mut &self.input[self.undecrypted.clone()])?;
        self.undecrypted.start += taken;
        if let Err(error) = self.connection.process_new_packets() {
            // Tell the peer why, if it is listening.
            let _ = self.flush(socket);
            return Err(self.explain(&error));
        }
        Ok(taken > 0)
    }

    fn explain(&self, error: &Error) -> io::Error {
        use rustls::AlertDescription::*;
        let refusal = |reason: String| io::Error::new(ErrorKind::PermissionDenied, reason);
        match error {
            Error::InvalidCertificate(error) => {
                refusal(format!("the peer's certificate {}", flaw(error)))
            }
            Error::NoCertificatesPresented => refusal("the peer has no certificate".into()),
            Error::AlertReceived(CertificateExpired) => {
                refusal("the peer says that the certificate in C10D_TLS_CERT has expired".into())
            }
            Error::AlertReceived(
                UnknownCA | BadCertificate | DecryptError | CertificateUnknown,
            ) => refusal(
                "the peer says that the certificate in C10D_TLS_CERT is not of its authority"
                    .into(),
            ),
            error if self.connection.is_handshaking() => {
                // To a caller this is as if nobody were there.
                let kind = match self.connection {
                    Connection::Client(_) => ErrorKind::ConnectionRefused,
                    Connection::Server(_) => ErrorKind::PermissionDenied,
                };
                io::Error::new(kind, format!("the peer does not speak TLS 1.3: {error}"))
            }
            // Bytes were altered on the way. Like any broken connection, a new one may do.
            error => io::Error::new(ErrorKind::ConnectionAborted, format!("TLS failed: {error}")),
        }
    }
}
