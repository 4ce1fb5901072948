//! Which of this host's addresses are on RDMA devices, and which of a peer's each can reach.
//!
//! An address is an RDMA address if the connection manager can bind it, whatever the kind of device.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use super::context::Context;
use crate::cm::event_loop::{self, Key, Owner};
use crate::proto::lane::mux::frame::MAX_ADDRESSES;
use crate::rdma;
use crate::sys::Result;
use crate::sys::netlink::Netlink;
use crate::sys::netlink::route::{Address, Route};
use crate::sys::rdmacm::{Id, PortSpace};
use crate::sys::verbs::{self, DeviceName};

/// No more of a host's addresses than this are tried.
const MAX_TRIED: usize = 256;

/// An id of its own on each device that has been used, whose only purpose is to hear of that device's removal.
#[derive(Default)]
pub struct Devices(BTreeMap<Key, (DeviceName, Id)>);

/// An id with a port of the kernel's choice. `ip` is the TCP connection's own address, or is not link-local.
pub fn bind(key: Key, ip: IpAddr, context: &Context) -> Result<Id> {
    let mut id = event_loop::new_id(key, PortSpace::Ib)?;
    id.bind(if ip == context.hosts.local.ip() { context.hosts.local } else { SocketAddr::new(ip, 0) })
        .map(|()| id)
}

impl Devices {
    /// This host's RDMA addresses, starting with the TCP connection's own if that is one.
    pub fn addresses(&mut self, context: &Context) -> Result<Vec<Address>> {
        let present = verbs::device_names()?;
        let gone: Vec<Key> =
            self.0.iter().filter(|(_, (name, _))| !present.contains(name)).map(|(key, _)| *key).collect();
        gone.into_iter().for_each(|key| self.handle_removal(key));
        let own = context.hosts.local.ip();
        // An IP address that is link-local would need a scope at each end, which only the TCP connection's has.
        let is_routable =
            |ip: IpAddr| !ip.is_loopback() && !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let mut addresses = Address::list(&Netlink::routing(0)?)?;
        addresses.retain(|address| address.ip == own || is_routable(address.ip));
        addresses.sort_by_key(|address| address.ip != own);
        let on_devices = addresses
            .into_iter()
            .take(MAX_TRIED)
            .filter(|address| self.watch_device_of(address.ip, context).is_ok());
        Ok(on_devices.take(MAX_ADDRESSES).collect())
    }

    fn watch_device_of(&mut self, ip: IpAddr, context: &Context) -> Result<()> {
        let key = Owner::Lane.new_key();
        let id = bind(key, ip, context)?;
        let name = id.device_name()?;
        if !self.0.values().any(|(known, _)| *known == name) {
            self.0.insert(key, (name, id));
        }
        Ok(())
    }

    /// Lets go of a device that is being removed, if the key is one of these ids'.
    pub fn handle_removal(&mut self, key: Key) {
        if let Some((name, mut id)) = self.0.remove(&key) {
            id.release_device();
            rdma::handle_device_removal(&name);
        }
    }

    pub fn ids(&mut self) -> impl Iterator<Item = &mut Id> {
        self.0.values_mut().map(|(_, id)| id)
    }
}

/// How good a path from one of this host's RDMA addresses to one of the peer's looks from here. The lowest is the best.
pub fn rank(routing: &Netlink, own: &Address, peer: IpAddr, context: &Context) -> Option<u8> {
    if (own.ip, peer) == (context.hosts.local.ip(), context.hosts.peer.ip()) {
        return Some(0);
    }
    let route =
        (own.ip.is_ipv4() == peer.is_ipv4()).then(|| Route::to(routing, peer, Some(own.ip), None))?.ok()?;
    match route {
        Route { is_local: true, .. } => {
            (own.ip == peer && context.hosts.local == context.hosts.peer).then_some(1)
        }
        Route { link, gateway, .. } if link == own.link => Some(1 + u8::from(gateway.is_some())),
        // Two interfaces may be in one subnet, and the connection manager uses the one whose address it is given.
        _ => own.is_neighbour(peer).then_some(3),
    }
}
