//! Owned librdmacm objects. No id here has a queue pair: callers bring their own and give its number.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{NonNull, null, null_mut};
use std::sync::{Arc, MutexGuard};

use rustix::fs::{Access, Mode, OFlags, RawDir};
use zerocopy::IntoBytes;

pub use super::bindings::ibv_sa_path_rec as PathRecord;
use super::bindings::*;
pub use super::library::is_loaded;
use super::library::{DeviceName, Library, device_name, library};
use super::own_fd::{AtFork, Listing, opening_own_fds};
use super::sockaddr::{self, RawAddress};
use super::verbs::{self, Transition};
use super::{Errno, Lock, Result, check, check_pointer, kernel};

/// How long a peer that finds no receive posted waits before it tries again. This code means about 0.6 ms, and the
/// kernel's default is 655 ms.
const RNR_TIMER: u8 = 12;

/// What an end asks for in its request, or grants in its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parameters {
    /// RDMA reads and atomics that the peer may have outstanding here.
    pub responder_resources: u8,
    /// RDMA reads and atomics that this end may have outstanding at the peer.
    pub initiator_depth: u8,
    /// How often a packet is sent again, up to 7. The value in the request applies to both ends.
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

/// Whether the kernel offers the connection manager and a device. It loads nothing, and does not call `malloc` as
/// `opendir` would, so a signal handler may ask.
pub fn is_present() -> bool {
    let has_device = || {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let Ok(folder) = rustix::fs::open(c"/sys/class/infiniband", flags, Mode::empty()) else {
            return false;
        };
        let mut buffer = [MaybeUninit::uninit(); 512];
        let mut entries = RawDir::new(folder, &mut buffer);
        // The first two entries are "." and "..".
        (0..3).all(|_| matches!(entries.next(), Some(Ok(_))))
    };
    rustix::fs::access(c"/dev/infiniband/rdma_cm", Access::EXISTS).is_ok() && opening_own_fds(has_device)
}

/// Loads librdmacm, libibverbs and their providers, if they exist.
pub fn load() {
    let _ = library();
}

/// Delivers the events of many ids, without blocking.
pub struct Channel {
    library: &'static Library,
    raw: NonNull<rdma_event_channel>,
    listing: Listing,
    /// librdmacm changes an id when it reads an event for it, so that and every use of an id take this lock.
    ids: Lock<()>,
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
    /// The peer's private data.
    pub data: Vec<u8>,
    /// In a request or a reply, the number of the peer's queue pair.
    pub queue_pair: u32,
    /// In a request or a reply, the peer's parameters, from our point of view.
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
        let channel = opening_own_fds(|| unsafe {
            let raw = check_pointer((library.rdma_create_event_channel)())?;
            let listing = Listing::relocate(&mut (*raw.as_ptr()).fd, AtFork::Close);
            Ok::<_, Errno>(Self { library, raw, listing, ids: Lock::default() })
        })?;
        kernel::set_nonblocking(channel.fd(), true)?;
        Ok(Arc::new(channel))
    }

    pub fn fd(&self) -> RawFd {
        // SAFETY: the channel exists.
        unsafe { self.raw.as_ref().fd }
    }

    /// Gives sole use of this channel's ids. ENOTCONN in a forked child, where the channel's descriptor is closed.
    fn lock_ids(&self) -> Result<MutexGuard<'_, ()>> {
        if self.listing.is_here() { Ok(self.ids.lock()) } else { Err(Errno::NOTCONN) }
    }

    /// The next event, already acknowledged; EAGAIN if there is none.
    pub fn next_event(self: &Arc<Self>) -> Result<Event> {
        let (mut raw, _ids) = (null_mut(), self.lock_ids()?);
        // SAFETY: the lock keeps other threads from the event's id. The event, its id and its data are valid until it
        // is acknowledged. `conn` is the member in use for connected port spaces, and is zeroed for events that carry
        // nothing.
        unsafe {
            // librdmacm opens a device at the first event that concerns it.
            opening_own_fds(|| {
                check((self.library.rdma_get_cm_event)(self.raw.as_ptr(), &mut raw))
                    .map(|_| adopt_context(self.library, (*raw).id))
            })?;
            let (event, id) = (&*raw, NonNull::new_unchecked((*raw).id));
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

/// The contexts that [`adopt_context`] has taken, by address.
static ADOPTED: Lock<BTreeMap<usize, Vec<Listing>>> = Lock::new(BTreeMap::new());

/// librdmacm opens each device once for itself and keeps it, in forked children too. We never use that
/// context, but its descriptors must be as invisible to the program as our own. If the program uses librdmacm too,
/// the context is as much its own, and is left alone.
///
/// # Safety
/// The id must exist, and its channel must be locked.
unsafe fn adopt_context(library: &Library, id: *mut rdma_cm_id) {
    // SAFETY: the id points at an open context or at none. One that is not yet adopted has just been opened for us.
    unsafe {
        if let Some(context) =
            NonNull::new((*id).verbs).filter(|context| !library.is_shared && context.as_ref().cmd_fd >= 0)
        {
            ADOPTED
                .lock()
                .entry(context.addr().get())
                .or_insert_with(|| verbs::relocate(context, AtFork::Keep));
        }
    }
}

/// A copy of an address with the alignment that C expects.
fn storage(address: SocketAddr) -> [u64; sockaddr::IB_LEN / 8] {
    let (bytes, mut storage) = (RawAddress::from(address).encode(), [0; _]);
    storage.as_mut_bytes()[..bytes.len()].copy_from_slice(&bytes);
    storage
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpState {
    Init,
    ReadyToReceive,
    ReadyToSend,
}

/// A port space of the connection manager. Each has ports of its own.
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
}

// SAFETY: as for `Channel`.
unsafe impl Send for Id {}

impl Id {
    pub fn new(channel: &Arc<Channel>, key: u64, space: PortSpace) -> Result<Self> {
        let (mut raw, space) = (null_mut(), [RDMA_PS_TCP, RDMA_PS_IB, RDMA_PS_UDP][space as usize]);
        let (context, _ids) = (std::ptr::without_provenance_mut(key as usize), channel.lock_ids()?);
        // SAFETY: the channel exists.
        check(unsafe { (channel.library.rdma_create_id)(channel.raw.as_ptr(), &mut raw, context, space) })?;
        Ok(Self::own(channel, check_pointer(raw)?))
    }

    fn own(channel: &Arc<Channel>, raw: NonNull<rdma_cm_id>) -> Self {
        Self { channel: channel.clone(), raw }
    }

    /// Looks at the id's fields.
    fn read<T>(&self, look: impl FnOnce(&rdma_cm_id) -> T) -> T {
        let _ids = self.channel.ids.lock();
        // SAFETY: the id exists, and the lock keeps librdmacm from changing it.
        look(unsafe { self.raw.as_ref() })
    }

    /// Makes librdmacm calls on this id, with its channel locked.
    fn call(&mut self, call: impl FnOnce(&Library, *mut rdma_cm_id) -> i32) -> Result<()> {
        let _ids = self.channel.lock_ids()?;
        check(call(self.channel.library, self.raw.as_ptr())).map(drop)
    }

    /// Sets the key that this id's events carry.
    pub fn set_key(&mut self, key: u64) {
        let _ids = self.channel.ids.lock();
        // SAFETY: the id exists and is locked, and librdmacm leaves this field to us.
        unsafe { self.raw.as_mut().context = std::ptr::without_provenance_mut(key as usize) };
    }

    /// Moves the id to another channel.
    pub fn migrate(&mut self, channel: &Arc<Channel>) -> Result<()> {
        if !Arc::ptr_eq(channel, &self.channel) {
            let _new_ids = channel.lock_ids()?;
            // SAFETY: both channels exist and are locked, so all of the id's events have been acknowledged.
            self.call(|library, id| unsafe { (library.rdma_migrate_id)(id, channel.raw.as_ptr()) })?;
            self.channel = channel.clone();
        }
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

    /// A packet is sent again once it has gone unacknowledged for 4.096 µs times two to this power. It takes Linux 5.1.
    pub fn set_ack_timeout(&mut self, exponent: u8) -> Result<()> {
        self.set_option(RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &[exponent])
    }

    /// Closes the descriptors of librdmacm's own context for the id's device, which is being removed. librdmacm would keep
    /// them for good, and the removal of a software device waits until they are closed.
    pub fn release_device(&mut self) {
        let Ok(_ids) = self.channel.lock_ids() else { return };
        // SAFETY: the id exists and is locked, and keeps its context allocated. An adopted context's descriptors are ours.
        unsafe {
            let context = self.raw.as_ref().verbs;
            if let Some(listings) = ADOPTED.lock().remove(&context.addr()) {
                let fds =
                    [&mut (*context).cmd_fd, &mut (*context).async_fd].map(|fd| std::mem::replace(fd, -1));
                fds.into_iter().filter(|fd| *fd >= 0).for_each(|fd| kernel::close(fd));
                drop(listings);
            }
        }
    }

    /// Sets the path records, in place of [`Self::resolve_route`].
    pub fn set_route(&mut self, records: &[u8]) -> Result<()> {
        self.set_option(RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, records)
    }

    pub fn bind(&mut self, address: SocketAddr) -> Result<()> {
        let address = storage(address);
        // librdmacm opens the address's device, if it has not yet.
        opening_own_fds(|| {
            // SAFETY: the address is as long as its family says, and `call` locks the channel.
            self.call(|library, id| unsafe {
                let result = (library.rdma_bind_addr)(id, address.as_ptr().cast());
                let errno = super::errno();
                adopt_context(library, id);
                super::set_errno(errno);
                result
            })
        })
    }

    pub fn listen(&mut self) -> Result<()> {
        // SAFETY: the id exists. A backlog of 0 asks for the kernel's largest.
        self.call(|library, id| unsafe { (library.rdma_listen)(id, 0) })
    }

    pub fn resolve_address(&mut self, peer: SocketAddr, timeout_ms: i32) -> Result<()> {
        let peer = storage(peer);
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
            opening_own_fds(|| self.handle())?.as_bytes(),
            timeout_ms.as_bytes(),
        ]
        .concat();
        rustix::io::write(borrowed!(self.channel.fd()), &bytes).map(drop)
    }

    /// The kernel's number for the id, which librdmacm keeps to itself but writes into every command.
    fn handle(&mut self) -> Result<u32> {
        const SET_OPTION: u32 = 14;
        let (reader, writer) = std::io::pipe().map_err(|_| Errno::MFILE)?;
        let (mut stand_in, mut command) = (rdma_event_channel { fd: writer.as_raw_fd() }, [0_u32; 5]);
        // SAFETY: the id exists, and has its own channel back before the lock is released.
        self.call(|library, id| unsafe {
            let channel = std::mem::replace(&mut (*id).channel, &mut stand_in);
            let (level, name) = (RDMA_OPTION_ID as i32, RDMA_OPTION_ID_TOS as i32);
            let result = (library.rdma_set_option)(id, level, name, [0_u8].as_ptr().cast(), 1);
            (*id).channel = channel;
            result
        })?;
        rustix::io::read(&reader, command.as_mut_bytes())?;
        if command[0] == SET_OPTION { Ok(command[4]) } else { Err(Errno::PROTO) }
    }

    /// The attributes that take a queue pair to `state`. They allow whatever reads and atomics the peer has asked for.
    pub fn transition(&mut self, state: QpState) -> Result<Transition> {
        let (mut step, mut mask) =
            (Transition::to([IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS][state as usize], 0), 0);
        // SAFETY: the id exists, and both results are writable.
        self.call(|library, id| unsafe { (library.rdma_init_qp_attr)(id, step.fields(), &mut mask) })?;
        step.fields().min_rnr_timer = RNR_TIMER;
        step.mask = mask.into();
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

    /// Sends the disconnect message. The kernel repeats it for about a minute, but only while the id exists.
    pub fn disconnect(&mut self) -> Result<()> {
        // SAFETY: the id exists.
        self.call(|library, id| unsafe { (library.rdma_disconnect)(id) })
    }

    pub fn reject(&mut self, data: &[u8]) -> Result<()> {
        let len = u8::try_from(data.len()).map_err(|_| Errno::INVAL)?;
        // SAFETY: the id exists, and the data lives for the call.
        self.call(|library, id| unsafe { (library.rdma_reject)(id, data.as_ptr().cast(), len) })
    }

    /// The address of librdmacm's own `struct ibv_context` for the device, which stays open; or 0.
    pub fn verbs(&self) -> usize {
        self.read(|id| id.verbs.expose_provenance())
    }

    /// The most reads and atomics that the device can have outstanding on a queue pair: for the peer, and its own.
    pub fn read_limits(&self) -> Result<[u8; 2]> {
        let (context, mut limits) =
            (NonNull::new(self.read(|id| id.verbs)).ok_or(Errno::NODEV)?, ibv_device_attr::default());
        // SAFETY: the context is open.
        let code = opening_own_fds(|| unsafe {
            (self.channel.library.ibv_query_device)(context.as_ptr(), &mut limits)
        });
        // A forked child may not use that context. The kernel is then left to check the limits.
        Ok([limits.max_qp_rd_atom, limits.max_qp_init_rd_atom]
            .map(|limit| if code == 0 { limit.min(255) as u8 } else { u8::MAX }))
    }

    /// The name of the id's device, and whether it is an iWARP device.
    fn device(&self) -> Option<(DeviceName, bool)> {
        // SAFETY: the id points at an open context or at none, and a context points at its device.
        self.read(|id| unsafe {
            let device = NonNull::new((*NonNull::new(id.verbs)?.as_ptr()).device)?;
            Some((device_name(device), (*device.as_ptr()).transport_type == IBV_TRANSPORT_IWARP))
        })
    }

    /// ENODEV until an address ties the id to a device.
    pub fn device_name(&self) -> Result<DeviceName> {
        self.device().map(|(name, _)| name).ok_or(Errno::NODEV)
    }

    pub fn is_iwarp(&self) -> bool {
        self.device().is_some_and(|(_, is_iwarp)| is_iwarp)
    }

    pub fn local_address(&self) -> Result<SocketAddr> {
        // SAFETY: the union is a zero-initialised `sockaddr_storage`, longer than what is read.
        sockaddr::parse(&self.read(|id| unsafe {
            (&raw const id.route.addr.__bindgen_anon_1).cast::<[u8; sockaddr::IB_LEN]>().read()
        }))
    }

    pub fn peer_address(&self) -> Result<SocketAddr> {
        // SAFETY: as above.
        sockaddr::parse(&self.read(|id| unsafe {
            (&raw const id.route.addr.__bindgen_anon_2).cast::<[u8; sockaddr::IB_LEN]>().read()
        }))
    }

    pub fn paths(&self) -> Vec<PathRecord> {
        self.read(|id| match usize::try_from(id.route.num_paths) {
            // SAFETY: librdmacm keeps this many records there for as long as the id is unchanged.
            Ok(count) if !id.route.path_rec.is_null() => unsafe {
                std::slice::from_raw_parts(id.route.path_rec, count).to_vec()
            },
            _ => Vec::new(),
        })
    }
}

impl Drop for Id {
    /// The kernel disconnects, or rejects, whatever the id still holds. A forked child leaves it to its parent.
    fn drop(&mut self) {
        // SAFETY: all of its events have been acknowledged, so this does not block.
        let _ = self.call(|library, id| unsafe { (library.rdma_destroy_id)(id) });
    }
}

/// The destination and source GIDs of a path.
pub fn gids(record: &PathRecord) -> ([u8; 16], [u8; 16]) {
    // SAFETY: both members of a GID are 16 plain bytes.
    unsafe { (record.dgid.raw, record.sgid.raw) }
}
