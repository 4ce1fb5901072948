//! The state of an anchored socket.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use zerocopy::TryFromBytes;

use super::kernel_options;
use crate::config::{Transport, settings};
use crate::fd::fork_owner::ForkOwner;
use crate::fd::{File, Kind, table};
use crate::lane::history::Key;
use crate::lane::{self, Lane, Listening, Path, Traffic, Way};
use crate::proto::lane::handshake::Ends;
use crate::runtime::notify::ANY;
use crate::runtime::wait::Turn;
use crate::runtime::{progress, signals};
use crate::socket::plan::Plan;
use crate::socket::{process_state, sockopt};
use crate::status::{FallbackCause, Reason};
use crate::sys::{Lock, Result, heap, kernel, process, seccomp, sockaddr};

/// This many bytes make a connection as busy as one call does.
pub const BYTES_PER_CALL: u64 = 8 << 10;

/// The [`FallbackCause`] that keeps every socket of the process on TCP, or 0.
static COMMON_CAUSE: AtomicU8 = AtomicU8::new(0);

/// Who makes a socket's calls. A socket only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Phase {
    /// The kernel makes the calls, and the library counts them.
    Watched,
    /// The library makes the calls, on the lane or on TCP.
    Managed,
    /// The kernel makes the calls, for good.
    Plain,
}

pub struct Anchor {
    pub(super) file: File,
    pub(super) me: Weak<Self>,
    pub(super) is_client: bool,
    /// The transport that the program has asked for, in place of the settings.
    pub(super) transport: Option<Transport>,
    phase: AtomicU8,
    pub(super) traffic: Arc<Traffic>,
    /// The bytes moved so far, plus [`BYTES_PER_CALL`] for each call.
    pub(super) activity: AtomicU64,
    /// The part of that which the first call made. No lane could have carried it.
    pub(super) first_activity: AtomicU64,
    /// The activity at which to look for the peer again, or `u64::MAX` if that is not to be done.
    pub(super) busy_at: AtomicU64,
    /// The [`Key`] of the address that the socket has connected to or was accepted on, or 0.
    pub(super) history_key: AtomicU64,
    /// A forked child inherits this, but must not use it. [`Self::lane`] checks for that.
    pub(super) lane: OnceLock<Arc<Lane>>,
    flags: CachedFlags,
    /// A write has already waited for the lane, as the first one does under `RSOCK_UPGRADE_AFTER=0`.
    pub(super) has_written: AtomicBool,
    /// The lane is in [`lane::LaneState::OnTrial`].
    pub(super) is_on_trial: AtomicBool,
    /// What [`process_state::children`] was when the socket was made.
    pub(super) earlier_children: u64,
    pub(super) control: Lock<Control>,
}

#[derive(Default)]
pub struct Control {
    /// Why the socket must stay on TCP.
    pub tcp_reason: Option<Reason>,
    /// The socket has an option that needs the kernel and cannot be read back. Sockets that it accepts inherit that.
    pub hidden_option: Option<FallbackCause>,
    pub handover: Handover,
    /// Since when a spawned child has been seen to hold the socket.
    pub held_by_child_since: Option<Instant>,
    /// How often this end has tried to tell its peer why it stays on TCP.
    pub decline_count: u8,
    /// How often this end has looked for its peer, and the earliest time at which it may do so again.
    pub rendezvous_count: u8,
    pub next_rendezvous: Option<Instant>,
    pub ends: Option<Ends>,
    /// The activity at which the socket first deserved a lane, and the time.
    pub deserving_since: Option<(u64, Instant)>,
    pub is_shown_as_held_back: bool,
    /// A rendezvous is under way that goes beyond the link groups that exist.
    pub is_searching: bool,
    /// The socket was in use when the process forked. Had it got a lane by then, the child could not have had one.
    pub was_used_before_fork: bool,
    /// The port on which this client waits for its server's rsock.
    pub listening: Option<Listening>,
    /// Why the lane last had no path, and whether that is still so.
    pub last_pause: Option<Reason>,
    pub is_paused: bool,
    pub is_read_shut: bool,
    pub has_had_lane: bool,
    /// The last reason that the user was given.
    pub last_reported: Option<Reason>,
    /// The bytes that went over TCP before there was a lane.
    pub early_bytes: u64,
    pub is_in_totals: bool,
    /// It is in the process's count of connections that have ended.
    pub is_counted: bool,
}

/// Where a socket stands in being passed from one process to another. See `handover`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Handover {
    #[default]
    None,
    /// This process has passed it once, and will say so when it lets go.
    Sent,
    /// This process has received it, and the sender has yet to let go.
    Awaited,
    /// It has been received, or other processes may hold it. This one cannot hand it over.
    Over,
}

/// The kernel's flags and options that affect a read or write, as they were when last read.
#[derive(Default)]
struct CachedFlags {
    /// What [`ForkOwner::changes`] was at that time.
    changes: AtomicU64,
    /// The time-outs in microseconds, indexed by [`Way`]. Zero means none.
    timeouts: [AtomicU64; 2],
    has_timestamps: AtomicBool,
    /// TCP_INQ.
    reports_unread: AtomicBool,
}

/// Whether the preload gives this process's TCP connections lanes.
#[inline]
pub fn is_enabled() -> bool {
    Plan::get().has_lanes
}

/// What the process has done after which none of its sockets may get a lane.
fn common_cause() -> Option<FallbackCause> {
    FallbackCause::try_read_from_bytes(&[COMMON_CAUSE.load(SeqCst)]).ok()
}

/// Whether that also keeps the library from watching them, as it otherwise does so as to report on them.
pub fn are_lanes_disabled() -> bool {
    matches!(common_cause(), Some(FallbackCause::Seccomp | FallbackCause::Sanitizer))
}

/// Keeps every later socket on TCP. Returns false if that was so already.
pub fn disable_lanes(cause: FallbackCause) -> bool {
    !are_lanes_disabled() && COMMON_CAUSE.swap(cause as u8, SeqCst) == 0
}

/// Starts watching a socket that the kernel has just made, or has just accepted from `listener`.
pub fn watch(fd: RawFd, listener: Option<RawFd>, transport: Option<Transport>) {
    let is_tcp = || kernel::get_int(fd, libc::SOL_SOCKET, libc::SO_PROTOCOL) == Ok(libc::IPPROTO_TCP);
    if are_lanes_disabled() || listener.is_some_and(|listener| !table::is_tracked(listener) && !is_tcp()) {
        table::remove_closed(fd);
    } else if !process::skipped_fork_handlers()
        && let Some(anchor) = Anchor::new(fd, listener.is_none(), transport)
    {
        if let Some(listener) = listener {
            let mut key = Key::of_listener(listener as u64);
            if let Ok(listener) = table::find::<Anchor>(listener) {
                anchor.control.lock().hidden_option = listener.control.lock().hidden_option;
                key = Key(listener.history_key.load(Relaxed));
            }
            anchor.consult_history(key);
        }
        let _ = table::insert(fd, anchor);
    }
}

/// Asks the kernel for the two addresses of a connection.
pub fn ends_of(fd: RawFd, is_client: bool) -> Result<Ends> {
    let [local, peer] = [sockaddr::name_of(fd)?, sockaddr::peer_of(fd)?].map(sockaddr::unmapped);
    Ok(Ends { local, peer, is_client })
}

impl Anchor {
    /// Returns `None` once lanes are disabled, and while there is no memory to follow a socket with.
    pub fn new(fd: RawFd, is_client: bool, transport: Option<Transport>) -> Option<Arc<Self>> {
        static IS_PREPARED: AtomicBool = AtomicBool::new(false);
        if are_lanes_disabled() || !heap::has_room() {
            return None;
        }
        // Preparing may call `malloc`, so a signal handler must not do it. A seccomp filter could kill the process
        // for asking about signals, but under a filter preparing does not call `malloc`.
        if !IS_PREPARED.load(Relaxed) && (seccomp::may_be_filtered() || !signals::may_be_in_handler()) {
            lane::prepare();
            IS_PREPARED.store(true, Relaxed);
        }
        // The C library reads and writes the first three descriptors without going through a hook.
        let tcp_reason =
            (fd <= 2).then_some(FallbackCause::StandardDescriptor).or(common_cause()).map(Reason::Exposed);
        Some(Arc::new_cyclic(|me| Self {
            file: File::new(Arc::default()),
            me: me.clone(),
            is_client,
            transport,
            phase: AtomicU8::new(Phase::Watched as u8),
            traffic: Arc::default(),
            activity: AtomicU64::new(0),
            first_activity: AtomicU64::new(0),
            history_key: AtomicU64::new(0),
            busy_at: AtomicU64::new(settings().upgrade_after * BYTES_PER_CALL),
            lane: OnceLock::new(),
            flags: CachedFlags::default(),
            has_written: AtomicBool::new(false),
            is_on_trial: AtomicBool::new(false),
            earlier_children: process_state::children(),
            control: Lock::new(Control { tcp_reason, ..Control::default() }),
        }))
    }

    /// Has the socket look for its peer from the start, if that may find one and the connection may be worth it. The
    /// client must offer before its first write, so that the server finds the offer after its first read.
    pub(super) fn consult_history(&self, key: Key) {
        self.history_key.store(key.0, Relaxed);
        if key.record().expects_traffic() || (!self.is_client && lane::has_groups()) {
            self.look_by(if self.is_client { 0 } else { 1 });
        }
    }

    /// Has the socket look for its peer after this many calls at the latest.
    pub(super) fn look_by(&self, calls: u64) {
        let at = calls * BYTES_PER_CALL;
        let _ = self.busy_at.fetch_update(Relaxed, Relaxed, |old| (old != u64::MAX).then_some(old.min(at)));
    }

    #[inline]
    pub(super) fn phase(&self) -> Phase {
        match self.phase.load(SeqCst) {
            0 => Phase::Watched,
            1 => Phase::Managed,
            _ => Phase::Plain,
        }
    }

    /// Moves the socket on to `phase`, unless it is there or further already.
    pub(super) fn set_phase(&self, phase: Phase) {
        if self.phase.fetch_max(phase as u8, SeqCst) < phase as u8 {
            if phase == Phase::Plain {
                let fds = self.file.fds.lock().clone();
                for fd in fds {
                    self.route_as(fd, phase);
                }
            }
            self.file.backing_changed();
            self.file.source.notify(ANY);
        }
    }

    /// Has the hooks route the calls on `fd` as `phase` needs. A descriptor starts as a watched one, and learns of a
    /// lane at its next call.
    pub(super) fn route_as(&self, fd: RawFd, phase: Phase) {
        let kind = match phase {
            Phase::Watched => Kind::Watched,
            Phase::Managed => Kind::Managed,
            Phase::Plain => Kind::Plain,
        };
        table::set_kind(fd, &self.file, kind);
    }

    /// The socket's lane, if this process made it.
    #[inline]
    pub(super) fn lane(&self) -> Option<&Arc<Lane>> {
        self.lane.get().filter(|lane| lane.is_here())
    }

    /// The socket's lane, if calls go through it.
    #[inline]
    pub(super) fn managing_lane(&self) -> Option<&Arc<Lane>> {
        self.lane().filter(|_| self.phase() == Phase::Managed)
    }

    /// The record that the socket's processes share. It exists from the first fork on.
    #[inline]
    pub(super) fn fork_owner(&self) -> Option<&ForkOwner> {
        self.traffic.fork_owner.get()
    }

    /// Whether the socket has done enough to deserve a lane.
    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        let activity = self.activity.load(Relaxed);
        activity > 0 && activity >= settings().upgrade_after * BYTES_PER_CALL
    }

    /// Whether the socket's calls still matter for another rendezvous, or for a report.
    #[inline]
    pub(super) fn counts_calls(&self) -> bool {
        self.busy_at.load(Relaxed) != u64::MAX || self.activity.load(Relaxed) == 0
    }

    /// Lets the lane switch once no thread can be waiting for the socket in the kernel's `epoll_wait`. The caller
    /// must not hold an epoll item's lock.
    #[inline]
    pub(super) fn check_epoll_sets(&self) {
        if !self.traffic.are_sets_clear.load(Relaxed) {
            let items = self.file.items.lock().clone();
            self.traffic
                .are_sets_clear
                .store(items.iter().all(|item| item.is_managed() || item.is_spent()), SeqCst);
        }
    }

    /// Runs before each look that a waiting call takes at the lane.
    #[inline]
    pub(super) fn before_look(&self, lane: &Lane, turn: &mut Turn) {
        self.check_epoll_sets();
        turn.needs_completions();
        if lane.path == Path::Rdma {
            progress::drive();
        }
    }

    /// Reads the flags and options that affect a read or write from the kernel.
    pub(super) fn read_flags(&self, fd: RawFd) {
        self.flags.changes.store(self.fork_owner().map_or(0, ForkOwner::changes), Relaxed);
        self.traffic.is_nonblocking.store(kernel::is_nonblocking(fd) == Ok(true), Relaxed);
        self.flags.has_timestamps.store(kernel_options::has_timestamps(fd), Relaxed);
        self.flags.reports_unread.store(kernel_options::is_on(fd, libc::IPPROTO_TCP, libc::TCP_INQ), Relaxed);
        for (micros, name) in self.flags.timeouts.iter().zip([libc::SO_RCVTIMEO, libc::SO_SNDTIMEO]) {
            let time = sockopt::timeout(fd, name).ok().flatten().unwrap_or_default();
            micros.store(time.as_micros().try_into().unwrap_or(0), Relaxed);
        }
    }

    /// Reads them again if another process that holds the socket has changed them.
    #[inline]
    pub(super) fn refresh_flags(&self, fd: RawFd) {
        if self.fork_owner().is_some_and(|owner| owner.changes() != self.flags.changes.load(Relaxed)) {
            self.read_flags(fd);
        }
    }

    /// How long a call may wait, by the flags as they were last read.
    #[inline]
    pub(super) fn cached_timeout(&self, way: Way) -> Option<Duration> {
        if self.traffic.is_nonblocking.load(Relaxed) {
            return Some(Duration::ZERO);
        }
        Some(self.flags.timeouts[way as usize].load(Relaxed))
            .filter(|micros| *micros > 0)
            .map(Duration::from_micros)
    }

    /// Whether the kernel would add a time stamp to a read, by the options as they were last read.
    pub(super) fn has_timestamps(&self) -> bool {
        self.flags.has_timestamps.load(Relaxed)
    }

    /// The same for the count of TCP_INQ.
    pub(super) fn reports_unread(&self) -> bool {
        self.flags.reports_unread.load(Relaxed)
    }
}
