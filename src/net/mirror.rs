//! A descriptor that the kernel finds ready when a socket is, for poll loops that know nothing of rsock.
//!
//! It is one end of a Unix socket pair. A byte in it makes it readable, and a full buffer makes it unwritable. One
//! thread waits on all such sockets, and keeps their mirrors up to date.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, POLLERR, POLLHUP, POLLIN, POLLOUT, POLLRDHUP, epoll_event};
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType};

use super::outcome::or_kernel;
use crate::fd::epoll;
use crate::runtime::{Stop, callback};
use crate::socket::{anchored, readiness};
use crate::sys::process::PerProcess;
use crate::sys::{Errno, Result, kernel, tcp};

#[derive(Default)]
struct Reactor {
    set: Option<RawFd>,
    mirrors: BTreeMap<u64, Weak<Pair>>,
    last_token: u64,
}

static REACTOR: PerProcess<Mutex<Reactor>> = PerProcess::new();

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn run(set: RawFd) {
    let mut events = [epoll_event { events: 0, u64: 0 }; 64];
    loop {
        let count = match epoll::wait(set, &mut events, None, None) {
            Err(Stop::Fail(Errno::INTR)) => 0,
            Err(_) => return,
            Ok(count) => count,
        };
        for event in &events[..count] {
            let pair = lock(REACTOR.get()).mirrors.get(&{ event.u64 }).and_then(Weak::upgrade);
            if let Some(pair) = pair {
                pair.refresh(0);
            }
        }
    }
}

/// The two ends of one mirror.
struct Pair {
    /// The end that the program polls.
    shown: OwnedFd,
    back: OwnedFd,
    /// The mirrored socket, which is `None` once it is being closed, and the events that the mirror shows.
    state: Mutex<(Option<RawFd>, i16)>,
}

impl Pair {
    fn show(&self, shown: &mut i16, wanted: i16) {
        let drain = |fd: &OwnedFd| while rustix::io::read(fd, &mut [0; 8192]).is_ok_and(|len| len > 0) {};
        match ((*shown ^ wanted) & POLLIN != 0, wanted & POLLIN != 0) {
            (true, true) => _ = net::send(&self.back, &[0], SendFlags::NOSIGNAL),
            (true, false) => drain(&self.shown),
            (false, _) => {}
        }
        match ((*shown ^ wanted) & POLLOUT != 0, wanted & POLLOUT != 0) {
            (true, true) => drain(&self.back),
            (true, false) => while net::send(&self.shown, &[0; 4096], SendFlags::NOSIGNAL).is_ok() {},
            (false, _) => {}
        }
        *shown = wanted;
    }

    /// Makes the mirror match the socket. The events in `was_lacking` are cleared first, so that an edge-triggered loop
    /// gets a new edge.
    fn refresh(&self, was_lacking: i16) {
        let (Some(fd), shown) = &mut *lock(&self.state) else { return };
        let mut fds = [kernel::interest(*fd, POLLIN | POLLOUT | POLLRDHUP)];
        anchored::kernel_call::note_use(*fd);
        let _ =
            or_kernel(readiness::poll(&mut fds, Some(Duration::ZERO), None), || kernel::poll_now(&mut fds));
        self.show(shown, *shown & !was_lacking);
        self.show(
            shown,
            if fds[0].revents & (POLLERR | POLLHUP) != 0 { POLLIN | POLLOUT } else { fds[0].revents },
        );
        // This cannot be undone, and a socket that has yet to connect has only POLLHUP.
        if fds[0].revents & POLLRDHUP != 0 {
            let _ = tcp::shutdown(self.back.as_raw_fd(), fds[0].revents & POLLHUP != 0, true);
        }
    }
}

pub struct Mirror {
    pair: Arc<Pair>,
    set: RawFd,
    token: u64,
}

impl Mirror {
    pub fn new(fd: RawFd) -> Result<Self> {
        let (shown, back) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::STREAM,
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
            None,
        )?;
        net::sockopt::set_socket_send_buffer_size(&shown, 1)?;
        let (pair, mut reactor) =
            (Arc::new(Pair { shown, back, state: Mutex::new((Some(fd), POLLOUT)) }), lock(REACTOR.get()));
        if reactor.set.is_none() {
            let set = or_kernel(readiness::epoll_create(libc::EPOLL_CLOEXEC), || Err(Errno::DEADLK))?;
            callback::spawn(std::thread::Builder::new().name("rsock-poll".into()), move || run(set))?;
            reactor.set = Some(set);
        }
        reactor.last_token += 1;
        let (set, token, events) = (
            reactor.set.ok_or(Errno::IO)?,
            reactor.last_token,
            (libc::EPOLLIN | libc::EPOLLOUT | libc::EPOLLRDHUP | libc::EPOLLET) as u32,
        );
        or_kernel(readiness::epoll_control(set, EPOLL_CTL_ADD, fd, events, token), || {
            kernel::epoll_ctl(set, EPOLL_CTL_ADD, fd, events, token)
        })?;
        reactor.mirrors.insert(token, Arc::downgrade(&pair));
        drop(reactor);
        pair.refresh(0);
        Ok(Self { pair, set, token })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.pair.shown.as_fd()
    }

    pub fn refresh(&self, was_lacking: i16) {
        self.pair.refresh(was_lacking);
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        let (fd, is_here) =
            (lock(&self.pair.state).0.take(), lock(REACTOR.get()).mirrors.remove(&self.token).is_some());
        if let (Some(fd), true) = (fd, is_here) {
            let _ = or_kernel(readiness::epoll_control(self.set, EPOLL_CTL_DEL, fd, 0, 0), || {
                kernel::epoll_ctl(self.set, EPOLL_CTL_DEL, fd, 0, 0)
            });
        }
    }
}
