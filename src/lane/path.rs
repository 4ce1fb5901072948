//! Which kind of link a connection can have.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use super::protection;
use super::shm;
use super::traffic::Traffic;
use crate::config::{Transport, settings, site_key};
use crate::lane::link::{Observer, Rendezvous};
use crate::proto::lane::handshake::Ends;
use crate::rdma;
use crate::status::Reason;
use crate::sys::{Errno, files, process, seccomp, shared, tcp};

/// How long one end waits for the other to find the connection busy too.
pub(super) const RENDEZVOUS_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Shm,
    Rdma,
}

static HAS_RDMA: AtomicBool = AtomicBool::new(false);
/// Whether the folder that containers share was there at the first socket.
static HAS_FOLDER: AtomicBool = AtomicBool::new(false);

/// Reads the key, and what /proc says about overcommit, users and seccomp, before the program can drop its privileges
/// or change its root.
pub fn prepare() {
    static ONCE: Once = Once::new();
    let may_use_rdma =
        || settings().may_use(|transport| matches!(transport, Transport::Auto | Transport::Rdma));
    if process::is_confined() {
        return;
    }
    ONCE.call_once(|| {
        shared::may_refuse_pages();
        process::read_user_map();
        site_key();
        HAS_FOLDER.store(files::status(shm::FOLDER).is_ok(), Relaxed);
        // Listing the devices takes a system call that a filter has not been tried on yet.
        let has_rdma = if seccomp::may_be_filtered() {
            || files::status(c"/dev/infiniband/rdma_cm").is_ok()
        } else {
            rdma::is_available
        };
        if may_use_rdma() && has_rdma() {
            HAS_RDMA.store(true, Relaxed);
        }
    });
}

/// Whether the host has been seen to have an RDMA device that lanes may use.
#[inline]
pub fn has_rdma() -> bool {
    HAS_RDMA.load(Relaxed)
}

/// Whether this process has a link group of either kind.
pub fn has_groups() -> bool {
    shm::has_groups() || super::rdma::has_groups()
}

/// Whether a client knows a process that serves its address, or a server has been offered a slot.
pub fn has_partner(ends: &Ends) -> bool {
    shm::has_partner(ends) || super::rdma::has_partner(ends)
}

/// Lets the peer know why the connection `fd` gets no lane. Returns false if that is worth trying again later.
pub fn decline(fd: RawFd, ends: &Ends, chosen: Option<Transport>, reason: Reason) -> bool {
    let Some(obstacle) = reason.told() else { return true };
    if Path::may_be_rdma(ends, chosen) && tcp::owner(ends.peer, ends.local).is_err() {
        super::rdma::decline(fd, ends, obstacle);
        return true;
    }
    shm::decline(ends, obstacle)
}

impl Path {
    /// The path for the connected socket `fd`. `chosen` takes the place of the settings' transport.
    pub fn choose(fd: RawFd, ends: &Ends, chosen: Option<Transport>) -> Result<Self, Reason> {
        match Self::reaching(ends, chosen)? {
            Self::Rdma if protection::applies(fd, ends) => Err(Reason::Protected),
            path => Ok(path),
        }
    }

    /// The path that the settings allow and that can reach the peer.
    fn reaching(ends: &Ends, chosen: Option<Transport>) -> Result<Self, Reason> {
        let (settings, peer) = (settings(), ends.peer.ip());
        // A group has settled the dearer questions.
        let has_group = || super::rdma::has_group_with(ends);
        let is_held_here = || matches!(tcp::owner(ends.peer, ends.local), Ok(_) | Err(Errno::AGAIN));
        let is_near = || ends.is_surely_local() || (!has_group() && is_held_here());
        // A client's server may be behind any address, but a public server need not look for its visitors.
        let may_be_in_folder = || shm::has_folder() && (ends.is_client || super::rdma::may_reach(peer));
        match Self::transport_for(ends, chosen) {
            Transport::Tcp => Err(Reason::Settings),
            Transport::Rsocket | Transport::Sdp if !rdma::is_available() => Err(Reason::NoDevice),
            Transport::Rsocket | Transport::Sdp => Err(Reason::ClientUsedTcp),
            _ if ends.local == ends.peer => Err(Reason::PeerHasNoRsock),
            Transport::Auto | Transport::Shm if is_near() => Ok(Self::Shm),
            Transport::Shm if may_be_in_folder() => Ok(Self::Shm),
            Transport::Shm => Err(Reason::OtherHost),
            _ if peer.is_loopback() => Err(Reason::Loopback),
            _ if has_group() => Ok(Self::Rdma),
            _ if has_rdma() && !rdma::is_available() => Err(Reason::DeviceHidden),
            Transport::Auto if !rdma::is_available() && may_be_in_folder() => Ok(Self::Shm),
            Transport::Auto if !rdma::is_available() => Err(Reason::OutOfReach),
            _ if !rdma::is_available() => Err(Reason::NoDevice),
            _ => {
                HAS_RDMA.store(true, Relaxed);
                match (super::rdma::may_reach(peer), settings.trusts(peer) || site_key().is_some()) {
                    (false, _) => Err(Reason::NotOnLink),
                    (true, false) => Err(Reason::NoKey),
                    (true, true) => Ok(Self::Rdma),
                }
            }
        }
    }

    fn transport_for(ends: &Ends, chosen: Option<Transport>) -> Transport {
        chosen.unwrap_or_else(|| settings().transport_for(ends.peer.ip(), ends.server().port()))
    }

    /// Whether the addresses and the settings alone leave an RDMA lane possible.
    pub fn may_be_rdma(ends: &Ends, chosen: Option<Transport>) -> bool {
        let peer = ends.peer.ip();
        let is_wanted = || match Self::transport_for(ends, chosen) {
            Transport::Auto => peer != ends.local.ip(),
            transport => transport == Transport::Rdma,
        };
        has_rdma() && !peer.is_loopback() && is_wanted() && super::rdma::may_reach(peer)
    }

    /// Whether the addresses and the settings alone make shared memory likely.
    pub fn may_be_shm(ends: &Ends, chosen: Option<Transport>) -> bool {
        (ends.is_surely_local() || HAS_FOLDER.load(Relaxed))
            && ends.local != ends.peer
            && matches!(Self::transport_for(ends, chosen), Transport::Auto | Transport::Shm)
    }

    pub(super) fn find_peer(
        self,
        fd: RawFd,
        ends: Ends,
        observer: Weak<dyn Observer>,
        traffic: Arc<Traffic>,
    ) -> Result<Box<dyn Rendezvous>, Reason> {
        match self {
            Self::Shm => Ok(Box::new(shm::Join::new(fd, ends, shm::Owner { observer, traffic })?)),
            Self::Rdma => Ok(Box::new(super::rdma::Join::new(fd, ends, observer, traffic))),
        }
    }

    pub fn transport(self) -> Transport {
        if self == Self::Shm { Transport::Shm } else { Transport::Rdma }
    }

    /// How long a first write waits for the lane, when it is to wait at all.
    pub(super) fn first_wait(self) -> Duration {
        Duration::from_millis(if self == Self::Shm { 200 } else { 2000 })
    }

    /// How long the writes of one burst wait for the reader, in all.
    pub(super) fn burst_wait_limit(self) -> Duration {
        Duration::from_millis(if self == Self::Shm { 5 } else { 50 })
    }

    /// A lane that stays full for this long gives way to TCP, whose buffers are larger. A program that
    /// counts on those would otherwise hang.
    pub(super) fn stall_limit(self) -> Duration {
        Duration::from_millis(if self == Self::Shm { 100 } else { 1000 })
    }
}
