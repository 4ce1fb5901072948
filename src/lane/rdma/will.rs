//! Has the kernel deliver a process's last will, which is memory that it was still changing when it died.
//!
//! Each will has a TCP connection of its own, which the peer does not read while the process lives. The process fills that
//! connection's window, and queues the will's pages behind that by reference, with `MSG_ZEROCOPY`. The kernel reads
//! them only when it sends them, and goes on sending after the process has ended.

use std::sync::atomic::Ordering::Release;

use libc::SOL_SOCKET;

use crate::proto::lane::mux::will::Will;
use crate::sys::own_tcp::{FIRST_BUFFER, OwnTcp};
use crate::sys::shared::Mapping;
use crate::sys::{Errno, Result};

/// More than the peer's receive buffer takes.
const FILLER: usize = 2 * FIRST_BUFFER;
/// About what fits in the largest send buffer that a default system allows. That is 6,144 lanes.
const LONGEST: usize = 192 << 10;
/// The will's pages are queued as lanes come to need them, since that pins them.
const STEP: usize = 8 << 10;
const SO_ZEROCOPY: i32 = 60;

/// This process's will.
pub struct Testament {
    socket: Option<OwnTcp>,
    memory: Mapping,
    /// How much of the memory has been queued, and how much can be.
    queued: usize,
    limit: usize,
}

impl Testament {
    pub fn new(socket: OwnTcp) -> Result<Self> {
        // Shared memory keeps its pages through a fork, where private memory could be given copies.
        let memory = Mapping::for_children(LONGEST)?;
        let _ = socket.set(SOL_SOCKET, libc::SO_SNDBUF, 2 * LONGEST as i32);
        let is_ready = socket.set(SOL_SOCKET, SO_ZEROCOPY, 1).is_ok()
            && socket.send(&vec![0; FILLER], libc::MSG_EOR) == Ok(FILLER);
        Ok(Self { socket: Some(socket), memory, queued: 0, limit: if is_ready { LONGEST } else { 0 } })
    }

    /// Pages are queued before their first use. If the kernel copies them after all, the peer finds no lane there.
    #[cold]
    fn extend(&mut self) -> bool {
        let Some(socket) = self.socket.as_ref().filter(|_| self.queued < self.limit) else { return false };
        let sent = self.memory.send_by_reference(self.queued, STEP, socket).unwrap_or(0);
        self.queued += sent;
        if sent < STEP {
            self.limit = self.queued;
        }
        true
    }

    pub fn take_socket(&mut self) -> Option<OwnTcp> {
        self.socket.take()
    }
}

impl Will for Testament {
    #[inline]
    fn store(&mut self, at: usize, bytes: [u8; 8]) {
        while at >= self.queued {
            if !self.extend() {
                return;
            }
        }
        self.memory.word(at).store(u64::from_ne_bytes(bytes), Release);
    }
}

/// Reads the peer's will. That can be done only once.
#[derive(Default)]
pub struct WillReader(Vec<u8>);

impl WillReader {
    /// Returns the will once the peer's socket has closed behind it.
    pub fn read(&mut self, socket: &OwnTcp) -> Result<Option<&[u8]>> {
        let mut chunk = [0; 4096];
        if self.0.is_empty() {
            socket.widen();
        }
        loop {
            match socket.receive(&mut chunk) {
                Ok(0) => return Ok(Some(self.0.get(FILLER..).unwrap_or_default())),
                Ok(len) if self.0.len() + len > FILLER + LONGEST => return Err(Errno::PROTO),
                Ok(len) => self.0.extend(&chunk[..len]),
                Err(Errno::AGAIN) => return Ok(None),
                Err(errno) => return Err(errno),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::{AsFd, AsRawFd};
    use std::time::{Duration, Instant};

    use super::*;
    use crate::sys::sockaddr;

    fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            match attempt() {
                Some(result) => return result,
                None => assert!(start.elapsed() < Duration::from_secs(60)),
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    #[test]
    fn the_kernel_sends_what_the_will_said_last() {
        let here = ([127, 0, 0, 1], 0).into();
        let listener = OwnTcp::listen(here, Default::default()).unwrap();
        let address = sockaddr::name_of(listener.as_fd().as_raw_fd()).unwrap();
        let dialled = OwnTcp::dial(here, address, Default::default()).unwrap();
        let accepted = until(|| listener.accept().ok());
        let mut will = Testament::new(dialled).unwrap();
        let places = [0, 3 * STEP + 8];
        places.into_iter().for_each(|at| will.store(at, *b"at first"));
        // By now the kernel has sent all that it can.
        std::thread::sleep(Duration::from_millis(300));
        places.into_iter().for_each(|at| will.store(at, *b"at last."));
        drop(will);
        let mut reader = WillReader::default();
        let bytes = until(|| reader.read(&accepted).unwrap().map(<[u8]>::to_vec));
        assert_eq!(bytes.len(), 4 * STEP);
        assert_eq!(places.map(|at| &bytes[at..at + 8]), [b"at last."; 2]);
    }
}
