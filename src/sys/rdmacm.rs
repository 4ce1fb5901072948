//! Owned librdmacm objects. No id here has a queue pair: callers bring their own and give its number.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::ptr::{NonNull, null, null_mut};
use std::sync::Arc;

use zerocopy::FromZeros;

pub use super::bindings::ibv_sa_path_rec as PathRecord;
use super::bindings::*;
use super::library::{DeviceName, Library, device_name, library};
use super::own_fd::{AtFork, Listing};
use super::process::Birth;
use super::sockaddr::RawAddress;
use super::verbs::{self, Transition};
use super::{Errno, Lock, Result, check, check_pointer, kernel};

/// About 0.6 ms. The kernel's default makes a peer that finds no receive posted wait 655 ms.
const RNR_TIMER: u8 = 12;
/// Seven is the most for both retry counts, and for "receiver not ready" it means "for ever".
const RETRIES: u8 = 7;

/// Whether the kernel offers the connection manager and a device. It loads nothing.
pub fn is_present() -> bool {
    let has_device =
        || std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some());
    rustix::fs::access("/dev/infiniband/rdma_cm", rustix::fs::Access::EXISTS).is_ok() && has_device()
}

/// Delivers the events of many ids, without blocking.
pub struct Channel {
    library: &'static Library,
    raw: NonNull<rdma_event_channel>,
    listing: Listing,
}

// SAFETY: librdmacm allows its objects to be used from any thread.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Sync for Channel {}

pub struct Event {
    /// The key of the id that it concerns; for a request, the listener's.
    pub key: u64,
    pub kind: EventKind,
    /// A negative error number, or a reject reason.
    pub status: i32,
    pub data: Vec<u8>,
    /// In a request or a reply, the number of the peer's queue pair.
    pub queue_pair: u32,
}

pub enum EventKind {
    AddressResolved,
    RouteResolved,
    Request(Id),
    Reply,
    Established,
    Rejected,
    /// A step failed, or got no answer.
    Failed,
    Disconnected,
    DeviceRemoved,
    Other,
}

impl Channel {
    pub fn new() -> Result<Arc<Self>> {
        let library = library()?;
        // SAFETY: the channel is new, so nothing else has copied its descriptor.
        let (raw, fd) = unsafe {
            let raw = check_pointer((library.rdma_create_event_channel)())?;
            (raw, &mut (*raw.as_ptr()).fd)
        };
        let channel = Self { library, raw, listing: Listing::relocate(fd, AtFork::Close) };
        kernel::set_nonblocking(channel.fd(), true)?;
        Ok(Arc::new(channel))
    }

    pub fn fd(&self) -> RawFd {
        // SAFETY: the channel exists.
        unsafe { self.raw.as_ref().fd }
    }

    /// The next event, already acknowledged; EAGAIN if there is none. No id of this channel may be in
    /// use by another thread, since librdmacm updates it.
    pub fn next_event(self: &Arc<Self>) -> Result<Event> {
        let mut raw = null_mut();
        // SAFETY: the event, its id and its data are valid until it is acknowledged. `conn` is the
        // member in use for connected port spaces, and is zeroed for events that carry nothing.
        unsafe {
            check((self.library.rdma_get_cm_event)(self.raw.as_ptr(), &mut raw))?;
            let (event, id) = (&*raw, NonNull::new_unchecked((*raw).id));
            adopt_context(id);
            let kind = match event.event {
                RDMA_CM_EVENT_ADDR_RESOLVED => EventKind::AddressResolved,
                RDMA_CM_EVENT_ROUTE_RESOLVED => EventKind::RouteResolved,
                RDMA_CM_EVENT_CONNECT_REQUEST => EventKind::Request(Id::own(self, id)),
                RDMA_CM_EVENT_CONNECT_RESPONSE => EventKind::Reply,
                RDMA_CM_EVENT_ESTABLISHED => EventKind::Established,
                RDMA_CM_EVENT_REJECTED => EventKind::Rejected,
                RDMA_CM_EVENT_ADDR_ERROR
                | RDMA_CM_EVENT_ROUTE_ERROR
                | RDMA_CM_EVENT_CONNECT_ERROR
                | RDMA_CM_EVENT_UNREACHABLE => EventKind::Failed,
                RDMA_CM_EVENT_DISCONNECTED => EventKind::Disconnected,
                RDMA_CM_EVENT_DEVICE_REMOVAL => EventKind::DeviceRemoved,
                _ => EventKind::Other,
            };
            let data = match (event.param.conn.private_data, event.param.conn.private_data_len) {
                (data, _) if data.is_null() => Vec::new(),
                (data, len) => std::slice::from_raw_parts(data.cast(), len.into()).to_vec(),
            };
            let (key, queue_pair) = (id.as_ref().context.addr() as u64, event.param.conn.qp_num);
            let event = Event { key, kind, status: event.status, data, queue_pair };
            (self.library.rdma_ack_cm_event)(raw);
            Ok(event)
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if self.listing.is_here() {
            // SAFETY: its ids held references to it, and are gone.
            unsafe { (self.library.rdma_destroy_event_channel)(self.raw.as_ptr()) };
        }
    }
}

/// librdmacm opens each device once for itself and keeps it, in forked children too. We never use that
/// context, but its descriptors must be as invisible to the program as our own.
fn adopt_context(id: NonNull<rdma_cm_id>) {
    static ADOPTED: Lock<BTreeMap<usize, Vec<Listing>>> = Lock::new(BTreeMap::new());
    // SAFETY: the id exists, and points at an open context or at none.
    if let Some(context) = unsafe { id.as_ref().verbs.as_mut() } {
        let address = std::ptr::from_mut(context).addr();
        ADOPTED.lock().entry(address).or_insert_with(|| verbs::relocate(context, AtFork::Keep));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpState {
    Init,
    ReadyToReceive,
    ReadyToSend,
}

/// Each has ports of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortSpace {
    Rsocket,
    Lanes,
}

/// A listener or one end of a connection.
pub struct Id {
    channel: Arc<Channel>,
    raw: NonNull<rdma_cm_id>,
    birth: Birth,
}

// SAFETY: as for `Channel`.
unsafe impl Send for Id {}

impl Id {
    pub fn new(channel: &Arc<Channel>, key: u64, space: PortSpace) -> Result<Self> {
        let (mut raw, space) = (null_mut(), if space == PortSpace::Lanes { RDMA_PS_IB } else { RDMA_PS_TCP });
        // SAFETY: the channel exists.
        check(unsafe {
            (channel.library.rdma_create_id)(channel.raw.as_ptr(), &mut raw, null_mut(), space)
        })?;
        let mut id = Self::own(channel, check_pointer(raw)?);
        id.set_key(key);
        Ok(id)
    }

    fn own(channel: &Arc<Channel>, raw: NonNull<rdma_cm_id>) -> Self {
        Self { channel: channel.clone(), raw, birth: Birth::now() }
    }

    fn fields(&self) -> &rdma_cm_id {
        // SAFETY: the id exists, and changes only in calls that its owner makes.
        unsafe { self.raw.as_ref() }
    }

    /// Makes one librdmacm call on this id.
    fn call(&mut self, call: impl FnOnce(&Library, *mut rdma_cm_id) -> i32) -> Result<()> {
        check(call(self.channel.library, self.raw.as_ptr())).map(drop)
    }

    /// Sets the key that this id's events carry.
    pub fn set_key(&mut self, key: u64) {
        // SAFETY: the id exists, and librdmacm leaves this field to us.
        unsafe { self.raw.as_mut().context = std::ptr::without_provenance_mut(key as usize) };
    }

    pub fn migrate(&mut self, channel: &Arc<Channel>) -> Result<()> {
        // SAFETY: both exist, and all of the id's events have been acknowledged.
        self.call(|library, id| unsafe { (library.rdma_migrate_id)(id, channel.raw.as_ptr()) })?;
        self.channel = channel.clone();
        Ok(())
    }

    fn set_option(&mut self, level: u32, name: u32, value: &[u8]) -> Result<()> {
        // SAFETY: the kernel reads at most the given length from `value`.
        self.call(|library, id| unsafe {
            (library.rdma_set_option)(id, level as i32, name as i32, value.as_ptr().cast(), value.len())
        })
    }

    pub fn set_reuse_address(&mut self) -> Result<()> {
        self.set_option(RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &1_i32.to_ne_bytes())
    }

    pub fn set_one_family(&mut self, on: bool) -> Result<()> {
        self.set_option(RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &i32::from(on).to_ne_bytes())
    }

    pub fn set_type_of_service(&mut self, value: u8) -> Result<()> {
        self.set_option(RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &[value])
    }

    /// Takes the place of [`Self::resolve_route`].
    pub fn set_route(&mut self, records: &[u8]) -> Result<()> {
        self.set_option(RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, records)
    }

    pub fn bind(&mut self, address: SocketAddr) -> Result<()> {
        let address = RawAddress::from(address);
        // SAFETY: the address is as long as its family says.
        let result =
            self.call(|library, id| unsafe { (library.rdma_bind_addr)(id, (&raw const address).cast()) });
        adopt_context(self.raw);
        result
    }

    pub fn listen(&mut self) -> Result<()> {
        // SAFETY: the id exists. A backlog of 0 asks for the kernel's largest.
        self.call(|library, id| unsafe { (library.rdma_listen)(id, 0) })
    }

    pub fn resolve_address(&mut self, peer: SocketAddr, timeout_ms: i32) -> Result<()> {
        let peer = RawAddress::from(peer);
        // SAFETY: the address is as long as its family says.
        self.call(|library, id| unsafe {
            (library.rdma_resolve_addr)(id, null(), (&raw const peer).cast(), timeout_ms)
        })
    }

    pub fn resolve_route(&mut self, timeout_ms: i32) -> Result<()> {
        // SAFETY: the id exists.
        self.call(|library, id| unsafe { (library.rdma_resolve_route)(id, timeout_ms) })
    }

    pub fn transition(&mut self, state: QpState) -> Result<Transition> {
        let (mut step, mut mask) = (Transition::new_zeroed(), 0);
        let attributes = step.attributes.as_mut_ptr().cast::<ibv_qp_attr>();
        // SAFETY: the buffer has the size and alignment of the attributes, which are integers only.
        self.call(|library, id| unsafe {
            (*attributes).qp_state = match state {
                QpState::Init => IBV_QPS_INIT,
                QpState::ReadyToReceive => IBV_QPS_RTR,
                QpState::ReadyToSend => IBV_QPS_RTS,
            };
            let result = (library.rdma_init_qp_attr)(id, attributes, &mut mask);
            (*attributes).min_rnr_timer = RNR_TIMER;
            // The peer may ask for reads and atomics in its request; the protocol uses neither.
            (*attributes).qp_access_flags &= !(IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC);
            ((*attributes).max_rd_atomic, (*attributes).max_dest_rd_atomic) = (0, 0);
            result
        })?;
        step.mask = mask.into();
        Ok(step)
    }

    fn parameters(&self, queue_pair: u32, data: &[u8]) -> Result<rdma_conn_param> {
        Ok(rdma_conn_param {
            private_data: data.as_ptr().cast(),
            private_data_len: data.len().try_into().map_err(|_| Errno::INVAL)?,
            // iWARP's own handshake needs one read.
            initiator_depth: self.is_iwarp().into(),
            responder_resources: self.is_iwarp().into(),
            flow_control: 1,
            retry_count: RETRIES,
            rnr_retry_count: RETRIES,
            srq: 0,
            qp_num: queue_pair,
        })
    }

    pub fn connect(&mut self, queue_pair: u32, data: &[u8]) -> Result<()> {
        let mut parameters = self.parameters(queue_pair, data)?;
        // SAFETY: the parameters and the data live for the call.
        self.call(|library, id| unsafe { (library.rdma_connect)(id, &mut parameters) })
    }

    pub fn accept(&mut self, queue_pair: u32, data: &[u8]) -> Result<()> {
        let mut parameters = self.parameters(queue_pair, data)?;
        // SAFETY: the parameters and the data live for the call.
        self.call(|library, id| unsafe { (library.rdma_accept)(id, &mut parameters) })
    }

    pub fn establish(&mut self) -> Result<()> {
        // SAFETY: the id exists.
        self.call(|library, id| unsafe { (library.rdma_establish)(id) })
    }

    /// The kernel repeats its message for about a minute, but only while the id exists.
    pub fn disconnect(&mut self) -> Result<()> {
        // SAFETY: the id exists.
        self.call(|library, id| unsafe { (library.rdma_disconnect)(id) })
    }

    pub fn reject(&mut self) {
        if self.birth.is_here() {
            // SAFETY: the id exists, and no data goes with the rejection.
            let _ = self.call(|library, id| unsafe { (library.rdma_reject)(id, null(), 0) });
        }
    }

    fn device(&self) -> Option<&ibv_device> {
        // SAFETY: the id points at an open context or at none, and a context points at its device.
        unsafe { self.fields().verbs.as_ref().map(|context| &*context.device) }
    }

    /// ENODEV until an address ties the id to a device.
    pub fn device_name(&self) -> Result<DeviceName> {
        self.device().map(device_name).ok_or(Errno::NODEV)
    }

    pub fn is_iwarp(&self) -> bool {
        self.device().is_some_and(|device| device.transport_type == IBV_TRANSPORT_IWARP)
    }

    pub fn local_address(&self) -> RawAddress {
        // SAFETY: the union is a zero-initialised `sockaddr_storage`, longer than what is read.
        unsafe { (&raw const self.fields().route.addr.__bindgen_anon_1).cast::<RawAddress>().read() }
    }

    pub fn peer_address(&self) -> RawAddress {
        // SAFETY: as above.
        unsafe { (&raw const self.fields().route.addr.__bindgen_anon_2).cast::<RawAddress>().read() }
    }

    pub fn paths(&self) -> &[PathRecord] {
        let route = &self.fields().route;
        match usize::try_from(route.num_paths) {
            // SAFETY: librdmacm keeps this many records there for as long as the id is unchanged.
            Ok(count) if !route.path_rec.is_null() => unsafe {
                std::slice::from_raw_parts(route.path_rec, count)
            },
            _ => &[],
        }
    }
}

impl Drop for Id {
    /// The kernel disconnects, or rejects, whatever the id still holds.
    fn drop(&mut self) {
        if self.birth.is_here() {
            // SAFETY: all of its events have been acknowledged, so this does not block.
            let _ = self.call(|library, id| unsafe { (library.rdma_destroy_id)(id) });
        }
    }
}

/// The destination and source GIDs of a path.
pub fn gids(record: &PathRecord) -> ([u8; 16], [u8; 16]) {
    // SAFETY: both members of a GID are 16 plain bytes.
    unsafe { (record.dgid.raw, record.sgid.raw) }
}
