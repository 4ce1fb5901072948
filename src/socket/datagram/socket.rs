//! The state of a datagram socket, and its readiness.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, MutexGuard};

use libc::pollfd;

use crate::config::settings;
use crate::fd::readiness::{Hint, Reported};
use crate::fd::table::{self, Ref};
use crate::fd::{Backing, File, FileOps, Kind};
use crate::rdma::exchange::{Exchange, Inbox};
use crate::runtime::notify::{ERROR, Events, READABLE, WRITABLE};
use crate::runtime::wait::Turn;
use crate::runtime::{Outcome, Stop};
use crate::sys::Lock;
use crate::sys::process::ForkGeneration;

// Who carries the socket's datagrams. Under the preload, the first address that it uses decides.
const UNDECIDED: u8 = 0;
const OURS: u8 = 1;
const KERNELS: u8 = 2;
/// However much arrives over RDMA, one read in this many also looks at the UDP socket.
const UDP_EVERY: u8 = 32;

pub struct Datagram {
    file: File,
    pub is_v6: bool,
    carrier: AtomicU8,
    reads: AtomicU8,
    pub inbox: Arc<Inbox>,
    exchange: Lock<(ForkGeneration, Exchange)>,
}

/// Finds the socket behind `fd`, if the library carries its datagrams.
pub fn find_ours(fd: RawFd) -> Outcome<Ref<Datagram>> {
    table::find::<Datagram>(fd).ok().filter(|socket| socket.is_ours()).ok_or(Stop::Pass)
}

impl Datagram {
    pub fn new(is_v6: bool, is_ours: bool) -> Self {
        let file = File::new(Arc::default());
        let inbox = Inbox::new(file.source.clone());
        let exchange =
            Lock::new((ForkGeneration::now(), Exchange::new(inbox.clone(), is_v6, settings().sizes)));
        let carrier = AtomicU8::new(if is_ours { OURS } else { UNDECIDED });
        Self { file, is_v6, carrier, reads: AtomicU8::new(0), inbox, exchange }
    }

    /// Locks the socket's exchange. A forked child gets a new one, and leaves what had arrived to its parent.
    pub fn exchange(&self) -> MutexGuard<'_, (ForkGeneration, Exchange)> {
        let mut exchange = self.exchange.lock();
        if !exchange.0.is_here() {
            let fresh = Exchange::new(self.inbox.clone(), self.is_v6, exchange.1.sizes);
            std::mem::forget(std::mem::replace(&mut *exchange, (ForkGeneration::now(), fresh)));
            self.inbox.queue.lock().clear();
        }
        exchange
    }

    pub fn is_ours(&self) -> bool {
        self.carrier.load(SeqCst) == OURS
    }

    /// Takes the socket over if a rule names `address`. If none does, and the address `is_final`, the kernel keeps it.
    pub fn apply_rules(&self, address: SocketAddr, is_final: bool) {
        if self.carrier.load(SeqCst) != UNDECIDED {
            return;
        }
        let carrier = match settings().names_udp(address.ip(), address.port()) {
            true => OURS,
            false if is_final => KERNELS,
            false => UNDECIDED,
        };
        if self.carrier.compare_exchange(UNDECIDED, carrier, SeqCst, SeqCst).is_ok() {
            self.file.backing_changed();
            self.file.source.notify(READABLE);
        }
    }

    /// Counts a read, and says whether it is the UDP socket's turn.
    pub fn is_udp_due(&self) -> bool {
        self.reads.fetch_add(1, Relaxed).is_multiple_of(UDP_EVERY)
    }
}

/// Once the socket is ours, the kernel's readiness is only a reason to look. What it has may be a mere reply.
impl FileOps for Datagram {
    fn file(&self) -> &File {
        &self.file
    }

    fn kind(&self) -> Kind {
        Kind::Datagram
    }

    fn backing(&self) -> Backing {
        if self.is_ours() { Backing::Both } else { Backing::Kernel }
    }

    fn needs_completions(&self) -> bool {
        self.is_ours()
    }

    fn events(&self) -> Events {
        if !self.is_ours() {
            return 0;
        }
        let exchange = &mut self.exchange().1;
        if self.inbox.queue.lock().is_empty() {
            self.file.with_fd(|fd| exchange.pump(fd));
        }
        let readable = if self.inbox.queue.lock().is_empty() { 0 } else { READABLE };
        WRITABLE | readable | exchange.error.map_or(0, |_| ERROR)
    }

    fn poll(&self, _: &pollfd, asked: Option<&pollfd>, turn: &mut Turn) -> Events {
        if !self.is_ours() {
            return asked.map_or(0, |asked| Events::from(asked.revents as u16));
        }
        turn.needs_completions();
        self.events()
    }

    fn epoll(&self, _: Events, _: Hint, _: Option<&mut Reported>) -> Events {
        self.events()
    }

    fn close(&self) {
        self.exchange().1.close();
    }
}
