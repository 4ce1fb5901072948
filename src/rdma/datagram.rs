//! An unreliable datagram (UD) queue pair, on the device that has one local address.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use super::device::{CompletionHandler, CqReservation, Device};
use super::engine::{self, ENGINE};
use super::pool::{PooledBlock, PooledDomain};
use crate::cm::deferred::{Deferred, outside_handlers};
use crate::cm::event_loop::{self, Handler, HandlerCell, Key, Owner};
use crate::config::Sizes;
use crate::proto::datagram::BUFFER;
use crate::proto::queue::{Access, Block, Memory};
use crate::proto::route::Path;
use crate::runtime::progress;
use crate::sys::rdmacm::{Event, EventKind, Id, PortSpace, QpState};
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
pub struct UdTarget {
    handle: Handle,
    pub mtu: usize,
}

pub struct UdPort {
    key: Key,
    device: Deferred<Arc<Device>>,
    reservation: CqReservation,
    port: u8,
    recipient: Weak<dyn Recipient>,
    /// `None` once it has failed or been closed.
    inner: Lock<Option<Inner>>,
}

struct Inner {
    /// Declared first, so that it is destroyed before its buffers and handles.
    queue_pair: QueuePair<Datagram>,
    domain: Arc<PooledDomain>,
    receives: PooledBlock,
    received: usize,
    sends: PooledBlock,
    sent: usize,
    /// The address handle of each send that has not completed.
    in_flight: VecDeque<Handle>,
    has_failed: bool,
}

/// The open ports. Each has a CM id only so that we hear of its device's removal.
#[derive(Default)]
struct Ports(BTreeMap<Key, (Id, Arc<UdPort>)>);

static PORTS: HandlerCell<Ports> = HandlerCell::new(Owner::Datagram);

impl Ports {
    fn close(&mut self, key: Key) {
        if let Some((_id, port)) = self.0.remove(&key)
            && port.inner.lock().take().is_some()
        {
            port.device.release(port.reservation);
            ENGINE.get().queue_pairs.fetch_sub(1, SeqCst);
        }
        engine::close_obsolete_devices();
    }
}

impl Handler for Ports {
    fn handle_event(&mut self, event: Event) {
        if let (EventKind::DeviceRemoved, Some((_, port))) = (event.kind, self.0.get(&event.key)) {
            port.device.fail();
            self.close(event.key);
        }
    }

    fn migrate_ids(&mut self, migrate: &mut dyn FnMut(&mut Id) -> Result<()>) -> Result<()> {
        self.0.values_mut().map(|(id, _)| id).try_for_each(migrate)
    }

    fn is_idle(&self) -> bool {
        self.0.is_empty()
    }
}

impl UdPort {
    pub fn open(mut local: SocketAddr, sizes: &Sizes, recipient: Weak<dyn Recipient>) -> Result<Arc<Self>> {
        let (mut ports, key) = (PORTS.lock(), Owner::Datagram.new_key());
        let mut id = event_loop::new_id(key, PortSpace::Udp)?;
        local.set_port(0);
        id.bind(local)?;
        let first_step = id.transition(QpState::Init)?;
        let [sends, receives] =
            [sizes.send_queue, sizes.receive_queue].map(|depth| u32::from(depth.clamp(16, MAX_DEPTH)));
        let capacity = Capacity { sends, receives, inline: 0 };
        event_loop::wake()?;
        let port = ENGINE.get().with_device(&id.device_name()?, |device| {
            let (inner, reservation) = Inner::new(&device, capacity, first_step)?;
            let (device, inner) = (Deferred::new(device), Lock::new(Some(inner)));
            Ok(Arc::new(Self { key, device, reservation, port: first_step.port(), recipient, inner }))
        })?;
        port.device.set_handler(port.reservation, port.clone());
        if let Some(inner) = &mut *port.inner.lock() {
            inner.post_receives(0..receives as usize);
        }
        ENGINE.get().queue_pairs.fetch_add(1, SeqCst);
        // The progress thread must now look after completions.
        progress::kick();
        ports.0.insert(key, (id, port.clone()));
        Ok(port)
    }

    /// The queue pair's number, or 0 once it has failed or been closed.
    pub fn number(&self) -> u32 {
        self.inner
            .lock()
            .as_ref()
            .filter(|inner| !inner.has_failed)
            .map_or(0, |inner| inner.queue_pair.number())
    }

    pub fn target(&self, path: &Path) -> Result<UdTarget> {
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
        let domain = self.inner.lock().as_ref().ok_or(Errno::NODEV)?.domain.domain.clone();
        Ok(UdTarget {
            handle: Arc::new(Deferred::new(AddressHandle::new(&domain, &to)?)),
            mtu: path.mtu_bytes().unwrap_or(256) as usize,
        })
    }

    /// Sends a message, which must fit a buffer. Returns false if the device cannot take it now.
    pub fn send(&self, target: &UdTarget, queue_pair: u32, header: &[u8], payload: &[&[u8]]) -> bool {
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
        outside_handlers(move || PORTS.lock().close(key));
    }
}

impl Inner {
    fn new(device: &Device, capacity: Capacity, first_step: Transition) -> Result<(Self, CqReservation)> {
        let mut domain = device.pool.take_domain()?;
        let receives =
            domain.allocate(capacity.receives as usize * SLOT, Access::Local).ok_or(Errno::NOBUFS)?;
        let sends = domain.allocate(capacity.sends as usize * BUFFER, Access::Local).ok_or(Errno::NOBUFS)?;
        let (reservation, completions) = device.reserve(capacity.sends + capacity.receives)?;
        let create = || {
            let queue_pair = QueuePair::new(&domain.domain, &completions, reservation.work_id, capacity)?;
            for step in [first_step].into_iter().chain(Transition::for_datagrams()) {
                queue_pair.modify(step)?;
            }
            Ok(queue_pair)
        };
        let queue_pair = create().inspect_err(|_: &Errno| device.release(reservation))?;
        let in_flight = VecDeque::new();
        Ok((
            Self { queue_pair, domain, receives, received: 0, sends, sent: 0, in_flight, has_failed: false },
            reservation,
        ))
    }

    fn post_receives(&mut self, numbers: std::ops::Range<usize>) {
        let (whole, slots) = (self.receives.local(), self.receives.size() / SLOT);
        self.has_failed |= self
            .queue_pair
            .post_receives(numbers.map(|number| whole.slice(number % slots * SLOT, SLOT).into()))
            .is_err();
    }

    fn send(&mut self, target: &UdTarget, queue_pair: u32, header: &[u8], payload: &[&[u8]]) -> bool {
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

impl CompletionHandler for UdPort {
    fn handle_completions(&self, completions: &[Completion]) {
        let (Some(inner), recipient) = (&mut *self.inner.lock(), self.recipient.upgrade()) else { return };
        let (first, mut message) = (inner.received, [0; BUFFER]);
        for completion in completions {
            match completion.outcome() {
                Outcome::Sent => _ = inner.in_flight.pop_front(),
                Outcome::Received { len, .. } => {
                    let message = &mut message[..(len as usize).saturating_sub(ROUTE_HEADER).min(BUFFER)];
                    inner
                        .receives
                        .read(inner.received % (inner.receives.size() / SLOT) * SLOT + ROUTE_HEADER, message);
                    inner.received += 1;
                    if let Some(recipient) = &recipient {
                        recipient.deliver(message);
                    }
                }
                Outcome::Failed(_) => inner.has_failed = true,
            }
        }
        inner.post_receives(first..inner.received);
    }

    fn handle_device_failure(&self) {
        if let Some(inner) = &mut *self.inner.lock() {
            inner.has_failed = true;
        }
    }
}
