//! Unix sockets that carry fixed-size messages and descriptors between processes.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use smallvec::SmallVec;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::own_fd::{AtFork, OwnFd, opening_own_fds};
use super::{Errno, Result};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const MAX_FDS: usize = 2;

pub type Fds = SmallVec<[OwnFd; MAX_FDS]>;

/// The process and user that made the other end of a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credentials {
    /// The process id, or 0 if that process is outside this PID namespace.
    pub process: u32,
    pub user: u32,
}

impl Credentials {
    pub fn of_peer(socket: RawFd) -> Result<Self> {
        let mut ids = [0_u32; 3];
        super::kernel::get_option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, ids.as_mut_bytes())?;
        Ok(Self { process: ids[0], user: ids[1] })
    }
}

fn abstract_name(name: &str) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(name.as_bytes())
}

/// One end of a SOCK_SEQPACKET connection, or a listener. A call fails with EAGAIN where it would block, and with
/// EPIPE once the other end is closed.
#[derive(Debug)]
pub struct Port(OwnFd);

impl AsFd for Port {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Port {
    pub fn pair(at_fork: AtFork) -> Result<(Self, Self)> {
        opening_own_fds(|| {
            let (a, b) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
            Ok((Self(OwnFd::new(a, at_fork)), Self(OwnFd::new(b, at_fork))))
        })
    }

    fn unbound() -> Result<Self> {
        OwnFd::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)).map(Self)
    }

    fn bound(address: &SocketAddrUnix) -> Result<Self> {
        let port = Self::unbound()?;
        net::bind(&port.0, address).map(|()| port)
    }

    fn connect(self, address: &SocketAddrUnix) -> Result<Self> {
        net::connect(&self.0, address).map(|()| self)
    }

    /// Listens on an abstract name. Any process in the network namespace may bind such a name first, or connect to
    /// it.
    pub fn listen(name: &str) -> Result<Self> {
        Self::bound(&abstract_name(name)?)?.start_listening()
    }

    /// Makes a socket's file. [`Self::start_listening`] follows.
    pub fn bind_file(path: &str) -> Result<Self> {
        Self::bound(&SocketAddrUnix::new(path)?)
    }

    pub fn start_listening(self) -> Result<Self> {
        net::listen(&self.0, 16).map(|()| self)
    }

    pub fn dial(name: &str) -> Result<Self> {
        Self::unbound()?.connect(&abstract_name(name)?)
    }

    /// As [`Self::dial`], from a name that the other end can read with [`Self::peer_name`].
    pub fn dial_from(own_name: &[u8], name: &str) -> Result<Self> {
        Self::bound(&SocketAddrUnix::new_abstract_name(own_name)?)?.connect(&abstract_name(name)?)
    }

    pub fn dial_file(path: &str) -> Result<Self> {
        Self::unbound()?.connect(&SocketAddrUnix::new(path)?)
    }

    /// The abstract name of the other end, which is empty if it has none.
    pub fn peer_name(&self) -> Result<Vec<u8>> {
        let address = net::getpeername(&self.0)?.map(SocketAddrUnix::try_from).transpose()?;
        Ok(address.as_ref().and_then(SocketAddrUnix::abstract_name).unwrap_or_default().into())
    }

    pub fn accept(&self) -> Result<Self> {
        OwnFd::open(|| net::accept_with(&self.0, FLAGS)).map(Self)
    }

    pub fn credentials(&self) -> Result<Credentials> {
        Credentials::of_peer(self.fd())
    }

    pub fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub fn send<T: IntoBytes + Immutable>(&self, message: &T, port: Option<&Self>) -> Result<()> {
        self.send_fds(message, port.map(|port| port.0.as_fd()).as_slice())
    }

    /// Sends a message of one zero byte, which only wakes the other end.
    #[inline]
    pub fn send_byte(&self) -> Result<usize> {
        net::send(&self.0, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
    }

    pub fn send_fds<T: IntoBytes + Immutable>(&self, message: &T, fds: &[BorrowedFd<'_>]) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(fds));
        }
        net::sendmsg(&self.0, &[IoSlice::new(message.as_bytes())], &mut control, SendFlags::NOSIGNAL)
            .map(drop)
    }

    pub fn receive<T: FromBytes + IntoBytes>(&self) -> Result<(T, Option<Self>)> {
        self.read(RecvFlags::empty()).map(Self::with_port)
    }

    /// Reads a message and leaves it queued. A socket that came with it is duplicated.
    pub fn peek<T: FromBytes + IntoBytes>(&self) -> Result<(T, Option<Self>)> {
        self.read(RecvFlags::PEEK).map(Self::with_port)
    }

    pub fn receive_fds<T: FromBytes + IntoBytes>(&self) -> Result<(T, Fds)> {
        self.read(RecvFlags::empty())
    }

    /// Discards one message, and any descriptors with it.
    pub fn skip(&self) -> Result<()> {
        match net::recv(&self.0, &mut [0; 1], RecvFlags::empty())? {
            (0, _) => Err(Errno::PIPE),
            _ => Ok(()),
        }
    }

    fn with_port<T>((message, mut fds): (T, Fds)) -> (T, Option<Self>) {
        (message, fds.pop().map(Self))
    }

    fn read<T: FromBytes + IntoBytes>(&self, flags: RecvFlags) -> Result<(T, Fds)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut message = T::new_zeroed();
        let buffers = &mut [IoSliceMut::new(message.as_mut_bytes())];
        let mut fds = Fds::new();
        let len = opening_own_fds(|| {
            let len = net::recvmsg(&self.0, buffers, &mut control, flags | RecvFlags::CMSG_CLOEXEC)?.bytes;
            for item in control.drain() {
                if let RecvAncillaryMessage::ScmRights(rights) = item {
                    fds.extend(rights.map(|fd| OwnFd::new(fd, AtFork::Close)));
                }
            }
            Ok(len)
        })?;
        if len == size_of::<T>() { Ok((message, fds)) } else { Err(Errno::PIPE) }
    }
}
