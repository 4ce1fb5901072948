//! A bound port and a connect in progress, as the socket layer holds them.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::dials::{Dialling, OnConnected};
use super::local::Local;
use super::manager::MANAGER;
use crate::cm::connector::Connector;
use crate::cm::deferred::{self, outside_handlers};
use crate::cm::event_loop::{self, Key, Owner};
use crate::proto::route::Route;
use crate::rdma::setup::Outgoing;
use crate::rdma::stream::Tuning;
use crate::resolve;
use crate::runtime::notify::Source;
use crate::sys::{Lock, Result};

/// A port that is held until a listener or a connect takes it over, or this value is dropped.
pub struct Reservation {
    pub(super) key: Key,
    /// The address that it was given, with the port filled in.
    pub local: Local,
}

impl Reservation {
    pub fn new(mut local: Local) -> Result<Arc<Self>> {
        static SHARED: Lock<Vec<Weak<Reservation>>> = Lock::new(Vec::new());
        // A socket that a signal handler has closed may still hold the port.
        deferred::catch_up();
        let mut shared = SHARED.lock();
        shared.retain(|other| other.strong_count() > 0);
        if let Some(other) = shared.iter().filter_map(Weak::upgrade).find(|other| local.joins(&other.local)) {
            return Ok(other);
        }
        let (mut manager, key) = (MANAGER.lock(), Owner::Native.new_key());
        let id = manager.bind(key, local, None)?;
        local.address = id.local_address()?;
        manager.reserved.insert(key, id);
        let new = Arc::new(Self { key, local });
        shared.extend(local.shares_port.then(|| Arc::downgrade(&new)));
        Ok(new)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let key = self.key;
        outside_handlers(move || drop(MANAGER.lock().reserved.remove(&key)));
    }
}

/// Where and how to connect.
pub struct Target {
    pub local: Local,
    pub peer: SocketAddr,
    /// If it is empty, the route is looked up.
    pub route: Route,
    pub tuning: Tuning,
    /// `None` leaves it to the kernel's retries, which take over a minute.
    pub timeout: Option<Duration>,
    /// A plain TCP server may have the port. Over iWARP, the request would reach that server as the bytes of a client.
    pub may_be_tcp_port: bool,
}

/// A connect in progress. Dropping it gives up, though a result that is already due is still reported.
pub struct Dial {
    key: Key,
    pub local_port: u16,
}

impl Dial {
    /// The new connection will announce its changes on `source`.
    pub fn start(
        target: Target,
        reservation: Option<&Reservation>,
        source: Arc<Source>,
        on_connected: OnConnected,
    ) -> Result<Self> {
        let Target { local, peer, route, tuning, timeout, may_be_tcp_port } = target;
        let route = if route.0.is_empty() { resolve::preferred(local.address, peer) } else { route };
        deferred::catch_up();
        let (mut manager, key) = (MANAGER.lock(), Owner::Native.new_key());
        let id = manager.bind(key, local, reservation.map(|reservation| reservation.key))?;
        let local_port = id.local_address()?.port();
        let outgoing = Outgoing::new(Connector::start(id, peer, route)?);
        // If the thread cannot start, the timer finds nothing under its key.
        event_loop::set_timer(key, timeout.map(|timeout| Instant::now() + timeout));
        event_loop::wake()?;
        manager.dials.insert(key, Dialling { outgoing, peer, tuning, may_be_tcp_port, source, on_connected });
        Ok(Self { key, local_port })
    }
}

impl Drop for Dial {
    fn drop(&mut self) {
        let key = self.key;
        outside_handlers(move || MANAGER.lock().dials.cancel(key));
    }
}
