//! Owned librdmacm objects. No id here has a queue pair: callers bring their own and give its number.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{NonNull, null, null_mut};
use std::sync::Arc;

use zerocopy::IntoBytes;

pub use super::bindings::ibv_sa_path_rec as PathRecord;
use super::bindings::*;
use super::library::{DeviceName, Library, device_name, library};
use super::own_fd::{AtFork, Listing};
use super::process::Birth;
use super::sockaddr::{self, RawAddress};
use super::verbs::{self, Transition};
use super::{Errno, Lock, Result, check, check_pointer, kernel};

/// About 0.6 ms. The kernel's default makes a peer that finds no receive posted wait 655 ms.
const RNR_TIMER: u8 = 12;

/// What an end asks for in its request, or grants in its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parameters {
    /// RDMA reads and atomics that the peer may have outstanding here.
    pub responder_resources: u8,
    /// Those that this end may have outstanding at the peer.
    pub initiator_depth: u8,
    /// How often a packet is sent again, up to 7. The request's counts for both ends.
    pub retry_count: u8,
    /// How often the peer tries again when no receive is posted here. 7 means for ever.
    pub rnr_retry_count: u8,
    /// Whether the queue pair has a shared receive queue.
    pub uses_srq: bool,
}

impl Parameters {
    /// Sends and writes only, with the most retries.
    pub const NO_READS: Self = Self {
        responder_resources: 0,
        initiator_depth: 0,
        retry_count: 7,
        rnr_retry_count: 7,
        uses_srq: false,
    };
}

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
    /// There too, from our point of view.
    pub parameters: Parameters,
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
        // SAFETY: as above.
        let channel = Self { library, raw, listing: unsafe { Listing::relocate(fd, AtFork::Close) } };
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
            let rdma_conn_param {
                responder_resources,
                initiator_depth,
                retry_count,
                rnr_retry_count,
                srq,
                ..
            } = event.param.conn;
            let parameters = Parameters {
                responder_resources,
                initiator_depth,
                retry_count,
                rnr_retry_count,
                uses_srq: srq != 0,
            };
            let event = Event { key, kind, status: event.status, data, queue_pair, parameters };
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
#[non_exhaustive]
pub enum PortSpace {
    /// `RDMA_PS_TCP`, where rsocket and most other programs are.
    Tcp,
    /// `RDMA_PS_IB`, where rsock's lanes and SDP are.
    Ib,
    /// `RDMA_PS_UDP`, which has no connections.
    #[doc(hidden)]
    Udp,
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
        let (mut raw, space) = (null_mut(), [RDMA_PS_TCP, RDMA_PS_IB, RDMA_PS_UDP][space as usize]);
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
        let address = RawAddress::from(address).encode();
        // SAFETY: the address is as long as its family says.
        let result =
            self.call(|library, id| unsafe { (library.rdma_bind_addr)(id, address.as_ptr().cast()) });
        adopt_context(self.raw);
        result
    }

    pub fn listen(&mut self) -> Result<()> {
        // SAFETY: the id exists. A backlog of 0 asks for the kernel's largest.
        self.call(|library, id| unsafe { (library.rdma_listen)(id, 0) })
    }

    pub fn resolve_address(&mut self, peer: SocketAddr, timeout_ms: i32) -> Result<()> {
        let peer = RawAddress::from(peer).encode();
        // SAFETY: the address is as long as its family says.
        self.call(|library, id| unsafe {
            (library.rdma_resolve_addr)(id, null(), peer.as_ptr().cast(), timeout_ms)
        })
    }

    /// librdmacm would first ask any ibacm on this host, and wait for it without limit, or die of SIGPIPE with
    /// it. So the command goes straight to the kernel, which on InfiniBand asks ibacm itself, with a deadline.
    pub fn resolve_route(&mut self, timeout_ms: i32) -> Result<()> {
        const RESOLVE_ROUTE: u32 = 4;
        let bytes = [
            RESOLVE_ROUTE.as_bytes(),
            [8_u16, 0].as_bytes(),
            self.handle()?.as_bytes(),
            timeout_ms.as_bytes(),
        ]
        .concat();
        rustix::io::write(kernel::borrow(self.channel.fd()), &bytes).map(drop)
    }

    /// The kernel's number for the id, which librdmacm keeps to itself but writes into every command.
    fn handle(&mut self) -> Result<u32> {
        const SET_OPTION: u32 = 14;
        let (reader, writer) = std::io::pipe().map_err(|_| Errno::MFILE)?;
        let (mut stand_in, mut command) = (rdma_event_channel { fd: writer.as_raw_fd() }, [0_u32; 5]);
        // SAFETY: the id exists and is ours alone, and has its own channel back before anything else uses it.
        let written = unsafe {
            self.raw.as_mut().channel = &mut stand_in;
            let written = self.set_type_of_service(0);
            self.raw.as_mut().channel = self.channel.raw.as_ptr();
            written
        };
        written.and_then(|()| rustix::io::read(&reader, command.as_mut_bytes()))?;
        if command[0] == SET_OPTION { Ok(command[4]) } else { Err(Errno::PROTO) }
    }

    /// It allows whatever reads and atomics the peer has asked for.
    pub fn transition(&mut self, state: QpState) -> Result<Transition> {
        let (mut step, mut mask) =
            (Transition::to([IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS][state as usize], 0), 0);
        // SAFETY: the id exists, and both results are writable.
        self.call(|library, id| unsafe { (library.rdma_init_qp_attr)(id, step.fields(), &mut mask) })?;
        (step.fields().min_rnr_timer, step.mask) = (RNR_TIMER, mask.into());
        Ok(step)
    }

    fn parameters(&self, queue_pair: u32, wanted: &Parameters, data: &[u8]) -> Result<rdma_conn_param> {
        Ok(rdma_conn_param {
            private_data: data.as_ptr().cast(),
            private_data_len: data.len().try_into().map_err(|_| Errno::INVAL)?,
            // iWARP's own handshake needs one read.
            initiator_depth: wanted.initiator_depth.max(self.is_iwarp().into()),
            responder_resources: wanted.responder_resources.max(self.is_iwarp().into()),
            flow_control: 1,
            retry_count: wanted.retry_count,
            rnr_retry_count: wanted.rnr_retry_count,
            srq: wanted.uses_srq.into(),
            qp_num: queue_pair,
        })
    }

    pub fn connect(&mut self, queue_pair: u32, wanted: &Parameters, data: &[u8]) -> Result<()> {
        let mut parameters = self.parameters(queue_pair, wanted, data)?;
        // SAFETY: the parameters and the data live for the call.
        self.call(|library, id| unsafe { (library.rdma_connect)(id, &mut parameters) })
    }

    pub fn accept(&mut self, queue_pair: u32, granted: &Parameters, data: &[u8]) -> Result<()> {
        let mut parameters = self.parameters(queue_pair, granted, data)?;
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

    pub fn reject(&mut self, data: &[u8]) -> Result<()> {
        let len = u8::try_from(data.len()).ok().filter(|_| self.birth.is_here()).ok_or(Errno::INVAL)?;
        // SAFETY: the id exists, and the data lives for the call.
        self.call(|library, id| unsafe { (library.rdma_reject)(id, data.as_ptr().cast(), len) })
    }

    /// The address of librdmacm's own `struct ibv_context` for the device, which stays open; or 0.
    pub fn verbs(&self) -> usize {
        self.fields().verbs.expose_provenance()
    }

    /// The most reads and atomics that the device can have outstanding on a queue pair: for the peer, and its own.
    pub fn read_limits(&self) -> Result<[u8; 2]> {
        let (context, mut limits) =
            (check_pointer(self.fields().verbs).map_err(|_| Errno::NODEV)?, ibv_device_attr::default());
        // SAFETY: the context is open.
        let code = unsafe { (self.channel.library.ibv_query_device)(context.as_ptr(), &mut limits) };
        // A forked child may not use that context. The kernel then has the last word.
        Ok([limits.max_qp_rd_atom, limits.max_qp_init_rd_atom]
            .map(|limit| if code == 0 { limit.min(255) as u8 } else { u8::MAX }))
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

    pub fn local_address(&self) -> Result<SocketAddr> {
        // SAFETY: the union is a zero-initialised `sockaddr_storage`, longer than what is read.
        sockaddr::parse(&unsafe {
            (&raw const self.fields().route.addr.__bindgen_anon_1).cast::<[u8; sockaddr::IB_LEN]>().read()
        })
    }

    pub fn peer_address(&self) -> Result<SocketAddr> {
        // SAFETY: as above.
        sockaddr::parse(&unsafe {
            (&raw const self.fields().route.addr.__bindgen_anon_2).cast::<[u8; sockaddr::IB_LEN]>().read()
        })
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
