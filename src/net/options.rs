//! The methods that streams, listeners and datagram sockets have in common with std's and tokio's.

/// Defines the methods of the named groups, for a type that has `fn socket(&self) -> &Socket`.
macro_rules! socket_methods {
    ($($group:ident)*) => { $(socket_methods!(@$group);)* };
    (@common) => {
        /// Returns this end's address, with the port filled in.
        pub fn local_addr(&self) -> std::io::Result<std::net::SocketAddr> {
            self.socket().local_addr()
        }

        /// Takes the pending error, if any.
        pub fn take_error(&self) -> std::io::Result<Option<std::io::Error>> {
            self.socket().take_error()
        }

        /// Sets `IP_TTL`, which applies to what goes through the kernel.
        pub fn set_ttl(&self, ttl: u32) -> std::io::Result<()> {
            self.socket().set_int(libc::IPPROTO_IP, libc::IP_TTL, ttl as i32)
        }

        /// Returns the value of `IP_TTL`.
        pub fn ttl(&self) -> std::io::Result<u32> {
            Ok(self.socket().get_int(libc::IPPROTO_IP, libc::IP_TTL)? as u32)
        }
    };
    (@peer) => {
        /// Returns the other end's address.
        pub fn peer_addr(&self) -> std::io::Result<std::net::SocketAddr> {
            self.socket().peer_addr()
        }
    };
    (@blocking) => {
        /// Returns another handle on the same socket.
        pub fn try_clone(&self) -> std::io::Result<Self> {
            self.socket().try_clone().map(Self)
        }

        /// Makes calls fail with `WouldBlock` rather than wait.
        pub fn set_nonblocking(&self, nonblocking: bool) -> std::io::Result<()> {
            self.socket().set_nonblocking(nonblocking)
        }

        /// Returns a descriptor that `poll`, `epoll` and the like find readable, writable and hung up when the socket
        /// is. Only watch it: every call goes through the socket. It takes two descriptors, and the first one starts a
        /// thread that all sockets share.
        pub fn poll_fd(&self) -> std::io::Result<std::os::fd::BorrowedFd<'_>> {
            self.socket().poll_fd()
        }
    };
    (@timeouts) => {
        /// Sets how long a read waits before it fails with `WouldBlock`.
        pub fn set_read_timeout(&self, timeout: Option<std::time::Duration>) -> std::io::Result<()> {
            self.socket().set_timeout(libc::SO_RCVTIMEO, timeout)
        }

        /// Sets how long a write waits before it fails with `WouldBlock`.
        pub fn set_write_timeout(&self, timeout: Option<std::time::Duration>) -> std::io::Result<()> {
            self.socket().set_timeout(libc::SO_SNDTIMEO, timeout)
        }

        /// Returns the time-out for reads.
        pub fn read_timeout(&self) -> std::io::Result<Option<std::time::Duration>> {
            self.socket().timeout(libc::SO_RCVTIMEO)
        }

        /// Returns the time-out for writes.
        pub fn write_timeout(&self) -> std::io::Result<Option<std::time::Duration>> {
            self.socket().timeout(libc::SO_SNDTIMEO)
        }
    };
    (@stream) => {
        /// Says what carries the stream's bytes now, or did at its end: `Shm`, `Rdma`, `Rsocket`, `Sdp` or `Tcp`.
        pub fn transport(&self) -> $crate::config::Transport {
            self.status().transport
        }

        /// Says what carries the stream's bytes, why if that is TCP, and how many have taken a fast path.
        pub fn status(&self) -> $crate::net::status::Status {
            $crate::net::status::Status::of(self.socket().fd)
        }

        /// Sets `TCP_NODELAY`, which matters while the bytes are on TCP.
        pub fn set_nodelay(&self, nodelay: bool) -> std::io::Result<()> {
            self.socket().set_int(libc::IPPROTO_TCP, libc::TCP_NODELAY, nodelay.into())
        }

        /// Returns the value of `TCP_NODELAY`.
        pub fn nodelay(&self) -> std::io::Result<bool> {
            Ok(self.socket().get_int(libc::IPPROTO_TCP, libc::TCP_NODELAY)? != 0)
        }

        /// Sets `TCP_QUICKACK`, which matters while the bytes are on TCP.
        pub fn set_quickack(&self, quickack: bool) -> std::io::Result<()> {
            self.socket().set_int(libc::IPPROTO_TCP, libc::TCP_QUICKACK, quickack.into())
        }

        /// Returns the value of `TCP_QUICKACK`.
        pub fn quickack(&self) -> std::io::Result<bool> {
            Ok(self.socket().get_int(libc::IPPROTO_TCP, libc::TCP_QUICKACK)? != 0)
        }

        /// Sets `SO_LINGER`, in whole seconds.
        pub fn set_linger(&self, linger: Option<std::time::Duration>) -> std::io::Result<()> {
            self.socket().set_linger(linger)
        }

        /// Has the stream end with a reset when it is dropped.
        pub fn set_zero_linger(&self) -> std::io::Result<()> {
            self.set_linger(Some(std::time::Duration::ZERO))
        }

        /// Returns the value of `SO_LINGER`.
        pub fn linger(&self) -> std::io::Result<Option<std::time::Duration>> {
            self.socket().linger()
        }

        /// Returns the size to which the send buffer may grow.
        pub fn send_buffer_size(&self) -> std::io::Result<u32> {
            Ok(self.socket().get_int(libc::SOL_SOCKET, libc::SO_SNDBUF)? as u32)
        }

        /// Returns the size to which the receive buffer may grow.
        pub fn recv_buffer_size(&self) -> std::io::Result<u32> {
            Ok(self.socket().get_int(libc::SOL_SOCKET, libc::SO_RCVBUF)? as u32)
        }
    };
}
