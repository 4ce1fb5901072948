//! The bytes on the wire: connection private data, messages and table entries.

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::proto::queue::Region;

pub const HELLO_LEN: usize = size_of::<RawHello>();
pub const ENTRY_LEN: usize = 16;
pub const IOMAP_ENTRY_LEN: usize = 24;

const VERSION: u8 = 1;
const FLAG_BIG_ENDIAN: u8 = 0x01;
const FLAG_IOMAP: u8 = 0x02;
/// Stock ignores this flag and the three reserved bytes. Nothing assigns them to us, hence the magic.
const FLAG_EXTENDED: u8 = 0x80;
const EXTENSION_MAGIC: [u8; 2] = *b"rk";
/// Version of rsock's additions. 1: the messages RESET, FENCE and FENCED.
pub const EXTENSION: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endian {
    Little,
    Big,
}

impl Endian {
    pub const HOST: Self = if cfg!(target_endian = "big") { Self::Big } else { Self::Little };

    /// Converts between little-endian bytes and this order, in either direction.
    pub fn order<const N: usize>(self, mut bytes: [u8; N]) -> [u8; N] {
        if self == Self::Big {
            bytes.reverse();
        }
        bytes
    }
}

impl Region {
    /// A table entry, in the byte order of the table's owner.
    pub fn to_entry(self, owner: Endian) -> [u8; ENTRY_LEN] {
        zerocopy::transmute!(RawEntry {
            addr: owner.order(self.addr.to_le_bytes()),
            key: owner.order(self.key.to_le_bytes()),
            len: owner.order(self.len.to_le_bytes()),
        })
    }

    pub fn from_entry(entry: [u8; ENTRY_LEN], owner: Endian) -> Self {
        let raw: RawEntry = zerocopy::transmute!(entry);
        Self {
            addr: u64::from_le_bytes(owner.order(raw.addr)),
            key: u32::from_le_bytes(owner.order(raw.key)),
            len: u32::from_le_bytes(owner.order(raw.len)),
        }
    }
}

/// An iomap entry: a region, and the number by which the program names its first byte.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Window {
    pub offset: u64,
    pub region: Region,
}

impl Window {
    pub fn to_entry(self, owner: Endian) -> [u8; IOMAP_ENTRY_LEN] {
        zerocopy::transmute!(RawWindow(owner.order(self.offset.to_le_bytes()), self.region.to_entry(owner)))
    }

    pub fn parse(entry: [u8; IOMAP_ENTRY_LEN], owner: Endian) -> Self {
        let RawWindow(offset, region) = zerocopy::transmute!(entry);
        Self { offset: u64::from_le_bytes(owner.order(offset)), region: Region::from_entry(region, owner) }
    }
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct RawWindow([u8; 8], [u8; ENTRY_LEN]);

/// The wire has one byte for an iomap table's size: exact up to 128, and in steps of 256 above.
fn iomap_code(size: u16) -> u8 {
    if size <= 128 { size as u8 } else { 128 + (size / 256).min(127) as u8 }
}

fn iomap_size(code: u8) -> u16 {
    if code <= 128 { code.into() } else { u16::from(code - 128) * 256 }
}

pub fn round_iomap_size(size: u16) -> u16 {
    iomap_size(iomap_code(size))
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct RawEntry {
    addr: [u8; 8],
    key: [u8; 4],
    len: [u8; 4],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawHello {
    version: u8,
    flags: u8,
    credits: U16,
    magic: [u8; 2],
    extension: u8,
    iomap_size: u8,
    table_addr: U64,
    table_key: U32,
    table_entries: U32,
    first_addr: U64,
    first_key: U32,
    first_len: U32,
}

/// The private data of a connection request or reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    pub endian: Endian,
    /// Data messages that the other end may send before it hears more.
    pub credits: u16,
    /// 0 from a stock peer, else its [`EXTENSION`].
    pub extension: u8,
    /// Where the other end writes its advertisements. `len` counts entries, not bytes.
    pub table: Region,
    /// Entries of the iomap table, which follows that one.
    pub iomap_size: u16,
    /// The first receive buffer, which may be empty.
    pub first: Region,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HelloError {
    TooShort,
    Version,
    /// Fewer than two table entries, or a region that wraps the address space.
    BadRegion,
}

impl Hello {
    /// InfiniBand and RoCE pad the private data, so anything after the first 40 bytes is ignored.
    pub fn parse(bytes: &[u8]) -> Result<Self, HelloError> {
        let (raw, _) = RawHello::read_from_prefix(bytes).map_err(|_| HelloError::TooShort)?;
        if raw.version != VERSION {
            return Err(HelloError::Version);
        }
        let table =
            Region { addr: raw.table_addr.get(), key: raw.table_key.get(), len: raw.table_entries.get() };
        let first = Region { addr: raw.first_addr.get(), key: raw.first_key.get(), len: raw.first_len.get() };
        let table_end = table.addr.checked_add(u64::from(table.len) * ENTRY_LEN as u64);
        if table.len < 2 || table_end.is_none() || first.wraps() {
            return Err(HelloError::BadRegion);
        }
        let extended = raw.flags & FLAG_EXTENDED != 0 && raw.magic == EXTENSION_MAGIC;
        Ok(Self {
            endian: if raw.flags & FLAG_BIG_ENDIAN != 0 { Endian::Big } else { Endian::Little },
            credits: raw.credits.get(),
            extension: if extended { raw.extension } else { 0 },
            table,
            iomap_size: if raw.flags & FLAG_IOMAP != 0 { iomap_size(raw.iomap_size) } else { 0 },
            first,
        })
    }

    /// How far into a request's private data it lies. With AF_IB addresses, room is left for the header that the
    /// kernel otherwise adds and strips by itself.
    const fn offset(has_ib_addresses: bool) -> usize {
        if has_ib_addresses { 36 } else { 0 }
    }

    pub fn to_request(self, has_ib_addresses: bool) -> Vec<u8> {
        [&vec![0; Self::offset(has_ib_addresses)], &self.to_bytes()[..]].concat()
    }

    pub fn parse_request(bytes: &[u8], has_ib_addresses: bool) -> Result<Self, HelloError> {
        Self::parse(bytes.get(Self::offset(has_ib_addresses)..).unwrap_or_default())
    }

    pub fn to_bytes(self) -> [u8; HELLO_LEN] {
        let endian = if self.endian == Endian::Big { FLAG_BIG_ENDIAN } else { 0 };
        let (extended, magic) =
            if self.extension > 0 { (FLAG_EXTENDED, EXTENSION_MAGIC) } else { (0, [0; 2]) };
        zerocopy::transmute!(RawHello {
            version: VERSION,
            flags: FLAG_IOMAP | endian | extended,
            credits: self.credits.into(),
            magic,
            extension: self.extension,
            iomap_size: iomap_code(self.iomap_size),
            table_addr: self.table.addr.into(),
            table_key: self.table.key.into(),
            table_entries: self.table.len.into(),
            first_addr: self.first.addr.into(),
            first_key: self.first.key.into(),
            first_len: self.first.len.into(),
        })
    }
}

/// One message: a 32-bit word with the opcode in its top three bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// This many stream bytes have been written.
    Data(u32),
    /// The new, absolute limit on the count of data messages.
    Credit(u16),
    /// An iomap entry has been written. It costs the sender a credit.
    Iomap,
    /// The sender will neither send nor read again.
    Disconnect,
    /// The sender will not send again.
    Shutdown,
    /// The sender has thrown data away. Only rsock sends it, just before `Disconnect`.
    Reset,
    /// The sender has withdrawn an iomap entry. The answer follows every write made before. Only rsock sends them.
    Fence,
    Fenced,
    /// A word that every implementation skips.
    Ignored,
}

const PAYLOAD_BITS: u32 = 29;

impl Message {
    /// `None` for the reserved opcodes.
    pub fn parse(word: u32) -> Option<Self> {
        Some(match (word >> PAYLOAD_BITS, word & ((1 << PAYLOAD_BITS) - 1)) {
            (0, len) => Self::Data(len),
            (4, limit) => Self::Credit(limit as u16),
            (6, _) => Self::Iomap,
            (7, 0) => Self::Disconnect,
            (7, 2) => Self::Shutdown,
            (7, 3) => Self::Reset,
            (7, 5) => Self::Fence,
            (7, 6) => Self::Fenced,
            (2 | 7, _) => Self::Ignored,
            _ => return None,
        })
    }

    /// The length in a data message's word, or `None` for any other word.
    #[inline]
    pub fn data_len(word: u32) -> Option<u32> {
        (word >> PAYLOAD_BITS == 0).then_some(word)
    }

    #[inline(always)]
    pub fn to_word(self) -> u32 {
        let (opcode, payload) = match self {
            Self::Data(len) => (0, len),
            Self::Ignored => (2, 0),
            Self::Credit(limit) => (4, limit.into()),
            Self::Iomap => (6, 0),
            Self::Disconnect => (7, 0),
            Self::Shutdown => (7, 2),
            Self::Reset => (7, 3),
            Self::Fence => (7, 5),
            Self::Fenced => (7, 6),
        };
        opcode << PAYLOAD_BITS | payload
    }
}
