//! The two protocols that a connection can speak, and what differs in setting them up.

use std::sync::Arc;
use std::time::Instant;

use super::pool::PooledDomain;
use super::stream::{Protocol, Tuning};
use crate::cm::endpoints::Endpoints;
use crate::cm::request::RequestInfo;
use crate::proto::queue::{Arrival, Machine, Peer, Post, Region, Timers, Violation};
use crate::proto::sdp::wire::Caller;
use crate::proto::{rsocket, sdp};
use crate::sys::sockaddr::Family;
use crate::sys::verbs::{Capacity, Context};
use crate::sys::{Errno, Result};

const MIN_QUEUE: u32 = 16;
/// Merging keeps the number of requests in flight low, so a deeper send queue would only cost memory.
const MAX_SEND_DEPTH: u16 = 96;

/// The peer's private data, once it has been checked.
#[derive(Clone, Copy)]
pub enum Hello {
    Rsocket(rsocket::Hello),
    Sdp(sdp::Hello),
}

impl Hello {
    /// The kernel has matched the request's own addresses and port, and an SDP Hello must agree with them.
    pub fn of_request(protocol: Protocol, request: &RequestInfo) -> Result<Self> {
        let (data, peer, local) =
            (request.private_data(), request.endpoints.peer(), request.endpoints.local());
        let agrees = |caller: Caller| {
            caller.is_v6 == peer.is_ipv6() && caller.addresses.is_none_or(|[_, to]| to == local.ip())
        };
        match protocol {
            Protocol::Rsocket => {
                rsocket::Hello::parse_request(data, Family::of(local) == Family::Ib).ok().map(Self::Rsocket)
            }
            Protocol::Sdp => sdp::Hello::parse(data, true)
                .ok()
                .filter(|hello| hello.caller.is_some_and(agrees))
                .map(Self::Sdp),
        }
        .ok_or(Errno::PROTO)
    }

    pub fn of_reply(protocol: Protocol, data: &[u8]) -> Result<Self> {
        match protocol {
            Protocol::Rsocket => rsocket::Hello::parse(data).ok().map(Self::Rsocket),
            Protocol::Sdp => sdp::Hello::parse(data, false).ok().map(Self::Sdp),
        }
        .ok_or(Errno::PROTO)
    }
}

/// The state machine of either protocol.
pub enum AnyStream {
    Rsocket(rsocket::Stream<Arc<PooledDomain>>),
    Sdp(sdp::Stream<Arc<PooledDomain>>),
}

impl AnyStream {
    /// Returns the stream, the sizes for its queue pair, and its hello. It also brings the sizes in `tuning` within
    /// what the device and the protocol allow.
    pub fn new(
        domain: Arc<PooledDomain>,
        context: &Context,
        tuning: &mut Tuning,
        endpoints: &Endpoints,
        is_client: bool,
    ) -> Result<(Self, Capacity, Vec<u8>)> {
        let (sizes, local) = (&mut tuning.sizes, endpoints.local());
        let room = context.max_completions.saturating_sub(MAX_SEND_DEPTH.into());
        let largest =
            context.max_queue.min(room).min(u16::MAX.into()).saturating_sub(rsocket::SPARE_RECEIVES.into());
        let clamp = |size: u16| u32::from(size).min(largest).max(MIN_QUEUE) as u16;
        sizes.send_queue = clamp(sizes.send_queue);
        sizes.receive_queue = clamp(sizes.receive_queue);
        sizes.inline = sizes.inline.max(if context.is_iwarp { 4 } else { 0 });
        sizes.iomap_size = rsocket::round_iomap_size(sizes.iomap_size);
        let (send_depth, receive_buffer) = (sizes.send_queue.min(MAX_SEND_DEPTH), sizes.receive_buffer);
        let send_buffer = sizes.send_ring();
        let (stream, receives, hello) = if tuning.protocol == Protocol::Sdp {
            let caller =
                is_client.then_some(Caller { is_v6: local.is_ipv6(), port: local.port(), addresses: None });
            let config =
                sdp::Config { send_depth, send_buffer, receive_buffer, is_iwarp: context.is_iwarp, caller };
            let stream = sdp::Stream::new(domain, config).ok_or(Errno::NOBUFS)?;
            let hello = stream.hello().to_bytes();
            (Self::Sdp(stream), sdp::MAX_RECEIVES, hello)
        } else {
            let mode = if context.is_iwarp { rsocket::Mode::Message } else { rsocket::Mode::Immediate };
            let (endian, credits, iomap_size) =
                (rsocket::Endian::HOST, sizes.receive_queue, sizes.iomap_size);
            let config = rsocket::Config {
                mode,
                endian,
                send_depth,
                credits,
                send_buffer,
                receive_buffer,
                iomap_size,
            };
            let stream = rsocket::Stream::new(domain, config).ok_or(Errno::NOBUFS)?;
            let hello = stream.hello().to_request(is_client && Family::of(local) == Family::Ib);
            (Self::Rsocket(stream), (credits + rsocket::SPARE_RECEIVES).into(), hello)
        };
        Ok((stream, Capacity { sends: send_depth.into(), receives, inline: sizes.inline.into() }, hello))
    }

    pub fn handle_hello(&mut self, hello: Hello) {
        match (self, hello) {
            (Self::Rsocket(stream), Hello::Rsocket(hello)) => stream.handle_hello(hello),
            (Self::Sdp(stream), Hello::Sdp(hello)) => stream.handle_hello(hello),
            (stream, _) => stream.handle_loss(),
        }
    }

    #[inline]
    pub fn rsocket(&mut self) -> Option<&mut rsocket::Stream<Arc<PooledDomain>>> {
        if let Self::Rsocket(stream) = self { Some(stream) } else { None }
    }

    #[inline]
    pub fn sdp(&mut self) -> Option<&mut sdp::Stream<Arc<PooledDomain>>> {
        if let Self::Sdp(stream) = self { Some(stream) } else { None }
    }
}

/// Passes each call on to the stream inside. A `match` can be inlined, unlike a call through `dyn Machine`.
macro_rules! delegate {
    ($(fn $name:ident($this:ty $(, $arg:ident: $type:ty)*) $(-> $result:ty)?;)*) => {$(
        #[inline]
        fn $name(self: $this $(, $arg: $type)*) $(-> $result)? {
            match self {
                Self::Rsocket(stream) => stream.$name($($arg),*),
                Self::Sdp(stream) => stream.$name($($arg),*),
            }
        }
    )*};
}

#[allow(clippy::needless_arbitrary_self_type)]
impl Machine for AnyStream {
    delegate! {
        fn handle_established(&mut Self);
        fn handle_arrival(&mut Self, arrival: Arrival);
        fn handle_sent(&mut Self);
        fn handle_loss(&mut Self);
        fn poll_post(&mut Self, with_data: bool) -> Option<Post>;
        fn poll_receive(&mut Self) -> Option<Region>;
        fn write(&mut Self, data: &[u8]) -> usize;
        fn peek(&Self, skip: usize, into: &mut [u8]) -> usize;
        fn consume(&mut Self, len: usize) -> usize;
        fn shutdown(&mut Self, reading_too: bool);
        fn close(&mut Self, now: Instant, abort: bool);
        fn timers(&mut Self) -> &mut Timers;
        fn peer(&Self) -> Peer;
        fn violation(&Self) -> Option<Violation>;
        fn is_established(&Self) -> bool;
        fn is_writable(&Self) -> bool;
        fn is_congested(&Self) -> bool;
        fn is_closed(&Self) -> bool;
        fn is_finished(&Self) -> bool;
        fn unposted(&Self) -> usize;
        fn unread(&Self) -> usize;
        fn window(&Self) -> u64;
    }
}
