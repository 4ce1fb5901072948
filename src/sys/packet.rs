//! Unix socket pairs that carry fixed-size messages and descriptors between related processes.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::own_fd::{AtFork, OwnFd};
use super::{Errno, Result};

/// One end. No call blocks: each gives EAGAIN instead, or EPIPE once the other end is closed.
#[derive(Debug)]
pub struct Port(OwnFd);

impl Port {
    pub fn pair(at_fork: AtFork) -> Result<(Self, Self)> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (a, b) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        Ok((Self(OwnFd::new(a, at_fork)), Self(OwnFd::new(b, at_fork))))
    }

    pub fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub fn send<T: IntoBytes + Immutable>(&self, message: &T, port: Option<&Self>) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let fds: Option<[BorrowedFd; 1]> = port.map(|port| [port.0.as_fd()]);
        if let Some(fds) = &fds {
            control.push(SendAncillaryMessage::ScmRights(fds));
        }
        net::sendmsg(&self.0, &[IoSlice::new(message.as_bytes())], &mut control, SendFlags::NOSIGNAL)
            .map(drop)
    }

    pub fn receive<T: FromBytes + IntoBytes>(&self) -> Result<(T, Option<Self>)> {
        self.read(RecvFlags::empty())
    }

    /// Leaves the message for others. A port that came with it is duplicated.
    pub fn peek<T: FromBytes + IntoBytes>(&self) -> Result<(T, Option<Self>)> {
        self.read(RecvFlags::PEEK)
    }

    fn read<T: FromBytes + IntoBytes>(&self, flags: RecvFlags) -> Result<(T, Option<Self>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut message = T::new_zeroed();
        let buffers = &mut [IoSliceMut::new(message.as_mut_bytes())];
        let len = net::recvmsg(&self.0, buffers, &mut control, flags | RecvFlags::CMSG_CLOEXEC)?.bytes;
        let fd: Option<OwnedFd> = control.drain().find_map(|item| match item {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        if len != size_of::<T>() {
            return Err(Errno::PIPE);
        }
        Ok((message, fd.map(|fd| Self(OwnFd::new(fd, AtFork::Close)))))
    }
}
