//! Lists this host's RDMA devices, and watches the kernel's events about them and about the network.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::sync::Arc;

use super::Port;
use crate::runtime::guard;
use crate::sys::netlink::route::{ADDRESSES, LINKS, Network, ROUTES};
use crate::sys::netlink::{Netlink, route};
use crate::sys::verbs::{self, AsyncEvent, Context, DeviceName, device_text};
use crate::sys::{Errno, Result};

/// The most events that one poll takes from a source, so that a flood of them cannot hold up the caller.
const BATCH: usize = 4096;

/// An RDMA device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// Such as `mlx5_0`.
    pub name: String,
    /// Its node GUID.
    pub guid: u64,
    /// All of its ports, whether active or not.
    pub ports: Vec<Port>,
}

fn describe(name: &DeviceName, context: &Context) -> Result<Device> {
    Ok(Device { name: device_text(name).into(), guid: context.guid, ports: context.ports()? })
}

/// The devices that this process can open. Without rdma-core's libraries it fails with ENODEV.
pub fn devices() -> io::Result<Vec<Device>> {
    crate::cm::loading::load();
    let open = |name: &DeviceName| describe(name, &*Context::open(name)?);
    Ok(guard::within(|| verbs::device_names()?.iter().map(open).collect())?)
}

/// The IP addresses of the network interface with this index. No GID shows those of an iWARP port.
pub fn interface_addresses(index: u32) -> io::Result<Vec<IpAddr>> {
    let all = guard::within(|| route::Address::list(&Netlink::routing(0)?))?;
    Ok(all.iter().filter(|address| address.link == index).map(|address| address.ip).collect())
}

/// A snapshot of the devices and of the network's tables.
#[derive(Clone, Debug, Default)]
pub struct Fabric {
    pub devices: Vec<Device>,
    pub network: Network,
}

#[derive(Default)]
pub struct Changes {
    /// A new snapshot, if anything has changed.
    pub fabric: Option<Fabric>,
    /// The ports, by device name and number, whose subnet manager has asked its clients to register again.
    pub reregistered: Vec<(String, u8)>,
}

/// Watches for changes. Any event causes a whole new snapshot, so nothing is missed if a socket overflows.
pub struct Watch {
    contexts: BTreeMap<DeviceName, Arc<Context>>,
    network: Netlink,
    hot_plug: Option<Netlink>,
    is_stale: bool,
}

/// Reads the pending events, and returns whether any of them matters or some were lost.
fn drain(socket: &Netlink, matters: impl Fn(&[u8]) -> bool) -> bool {
    let changes = std::iter::repeat_with(|| socket.receive())
        .take_while(|changes| matches!(changes, Ok(_) | Err(Errno::NOBUFS)));
    changes.take(BATCH).filter(|changes| changes.as_ref().map_or(true, |bytes| matters(bytes))).count() > 0
}

impl Watch {
    pub fn new() -> Result<Self> {
        let (network, hot_plug) = (Netlink::routing(LINKS | ADDRESSES | ROUTES)?, Netlink::hot_plug().ok());
        Ok(Self { contexts: BTreeMap::new(), network, hot_plug, is_stale: true })
    }

    pub fn fds(&self) -> impl Iterator<Item = RawFd> {
        let sockets = [&self.network].into_iter().chain(&self.hot_plug).map(Netlink::fd);
        sockets.chain(self.contexts.values().map(|context| context.async_event_fd()))
    }

    pub fn reopen(&mut self) {
        self.contexts.clear();
        self.is_stale = true;
    }

    pub fn poll(&mut self) -> Changes {
        let is_rdma = |event: &[u8]| event.windows(b"infiniband".len()).any(|word| word == b"infiniband");
        self.is_stale |= drain(&self.network, |_| true)
            | self.hot_plug.as_ref().is_some_and(|socket| drain(socket, is_rdma));
        let mut changes = Changes::default();
        self.contexts.retain(|name, context| {
            for event in std::iter::repeat_with(|| context.take_async_event())
                .take_while(|event| *event != Err(Errno::AGAIN))
                .take(BATCH)
            {
                self.is_stale = true;
                match event {
                    Ok(AsyncEvent::Reregister(port)) => {
                        changes.reregistered.push((device_text(name).into(), port))
                    }
                    Ok(_) => {}
                    Err(_) => return false,
                }
            }
            true
        });
        if self.is_stale
            && let Ok(fabric) = self.snapshot()
        {
            changes.fabric = Some(fabric);
            self.is_stale = false;
        }
        changes
    }

    /// Takes a snapshot, and closes the contexts of devices that have gone. The kernel waits for that before it
    /// finishes removing a device.
    fn snapshot(&mut self) -> Result<Fabric> {
        let (names, mut devices) = (verbs::device_names().unwrap_or_default(), Vec::new());
        let mut open = std::mem::take(&mut self.contexts);
        for name in names {
            let context = open.remove(&name).map_or_else(|| Context::open(&name), Ok);
            if let Ok((device, context)) =
                context.and_then(|context| Ok((describe(&name, &context)?, context)))
            {
                if !context.is_iwarp {
                    devices.push(device);
                }
                self.contexts.insert(name, context);
            }
        }
        Ok(Fabric { devices, network: Network::read(false)? })
    }
}
