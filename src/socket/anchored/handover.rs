//! Sockets that reach a process from another, by `SCM_RIGHTS` or through `exec`.
//!
//! A lane needs its process to be the only one that uses the socket, and the kernel does not say who else holds it. But a
//! server that accepts a connection only to pass it to a worker knows. It stamps the socket when it sends it, and again
//! when it closes its own copy, provided that nobody else can have got one. The worker may then look for its peer.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use super::anchor::{Anchor, Control, Handover, Phase};
use crate::fd::table;
use crate::lane::Way;
use crate::lane::history::Key;
use crate::socket::process_state;
use crate::status::{FallbackCause, Reason, totals};
use crate::sys::packet::Credentials;
use crate::sys::{kernel, process, seccomp, sockaddr, stamp, tcp};

/// The top bits of a stamp, which have its format's version. The sender's process id follows, and then the flags.
const PREFIX: i64 = 0x7201 << 32;
const IS_CLIENT: i64 = 1;
const IS_RELEASED: i64 = 2;
const FLAGS: i64 = IS_CLIENT | IS_RELEASED;

fn stamp_of(process: u32) -> i64 {
    PREFIX | i64::from(process) << 2
}

impl Anchor {
    fn is_only_holder(&self) -> bool {
        self.earlier_children == process_state::children()
    }

    fn own_stamp(&self) -> i64 {
        stamp_of(process::pid() as u32) | if self.is_client { IS_CLIENT } else { 0 }
    }

    /// Runs at this process's last `close` of the socket.
    pub(super) fn complete_handover(&self, control: &Control) {
        if control.handover == Handover::Sent && self.is_only_holder() && seccomp::allows_changing_files() {
            let own = self.own_stamp();
            self.file
                .with_fd(|fd| (stamp::read(fd) == Some(own)).then(|| stamp::write(fd, own | IS_RELEASED)));
        }
    }

    /// Whether the process that sent the socket may still be using it.
    pub(super) fn awaits_handover(&self, control: &mut Control) -> bool {
        let is_released =
            || self.file.with_fd(stamp::read).flatten().is_some_and(|stamp| stamp & IS_RELEASED != 0);
        if control.handover == Handover::Awaited && is_released() {
            control.handover = Handover::Over;
            control.last_pause = None;
        }
        control.handover == Handover::Awaited && control.tcp_reason.is_none()
    }
}

/// Runs inside the guard before `fd` is sent to another process, and before it falls back for that.
pub fn before_sending(fd: RawFd) {
    let Some(anchor) = table::find::<Anchor>(fd).ok().filter(|_| !process::skipped_fork_handlers()) else {
        return;
    };
    let mut control = anchor.control.lock();
    let is_untouched =
        anchor.phase() == Phase::Watched && anchor.lane.get().is_none() && control.tcp_reason.is_none();
    if control.handover == Handover::None && is_untouched && anchor.is_only_holder() {
        let is_stamped = seccomp::allows_changing_files() && stamp::write(fd, anchor.own_stamp()).is_ok();
        control.handover = if is_stamped { Handover::Sent } else { Handover::Over };
    } else if std::mem::replace(&mut control.handover, Handover::Over) != Handover::None {
        erase_stamp(fd);
    }
}

fn erase_stamp(fd: RawFd) {
    if seccomp::allows_changing_files() {
        let _ = stamp::write(fd, 0);
    }
}

/// Whether a descriptor that has just arrived is of any interest.
pub fn may_matter(fd: RawFd) -> bool {
    !process::is_confined()
        && stamp::read(fd).is_some_and(|stamp| stamp >> 32 == PREFIX >> 32 || totals::are_kept())
}

/// Runs inside the guard when `fd` has come over `channel`. After a peek, it will come a second time.
pub fn after_receiving(fd: RawFd, channel: RawFd, is_peek: bool) {
    let Some(stamp) = stamp::read(fd).filter(|_| seccomp::allows_own_calls()) else { return };
    // A process between the one that stamped the socket and this one might have kept a copy.
    let sender = Credentials::of_peer(channel).map(|sender| sender.process);
    let is_handed_over =
        sender.is_ok_and(|sender| stamp & !FLAGS == stamp_of(sender) && sender as i32 != process::pid());
    if is_handed_over && is_peek {
        erase_stamp(fd);
    } else if is_handed_over && take_over(fd, stamp & IS_CLIENT != 0).is_some() {
        return;
    }
    count_in_summary(fd, FallbackCause::Passing);
}

fn take_over(fd: RawFd, is_client: bool) -> Option<()> {
    let (local, peer) = (sockaddr::name_of(fd).ok()?, sockaddr::peer_of(fd).ok()?);
    let (anchor, read, written) =
        (Anchor::new(fd, is_client, None)?, tcp::consumed(fd)?, tcp::written(fd, is_client)?);
    anchor.traffic.count(Way::In, read as usize);
    anchor.traffic.count(Way::Out, written as usize);
    anchor.control.lock().handover = Handover::Awaited;
    anchor.consult_history(if is_client {
        Key::of_server(peer)
    } else {
        Key::of_listener(local.port().into())
    });
    table::insert(fd, anchor).ok()
}

/// Has `rsock run --summary` count a TCP socket that another process has made.
pub fn count_in_summary(fd: RawFd, cause: FallbackCause) {
    let is_tcp = || kernel::get_int(fd, libc::SOL_SOCKET, libc::SO_PROTOCOL) == Ok(libc::IPPROTO_TCP);
    let is_wanted = totals::are_kept() && is_tcp() && sockaddr::peer_of(fd).is_ok();
    if let Some(anchor) = is_wanted.then(|| Anchor::new(fd, false, None)).flatten()
        && table::insert(fd, anchor.clone()).is_ok()
    {
        anchor.control.lock().tcp_reason = Some(Reason::Exposed(cause));
        anchor.busy_at.store(u64::MAX, Relaxed);
        anchor.set_phase(Phase::Plain);
    }
}
