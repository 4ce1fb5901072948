//! Anchored connections: the program's own TCP socket, which gets a lane once it has proved busy.
//!
//! Until then each call is the kernel's, and is only counted (`visit`). With a lane, calls go through `io`.
//! Whatever only the kernel can carry out first returns the stream to TCP (`fall_back`).
//!
//! An anchor's `control` lock comes before those of epoll sets and of its lane.

mod control;
pub mod fall_back;
pub mod fork;
mod info;
pub mod io;
pub mod kernel_call;
mod report;

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

pub use control::{
    before_control_data, dissolve, get_option, name, route, set_option, shutdown, stop_watching, unread,
    with_new_flags,
};

use super::plan::Plan;
use super::table::{self, Entry, File};
use super::{lifecycle, limits};
use crate::config::{Transport, settings};
use crate::lane::{self, Holder, Lane, LaneState, Path, Traffic};
use crate::proto::lane::handshake::Ends;
use crate::runtime::{guard, signals};
use crate::status::{self, FallbackCause, Reason};
use crate::sys::{Lock, Result, heap, kernel, own_fd, process, sockaddr, tcp};

/// This many bytes make a connection as busy as one call does.
const BYTES_PER_CALL: u64 = 8 << 10;
/// How often one end looks for the other, how long it pauses, and how much more must happen in between.
const MAX_RENDEZVOUS: u8 = 4;
const RENDEZVOUS_PAUSE: Duration = Duration::from_secs(3);
const RENDEZVOUS_CALLS: u64 = 32;

/// No socket of this process gets a lane any more.
static IS_BARRED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Phase {
    /// Calls are the kernel's, and are counted.
    Watched,
    /// Calls go through the lane.
    Managed,
    /// Calls are the kernel's, for good.
    Plain,
}

pub(super) struct Anchor {
    pub file: File,
    is_client: bool,
    /// What the program has asked for, in place of the settings.
    transport: Option<Transport>,
    phase: AtomicU8,
    traffic: Arc<Traffic>,
    /// In bytes, with each call counted as [`BYTES_PER_CALL`]; and at how much to look for the peer.
    activity: AtomicU64,
    busy_at: AtomicU64,
    lane: OnceLock<Arc<Lane>>,
    blocking: io::Blocking,
    /// It has an option that needs the kernel and that cannot be read back. Sockets that it accepts have that too.
    has_hidden_option: AtomicBool,
    control: Lock<Control>,
}

#[derive(Default)]
struct Control {
    /// Why it can have no lane.
    bar: Option<Reason>,
    rendezvous: u8,
    next_rendezvous: Option<Instant>,
    is_read_shut: bool,
    has_had_lane: bool,
    /// The last reason that the user was given.
    said: Option<Reason>,
    /// Bytes that went on TCP before the lane.
    early_bytes: u64,
    is_tallied: bool,
}

/// Whether the preload gives this process's TCP connections lanes.
#[inline]
pub fn is_enabled() -> bool {
    Plan::get().has_lanes
}

/// Starts watching a socket that the kernel has just made, or taken from this listener.
pub fn watch(fd: RawFd, listener: Option<RawFd>, transport: Option<Transport>) {
    if !IS_BARRED.load(Relaxed) {
        lifecycle::on_use();
    }
    guard::enter(|| {
        let is_tcp = || kernel::get_int(fd, libc::SOL_SOCKET, libc::SO_PROTOCOL) == Ok(libc::IPPROTO_TCP);
        if IS_BARRED.load(Relaxed)
            || listener.is_some_and(|listener| !table::is_tracked(listener) && !is_tcp())
        {
            table::remove_closed(fd);
        } else if !process::is_borrowed() {
            let entry = new_entry(fd, listener.is_none(), transport);
            if let (Some(Entry::Anchor(new)), Some(Entry::Anchor(listener))) =
                (&entry, listener.and_then(table::get))
            {
                new.has_hidden_option.store(listener.has_hidden_option.load(Relaxed), Relaxed);
            }
            entry.map(|entry| table::insert(fd, entry));
        }
    });
}

/// `None` once no socket of this process gets a lane any more, and while there is no memory to follow one with.
pub(super) fn new_entry(fd: RawFd, is_client: bool, transport: Option<Transport>) -> Option<Entry> {
    static IS_PREPARED: AtomicBool = AtomicBool::new(false);
    if IS_BARRED.load(Relaxed) || !heap::has_room() {
        return None;
    }
    // A filter could kill for asking about signals. Under one, preparing does not use `malloc` anyway.
    if !IS_PREPARED.load(Relaxed) && (crate::sys::seccomp::may_be_filtered() || !signals::may_be_in_handler())
    {
        lane::prepare();
        IS_PREPARED.store(true, Relaxed);
    }
    Some(Entry::Anchor(Arc::new(Anchor {
        file: File::new(Arc::default()),
        is_client,
        transport,
        phase: AtomicU8::new(Phase::Watched as u8),
        traffic: Arc::default(),
        activity: AtomicU64::new(0),
        busy_at: AtomicU64::new(settings().upgrade_after * BYTES_PER_CALL),
        lane: OnceLock::new(),
        blocking: io::Blocking::default(),
        has_hidden_option: AtomicBool::new(false),
        control: Lock::new(Control {
            bar: (fd <= 2).then_some(Reason::Exposed(FallbackCause::Stdio)),
            ..Control::default()
        }),
    })))
}

fn ends_of(fd: RawFd, is_client: bool) -> Result<Ends> {
    let [local, peer] = [sockaddr::name_of(fd)?, sockaddr::peer_of(fd)?].map(sockaddr::unmapped);
    Ok(Ends { local, peer, is_client })
}

impl Anchor {
    #[inline]
    pub fn phase(&self) -> Phase {
        [Phase::Watched, Phase::Managed, Phase::Plain][usize::from(self.phase.load(SeqCst))]
    }

    fn set_phase(&self, phase: Phase) {
        if self.phase.fetch_max(phase as u8, SeqCst) < phase as u8 {
            if phase == Phase::Plain {
                let fds = self.file.fds.lock().clone();
                fds.into_iter().for_each(|fd| table::follow_phase(fd, self, phase));
            }
            self.file.backing_changed();
            self.file.source.notify(crate::runtime::notify::ANY);
        }
    }

    #[inline]
    pub fn lane(&self) -> Option<&Arc<Lane>> {
        self.lane.get().filter(|lane| lane.is_here())
    }

    /// The lane, if calls go through it.
    #[inline]
    pub fn managing_lane(&self) -> Option<&Arc<Lane>> {
        self.lane().filter(|_| self.phase() == Phase::Managed)
    }

    /// Whether another process may hold the socket, since this one has forked or was forked with it.
    pub fn is_shared(&self) -> bool {
        self.traffic.fork_owner.get().is_some()
    }

    /// Whether another process had the lane, and has since put the socket back in the kernel's epoll sets.
    pub fn was_handed_back(&self) -> bool {
        self.lane().is_none()
            && self.traffic.fork_owner.get().is_some_and(|fork_owner| fork_owner.is_handed_back())
    }

    /// Whether two processes have used the socket.
    pub fn is_contested(&self) -> bool {
        self.traffic.fork_owner.get().is_some_and(|fork_owner| fork_owner.is_contested())
    }

    /// Lets the lane switch once no thread can be waiting for the socket in the kernel's epoll.
    /// No item's lock may be held.
    #[inline]
    fn check_sets(&self) {
        if !self.traffic.are_sets_clear.load(Relaxed) {
            let items = self.file.items.lock().clone();
            self.traffic.are_sets_clear.store(items.iter().all(|item| item.is_managed()), SeqCst);
        }
    }

    #[inline]
    fn count_call(self: &Arc<Self>, bytes: usize) {
        let added = BYTES_PER_CALL + bytes as u64;
        if self.activity.fetch_add(added, Relaxed) + added >= self.busy_at.load(Relaxed) {
            self.handle_busy();
        }
    }

    fn is_busy(&self) -> bool {
        let activity = self.activity.load(Relaxed);
        activity > 0 && activity >= settings().upgrade_after * BYTES_PER_CALL
    }

    #[cold]
    fn handle_busy(self: &Arc<Self>) {
        let mut control = self.control.lock();
        let later = self.activity.load(Relaxed) + RENDEZVOUS_CALLS * BYTES_PER_CALL;
        if self.busy_at.load(Relaxed) == u64::MAX || self.phase() == Phase::Plain {
            return;
        }
        if control.next_rendezvous.is_some_and(|time| Instant::now() < time)
            || (status::check_seccomp().is_ok() && signals::may_be_in_handler())
        {
            return self.busy_at.store(later, Relaxed);
        }
        let lane = match control.bar.map_or_else(|| self.make_lane(), Err) {
            Ok(Some(lane)) => lane,
            Ok(None) => return,
            // It is reported once it has moved something.
            Err(reason) if !self.is_busy() => return control.bar = Some(reason),
            Err(reason) => return self.end(&mut control, reason),
        };
        self.busy_at.store(u64::MAX, Relaxed);
        control.rendezvous += 1;
        if control.is_read_shut {
            let _ = lane.shutdown(true, false);
        }
        self.show(Err(Reason::Rendezvous));
        lane.find_peer();
        if settings().upgrade_after == 0 {
            self.manage();
        }
        drop(control);
        self.clone().follow();
    }

    /// `None` if it is not connected yet.
    fn make_lane(self: &Arc<Self>) -> std::result::Result<Option<Arc<Lane>>, Reason> {
        if let Some(lane) = self.lane.get() {
            return if lane.is_here() {
                Ok(Some(lane.clone()))
            } else {
                Err(Reason::SharedWithAnotherProcess)
            };
        }
        status::check_seccomp()?;
        let fds = self.file.fds.lock();
        let Some(&fd) = fds.first() else { return Ok(None) };
        let info = tcp::Info::of(fd)?;
        if !info.can_send() && !info.can_receive() {
            return Ok(None);
        }
        if !heap::has_room() {
            return Err(Reason::OutOfMemory);
        } else if (own_fd::limit() as u64) < limits::LEAST_LIMIT || own_fd::is_short() {
            return Err(Reason::OutOfDescriptors);
        }
        if self.has_hidden_option.load(Relaxed) || control::needs_kernel(fd) {
            return Err(Reason::Exposed(FallbackCause::Option));
        }
        let (holder, source) = (Arc::downgrade(self) as Weak<dyn Holder>, self.file.source.clone());
        let ends = ends_of(fd, self.is_client)?;
        let lane = Lane::new(
            fd,
            ends,
            Path::choose(fd, &ends, self.transport)?,
            self.traffic.clone(),
            source,
            holder,
        );
        Ok(Some(self.lane.get_or_init(|| lane).clone()))
    }

    fn manage(&self) {
        if self.phase() == Phase::Watched {
            self.file.fds.lock().first().into_iter().for_each(|fd| self.read_flags(*fd));
            self.set_phase(Phase::Managed);
            self.check_sets();
        }
    }

    fn end(&self, control: &mut Control, reason: Reason) {
        let reason = *control.bar.get_or_insert(reason);
        self.set_phase(Phase::Plain);
        if let (Some(fork_owner), Some(_)) = (self.traffic.fork_owner.get(), self.lane()) {
            fork_owner.hand_back();
        }
        self.show(Err(reason));
        self.report(control, reason);
    }

    /// `fd` is about to be closed. The last descriptor stays listed for now.
    pub fn release(self: &Arc<Self>, fd: RawFd) {
        let mut fds = self.file.fds.lock();
        let Some(other) = fds.iter().copied().find(|other| *other != fd) else {
            drop(fds);
            return self.close(false);
        };
        fds.retain(|other| *other != fd);
        self.lane().into_iter().for_each(|lane| lane.set_fd(other));
    }

    /// `fd` no longer stands for this socket.
    pub fn lose(&self, fd: RawFd) {
        let mut fds = self.file.fds.lock();
        fds.retain(|other| *other != fd);
        self.lane().into_iter().for_each(|lane| lane.set_fd(fds.first().copied().unwrap_or(-1)));
    }

    /// This process is done with the socket.
    pub fn close(self: &Arc<Self>, is_exiting: bool) {
        let mut control = self.control.lock();
        let fork_owner = self.traffic.fork_owner.get();
        let may_have_lane = self.transport.is_some() || settings().may_use(Transport::is_anchored);
        let mut reason =
            control.bar.unwrap_or(if may_have_lane { Reason::NotBusy } else { Reason::Settings });
        if let Some(lane) = self.lane() {
            control.has_had_lane |= lane.state() == LaneState::Linked;
            lane.close(is_exiting);
            reason = if let LaneState::Over(reason) = lane.state() { reason } else { Reason::Closed };
            // Another process may go on with an epoll set that we have changed.
            if fork_owner.is_some() && !is_exiting && !lane.has_link() {
                self.set_phase(Phase::Plain);
            }
        }
        if fork_owner.is_none_or(|fork_owner| fork_owner.is_mine()) || self.lane().is_some() {
            if self.phase() != Phase::Plain {
                self.report(&mut control, reason);
            }
            self.tally(&mut control, reason);
        }
        self.busy_at.store(u64::MAX, Relaxed);
        fork_owner.into_iter().for_each(|fork_owner| fork_owner.release());
    }
}

impl Holder for Anchor {
    fn follow(self: Arc<Self>) {
        let (mut control, Some(lane)) = (self.control.lock(), self.lane()) else { return };
        match lane.state() {
            _ if self.phase() == Phase::Plain => {}
            LaneState::Rendezvous => {}
            LaneState::Linked => {
                self.manage();
                if !std::mem::replace(&mut control.has_had_lane, true) {
                    self.report_lane(&mut control, lane);
                }
            }
            LaneState::Missed(reason)
                if control.rendezvous < MAX_RENDEZVOUS && reason != Reason::FailedProof =>
            {
                control.next_rendezvous = Some(Instant::now() + RENDEZVOUS_PAUSE);
                self.busy_at.store(self.activity.load(Relaxed) + RENDEZVOUS_CALLS * BYTES_PER_CALL, Relaxed);
                self.show(Err(reason));
                self.report(&mut control, reason);
            }
            LaneState::Missed(reason) | LaneState::Over(reason) => {
                if reason == Reason::FailedProof {
                    status::warn_of_failed_proof(lane.ends.peer);
                }
                self.end(&mut control, reason);
            }
        }
    }
}
