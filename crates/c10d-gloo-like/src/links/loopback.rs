//! A rank's link to itself.

use std::collections::VecDeque;
use std::io::{self, Read};

use super::Link;

/// The bytes that were written and have not been read.
#[derive(Default)]
pub(crate) struct Loopback(pub(crate) VecDeque<u8>);

impl Loopback {
    const CAPACITY: usize = 256 << 10;
}

impl Link for Loopback {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.0.is_empty() { Err(io::ErrorKind::WouldBlock.into()) } else { self.0.read(buffer) }
    }

    fn write(&mut self, frame: [&[u8]; 2]) -> io::Result<usize> {
        let before = self.0.len();
        for slice in frame {
            self.0.extend(&slice[..slice.len().min(Self::CAPACITY - self.0.len())]);
        }
        if self.0.len() == before {
            Err(io::ErrorKind::WouldBlock.into())
        } else {
            Ok(self.0.len() - before)
        }
    }

    fn arm_wakeup(&mut self, for_room: bool) -> bool {
        self.0.is_empty() && !for_room
    }
}
