//! Reading and checking the certificates, and whom they let in.

use std::path::Path;
use std::sync::Arc;
use std::{fmt, fs, io};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, ServerConfig,
    SignatureScheme,
};

use super::Files;

/// What this process calls and answers with.
#[derive(Clone)]
pub struct Tls {
    pub(super) caller: Arc<ClientConfig>,
    pub(super) callee: Arc<ServerConfig>,
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").finish_non_exhaustive()
    }
}

/// What is wrong with a certificate, as the end of a sentence about it.
pub(super) fn flaw(error: &CertificateError) -> String {
    use CertificateError::*;
    match error {
        Expired | ExpiredContext { .. } => "has expired".into(),
        NotValidYet | NotValidYetContext { .. } => "is not valid yet".into(),
        UnknownIssuer | BadSignature => "was not issued by the authority in C10D_TLS_CA".into(),
        InvalidPurpose | InvalidPurposeContext { .. } => {
            "is not for both servers and clients".into()
        }
        error => format!("is unusable ({error}); it must be X.509 version 3, and no authority's"),
    }
}

fn is_out_of_date(error: &Error) -> bool {
    use CertificateError::*;
    matches!(
        error,
        Error::InvalidCertificate(
            Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. }
        )
    )
}

/// One of the [`Files`], and the variable that names it.
#[derive(Clone, Copy)]
struct Source<'a>(&'static str, &'a Path);

impl Source<'_> {
    fn fault(self, problem: impl fmt::Display) -> io::Error {
        let Self(variable, path) = self;
        io::Error::new(
            io::ErrorKind::InvalidInput,
            format!("{} ({variable}) {problem}", path.display()),
        )
    }

    fn reject(self, error: Error) -> io::Error {
        match error {
            Error::InvalidCertificate(error) => self.fault(flaw(&error)),
            Error::InconsistentKeys(_) => self.fault("is not the key of C10D_TLS_CERT"),
            error => self.fault(format_args!("is unusable: {error}")),
        }
    }

    /// The file's PEM sections of one kind, of which there must be one at least.
    fn read<T: PemObject>(self, what: &str) -> io::Result<Vec<T>> {
        let text = fs::read(self.1)
            .map_err(|error| self.fault(format_args!("cannot be read: {error}")))?;
        let sections = T::pem_slice_iter(&text).collect::<Result<Vec<T>, _>>();
        let sections = sections.map_err(|error| self.fault(format_args!("is damaged: {error}")))?;
        if sections.is_empty() {
            return Err(self.fault(format_args!("holds no {what} in PEM form")));
        }
        Ok(sections)
    }
}

impl Tls {
    /// Reads the files, and fails, naming one, if peers with the same authority would refuse them.
    pub fn load(files: &Files) -> io::Result<Self> {
        let authority = Source("C10D_TLS_CA", &files.authority);
        let certificate = Source("C10D_TLS_CERT", &files.certificate);
        let key = Source("C10D_TLS_KEY", &files.key);
        let anchors: Vec<CertificateDer<'_>> = authority.read("certificate")?;
        let chain: Vec<CertificateDer<'_>> = certificate.read("certificate")?;
        let private: PrivateKeyDer<'_> = key.read("unencrypted private key")?.remove(0);

        let mut roots = RootCertStore::empty();
        for anchor in &anchors {
            roots.add(anchor.clone()).map_err(|error| authority.reject(error))?;
        }
        let roots = Arc::new(roots);
        let provider = Arc::new(aws_lc_rs::default_provider());
        let callers = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let callers = callers.build().map_err(io::Error::other)?;
        let callees = Arc::new(AnyName { roots, provider: provider.clone() });

        let now = UnixTime::now();
        // rustls never looks at an authority's dates. Asked to verify one as a peer, it does so
        // before it finds anything else wrong.
        let lapse =
            |anchor| callers.verify_client_cert(anchor, &[], now).err().filter(is_out_of_date);
        if let Some(mut lapses) = anchors.iter().map(lapse).collect::<Option<Vec<_>>>() {
            return Err(authority.reject(lapses.remove(0)));
        }
        callers
            .verify_client_cert(&chain[0], &chain[1..], now)
            .and_then(|_| callees.verify(&chain[0], &chain[1..], now))
            .map_err(|error| certificate.reject(error))?;

        let mut caller = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(callees)
            .with_client_auth_cert(chain.clone(), private.clone_key())
            .map_err(|error| key.reject(error))?;
        let mut callee = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_client_cert_verifier(callers)
            .with_single_cert(chain, private)
            .map_err(|error| key.reject(error))?;
        // Every connection shows its certificate, and no ticket disturbs an idle one.
        caller.resumption = Resumption::disabled();
        callee.send_tls13_tickets = 0;
        Ok(Self { caller: Arc::new(caller), callee: Arc::new(callee) })
    }
}

/// Checks all of a callee's certificate but its names.
#[derive(Debug)]
struct AnyName {
    roots: Arc<RootCertStore>,
    provider: Arc<CryptoProvider>,
}

impl AnyName {
    fn verify(
        &self,
        own: &CertificateDer<'_>,
        between: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        let own = ParsedCertificate::try_from(own)?;
        let algorithms = self.provider.signature_verification_algorithms.all;
        verify_server_cert_signed_by_trust_anchor(&own, &self.roots, between, now, algorithms)
    }
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        between: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify(own, between, now).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        signer: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(
            message,
            signer,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        signer: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(
            message,
            signer,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
