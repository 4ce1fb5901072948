//! The frames that the two ends of a group exchange. docs/lanes.md gives their bytes.

use std::net::{IpAddr, SocketAddr};

use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::proto::lane::handshake::{Address, address_bytes, parse_address};
use crate::proto::lane::obstacle::Obstacle;
use crate::proto::lane::status::{REPORT_LEN, Report};

const HEADER_LEN: usize = 8;
pub const DATA_HEADER_LEN: usize = HEADER_LEN + 8;
pub const REPORT_FRAME_LEN: usize = HEADER_LEN + size_of::<RawUpdate>();
/// The most bytes of a lane in one frame.
pub const MAX_DATA: usize = 64 << 10;
/// A large probe fills at least one packet of the largest MTU. No frame but data is longer.
const LARGE_PROBE: usize = 4096;
/// The most addresses in an invitation, and the most candidates in its answer.
pub const MAX_ADDRESSES: usize = 32;

const DATA: u8 = 1;
const UPDATE: u8 = 2;
const OFFER: u8 = 3;
const UNKNOWN: u8 = 4;
const PROBE: u8 = 5;
const ENDING: u8 = 6;
const SERVES: u8 = 7;
const INVITE: u8 = 8;
const LISTENING: u8 = 9;
const RAIL_DOWN: u8 = 10;

/// The server's port and the client's. The addresses of a connection are those that its group has proved.
pub type Ports = [u16; 2];
/// A secret that shows an RDMA connect, or its answer, to come from the other end of the control connection.
pub type Token = [u8; 12];

/// All that one end has to say about a lane. One with a later `sequence` replaces it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Update {
    pub sequence: u32,
    pub report: Report,
    /// An end changes its question to ask for an update, which comes with an equal answer.
    pub question: u8,
    pub answer: u8,
    /// The end has dropped the lane, and will say no more.
    pub has_left: bool,
    /// The end has had a FIN on the anchor that no status explains.
    pub has_seen_fin: bool,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawUpdate {
    sequence: U32,
    question: u8,
    answer: u8,
    has_left: u8,
    has_seen_fin: u8,
    report: [u8; REPORT_LEN],
}

/// A pair of RDMA addresses between which the server may try to connect, with the client's wishes for that path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Candidate {
    pub server: IpAddr,
    pub client: SocketAddr,
    pub traffic_class: Option<u8>,
    pub mtu: Option<u32>,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawCandidate {
    server: Address,
    client: Address,
    has_class: u8,
    traffic_class: u8,
    /// 0 for none.
    mtu: U16,
}

/// What the two ends say about the group as a whole, on its control connection. Each try at a rail has a new `attempt`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// The server has connections from the client's process on this port.
    Serves(u16),
    /// The server asks the client to listen for a rail from one of these addresses.
    Invite {
        attempt: u32,
        addresses: Vec<IpAddr>,
    },
    /// The first token goes in the server's connect, and the second in the client's answer.
    Listening {
        attempt: u32,
        tokens: [Token; 2],
        candidates: Vec<Candidate>,
    },
    RailDown {
        attempt: u32,
        obstacle: Obstacle,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    /// `len` bytes of a lane follow, the first of which is at `cursor`. `consumed` is the cursor of the other direction.
    Data {
        id: u32,
        cursor: u32,
        consumed: u32,
        len: usize,
    },
    Update {
        id: u32,
        update: Update,
    },
    /// The client has a connection that the server may claim, with its first update.
    Offer {
        id: u32,
        ports: Ports,
    },
    /// The client no longer has a lane that the server has claimed.
    Unknown {
        id: u32,
    },
    Probe {
        is_large: bool,
    },
    /// The sender has lost the control connection, so every lane must return to TCP.
    Ending,
    Message(Message),
}

#[inline]
fn header(kind: u8, id: u32, len: usize) -> [u8; HEADER_LEN] {
    (u64::from(kind) << 56 | (len as u64) << 32 | u64::from(id)).to_be_bytes()
}

#[inline]
pub fn data_header(id: u32, cursor: u32, consumed: u32, len: usize) -> [u8; DATA_HEADER_LEN] {
    let cursors = (u64::from(cursor) << 32 | u64::from(consumed)).to_be_bytes();
    zerocopy::transmute!([header(DATA, id, DATA_HEADER_LEN - HEADER_LEN + len), cursors])
}

pub fn update_frame(id: u32, update: Update) -> [u8; REPORT_FRAME_LEN] {
    let raw = RawUpdate {
        sequence: update.sequence.into(),
        question: update.question,
        answer: update.answer,
        has_left: update.has_left.into(),
        has_seen_fin: update.has_seen_fin.into(),
        report: update.report.to_bytes(),
    };
    let mut bytes = [0; REPORT_FRAME_LEN];
    bytes[..HEADER_LEN].copy_from_slice(&header(UPDATE, id, size_of::<RawUpdate>()));
    bytes[HEADER_LEN..].copy_from_slice(raw.as_bytes());
    bytes
}

impl Candidate {
    fn to_raw(self) -> RawCandidate {
        RawCandidate {
            server: address_bytes((self.server, 0).into()),
            client: address_bytes(self.client),
            has_class: self.traffic_class.is_some().into(),
            traffic_class: self.traffic_class.unwrap_or(0),
            mtu: (self.mtu.unwrap_or(0) as u16).into(),
        }
    }

    fn parse(raw: &RawCandidate) -> Self {
        Self {
            server: parse_address(raw.server).ip(),
            client: parse_address(raw.client),
            traffic_class: (raw.has_class != 0).then_some(raw.traffic_class),
            mtu: Some(raw.mtu.get().into()).filter(|mtu| *mtu > 0),
        }
    }
}

impl Frame {
    /// Appends the frame. Of a data frame that is only the header.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut put = |kind, id, body: &[u8]| {
            out.extend(header(kind, id, body.len()));
            out.extend(body);
        };
        match self {
            &Self::Data { id, cursor, consumed, len } => out.extend(data_header(id, cursor, consumed, len)),
            &Self::Update { id, update } => out.extend(update_frame(id, update)),
            &Self::Offer { id, ports } => put(OFFER, id, ports.map(U16::new).as_bytes()),
            &Self::Unknown { id } => put(UNKNOWN, id, &[]),
            &Self::Probe { is_large } => put(PROBE, 0, if is_large { &[0; LARGE_PROBE] } else { &[] }),
            Self::Ending => put(ENDING, 0, &[]),
            &Self::Message(Message::Serves(port)) => put(SERVES, port.into(), &[]),
            Self::Message(Message::Invite { attempt, addresses }) => {
                let raw: Vec<_> = addresses.iter().map(|ip| address_bytes((*ip, 0).into())).collect();
                put(INVITE, *attempt, raw.as_bytes());
            }
            Self::Message(Message::Listening { attempt, tokens, candidates }) => {
                let raw: Vec<_> = candidates.iter().map(|candidate| candidate.to_raw()).collect();
                put(LISTENING, *attempt, &[tokens.as_bytes(), raw.as_bytes()].concat());
            }
            &Self::Message(Message::RailDown { attempt, obstacle }) => put(RAIL_DOWN, attempt, &[obstacle.0]),
        }
    }

    /// Parses the body of any frame but data.
    fn parse(kind: u8, id: u32, body: &[u8]) -> Option<Self> {
        fn list<T: FromBytes, U>(bytes: &[u8], parse: impl Fn(T) -> U) -> Option<Vec<U>> {
            let items = bytes.chunks(size_of::<T>()).map(|item| T::read_from_bytes(item).ok().map(&parse));
            items.collect::<Option<Vec<_>>>().filter(|items| items.len() <= MAX_ADDRESSES)
        }
        Some(match (kind, body) {
            (UPDATE, _) => {
                let raw = RawUpdate::read_from_bytes(body).ok()?;
                let update = Update {
                    sequence: raw.sequence.get(),
                    report: Report::parse(raw.report)?,
                    question: raw.question,
                    answer: raw.answer,
                    has_left: raw.has_left != 0,
                    has_seen_fin: raw.has_seen_fin != 0,
                };
                Self::Update { id, update }
            }
            (OFFER, _) => Self::Offer { id, ports: <[U16; 2]>::read_from_bytes(body).ok()?.map(U16::get) },
            (UNKNOWN, []) => Self::Unknown { id },
            (PROBE, _) => Self::Probe { is_large: body.len() == LARGE_PROBE },
            (ENDING, []) => Self::Ending,
            (SERVES, []) => Self::Message(Message::Serves(id.try_into().ok()?)),
            (INVITE, _) => Self::Message(Message::Invite {
                attempt: id,
                addresses: list(body, |raw| parse_address(raw).ip())?,
            }),
            (LISTENING, _) => {
                let (tokens, rest) = <[Token; 2]>::read_from_prefix(body).ok()?;
                let candidates = list(rest, |raw| Candidate::parse(&raw))?;
                Self::Message(Message::Listening { attempt: id, tokens, candidates })
            }
            (RAIL_DOWN, &[code]) => {
                Self::Message(Message::RailDown { attempt: id, obstacle: Obstacle::parse(code)? })
            }
            _ => return None,
        })
    }
}

/// The peer has sent bytes that are no frame.
#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

/// Splits a stream into frames.
#[derive(Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl Decoder {
    const SIZE: usize = 16 << 10;

    /// Has `read` add up to `most` bytes. True if it has used all the room, so that there may be more.
    #[inline]
    pub fn fill(&mut self, most: usize, read: impl FnOnce(&mut [u8]) -> usize) -> bool {
        if self.buffer.is_empty() {
            self.buffer.resize(Self::SIZE, 0);
        } else if self.start < self.end {
            self.buffer.copy_within(self.start..self.end, 0);
        }
        self.end -= std::mem::take(&mut self.start);
        let room = most.min(Self::SIZE - self.end);
        let got = read(&mut self.buffer[self.end..][..room]);
        self.end += got;
        got == room
    }

    /// The next frame, if it is all there. After a data frame, its bytes must be taken first.
    #[inline]
    pub fn next_frame(&mut self) -> Result<Option<Frame>, Malformed> {
        let Some((header, rest)) = self.buffer[self.start..self.end].split_first_chunk() else {
            return Ok(None);
        };
        let header = u64::from_be_bytes(*header);
        let (kind, len, id) = ((header >> 56) as u8, (header >> 32) as usize & 0xFF_FFFF, header as u32);
        if kind == DATA {
            let len = len
                .checked_sub(DATA_HEADER_LEN - HEADER_LEN)
                .filter(|len| *len <= MAX_DATA)
                .ok_or(Malformed)?;
            let Some(cursors) = rest.first_chunk().map(|bytes| u64::from_be_bytes(*bytes)) else {
                return Ok(None);
            };
            self.start += DATA_HEADER_LEN;
            return Ok(Some(Frame::Data {
                id,
                cursor: (cursors >> 32) as u32,
                consumed: cursors as u32,
                len,
            }));
        } else if len > LARGE_PROBE {
            return Err(Malformed);
        }
        let Some(body) = rest.get(..len) else { return Ok(None) };
        let frame = Frame::parse(kind, id, body).ok_or(Malformed)?;
        self.start += HEADER_LEN + len;
        Ok(Some(frame))
    }

    /// Takes up to `most` of the bytes that have been read and not decoded.
    #[inline]
    pub fn take(&mut self, most: usize) -> &[u8] {
        let start = self.start;
        self.start = self.end.min(start + most);
        &self.buffer[start..self.start]
    }
}
