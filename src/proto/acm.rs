//! The messages of ibacm's protocol, version 1.

use std::fmt;
use std::net::IpAddr;

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::route::{Path, USABLE};

pub const HEADER_LEN: usize = 16;
const ENTRY_LEN: usize = 72;
pub const MAX_LEN: usize = HEADER_LEN + 8 * ENTRY_LEN;
const TEXT_LEN: usize = 64;

const VERSION: u8 = 1;
const RESOLVE: u8 = 1;
const PERF: u8 = 2;
const ENDPOINT: u8 = 3;
const REPLY: u8 = 0x80;

const SOURCE: u32 = 1;
const DESTINATION: u32 = 2;
const NO_DELAY: u32 = 0x4000_0000;
const QUERY: u32 = 0x8000_0000;

const NAME: u16 = 1;
const IPV4: u16 = 2;
const IPV6: u16 = 3;
const PATH: u16 = 0x10;

/// Why there is no path. The numbers are the protocol's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Failure {
    /// Too many lookups are under way.
    Busy = 1,
    /// The request makes no sense.
    Invalid = 2,
    /// Nothing is known of the destination, or not yet.
    NoData = 3,
    /// The service cannot ask the kernel.
    NotConnected = 5,
    /// The destination did not answer.
    TimedOut = 6,
    /// The source is not on an active RDMA port.
    SourceAddress = 7,
    /// The source is of an unknown kind.
    SourceType = 8,
    /// There is no route to the destination from that port.
    DestinationAddress = 9,
    /// The destination is missing, or of a kind that needs a source.
    DestinationType = 10,
}

impl Failure {
    fn from_status(status: u8) -> Self {
        use Failure::*;
        let all = [
            Busy,
            NoData,
            NotConnected,
            TimedOut,
            SourceAddress,
            SourceType,
            DestinationAddress,
            DestinationType,
        ];
        all.into_iter().find(|failure| *failure as u8 == status).unwrap_or(Invalid)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Busy => "too many lookups are under way",
            Self::Invalid => "the request makes no sense",
            Self::NoData => "no record of the destination",
            Self::NotConnected => "the kernel cannot be asked",
            Self::TimedOut => "the destination did not answer",
            Self::SourceAddress => "the source address is not on an active RDMA port",
            Self::SourceType => "the source is of an unknown kind",
            Self::DestinationAddress => "no route to the destination from an RDMA port",
            Self::DestinationType => "the destination is missing, or needs a source",
        })
    }
}

impl std::error::Error for Failure {}

/// One end of a path, as a client names it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Address {
    /// A host name, in lower case.
    Name(String),
    /// An IP address. An IPv4 address is never in its IPv6-mapped form.
    Ip(IpAddr),
    /// A port's GID.
    Gid([u8; 16]),
    /// An InfiniBand port's LID.
    Lid(u16),
}

impl From<&str> for Address {
    /// Parses an IP address, and takes any other text as a name.
    fn from(text: &str) -> Self {
        text.parse().map_or_else(|_| Self::Name(text.to_lowercase()), IpAddr::into)
    }
}

impl From<IpAddr> for Address {
    fn from(ip: IpAddr) -> Self {
        Self::Ip(ip.to_canonical())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Ip(ip) => ip.fmt(f),
            Self::Gid(gid) => IpAddr::from(*gid).fmt(f),
            Self::Lid(lid) => lid.fmt(f),
        }
    }
}

/// Whether a lookup may use the cache, and whether the caller waits for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effort {
    /// Use the cache, or else wait for a lookup.
    #[default]
    Wait,
    /// Use the cache, or else start a lookup and fail with [`Failure::NoData`].
    NoDelay,
    /// Ignore the cache, and wait for a new lookup.
    Fresh,
}

/// A question about a path.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Query {
    /// Where the path starts. With `None`, the routing table decides.
    pub source: Option<Address>,
    /// Where the path leads.
    pub destination: Address,
    /// The partition, without its membership bit; 0 for any.
    pub pkey: u16,
    /// Whether a lookup may use the cache, and whether the caller waits for it.
    pub effort: Effort,
}

impl Query {
    /// Makes a query for any source and any partition, which waits for a lookup if need be.
    pub fn to(destination: impl Into<Address>) -> Self {
        Self { source: None, destination: destination.into(), pkey: 0, effort: Effort::Wait }
    }
}

/// A path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Answer {
    /// The path, in the form that `RDMA_ROUTE` takes.
    pub path: Path,
    /// The source, if the service chose it by an IP address.
    pub source: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    Resolve(Query),
    /// Asks for the counters of the endpoint with this address, or else with this number, counting from 1. The number
    /// 0 asks for the whole daemon's.
    Counters(u8, Option<Address>),
    /// Asks for the endpoint at `index`, counting from 1, among those on ports with this number. Port 0 means any
    /// port.
    Endpoint {
        index: u8,
        port: u8,
    },
}

/// The reply to an endpoint query.
pub struct EndpointInfo<'a> {
    pub guid: u64,
    pub port: u8,
    pub port_count: u8,
    pub pkey: u16,
    pub provider: &'a str,
    pub addresses: &'a [Address],
}

/// The length of the message that has this header. `None` means that the header is invalid, so the next message
/// cannot be found and the connection must be closed.
pub fn length(header: &[u8; HEADER_LEN]) -> Option<usize> {
    let len = match header[1] & 0x0F {
        RESOLVE => u16::from_ne_bytes([header[6], header[7]]),
        PERF | ENDPOINT => u16::from_be_bytes([header[6], header[7]]),
        _ => return None,
    };
    Some(len.into()).filter(|len| header[0] == VERSION && (HEADER_LEN..=MAX_LEN).contains(len))
}

#[derive(FromBytes, IntoBytes, zerocopy::Immutable, zerocopy::KnownLayout, zerocopy::Unaligned)]
#[repr(C)]
struct Entry {
    flags: zerocopy::native_endian::U32,
    kind: zerocopy::native_endian::U16,
    reserved: [u8; 2],
    value: [u8; TEXT_LEN],
}

/// Makes a text field, cutting the text to leave room for its NUL.
fn text(text: &str) -> [u8; TEXT_LEN] {
    padded(&text.as_bytes()[..text.len().min(TEXT_LEN - 1)])
}

fn padded(bytes: &[u8]) -> [u8; TEXT_LEN] {
    std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
}

impl Entry {
    fn new(flags: u32, kind: u16, value: [u8; TEXT_LEN]) -> Self {
        Self { flags: flags.into(), kind: kind.into(), reserved: [0; 2], value }
    }

    fn of_address(flags: u32, address: &Address) -> Self {
        match address {
            Address::Ip(IpAddr::V4(ip)) => Self::new(flags, IPV4, padded(&ip.octets())),
            Address::Ip(IpAddr::V6(ip)) => Self::new(flags, IPV6, padded(&ip.octets())),
            other => Self::new(flags, NAME, text(&other.to_string())),
        }
    }

    /// An entry that holds a path has the same layout as [`Path`].
    fn of_path(flags: u32, path: &Path) -> Self {
        Self::new(flags, PATH, padded(&path.as_bytes()[ENTRY_LEN - TEXT_LEN..]))
    }

    fn path(&self) -> Path {
        Path { reserved: [0; 4], ..Path::read_from_bytes(self.as_bytes()).unwrap_or(Path::new_zeroed()) }
    }

    fn address(&self) -> Option<Address> {
        Some(match self.kind.get() {
            NAME => String::from_utf8_lossy(self.value.split(|byte| *byte == 0).next()?).as_ref().into(),
            IPV4 => IpAddr::from(*self.value.first_chunk::<4>()?).into(),
            IPV6 => IpAddr::from(*self.value.first_chunk::<16>()?).into(),
            4 => Address::Gid(*self.value.first_chunk()?),
            5 => Address::Lid(u16::from_be_bytes(*self.value.first_chunk()?)),
            _ => return None,
        })
    }

    fn effort(&self) -> Effort {
        if self.flags.get() & NO_DELAY != 0 { Effort::NoDelay } else { Effort::Wait }
    }
}

fn query_by_path(entry: &Entry, is_alone: bool) -> Result<Query, Failure> {
    let (path, is_query) = (entry.path(), entry.flags.get() & QUERY != 0);
    let gid = |gid: [u8; 16]| (gid != [0; 16]).then_some(Address::Gid(gid));
    let lid = |lid: u16| (lid != 0).then_some(Address::Lid(lid));
    // A GID is preferred to a LID, since the kernel's resolver can use only a GID.
    let destination = gid(path.dgid).or(lid(path.dlid.get())).ok_or(Failure::DestinationAddress)?;
    let effort =
        if is_query { is_alone.then_some(Effort::Fresh).ok_or(Failure::Invalid)? } else { entry.effort() };
    Ok(Query {
        source: gid(path.sgid).or(lid(path.slid.get())),
        destination,
        pkey: path.pkey.get() & 0x7FFF,
        effort,
    })
}

fn query_by_address(entries: &[Entry]) -> Result<Query, Failure> {
    let only = |flag, if_repeated| {
        let mut flagged = entries.iter().filter(|entry| entry.flags.get() & flag != 0);
        let first = flagged.next();
        if flagged.next().is_some() { Err(if_repeated) } else { Ok(first) }
    };
    let source = only(SOURCE, Failure::SourceAddress)?
        .map(|entry| entry.address().ok_or(Failure::SourceType))
        .transpose()?;
    let entry = only(DESTINATION, Failure::DestinationAddress)?.ok_or(Failure::DestinationType)?;
    Ok(Query {
        source,
        destination: entry.address().ok_or(Failure::DestinationType)?,
        pkey: 0,
        effort: entry.effort(),
    })
}

impl Request {
    /// Takes a whole message, as [`length`] has measured it.
    pub fn parse(message: &[u8]) -> Result<Self, Failure> {
        let (header, body) = message.split_first_chunk::<HEADER_LEN>().ok_or(Failure::Invalid)?;
        let entries = <[Entry]>::ref_from_bytes(body).map_err(|_| Failure::Invalid)?;
        match (header[1] & 0x0F, entries) {
            (RESOLVE, [first, rest @ ..]) if first.kind == PATH => {
                query_by_path(first, rest.is_empty()).map(Self::Resolve)
            }
            (RESOLVE, _) => query_by_address(entries).map(Self::Resolve),
            (PERF, [source, ..]) if source.flags.get() & SOURCE != 0 => {
                Ok(Self::Counters(0, Some(source.address().ok_or(Failure::SourceType)?)))
            }
            (PERF, _) => Ok(Self::Counters(header[4], None)),
            (ENDPOINT, _) => Ok(Self::Endpoint { index: header[3], port: header[4] }),
            _ => Err(Failure::Invalid),
        }
    }
}

fn message(opcode: u8, status: u8, count: u8, transaction: &[u8], body: &[u8]) -> Vec<u8> {
    let len = (HEADER_LEN + body.len()) as u16;
    let len = if opcode & 0x0F == RESOLVE { len.to_ne_bytes() } else { len.to_be_bytes() };
    [&[VERSION, opcode, status, count, 0, 0], &len[..], transaction, body].concat()
}

/// Builds the reply to the request that has this header.
pub struct Reply<'a>(pub &'a [u8; HEADER_LEN]);

impl Reply<'_> {
    fn with(&self, status: u8, count: u8, body: &[u8]) -> Vec<u8> {
        message(self.0[1] | REPLY, status, count, &self.0[8..], body)
    }

    pub fn failure(&self, failure: Failure) -> Vec<u8> {
        self.with(failure as u8, 0, &[])
    }

    pub fn answer(&self, answer: &Answer) -> Vec<u8> {
        let source = answer.source.map(|ip| Entry::of_address(SOURCE, &ip.into()));
        self.with(
            0,
            0,
            [Entry::of_path(USABLE, &answer.path)].into_iter().chain(source).collect::<Vec<_>>().as_bytes(),
        )
    }

    pub fn counters(&self, counters: [u64; 7]) -> Vec<u8> {
        self.with(0, counters.len() as u8, counters.map(u64::to_be_bytes).as_bytes())
    }

    /// Addresses beyond what the length field can count are left out.
    pub fn endpoint(&self, info: &EndpointInfo<'_>) -> Vec<u8> {
        let addresses = &info.addresses[..info.addresses.len().min(usize::from(u16::MAX) / TEXT_LEN - 2)];
        let numbers = [
            [info.port, info.port_count],
            [0; 2],
            info.pkey.to_be_bytes(),
            (addresses.len() as u16).to_be_bytes(),
        ];
        let mut body = [&info.guid.to_be_bytes(), numbers.as_bytes(), &text(info.provider)].concat();
        body.extend(addresses.iter().flat_map(|address| text(&address.to_string())));
        self.with(0, 0, &body)
    }
}

/// Encodes a client's request. The protocol can ask for a GID, a LID or a fresh answer only in a path record.
pub fn ask(query: &Query) -> Result<Vec<u8>, Failure> {
    let flags = match query.effort {
        Effort::Wait => 0,
        Effort::NoDelay => NO_DELAY,
        Effort::Fresh => QUERY,
    };
    let in_path = |address: Option<&Address>| match address {
        None => Ok(([0; 16], 0.into())),
        Some(Address::Gid(gid)) => Ok((*gid, 0.into())),
        Some(Address::Lid(lid)) => Ok(([0; 16], (*lid).into())),
        Some(_) => Err(Failure::Invalid),
    };
    let entries = if flags == QUERY || matches!(query.destination, Address::Gid(_) | Address::Lid(_)) {
        let ((sgid, slid), (dgid, dlid)) =
            (in_path(query.source.as_ref())?, in_path(Some(&query.destination))?);
        if dgid == [0; 16] && dlid == 0 {
            return Err(Failure::DestinationAddress);
        }
        vec![Entry::of_path(
            flags,
            &Path { sgid, slid, dgid, dlid, pkey: query.pkey.into(), ..Path::new_zeroed() },
        )]
    } else if query.destination.to_string().len() >= TEXT_LEN {
        return Err(Failure::DestinationAddress);
    } else {
        let source = query.source.iter().map(|source| Entry::of_address(SOURCE, source));
        source.chain([Entry::of_address(DESTINATION | flags, &query.destination)]).collect()
    };
    Ok(message(RESOLVE, 0, 0, &[0; 8], entries.as_bytes()))
}

/// Parses a daemon's reply to [`ask`].
pub fn parse_answer(message: &[u8]) -> Result<Answer, Failure> {
    let (header, body) = message.split_first_chunk::<HEADER_LEN>().ok_or(Failure::Invalid)?;
    if header[2] != 0 {
        return Err(Failure::from_status(header[2]));
    }
    let entries = <[Entry]>::ref_from_bytes(body).map_err(|_| Failure::Invalid)?;
    let path = entries.iter().find(|entry| entry.kind == PATH).ok_or(Failure::NoData)?.path();
    let source =
        entries.iter().filter(|entry| entry.kind != PATH).find_map(|entry| match entry.address()? {
            Address::Ip(ip) => Some(ip),
            _ => None,
        });
    Ok(Answer { path, source })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(entries: &[Entry]) -> Result<Request, Failure> {
        Request::parse(&message(RESOLVE, 0, 0, &[0; 8], entries.as_bytes()))
    }

    #[test]
    fn a_request_has_the_bytes_that_ib_acme_sends() {
        let bytes = [
            &[1, 1, 0, 0, 0, 0][..],
            &88_u16.to_ne_bytes(),
            &[0; 8],
            2_u32.as_bytes(),
            [2_u16, 0].as_bytes(),
            &[192, 0, 2, 2],
            &[0; 60],
        ]
        .concat();
        assert_eq!(ask(&Query::to("192.0.2.2")), Ok(bytes.clone()));
        assert_eq!(
            (length(bytes.first_chunk().unwrap()), Request::parse(&bytes)),
            (Some(88), Ok(Request::Resolve(Query::to("192.0.2.2"))))
        );
        for (at, value) in [(0, 2), (1, 4), (7, 9), (6, 15)] {
            let mut header: [u8; 16] = *bytes.first_chunk().unwrap();
            header[at] = value;
            assert_eq!(length(&header), None);
        }
    }

    #[test]
    fn queries_and_answers_read_back() {
        let by_name =
            Query { source: Some("2001:db8::1".into()), effort: Effort::NoDelay, ..Query::to("Node-7") };
        let by_path = Query {
            source: Some(Address::Lid(3)),
            pkey: 9,
            effort: Effort::Fresh,
            ..Query::to(Address::Gid([7; 16]))
        };
        for query in [by_name, by_path] {
            assert_eq!(Request::parse(&ask(&query).unwrap()), Ok(Request::Resolve(query)));
        }
        let (header, path) = (
            [1, 1, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8],
            Path { flags: USABLE.into(), mtu: 0x83, ..Path::new_zeroed() },
        );
        let answer = Answer { path, source: Some([192, 0, 2, 1].into()) };
        let reply = Reply(&header).answer(&answer);
        assert_eq!(
            (reply.len(), reply[1], &reply[8..16], parse_answer(&reply)),
            (160, 0x81, &header[8..], Ok(answer))
        );
        assert_eq!(parse_answer(&Reply(&header).failure(Failure::TimedOut)), Err(Failure::TimedOut));
    }

    #[test]
    fn a_path_to_nowhere_is_not_asked_for() {
        for nowhere in [Address::Lid(0), Address::Gid([0; 16])] {
            assert_eq!(ask(&Query::to(nowhere)), Err(Failure::DestinationAddress));
        }
    }

    #[test]
    fn each_mistake_has_its_status() {
        let entry = |flags, kind| Entry::new(flags, kind, [0; 64]);
        for (entries, status) in [
            (vec![], 10),
            (vec![entry(DESTINATION, IPV4), entry(DESTINATION, IPV4)], 9),
            (vec![entry(SOURCE, IPV4), entry(SOURCE, IPV4), entry(DESTINATION, IPV4)], 7),
            (vec![entry(SOURCE, 6), entry(DESTINATION, IPV4)], 8),
            (vec![entry(0, 9), entry(DESTINATION, 0)], 10),
            (vec![entry(0, PATH)], 9),
            (vec![Entry::new(QUERY, PATH, [1; 64]), entry(0, 0)], 2),
        ] {
            assert_eq!(request(&entries).map_err(|failure| failure as u8), Err(status));
        }
    }
}
