//! The calls of a worker that neither std nor socket2 has. Those of the rsocket API come from the preload.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, FromRawFd};

use anyhow::{Context, Result, ensure};
use socket2::{Domain, Socket, Type};

use super::options::BenchTransport;

pub const SOL_RDMA: c_int = 0x10000;
pub const RDMA_SQSIZE: c_int = 0;
const RDMA_IOMAPSIZE: c_int = 3;
pub const RDMA_ROUTE: c_int = 4;
pub const RSOCK_WINDOW: c_int = 0x101;

/// Reads an option whose value has at most `N` bytes.
pub fn option<const N: usize>(socket: &Socket, level: c_int, name: c_int) -> Option<Vec<u8>> {
    let (mut value, mut len) = ([0; N], N as libc::socklen_t);
    // SAFETY: the value has room for the length given.
    let result =
        unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &mut len) };
    value.get(..len as usize).filter(|_| result == 0).map(<[u8]>::to_vec)
}

/// The CPU time that another process has used, in seconds.
pub fn cpu_seconds(pid: u32) -> f64 {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call only writes the variable that it is given.
    let _ = unsafe {
        libc::clock_getcpuclockid(pid as i32, &mut clock) == 0 && libc::clock_gettime(clock, &mut time) == 0
    };
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// # Safety
/// `F` must be the type of a pointer to that function.
unsafe fn find<F: Copy>(name: &CStr) -> Result<F> {
    // SAFETY: the name is a C string, and the caller vouches for the type.
    unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (!found.is_null())
            .then(|| std::mem::transmute_copy(&found))
            .with_context(|| format!("there is no {name:?}"))
    }
}

/// Makes a datagram rsocket under the transport `rsocket`, and otherwise a UDP socket.
pub fn datagram_socket(transport: BenchTransport, address: SocketAddr) -> Result<Socket> {
    if transport != BenchTransport::Rsocket {
        return Ok(Socket::new(Domain::for_address(address), Type::DGRAM, None)?);
    }
    // SAFETY: that is the function's type, and the descriptor is new.
    unsafe {
        let rsocket = find::<extern "C" fn(c_int, c_int, c_int) -> c_int>(c"rsocket")?;
        let fd = rsocket(Domain::for_address(address).into(), libc::SOCK_DGRAM, 0);
        ensure!(fd >= 0, io::Error::last_os_error());
        Ok(Socket::from_raw_fd(fd))
    }
}

/// Lets the peer of a socket that has yet to connect map one region.
pub fn allow_region(socket: &Socket) -> Result<()> {
    // SAFETY: the value has the length given.
    let result = unsafe {
        libc::setsockopt(socket.as_raw_fd(), SOL_RDMA, RDMA_IOMAPSIZE, [1 as c_int].as_ptr().cast(), 4)
    };
    ensure!(result == 0, io::Error::last_os_error());
    Ok(())
}

type Place = unsafe extern "C" fn(c_int, *const c_void, usize, libc::off_t, c_int) -> isize;

/// Memory that is registered for a socket, until this is dropped.
pub struct Mapped {
    socket: Socket,
    /// This is never read here, since the peer may be writing it.
    bytes: Vec<u8>,
    place: Place,
}

impl Mapped {
    /// The peer may write the bytes, at offset 0, if `is_for_peer`.
    pub fn new(socket: Socket, mut bytes: Vec<u8>, is_for_peer: bool) -> Result<Self> {
        let protection = if is_for_peer { libc::PROT_WRITE } else { libc::PROT_NONE };
        // SAFETY: those are the functions' types, and the bytes stay until they are unmapped.
        unsafe {
            let place = find(c"riowrite")?;
            let map = find::<
                unsafe extern "C" fn(c_int, *mut u8, usize, c_int, c_int, libc::off_t) -> libc::off_t,
            >(c"riomap")?;
            let offset = map(socket.as_raw_fd(), bytes.as_mut_ptr(), bytes.len(), protection, 0, 0);
            ensure!(
                offset == 0,
                "cannot map {} bytes (see ulimit -l): {}",
                bytes.len(),
                io::Error::last_os_error()
            );
            Ok(Self { socket, bytes, place })
        }
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Writes all the bytes into the peer's region.
    pub fn place(&self) -> Result<()> {
        // SAFETY: the bytes have that length.
        let placed = unsafe {
            (self.place)(self.socket.as_raw_fd(), self.bytes.as_ptr().cast(), self.bytes.len(), 0, 0)
        };
        ensure!(placed == self.bytes.len() as isize, "riowrite: {}", io::Error::last_os_error());
        Ok(())
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: that is the function's type, and these are the bytes that were mapped.
        let is_unmapped = unsafe {
            find::<unsafe extern "C" fn(c_int, *mut u8, usize) -> c_int>(c"riounmap").is_ok_and(|unmap| {
                unmap(self.socket.as_raw_fd(), self.bytes.as_mut_ptr(), self.bytes.len()) == 0
            })
        };
        if !is_unmapped {
            std::mem::take(&mut self.bytes).leak();
        }
    }
}
