//! A lane as the socket layer holds it: its driver behind a lock, and the means to pass the driver's news on.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};
use std::sync::{Arc, MutexGuard, Weak};
use std::time::{Duration, Instant};

use super::driver::{Driver, Effort, LaneState};
use super::link::Observer;
use super::path::Path;
use super::registry::{LaneRegistry, Member};
use super::shm;
use super::tcp::{PROBING, Tcp};
use super::traffic::{Traffic, Way};
use crate::fd::readiness::{Hint, Reported};
use crate::proto::lane::Room;
use crate::proto::lane::handshake::Ends;
use crate::rdma::Description;
use crate::runtime::notify::{Events, READABLE, Source};
use crate::runtime::progress;
use crate::status::Reason;
use crate::sys::futex::Futex;
use crate::sys::process::{ForkGeneration, PerProcess};
use crate::sys::shared::Probe;
use crate::sys::{Errno, Lock, Result};

static REGISTRY: PerProcess<LaneRegistry<Lane>> = PerProcess::new();

/// Whether any lane is linked, or is looking for its peer.
pub fn any_is_active() -> bool {
    REGISTRY.existing().is_some_and(|registry| !registry.is_empty())
}

/// Calls `visit` with each such lane, those of closed sockets too. No lock is held meanwhile.
pub fn for_each(visit: impl FnMut(&Arc<Lane>)) {
    if let Some(registry) = REGISTRY.existing() {
        registry.for_each(visit);
    }
}

/// The socket that a lane belongs to.
pub trait Holder: Send + Sync {
    /// [`Lane::state`] has changed. No lock is held.
    fn follow(self: Arc<Self>);
}

pub struct Lane {
    id: u64,
    me: Weak<Self>,
    birth: ForkGeneration,
    made_at: Instant,
    pub ends: Ends,
    pub path: Path,
    source: Arc<Source>,
    holder: Weak<dyn Holder>,
    /// The lane is on the registry's list of those to look at.
    is_due: AtomicBool,
    /// The descriptors on which the data plane serves reads and writes. They change only under the driver's lock.
    served_fds: [AtomicI32; 2],
    driver: Lock<Driver>,
}

impl Lane {
    /// `fd` must stay open until it is replaced, or the lane is closed.
    pub fn new(
        fd: RawFd,
        ends: Ends,
        path: Path,
        traffic: Arc<Traffic>,
        source: Arc<Source>,
        holder: Weak<dyn Holder>,
    ) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Arc::new_cyclic(|me| Self {
            id: NEXT.fetch_add(1, Relaxed),
            me: me.clone(),
            birth: ForkGeneration::now(),
            made_at: Instant::now(),
            ends,
            path,
            source,
            holder,
            is_due: AtomicBool::new(false),
            served_fds: [fd, fd].map(AtomicI32::new),
            driver: Lock::new(Driver::new(Tcp::new(fd, ends.is_client, traffic), ends, path)),
        })
    }

    /// False in a forked child, which must not call anything else.
    #[inline]
    pub fn is_here(&self) -> bool {
        self.birth.is_here()
    }

    /// Runs `work` on the driver while the data plane is kept out, and then tells whoever should know of the outcome.
    #[inline]
    fn with<T>(&self, work: impl FnOnce(&mut Driver) -> T) -> T {
        let mut driver = self.driver.lock();
        driver.reclaim();
        let result = work(&mut driver);
        driver.lend([Way::In, Way::Out].map(|way| self.served_fd(way)));
        if driver.has_news() {
            self.spread_news(driver);
        }
        result
    }

    #[cold]
    fn spread_news(&self, mut driver: MutexGuard<'_, Driver>) {
        let news = driver.take_news();
        if let Some(deadline) = news.deadline {
            REGISTRY.get().set_timer(self.id, deadline);
        }
        drop(driver);
        // epoll must hear first of the bytes that reached other lanes earlier.
        if news.events & READABLE != 0 && self.path == Path::Shm {
            shm::collect_marks();
        }
        if news.events != 0 {
            self.source.notify(news.events);
        }
        if let (true, Some(lane)) = (news.has_new_state, self.me.upgrade()) {
            lane.handle_change();
        }
    }

    pub fn state(&self) -> LaneState {
        self.driver.lock().state()
    }

    /// How many bytes went over TCP before the round in which writes now take the lane.
    pub fn sent_before_round(&self) -> Option<u64> {
        self.driver.lock().sent_before_round()
    }

    pub fn has_link(&self) -> bool {
        self.driver.lock().is_active()
    }

    /// Whether this process has the lane's other end too.
    pub fn is_within_process(&self) -> bool {
        self.driver.lock().link.as_ref().is_some_and(|link| link.is_within_process())
    }

    pub fn description(&self) -> Option<Description> {
        self.driver.lock().link.as_ref()?.description()
    }

    /// Starts looking for the peer or goes on with that, unless it is of no use. On one host it looks only in the link
    /// groups that exist, unless it `may_search`.
    pub fn find_peer(self: &Arc<Self>, may_search: bool) {
        self.with(|driver| {
            let (fd, traffic) = (driver.tcp.fd(), driver.tcp.traffic.clone());
            driver.find_peer(may_search, || {
                REGISTRY.get().add(self.id, self.clone())?;
                self.path.find_peer(fd, self.ends, self.me.clone(), traffic)
            })
        });
    }

    /// Goes on with a search. One that has just failed is not started again, since its reason has yet to be read.
    pub fn continue_search(&self) {
        self.with(Driver::step);
    }

    /// Takes what it can of `data`, if writes go to the lane and nothing else needs doing.
    #[inline]
    pub fn send_at_once(&self, data: &[&[u8]]) -> usize {
        self.with(|driver| driver.send_at_once(data))
    }

    /// Takes what it can of `data` after its first `skip` bytes, or gives EAGAIN.
    #[inline]
    pub fn send(&self, data: &[&[u8]], skip: usize, flags: i32, effort: Effort) -> Result<usize> {
        self.transfer(effort, |driver| driver.send(data, skip, flags, effort))
    }

    /// Has the kernel copy up to `limit` bytes from `offset` in a file, if writes go to a lane that can take them so.
    pub fn send_file_at_once(&self, file: RawFd, offset: u64, limit: usize) -> Option<Result<usize>> {
        self.with(|driver| driver.send_file_at_once(file, offset, limit))
    }

    /// Follows a write that could not block and was not taken whole.
    pub fn make_room(&self) -> Room {
        self.with(Driver::make_room)
    }

    /// Consumes what has arrived, if reads come from the lane and nothing else needs doing.
    #[inline]
    pub fn receive_at_once(&self, into: &mut [&mut [u8]], wanted: usize) -> usize {
        self.with(|driver| driver.receive_at_once(into, wanted))
    }

    /// Fills what it can of `into` after its first `skip` bytes, or gives EAGAIN. 0 is the end of the stream.
    #[inline]
    pub fn receive(&self, into: &mut [&mut [u8]], skip: usize, flags: i32, effort: Effort) -> Result<usize> {
        self.transfer(effort, |driver| driver.receive(into, skip, flags, effort.asks_kernel))
    }

    /// A read of no bytes. It gives 0 if a read would not have to wait, or else that read's error.
    pub fn receive_nothing(&self, effort: Effort) -> Result<usize> {
        self.with(|driver| driver.receive_nothing(effort.asks_kernel))
    }

    /// An error that the call cannot report is put back before the lock is released, because the socket stops using
    /// an ended lane that holds none.
    #[inline]
    fn transfer(&self, effort: Effort, work: impl FnOnce(&mut Driver) -> Result<usize>) -> Result<usize> {
        self.with(|driver| {
            work(driver).inspect_err(|errno| {
                if effort.has_moved && !matches!(*errno, Errno::AGAIN | Errno::PIPE) {
                    driver.tcp.error = Some(*errno);
                }
            })
        })
    }

    /// What to spin on after a try that found no data, or no room.
    #[inline]
    pub fn probe(&self, way: Way) -> Option<Probe> {
        self.with(|driver| driver.link.as_ref()?.probe(way))
    }

    /// Has the peer wake the calling thread through a futex, if nothing but data or room can end its wait.
    pub fn futex(&self, way: Way) -> Option<Futex> {
        self.with(|driver| driver.futex(way))
    }

    /// Readiness. With `announces`, a later change is notified.
    #[inline]
    pub fn events(&self, wanted: Events, hint: Hint, announces: bool) -> Events {
        self.with(|driver| driver.events(wanted, hint, announces))
    }

    /// Readiness for an edge-triggered item, or none if nothing is new since `reported`.
    pub fn edge(&self, wanted: Events, hint: Hint, reported: &mut Reported) -> Events {
        self.with(|driver| driver.edge(wanted, hint, reported))
    }

    /// What to watch the kernel's socket for, if at all. With `announces`, a change on the lane is notified.
    pub fn watch(&self, wanted: Events, announces: bool) -> Option<i16> {
        self.with(|driver| driver.watch(wanted, announces)).map(|events| events as i16)
    }

    /// FIONREAD.
    pub fn unread(&self) -> usize {
        self.with(Driver::unread)
    }

    /// The value of TCP_INQ.
    pub fn left_after_read(&self) -> usize {
        self.with(Driver::left_after_read)
    }

    /// The unread bytes that the kernel has not seen.
    pub fn unread_on_lane(&self) -> usize {
        self.with(|driver| {
            driver.catch_up();
            driver.unread_on_lane()
        })
    }

    /// Whether a read should find bytes. Either the program has been told of some and has read none since, or some
    /// are on their way back to TCP.
    pub fn owes_bytes(&self) -> bool {
        self.with(Driver::owes_bytes)
    }

    /// Whether those bytes can be read now. If so, or if the caller `is_late`, they are no longer owed.
    pub fn has_owed_bytes(&self, is_late: bool) -> bool {
        self.with(|driver| driver.has_owed_bytes(is_late))
    }

    pub fn take_error(&self) -> Option<Errno> {
        self.with(Driver::take_error)
    }

    /// What has last kept a direction from the lane for long.
    pub fn hindrance(&self) -> Option<Reason> {
        self.driver.lock().hindrance
    }

    /// Whether a challenge has a question to go with the coming write.
    pub fn has_question(&self) -> bool {
        self.with(Driver::has_question)
    }

    /// Asks that question. Returns false while the kernel has bytes that it has not sent.
    pub fn try_to_ask(&self) -> bool {
        self.with(Driver::try_to_ask)
    }

    pub fn awaits_answer(&self) -> bool {
        self.with(Driver::awaits_answer)
    }

    pub fn give_up_question(&self) {
        self.with(Driver::give_up_question);
    }

    /// Ends both directions' rounds, but not the lane. Returns true once the kernel has the whole stream.
    pub fn pause(&self) -> bool {
        self.with(Driver::pause)
    }

    /// Whether a first write would do well to wait for the lane. With `announces`, a change is notified.
    pub fn is_worth_waiting_for(&self, announces: bool) -> bool {
        self.with(|driver| driver.is_worth_waiting_for(announces))
    }

    /// Whether the lane has a link and has yet to carry a byte out, for want of a grant. It says so only once.
    pub fn is_about_to_start(&self) -> bool {
        self.with(Driver::is_about_to_start)
    }

    /// How much longer a first write may wait for the lane.
    pub fn wait_left(&self) -> Duration {
        self.path.first_wait().saturating_sub(self.made_at.elapsed())
    }

    /// Another descriptor stands for the socket from now on, or with -1, none does.
    pub fn set_fd(&self, fd: RawFd) {
        self.with(|driver| {
            driver.tcp.set_fd(fd);
            self.served_fds.iter().for_each(|served| served.store(fd, Relaxed));
        });
    }

    #[inline]
    pub fn served_fd(&self, way: Way) -> RawFd {
        self.served_fds[way as usize].load(Relaxed)
    }

    /// Has the data plane serve one direction on a duplicate. [`Self::set_fd`] must be called before that is closed.
    pub fn serve_on(&self, fd: RawFd, way: Way) {
        self.with(|_| self.served_fds[way as usize].store(fd, Relaxed));
    }

    /// Whether the socket's descriptor was found closed, and may be another file's.
    pub fn has_lost_socket(&self) -> bool {
        self.with(|driver| driver.has_lost_socket() || !driver.tcp.is_still_open())
    }

    /// Starts returning both directions to TCP for good, unread bytes included.
    pub fn fall_back(&self, reason: Reason) {
        self.with(|driver| driver.fall_back(reason));
    }

    /// Has the progress thread do [`Self::fall_back`], for a caller that must not use the lane's descriptors. True once
    /// the lane is over.
    pub fn request_fallback(self: &Arc<Self>, reason: Reason) -> bool {
        let is_over = self.driver.lock().request_fallback(reason);
        if !is_over {
            self.clone().handle_change();
            progress::kick();
        }
        is_over
    }

    /// This process is about to close the socket, or to exit. After a close, the lane keeps the socket open for as
    /// long as it needs to.
    pub fn close(&self, is_exiting: bool) {
        self.with(|driver| driver.close(is_exiting));
    }

    /// Whether [`Self::close`] would need nothing more of the socket afterwards.
    pub fn would_end_at_once(&self) -> bool {
        self.with(Driver::would_end_at_once)
    }

    /// Whether the connection is over, and only this process has its last bytes or its reset.
    pub fn holds_ending(&self) -> bool {
        self.with(|driver| {
            driver.catch_up();
            driver.has_last_bytes() || driver.tcp.error == Some(Errno::CONNRESET)
        })
    }

    /// Gives edge-triggered items another edge for the bytes that are unread.
    pub fn repeat_read_edge(&self) {
        self.with(Driver::repeat_read_edge);
    }

    /// `connect` with AF_UNSPEC is about to reset the connection.
    pub fn abort(&self) {
        self.with(Driver::abort);
    }

    /// Starts bringing unread bytes to TCP, as a shutdown of reading needs. True if there are any.
    pub fn stop_reading(&self) -> bool {
        self.with(Driver::stop_reading)
    }

    pub fn shutdown(&self, read: bool, write: bool) -> Result<()> {
        self.with(|driver| driver.shutdown(read, write))
    }

    /// Whether the kernel has all that [`Self::stop_reading`] asked for, or with `wholly`, all of both directions.
    pub fn is_settled(&self, wholly: bool) -> bool {
        self.with(|driver| driver.is_settled(wholly))
    }

    /// Whether bytes are on their way back to TCP, and have not arrived.
    pub fn is_leaving(&self) -> bool {
        self.with(Driver::is_leaving)
    }

    /// Whether a lane may give this option a value of its own for a time.
    pub fn borrows_option(level: i32, name: i32) -> bool {
        (level, name) == (libc::SOL_SOCKET, libc::SO_LINGER)
            || PROBING.iter().any(|borrowed| (borrowed.0, borrowed.1) == (level, name))
    }

    /// Runs a call of the program's that reads or sets such an option.
    pub fn with_own_options<T>(&self, call: impl FnOnce() -> T) -> T {
        self.driver.lock().tcp.with_own_options(call)
    }
}

impl Member for Lane {
    fn attend(&self) {
        self.is_due.store(false, SeqCst);
        let has_changed = self.with(|driver| {
            driver.review();
            if driver.is_idle() {
                REGISTRY.get().remove(self.id);
            }
            driver.take_state_change()
        });
        if let (true, Some(holder)) = (has_changed, self.holder.upgrade()) {
            holder.follow();
        }
    }
}

impl Observer for Lane {
    fn handle_data(&self) {
        self.source.notify(READABLE);
    }

    fn catch_up(&self) {
        self.with(Driver::catch_up);
    }

    fn release_buffers(&self) -> bool {
        let Some(mut driver) = self.driver.try_lock() else { return false };
        driver.reclaim();
        let is_done = driver.link.as_mut().is_none_or(|link| link.release_large_buffers());
        driver.lend([Way::In, Way::Out].map(|way| self.served_fd(way)));
        is_done
    }

    fn handle_change(self: Arc<Self>) {
        if !self.is_due.swap(true, SeqCst) {
            REGISTRY.get().add_due(self);
        }
    }
}
