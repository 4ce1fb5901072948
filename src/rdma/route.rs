//! The path to a peer with which there is no RDMA connection.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;

use crate::cm::connector::{Connector, Progress};
use crate::proto::route::Route;
use crate::resolve;
use crate::sys::rdmacm::{Channel, Id, PortSpace};
use crate::sys::{Errno, Result};

/// Resolves an address and a route, and sends the peer nothing but neighbour probes. It has a channel of its own, so
/// that a process can ask for a route without starting the progress thread.
pub struct RouteQuery {
    connector: Connector,
    channel: Arc<Channel>,
}

impl RouteQuery {
    pub fn start(local: SocketAddr, peer: SocketAddr) -> Result<Self> {
        let channel = Channel::new()?;
        let connector = Connector::from_address(
            Id::new(&channel, 0, PortSpace::Ib)?,
            local,
            peer,
            resolve::preferred(local, peer),
        )?;
        Ok(Self { connector, channel })
    }

    /// A descriptor that is readable when it is time to poll again.
    pub fn fd(&self) -> RawFd {
        self.channel.fd()
    }

    pub fn poll(&mut self) -> Result<Option<Route>> {
        loop {
            match self.channel.next_event().and_then(|event| self.connector.handle(event)) {
                Ok(Progress::Routed(endpoints)) => return Ok(Some(endpoints.route())),
                Ok(_) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(errno) => return Err(errno),
            }
        }
    }
}
