//! Looks up routes, and waits for neighbours to appear in the kernel's table.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use crate::runtime::guard::{self, Guarded};
use crate::runtime::wait::{self, Turn};
use crate::sys::netlink::Netlink;
use crate::sys::netlink::route::{NEIGHBOURS, Network, Route};
use crate::sys::{Errno, Result};

/// An IPoIB hardware address holds a GID after its flags and queue pair number.
pub fn ipoib_gid(hardware: &[u8]) -> Option<&[u8; 16]> {
    hardware.get(4..)?.try_into().ok()
}

pub fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// Makes a socket address, with `link` as its scope if the IP address is link-local.
pub fn scoped(ip: IpAddr, port: u16, link: u32) -> SocketAddr {
    match ip {
        IpAddr::V6(v6) if is_link_local(ip) => SocketAddrV6::new(v6, port, 0, link).into(),
        _ => (ip, port).into(),
    }
}

pub fn route(destination: IpAddr, source: Option<IpAddr>, link: Option<u32>) -> Result<Route> {
    guard::within(|| Route::to(&Netlink::routing(0)?, destination, source, link))
}

/// Calls `look` with the kernel's tables, and again after each change to the neighbours, until it returns something.
pub fn wait_for<T>(
    timeout: Duration,
    mut look: impl FnMut(&Network, &mut Turn) -> Result<Option<T>>,
) -> Result<T> {
    // The socket subscribes before the tables are read, so that no change is missed in between.
    let (notifications, mut network) =
        guard::within(|| Ok((Guarded::new(Netlink::routing(NEIGHBOURS)?), Network::read(true)?)))?;
    wait::until(Some(timeout), |turn| {
        turn.watch_fd(notifications.fd(), libc::POLLIN);
        loop {
            match notifications.receive() {
                Ok(bytes) => network.add(&bytes),
                Err(Errno::NOBUFS) => network = Network::read(true)?,
                Err(_) => return look(&network, turn),
            }
        }
    })
}
