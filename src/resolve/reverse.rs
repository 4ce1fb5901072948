//! Finds the IP addresses of the port that has a given GID.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use super::network::{self, ipoib_gid, is_link_local, scoped};
use super::{Port, devices};
use crate::cm::Info;
use crate::proto::route::Path;
use crate::runtime::callback::{self, Callback};
use crate::runtime::guard;
use crate::runtime::notify::{ANY, Source};
use crate::sys::netlink::route::Network;
use crate::sys::{Errno, Result};

const MAX_PENDING: usize = 256;

/// A GID to look up. If it is known, `near` is the GID of the local port that is on the same fabric.
#[derive(Clone, Copy)]
pub(super) struct GidQuery {
    pub gid: [u8; 16],
    pub near: Option<[u8; 16]>,
}

/// Recovers the MAC address from a RoCE port's default GID, which is in modified EUI-64 form.
fn mac_of(gid: &[u8; 16]) -> Option<[u8; 6]> {
    (is_link_local((*gid).into()) && gid[11..13] == [0xFF, 0xFE])
        .then(|| [gid[8] ^ 2, gid[9], gid[10], gid[13], gid[14], gid[15]])
}

/// Finds the addresses for a GID in these tables. The kind of link decides what a GID means, since an InfiniBand GID
/// looks like an IPv6 link-local address. On a host with no RDMA port, every Ethernet link counts as RoCE.
pub(super) fn translate(
    GidQuery { gid, near }: GidQuery,
    ports: &[Port],
    network: &Network,
) -> Vec<SocketAddr> {
    let ports: Vec<&Port> =
        ports.iter().filter(|port| near.is_none_or(|near| port.gid_index(&near).is_some())).collect();
    let on_links = |is_meant: &dyn Fn(u32, &[u8]) -> bool| {
        let own = network.links.iter().filter(|link| is_meant(link.index, &link.hardware));
        let own: Vec<_> = own
            .flat_map(|link| network.addresses_of(link.index).map(|ip| scoped(ip, 0, link.index)))
            .collect();
        let others =
            network.neighbours.iter().filter(|neighbour| is_meant(neighbour.link, &neighbour.hardware));
        if own.is_empty() {
            others.map(|neighbour| scoped(neighbour.ip, 0, neighbour.link)).collect()
        } else {
            own
        }
    };
    let mut found = on_links(&|link, hardware| {
        network.link(link).is_some_and(|link| link.is_ipoib) && ipoib_gid(hardware) == Some(&gid)
    });
    let entries = || {
        ports
            .iter()
            .filter(|port| port.is_ethernet)
            .flat_map(|port| &port.gids)
            .filter(|entry| near.is_none_or(|near| entry.gid == near))
    };
    let ip = IpAddr::from(gid).to_canonical();
    if found.is_empty()
        && (ports.is_empty() || entries().next().is_some())
        && !ip.is_unspecified()
        && !ip.is_multicast()
    {
        let own = entries().find(|entry| entry.gid == gid).map(|entry| entry.link);
        let may_be_infiniband = ports.iter().any(|port| !port.is_ethernet);
        found = match mac_of(&gid) {
            Some(mac) => on_links(&|link, hardware| {
                hardware == mac && (ports.is_empty() || entries().any(|entry| entry.link == link))
            }),
            None if !is_link_local(ip) => vec![(ip, 0).into()],
            None if own.is_some() || may_be_infiniband => {
                own.map(|link| scoped(ip, 0, link)).into_iter().collect()
            }
            None => entries().map(|entry| scoped(ip, 0, entry.link)).collect(),
        };
    }
    found.sort_by_key(|address| (is_link_local(address.ip()), *address));
    found.dedup();
    found
}

/// Marks a connection's lookup as under way, until it is dropped.
struct Busy(Arc<AtomicBool>);

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.store(false, SeqCst);
    }
}

#[derive(Default)]
struct Cancel {
    is_wanted: AtomicBool,
    source: Arc<Source>,
}

impl GidQuery {
    fn ask(self, timeout: Duration, cancel: &Cancel) -> Result<Vec<SocketAddr>> {
        let ports: Vec<Port> = devices().into_iter().flatten().flat_map(|device| device.ports).collect();
        let found = network::wait_for(timeout, |network, turn| {
            turn.watch(&cancel.source);
            if cancel.is_wanted.load(SeqCst) {
                Err(Errno::CANCELED)
            } else {
                Ok(Some(translate(self, &ports, network)).filter(|found| !found.is_empty()))
            }
        });
        found.map_err(|errno| if errno == Errno::TIMEDOUT { Errno::NODATA } else { errno })
    }

    fn start(
        self,
        timeout: Duration,
        busy: Option<Busy>,
        done: impl FnOnce(io::Result<Vec<SocketAddr>>) + Send + 'static,
    ) -> io::Result<PendingLookup> {
        static PENDING: AtomicUsize = AtomicUsize::new(0);
        let mut done = Some(done);
        let callback = Arc::new(Callback::new(move |result| {
            if let Some(done) = done.take() {
                done(result);
            }
        }));
        let pending =
            PendingLookup { callback: callback.clone(), cancel: Arc::default(), busy: Arc::new(busy.into()) };
        let (cancel, busy) = (pending.cancel.clone(), pending.busy.clone());
        let work = move || {
            let result = self.ask(timeout, &cancel);
            PENDING.fetch_sub(1, SeqCst);
            // The flag is cleared first, since the callback may start the next lookup.
            if let Ok(mut busy) = busy.lock() {
                *busy = None;
            }
            callback.call(result.map_err(Into::into));
        };
        let spawned = if PENDING.fetch_add(1, SeqCst) < MAX_PENDING {
            callback::spawn(std::thread::Builder::new().name("rsock-lookup".into()), work)
        } else {
            Err(Errno::NOBUFS)
        };
        if let Err(errno) = spawned {
            PENDING.fetch_sub(1, SeqCst);
            return Err(errno.into());
        }
        Ok(pending)
    }
}

/// The IP addresses of the port that has this GID, with port 0 and, if link-local, their scope.
///
/// A GID that is made from a MAC or is InfiniBand's is looked for among the kernel's neighbours, until `timeout`.
/// Nothing is sent. With no record the error is ENODATA.
pub fn lookup(gid: [u8; 16], timeout: Duration) -> io::Result<Vec<SocketAddr>> {
    Ok(GidQuery { gid, near: None }.ask(timeout, &Cancel::default())?)
}

/// As [`lookup`], but `done` gets the result on another thread. With 256 under way it fails with ENOBUFS.
pub fn lookup_async(
    gid: [u8; 16],
    timeout: Duration,
    done: impl FnOnce(io::Result<Vec<SocketAddr>>) + Send + 'static,
) -> io::Result<PendingLookup> {
    GidQuery { gid, near: None }.start(timeout, None, done)
}

/// A lookup that may be under way. It goes on when this is dropped.
pub struct PendingLookup {
    callback: Arc<Callback<io::Result<Vec<SocketAddr>>>>,
    cancel: Arc<Cancel>,
    busy: Arc<std::sync::Mutex<Option<Busy>>>,
}

impl PendingLookup {
    /// Cancels the lookup, and returns true if the callback will never run. Otherwise the callback has already
    /// returned, unless it is the caller.
    pub fn cancel(self) -> bool {
        let is_in_time = self.callback.cancel();
        self.cancel.is_wanted.store(true, SeqCst);
        let _ = guard::within(|| {
            self.cancel.source.notify(ANY);
            Ok(())
        });
        if let Ok(mut busy) = self.busy.lock() {
            *busy = None;
        }
        is_in_time
    }
}

impl Path {
    /// As [`lookup`], for the destination of a connection's path. That is the peer, on the accepting side too.
    pub fn lookup_peer(&self, timeout: Duration) -> io::Result<Vec<SocketAddr>> {
        Ok(GidQuery { gid: self.dgid, near: Some(self.sgid) }.ask(timeout, &Cancel::default())?)
    }
}

impl Info {
    fn gid_query(&self) -> Result<(GidQuery, Busy)> {
        let path = self.route.0.first().ok_or(Errno::NODATA)?;
        if self.is_looking_up.swap(true, SeqCst) {
            return Err(Errno::AGAIN);
        }
        Ok((GidQuery { gid: path.dgid, near: Some(path.sgid) }, Busy(self.is_looking_up.clone())))
    }

    /// As [`lookup`], for the peer's GID in the connection's path. EAGAIN while another lookup of it is under way.
    /// iWARP has no path, and only the peer's address.
    pub fn lookup_peer(&self, timeout: Duration) -> io::Result<Vec<SocketAddr>> {
        let (gid_query, _busy) = self.gid_query()?;
        Ok(gid_query.ask(timeout, &Cancel::default())?)
    }

    /// As [`lookup_async`], for the peer's GID in the connection's path.
    pub fn lookup_peer_async(
        &self,
        timeout: Duration,
        done: impl FnOnce(io::Result<Vec<SocketAddr>>) + Send + 'static,
    ) -> io::Result<PendingLookup> {
        let (gid_query, busy) = self.gid_query()?;
        gid_query.start(timeout, Some(busy), done)
    }
}
