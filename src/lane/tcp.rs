//! The TCP socket under a lane. Nothing here blocks, whatever the socket's own flag.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use libc::{IPPROTO_TCP, SOL_SOCKET};
use smallvec::SmallVec;

use super::traffic::{Traffic, Way};
use crate::proto::parts::{window, window_mut};
use crate::runtime::notify::{ANY, ERROR, Events, HUNG_UP, READABLE, URGENT};
use crate::sys::own_fd::{self, OwnFd};
use crate::sys::{Errno, Result, by_number, files, kernel, tcp};

/// A flag for a read whose error must stay for the next call. It is MSG_BATCH, which means nothing to a read.
pub const KEEPS_ERROR: i32 = 0x40000;

/// From Linux 5.14 on.
const SO_BUF_LOCK: i32 = 72;

/// The options that make the kernel probe a silent connection, and the values that a busy lane gives them. The count
/// and the user time-out keep the kernel from ending the connection over probes that the program never asked for.
pub const PROBING: [(i32, i32, i32); 5] = [
    (IPPROTO_TCP, libc::TCP_USER_TIMEOUT, 0),
    (IPPROTO_TCP, libc::TCP_KEEPCNT, 127),
    (IPPROTO_TCP, libc::TCP_KEEPINTVL, 1),
    (SOL_SOCKET, libc::SO_KEEPALIVE, 1),
    (IPPROTO_TCP, libc::TCP_KEEPIDLE, 2),
];

/// The largest send buffer that a process without privileges can ask for.
static LARGEST_BUFFER: LazyLock<usize> = LazyLock::new(|| {
    2 * own_fd::opening_own_fds(|| files::number(c"/proc/sys/net/core/wmem_max"))
        .unwrap_or(212_992)
        .min(1 << 29) as usize
});

/// About when TCP gives up on unacknowledged bytes, under the default `tcp_retries2`.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(900);

/// How long an [`Orphan`] tries, which is as long as the lane of a socket that was closed in sight.
const ORPHAN_LIMIT: Duration = Duration::from_secs(30);

/// A socket that was closed where no hook saw it, while TCP had yet to take some of its lane's bytes.
pub struct Orphan {
    tcp: Tcp,
    deadline: Instant,
}

impl Orphan {
    /// Offers the bytes to TCP. True if the socket may now close, which is a reset unless TCP has taken them all.
    pub fn finish(&mut self) -> bool {
        let is_sent = self.tcp.resend(true);
        if is_sent {
            self.tcp.forgive();
        }
        is_sent || Instant::now() >= self.deadline
    }
}

pub struct Tcp {
    fd: RawFd,
    inode: Option<(u64, u64)>,
    /// This descriptor stands for the socket once the program has closed its own.
    kept: Option<OwnFd>,
    /// This one is used in place of `fd` while bytes are owed, in case the program closes that unseen.
    spare: Option<OwnFd>,
    is_client: bool,
    pub traffic: Arc<Traffic>,
    /// Bytes of a lane that the kernel has yet to take.
    owed: Vec<u8>,
    /// The program's SO_LINGER, while ours is in force.
    linger: Option<Option<Duration>>,
    /// The program's values of [`PROBING`], while ours are in force.
    probing: Option<[i32; 5]>,
    /// An error that the kernel gave us, and the program has not had.
    pub error: Option<Errno>,
    /// TCP has refused the program's last write.
    pub has_refused: bool,
}

impl Tcp {
    pub fn new(fd: RawFd, is_client: bool, traffic: Arc<Traffic>) -> Self {
        Self {
            fd,
            inode: kernel::inode(fd).ok(),
            kept: None,
            spare: None,
            is_client,
            traffic,
            owed: Vec::new(),
            linger: None,
            probing: None,
            error: None,
            has_refused: false,
        }
    }

    pub fn fd(&self) -> RawFd {
        self.spare.as_ref().map_or(self.fd, OwnFd::as_raw_fd)
    }

    /// False if the descriptor has been closed where no hook saw it. Its number may be another file's by now.
    pub fn is_still_open(&self) -> bool {
        kernel::inode(self.fd).ok() == self.inode
    }

    pub fn set_fd(&mut self, fd: RawFd) {
        self.fd = fd;
    }

    /// Holds the socket open.
    pub fn keep(&mut self) -> Result<()> {
        let kept = self.spare.take().map_or_else(|| OwnFd::duplicate(self.fd), Ok)?;
        self.fd = self.kept.insert(kept).as_raw_fd();
        // The last close would otherwise wait, on the progress thread.
        let lingers = |time: Option<Duration>| time.is_some_and(|time| !time.is_zero());
        match &mut self.linger {
            Some(time) => *time = time.filter(|_| !lingers(*time)),
            None if by_number::linger(self.fd).is_ok_and(lingers) => by_number::set_linger(self.fd, None)?,
            None => {}
        }
        Ok(())
    }

    /// Forgets a socket that the program has closed.
    pub fn let_go(&mut self) {
        self.fd = -1;
        self.kept = None;
    }

    /// Hands over the bytes that are owed, if there is a descriptor left by which to send them.
    pub fn take_orphan(&mut self) -> Option<Orphan> {
        let spare = self.spare.take()?;
        let mut tcp = Self::new(spare.as_raw_fd(), self.is_client, self.traffic.clone());
        tcp.spare = Some(spare);
        tcp.owed = std::mem::take(&mut self.owed);
        tcp.linger = self.linger.take();
        tcp.keep().ok()?;
        Some(Orphan { tcp, deadline: Instant::now() + ORPHAN_LIMIT })
    }

    pub fn events(&self) -> Events {
        Events::from(kernel::events_now(self.fd(), (ANY | URGENT) as i16) as u16)
    }

    pub fn unread(&self) -> usize {
        tcp::unread(self.fd()).unwrap_or(0) as usize
    }

    /// Whether so much is unread that the receive window may be closed.
    pub fn is_filling_up(&self) -> bool {
        kernel::get_int(self.fd(), SOL_SOCKET, libc::SO_RCVBUF)
            .is_ok_and(|size| self.unread() >= size as usize / 4)
    }

    /// The kernel's count of the bytes that have arrived.
    pub fn received(&self) -> u64 {
        tcp::Info::of(self.fd()).map_or(0, |info| info.bytes_received)
    }

    pub fn can_send(&self) -> bool {
        tcp::Info::of(self.fd()).is_ok_and(|info| info.can_send())
    }

    /// Whether either direction is still open.
    pub fn is_connected(&self) -> bool {
        tcp::Info::of(self.fd()).is_ok_and(|info| info.can_send() || info.can_receive())
    }

    /// False once the peer's FIN has come.
    pub fn can_receive(&self) -> bool {
        tcp::Info::of(self.fd()).is_ok_and(|info| info.can_receive())
    }

    /// Whether the kernel's count is ours; `None` if it cannot be had.
    pub fn has_seen_all(&self, way: Way) -> Option<bool> {
        // The kernel's count of what has been read lies between ours and its count of what has arrived.
        let has_read_all =
            |info: tcp::Info| info.can_receive() && info.bytes_received == self.traffic.moved(way);
        if way == Way::In && tcp::Info::of(self.fd()).is_ok_and(has_read_all) {
            return Some(true);
        }
        let count =
            if way == Way::In { tcp::consumed(self.fd()) } else { tcp::written(self.fd(), self.is_client) };
        count.map(|count| count == self.traffic.moved(way))
    }

    /// A call that has moved `skip` bytes reports those, and must leave a reset for the next one to find.
    pub fn send(&self, data: &[&[u8]], skip: usize, flags: i32) -> Result<usize> {
        if skip > 0 && self.events() & ERROR != 0 {
            return Err(Errno::PIPE);
        }
        let parts: SmallVec<[IoSlice; 8]> = window(data, skip, usize::MAX).map(IoSlice::new).collect();
        tcp::send(self.fd(), &parts, flags).inspect(|sent| self.traffic.count(Way::Out, *sent))
    }

    /// As for [`Self::send`], a call that has moved bytes leaves an error for the next one. It gets 0 in its place.
    pub fn receive(&self, into: &mut [&mut [u8]], skip: usize, limit: usize, flags: i32) -> Result<usize> {
        if (skip > 0 || flags & KEEPS_ERROR != 0) && self.unread() == 0 {
            let events = self.events();
            let has_ended = events & READABLE != 0 && self.unread() == 0;
            // The socket may be the kernel's by the next call, so the error must stay there. EPIPE just ends the batch.
            if has_ended && skip == 0 && events & ERROR != 0 {
                return Err(Errno::PIPE);
            }
            return if has_ended { Ok(0) } else { Err(Errno::AGAIN) };
        }
        let mut parts: SmallVec<[IoSliceMut; 8]> =
            window_mut(into, skip, limit).map(IoSliceMut::new).collect();
        let got = tcp::receive(self.fd(), &mut parts, flags & (libc::MSG_PEEK | libc::MSG_TRUNC))?;
        self.traffic.count(Way::In, if flags & libc::MSG_PEEK == 0 { got } else { 0 });
        Ok(got)
    }

    pub fn shutdown(&self, read: bool, write: bool) -> Result<()> {
        tcp::shutdown(self.fd(), read, write)
    }

    /// Sends what Nagle's algorithm or a cork holds back, since no later write may come this way.
    pub fn push(&self) {
        if let Ok(before) = kernel::get_int(self.fd(), IPPROTO_TCP, libc::TCP_NODELAY) {
            let _ = kernel::set_int(self.fd(), IPPROTO_TCP, libc::TCP_NODELAY, 1);
            if before == 0 {
                let _ = kernel::set_int(self.fd(), IPPROTO_TCP, libc::TCP_NODELAY, 0);
            }
        }
    }

    /// How many bytes [`Self::resend`] could get the kernel to take at once, less its overhead.
    pub fn room(&self) -> usize {
        self.room_and_backlog().0
    }

    /// [`Self::room`], and whether the kernel has bytes that the peer's has not acknowledged.
    pub fn room_and_backlog(&self) -> (usize, bool) {
        tcp::send_buffer(self.fd()).map_or((0, true), |(size, used)| {
            (size.max(*LARGEST_BUFFER).saturating_sub(used) / 8 * 7, used > 0)
        })
    }

    /// From now until [`Self::forgive`], the end of this process resets the connection.
    pub fn reset_at_death(&mut self) {
        if self.linger.is_none() {
            self.linger = by_number::linger(self.fd()).ok();
            let _ = by_number::set_linger(self.fd(), Some(Duration::ZERO));
        }
    }

    pub fn start_probing(&mut self) {
        if self.probing.is_none() {
            let swap = |(level, name, ours)| {
                let own = kernel::get_int(self.fd(), level, name).unwrap_or(ours);
                let _ = kernel::set_int(self.fd(), level, name, ours);
                own
            };
            self.probing = Some(PROBING.map(swap));
        }
    }

    pub fn stop_probing(&mut self) {
        let Some(values) = self.probing.take() else { return };
        for ((level, name, _), own) in PROBING.into_iter().zip(values).rev() {
            let _ = kernel::set_int(self.fd(), level, name, own);
        }
    }

    /// How long the program's bytes may go unacknowledged.
    pub fn user_timeout(&self) -> Duration {
        let in_force = || kernel::get_int(self.fd(), IPPROTO_TCP, libc::TCP_USER_TIMEOUT).unwrap_or(0);
        match self.probing.map_or_else(in_force, |[user_timeout, ..]| user_timeout) {
            millis @ 1.. => Duration::from_millis(millis as u64),
            _ => DEFAULT_TIMEOUT,
        }
    }

    pub fn unanswered_probes(&self) -> u8 {
        tcp::Info::of(self.fd()).map_or(0, |info| info.probes)
    }

    pub fn send_buffer_size(&self) -> usize {
        tcp::send_buffer(self.fd()).map_or(0, |(size, _)| size)
    }

    /// Runs a call of the program's that reads or sets SO_LINGER or one of [`PROBING`]. Probing starts again at the
    /// next heartbeat.
    pub fn with_own_options<T>(&mut self, call: impl FnOnce() -> T) -> T {
        self.stop_probing();
        let Some(linger) = self.linger.take() else { return call() };
        let _ = by_number::set_linger(self.fd(), linger);
        let result = call();
        self.reset_at_death();
        result
    }

    /// Takes the bytes that [`Self::resend`] must get the kernel to take.
    pub fn owe(&mut self, bytes: Vec<u8>) {
        if !bytes.is_empty() {
            if self.kept.is_none() && own_fd::spare() > 0 {
                self.spare = OwnFd::duplicate(self.fd)
                    .ok()
                    .filter(|spare| kernel::inode(spare.as_raw_fd()).ok() == self.inode);
            }
            self.reset_at_death();
        }
        self.traffic.resent.fetch_add(bytes.len() as u64, Relaxed);
        self.owed = bytes;
    }

    /// True once nothing is owed. It `is_urgent` when the program cannot go on until then.
    pub fn resend(&mut self, is_urgent: bool) -> bool {
        if self.owed.is_empty() {
            return true;
        }
        self.offer_owed();
        // Setting the buffer's size ends its automatic tuning, which older kernels cannot turn on again.
        if !self.owed.is_empty() && (is_urgent || kernel::get_int(self.fd(), SOL_SOCKET, SO_BUF_LOCK).is_ok())
        {
            self.with_larger_buffer(Self::offer_owed);
        }
        if self.owed.is_empty() {
            self.push();
        }
        self.owed.is_empty()
    }

    fn offer_owed(&mut self) {
        // A send would take the error, which a reader that passes no hook must find in the kernel.
        if self.events() & HUNG_UP != 0 {
            self.owed = Vec::new();
            return;
        }
        match self.send(&[&self.owed], 0, 0) {
            Ok(sent) => drop(self.owed.drain(..sent)),
            Err(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM) => {}
            // The connection is over. Every later write gives EPIPE anyway.
            Err(errno) => {
                // With IP_RECVERR it would outlive an ICMP error, and go on without these bytes.
                if self.events() & HUNG_UP == 0 {
                    tcp::abort(self.fd());
                }
                self.owed = Vec::new();
                self.error = self.error.or((errno != Errno::PIPE).then_some(errno));
            }
        }
    }

    /// What the kernel has taken, it keeps when the limits are put back.
    fn with_larger_buffer(&mut self, work: fn(&mut Self)) {
        let fd = self.fd();
        let get = |level, name| kernel::get_int(fd, level, name).ok();
        let set =
            |level, name, value: Option<i32>| value.map(|value| kernel::set_int(fd, level, name, value));
        let size = get(SOL_SOCKET, libc::SO_SNDBUF).filter(|size| (*size as usize) < *LARGEST_BUFFER);
        let (locks, low_water) = (get(SOL_SOCKET, SO_BUF_LOCK), get(IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT));
        set(SOL_SOCKET, libc::SO_SNDBUF, size.map(|_| (*LARGEST_BUFFER / 2) as i32));
        set(IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, low_water.map(|_| i32::MAX));
        work(self);
        set(IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, low_water);
        // A size that has to stay fixed is better left large.
        set(SOL_SOCKET, libc::SO_SNDBUF, locks.and(size).map(|size| size / 2));
        set(SOL_SOCKET, SO_BUF_LOCK, locks);
    }

    /// Drops what is owed, and gives the program its own SO_LINGER back.
    pub fn forgive(&mut self) {
        self.owed = Vec::new();
        if let Some(linger) = self.linger.take() {
            let _ = by_number::set_linger(self.fd(), linger);
        }
        self.spare = None;
    }

    /// Makes the last close reset the connection, as it does when bytes are unread.
    pub fn reset_at_close(&mut self) {
        self.linger = self.linger.map(|_| Some(Duration::ZERO));
        let _ = by_number::set_linger(self.fd(), Some(Duration::ZERO));
    }

    pub fn would_reset_at_close(&self) -> bool {
        self.linger.or_else(|| by_number::linger(self.fd()).ok()) == Some(Some(Duration::ZERO))
            || self.unread() > 0
    }

    /// Ends the connection with ETIMEDOUT in place of the kernel's ECONNRESET.
    pub fn time_out(&mut self) {
        tcp::abort(self.fd());
        let _ = kernel::get_int(self.fd(), SOL_SOCKET, libc::SO_ERROR);
        self.error = Some(Errno::TIMEDOUT);
    }

    pub fn abort(&mut self) {
        tcp::abort(self.fd());
        // A connection that has ended both ways takes no error.
        if self.events() & ERROR == 0 {
            self.error.get_or_insert(Errno::CONNRESET);
        }
    }
}
