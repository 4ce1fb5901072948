//! This host's RDMA devices, and the kernel's news of them and of the network.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;

use super::Port;
use crate::runtime::guard;
use crate::sys::netlink::Netlink;
use crate::sys::netlink::route::{ADDRESSES, LINKS, Network, ROUTES};
use crate::sys::verbs::{self, Context, DeviceName, device_text};
use crate::sys::{Errno, Result};

/// News taken from one source at a time, so that a storm cannot keep a caller.
const BATCH: usize = 4096;

/// An RDMA device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// Such as `mlx5_0`.
    pub name: String,
    /// Its node GUID.
    pub guid: u64,
    /// All of them, active or not.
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

/// All that the core goes by.
#[derive(Clone, Debug, Default)]
pub struct Fabric {
    pub devices: Vec<Device>,
    pub network: Network,
}

#[derive(Default)]
pub struct News {
    /// After any change.
    pub fabric: Option<Fabric>,
    /// Ports, by device name, whose subnet manager has forgotten its clients.
    pub reregistered: Vec<(String, u8)>,
}

/// Every event leads to a full look at everything, so news that overflowed a socket is not missed.
pub struct Watch {
    contexts: BTreeMap<DeviceName, Arc<Context>>,
    network: Netlink,
    hot_plug: Option<Netlink>,
    is_stale: bool,
}

fn drain(socket: &Netlink, matters: impl Fn(&[u8]) -> bool) -> bool {
    let news = std::iter::repeat_with(|| socket.receive())
        .take_while(|news| matches!(news, Ok(_) | Err(Errno::NOBUFS)));
    news.take(BATCH).filter(|news| news.as_ref().map_or(true, |bytes| matters(bytes))).count() > 0
}

impl Watch {
    pub fn new() -> Result<Self> {
        let (network, hot_plug) = (Netlink::routing(LINKS | ADDRESSES | ROUTES)?, Netlink::hot_plug().ok());
        Ok(Self { contexts: BTreeMap::new(), network, hot_plug, is_stale: true })
    }

    pub fn fds(&self) -> impl Iterator<Item = RawFd> {
        let sockets = [&self.network].into_iter().chain(&self.hot_plug).map(Netlink::fd);
        sockets.chain(self.contexts.values().map(|context| context.news_fd()))
    }

    pub fn reopen(&mut self) {
        self.contexts.clear();
        self.is_stale = true;
    }

    pub fn poll(&mut self) -> News {
        let is_rdma = |event: &[u8]| event.windows(b"infiniband".len()).any(|word| word == b"infiniband");
        self.is_stale |= drain(&self.network, |_| true)
            | self.hot_plug.as_ref().is_some_and(|socket| drain(socket, is_rdma));
        let mut news = News::default();
        self.contexts.retain(|name, context| {
            for event in std::iter::repeat_with(|| context.take_news())
                .take_while(|event| *event != Err(Errno::AGAIN))
                .take(BATCH)
            {
                self.is_stale = true;
                let Ok(port) = event else { return false };
                news.reregistered.extend(port.map(|port| (device_text(name).into(), port)));
            }
            true
        });
        news.fabric = self.is_stale.then(|| self.look().ok()).flatten();
        self.is_stale &= news.fabric.is_none();
        news
    }

    /// A device that is being removed waits until its contexts are closed.
    fn look(&mut self) -> Result<Fabric> {
        let (names, mut devices) = (verbs::device_names().unwrap_or_default(), Vec::new());
        let mut open = std::mem::take(&mut self.contexts);
        for name in names {
            let context = open.remove(&name).map_or_else(|| Context::open(&name), Ok);
            if let Ok((device, context)) =
                context.and_then(|context| Ok((describe(&name, &context)?, context)))
            {
                devices.extend((!context.is_iwarp).then_some(device));
                self.contexts.insert(name, context);
            }
        }
        Ok(Fabric { devices, network: Network::read(false)? })
    }
}
