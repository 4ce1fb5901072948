//! A UD queue pair, on the device that has one local address.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use super::deferred::{Deferred, outside_handlers};
use super::device::{Device, Member, Seat};
use super::pool::{Lease, Pooled};
use super::{ENGINE, Key, new_key};
use crate::cm::steps::{PortSpace, QpState};
use crate::config::Sizes;
use crate::proto::datagram::BUFFER;
use crate::proto::queue::{Access, Block, Memory};
use crate::proto::route::Path;
use crate::sys::verbs::{
    AddressHandle, Capacity, Completion, Datagram, Destination, GlobalRoute, Outcome, QueuePair, Transition,
};
use crate::sys::{Errno, Lock, Result};

/// Every receive buffer begins with room for a global route header.
const ROUTE_HEADER: usize = 40;
const SLOT: usize = ROUTE_HEADER + BUFFER;
const MAX_DEPTH: u16 = 128;

/// Takes each message that arrives. The caller holds locks.
pub trait Recipient: Send + Sync {
    fn deliver(&self, message: &[u8]);
}

type Handle = Arc<Deferred<AddressHandle>>;

/// Where to send, and the most that a message may hold.
pub struct Target {
    handle: Handle,
    pub mtu: usize,
}

pub struct UdPort {
    key: Key,
    pub(super) device: Deferred<Arc<Device>>,
    seat: Seat,
    port: u8,
    recipient: Weak<dyn Recipient>,
    /// `None` once it has failed or been closed.
    inner: Lock<Option<Inner>>,
}

struct Inner {
    /// Declared first, so that it is destroyed before its buffers and handles.
    queue_pair: QueuePair<Datagram>,
    lease: Arc<Lease>,
    receives: Pooled,
    received: usize,
    sends: Pooled,
    sent: usize,
    in_flight: VecDeque<Handle>,
    has_failed: bool,
}

impl UdPort {
    pub fn open(mut local: SocketAddr, sizes: &Sizes, recipient: Weak<dyn Recipient>) -> Result<Arc<Self>> {
        let (engine, key) = (ENGINE.get(), new_key());
        let mut manager = engine.manager.lock();
        let mut id = manager.new_id(key, PortSpace::Udp)?;
        local.set_port(0);
        id.bind(local)?;
        let (device, first_step) = (engine.device(&id.device_name()?)?, id.transition(QpState::Init)?);
        let [sends, receives] =
            [sizes.send_queue, sizes.receive_queue].map(|depth| u32::from(depth.clamp(16, MAX_DEPTH)));
        let mut lease = device.pool.lease()?;
        let mut allocate = |len| lease.allocate(len, Access::Local).ok_or(Errno::NOBUFS);
        let buffers = (allocate(receives as usize * SLOT)?, allocate(sends as usize * BUFFER)?);
        manager.wake()?;
        let (seat, completions) = device.reserve(sends + receives)?;
        let create = || {
            let queue_pair =
                QueuePair::new(&lease.domain, &completions, key, Capacity { sends, receives, inline: 0 })?;
            [first_step]
                .into_iter()
                .chain(Transition::for_datagrams())
                .try_for_each(|step| queue_pair.modify(step))?;
            Ok(queue_pair)
        };
        let queue_pair = create().inspect_err(|_: &Errno| device.leave(key, seat))?;
        let (in_flight, has_failed) = Default::default();
        let mut inner = Inner {
            queue_pair,
            lease,
            receives: buffers.0,
            received: 0,
            sends: buffers.1,
            sent: 0,
            in_flight,
            has_failed,
        };
        let port = Arc::new(Self {
            key,
            device: Deferred::new(device),
            seat,
            port: first_step.port(),
            recipient,
            inner: Lock::default(),
        });
        port.device.join(key, port.clone());
        let mut place = port.inner.lock();
        inner.post_receives(0..receives as usize);
        *place = Some(inner);
        drop(place);
        engine.connections.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
        manager.ports.insert(key, (id, port.clone()));
        Ok(port)
    }

    /// 0 once it can take nothing more.
    pub fn number(&self) -> u32 {
        self.inner
            .lock()
            .as_ref()
            .filter(|inner| !inner.has_failed)
            .map_or(0, |inner| inner.queue_pair.number())
    }

    pub fn target(&self, path: &Path) -> Result<Target> {
        let ports = self.device.context.ports()?;
        let port = ports.iter().find(|port| port.number == self.port).ok_or(Errno::NODEV)?;
        let global = GlobalRoute {
            gid: path.dgid,
            source_index: port
                .gid_index(&path.sgid)
                .and_then(|index| index.try_into().ok())
                .ok_or(Errno::ADDRNOTAVAIL)?,
            flow_label: path.flow_label(),
            hop_limit: path.hop_limit(),
            traffic_class: path.traffic_class,
        };
        let to = Destination {
            port: self.port,
            lid: path.dlid.get(),
            service_level: path.service_level.get() as u8 & 0x0F,
            rate: path.rate & 0x3F,
            global: (port.is_ethernet || global.hop_limit > 1).then_some(global),
        };
        let domain = self.inner.lock().as_ref().ok_or(Errno::NODEV)?.lease.domain.clone();
        Ok(Target {
            handle: Arc::new(Deferred::new(AddressHandle::new(&domain, &to)?)),
            mtu: path.mtu_bytes().unwrap_or(256) as usize,
        })
    }

    /// False if the device cannot take the message now. It must fit a buffer.
    pub fn send(&self, target: &Target, queue_pair: u32, header: &[u8], payload: &[&[u8]]) -> bool {
        let attempt = || {
            self.inner.lock().as_mut().is_some_and(|inner| inner.send(target, queue_pair, header, payload))
        };
        attempt() || {
            self.device.drain();
            attempt()
        }
    }

    pub fn close(&self) {
        let key = self.key;
        outside_handlers(move || ENGINE.get().manager.lock().close_port(key));
    }

    pub(super) fn retire(&self) {
        if self.inner.lock().take().is_some() {
            self.device.leave(self.key, self.seat);
            ENGINE.get().connections.fetch_sub(1, std::sync::atomic::Ordering::SeqCst);
        }
    }
}

impl Inner {
    fn post_receives(&mut self, turns: std::ops::Range<usize>) {
        let (whole, slots) = (self.receives.local(), self.receives.size() / SLOT);
        self.has_failed |= self
            .queue_pair
            .post_receives(turns.map(|turn| whole.slice(turn % slots * SLOT, SLOT).into()))
            .is_err();
    }

    fn send(&mut self, target: &Target, queue_pair: u32, header: &[u8], payload: &[&[u8]]) -> bool {
        let slots = self.sends.size() / BUFFER;
        if self.has_failed || self.in_flight.len() == slots {
            return false;
        }
        let (start, mut len) = (self.sent % slots * BUFFER, 0);
        for part in [header].iter().chain(payload) {
            self.sends.write(start + len, part);
            len += part.len();
        }
        self.sent += 1;
        self.in_flight.push_back(target.handle.clone());
        self.has_failed = self
            .queue_pair
            .post_datagram(self.sends.local().slice(start, len).into(), &target.handle, queue_pair)
            .is_err();
        !self.has_failed
    }
}

impl Member for UdPort {
    fn complete(&self, completions: &[Completion]) {
        let (Some(inner), recipient) = (&mut *self.inner.lock(), self.recipient.upgrade()) else { return };
        let (first, mut message) = (inner.received, [0; BUFFER]);
        for completion in completions {
            match completion.outcome {
                Outcome::Sent => _ = inner.in_flight.pop_front(),
                Outcome::Received { len, .. } => {
                    let message = &mut message[..(len as usize).saturating_sub(ROUTE_HEADER).min(BUFFER)];
                    inner
                        .receives
                        .read(inner.received % (inner.receives.size() / SLOT) * SLOT + ROUTE_HEADER, message);
                    inner.received += 1;
                    recipient.iter().for_each(|recipient| recipient.deliver(message));
                }
                Outcome::Failed(_) => inner.has_failed = true,
            }
        }
        inner.post_receives(first..inner.received);
    }

    fn fail(&self) {
        self.inner.lock().iter_mut().for_each(|inner| inner.has_failed = true);
    }
}
