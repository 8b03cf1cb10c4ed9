//! Stands in for TLS when the `tls` feature is off. Asking for it is an error, so that nothing
//! runs in the clear instead.

use std::io::{self, IoSlice, Read, Write};

use super::{Files, Side};

#[derive(Clone, Debug)]
pub enum Tls {}

impl Tls {
    pub fn load(_: &Files) -> io::Result<Self> {
        let problem = "this build has no TLS; enable the cargo feature `tls` of c10d";
        Err(io::Error::new(io::ErrorKind::Unsupported, problem))
    }
}

pub(crate) enum Session {}

impl Session {
    pub(crate) fn new(tls: &Tls, _: Side) -> io::Result<Self> {
        match *tls {}
    }

    pub(crate) fn handshake(&mut self, _: &mut (impl Read + Write)) -> io::Result<()> {
        match *self {}
    }

    pub(crate) fn wants_write(&self) -> bool {
        match *self {}
    }

    pub(crate) fn read(&mut self, _: &mut (impl Read + Write), _: &mut [u8]) -> io::Result<usize> {
        match *self {}
    }

    pub(crate) fn write(&mut self, _: &mut impl Write, _: &[IoSlice<'_>]) -> io::Result<usize> {
        match *self {}
    }
}
